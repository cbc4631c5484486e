"""The demo's pictures: shapes whose classes are combinations of known concepts."""

import math
from pathlib import Path
from random import Random

from PIL import Image, ImageDraw

from mcbm.store.files import atomic

COLOURS = {
    "red": (215, 40, 40),
    "green": (40, 160, 70),
    "blue": (40, 90, 215),
    "yellow": (240, 200, 30),
}
SHAPES = ("round", "square", "triangular")
PATTERNS = ("plain", "striped", "dotted")
PLANTED = (*COLOURS, *SHAPES, *PATTERNS)
_NAMES = (
    *("alfa", "bravo", "charlie", "delta", "echo", "foxtrot"),
    *("golf", "hotel", "india", "juliett", "kilo", "lima"),
)
CLASSES = {
    name: (list(COLOURS)[n // 3], SHAPES[n % 3], PATTERNS[(n + n // 3) % 3])
    for n, name in enumerate(_NAMES)
}
"""The names say nothing, so that no concept is refused for being one."""

_SIDE = 448  # drawn large, then halved to smooth the edges


def draw(colour: str, shape: str, pattern: str, random: Random) -> Image.Image:
    shade = tuple(min(255, max(0, value + random.randint(-20, 20))) for value in COLOURS[colour])
    fill = Image.new("RGB", (_SIDE, _SIDE), shade)
    pen, step = ImageDraw.Draw(fill), random.randint(30, 44)
    for y in range(0, _SIDE, step):
        if pattern == "striped":
            pen.line((0, y, _SIDE, y), "white", step // 3)
        for x in range(0, _SIDE * (pattern == "dotted"), step):
            pen.circle((x + y // step % 2 * step // 2, y), step // 5, "white")
    fill = fill.rotate(random.uniform(0, 180), fillcolor=shade)

    mask = Image.new("L", fill.size)
    centre = tuple(_SIDE / 2 + random.uniform(-25, 25) for _ in "xy")
    radius, turn = random.uniform(120, 150), random.uniform(-12, 12)
    if shape == "round":
        ImageDraw.Draw(mask).circle(centre, radius, 255)
    else:
        corners = 4 if shape == "square" else 3
        ImageDraw.Draw(mask).regular_polygon((centre, radius * math.sqrt(1.5)), corners, turn, 255)
    background = Image.new("RGB", fill.size, (random.randint(195, 235),) * 3)
    return Image.composite(fill, background, mask).reduce(2)


def draw_set(folder: Path, per_class: int = 16, seed: int = 0) -> None:
    """Write train and test folders, a quarter of the pictures being for the test."""
    random = Random(seed)
    with atomic(folder) as partial:
        for name, concepts in CLASSES.items():
            for number in range(per_class):
                path = (
                    partial / ("test" if number % 4 == 3 else "train") / name / f"{number:03d}.png"
                )
                path.parent.mkdir(parents=True, exist_ok=True)
                draw(*concepts, random).save(path)
