"""Drawn tiles off a production line: plain, scratched or pitted."""

import math
from pathlib import Path
from random import Random

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

from mcbm.data.tables import write_row
from mcbm.store.files import atomic

_SIDE = 224
_COUNTS = {  # plain photos, and those of each defect
    "photos/train": (90, 45),
    "photos/test": (40, 20),
    "new": (20, 40),
}
_FINISHES = {"smooth": 5, "rough": 13}  # the strength of the grain
_Box = tuple[float, float, float, float]


def _scratch(pen: ImageDraw.ImageDraw, x: float, y: float, shade: int, random: Random) -> _Box:
    angle, reach = random.uniform(0, math.pi), random.uniform(12, 22)
    across, down = reach * math.cos(angle), reach * math.sin(angle)
    pen.line((x - across, y - down, x + across, y + down), shade + random.randint(14, 70), 2)
    return x - abs(across) - 2, y - down - 2, x + abs(across) + 2, y + down + 2


def _pit(pen: ImageDraw.ImageDraw, x: float, y: float, shade: int, random: Random) -> _Box:
    radius = random.uniform(3, 7)
    pen.circle((x, y), radius, shade - random.randint(14, 70))
    return x - radius, y - radius, x + radius, y + radius


_DEFECTS = {"scratch": _scratch, "pit": _pit}


def draw(defect: str, finish: str, random: Random) -> tuple[Image.Image, _Box | None]:
    """Return a tile, and the box of its defect if it has one."""
    shade, noise = random.randint(110, 150), np.random.default_rng(random.getrandbits(32))
    tile, box = Image.new("L", (_SIDE, _SIDE), shade), None
    if defect in _DEFECTS:
        x, y = (random.uniform(45, _SIDE - 45) for _ in "xy")
        box = _DEFECTS[defect](ImageDraw.Draw(tile), x, y, shade, random)
    grain = noise.normal(0, _FINISHES[finish], tile.size) + noise.normal(0, 2, (_SIDE, 1))
    values = (np.asarray(tile) + grain).clip(0, 255).astype(np.uint8)
    return Image.fromarray(values).filter(ImageFilter.GaussianBlur(0.6)), box


def draw_set(folder: Path) -> None:
    """Draw labelled `photos`, and a `new` batch with more defects. Two tables hold the truth."""
    random = Random(0)
    boxes: list[list[object]] = [["image", "xmin", "ymin", "xmax", "ymax"]]
    finishes: list[list[object]] = [["image", "finish"]]
    with atomic(folder) as partial:
        for part, (plain, each) in _COUNTS.items():
            for kind in ["plain"] * plain + [*_DEFECTS] * each:
                tile, box = draw(kind, finish := random.choice([*_FINISHES]), random)
                label = "" if part == "new" else "defective" if box else "good"
                file = Path(part, label, f"{kind}-{len(finishes):03}.png")
                (partial / file).parent.mkdir(parents=True, exist_ok=True)
                tile.save(partial / file)
                finishes.append([file.as_posix(), finish])
                boxes += [[file.as_posix(), *map(round, box)]] if box else []
        for name, rows in (("boxes.csv", boxes), ("finishes.csv", finishes)):
            with (partial / name).open("w", encoding="utf-8", newline="") as table:
                for row in rows:
                    write_row(table, row)
