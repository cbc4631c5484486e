"""How often the top reason lies on the object: birds, drawn defects, and drawn marks in clutter."""

import csv
from collections import defaultdict

import numpy as np
from PIL import Image, ImageDraw, ImageFilter
from scipy import ndimage

import mcbm
from benchmarks.birds import grounded_run
from benchmarks.shortcuts import BACKBONES
from tests.support import clutter

SIDE, MARGIN, BIRDS = 224, 4, 300
COUNTS = {"train": 40, "test": 30}
HEADER = ["image", "xmin", "ymin", "xmax", "ymax"]


def scratch(pen, centre, random):
    along = random.normal(size=2)
    along *= random.uniform(20, 32) / np.linalg.norm(along)
    pen.line([*(centre - along), *(centre + along)], 255, width=2)


def crack(pen, centre, random):
    for _ in range(3):
        steps = random.normal(size=(6, 2)) * 4 + random.normal(size=2) * 3
        pen.line([*centre, *(centre + steps.cumsum(0)).flat], 255, width=1)


def pits(pen, centre, random):
    for spot in centre + random.normal(size=(14, 2)) * 9:
        pen.circle(tuple(spot), random.uniform(1, 2.5), 255)


def stain(pen, centre, random):
    for spot in centre + random.normal(size=(6, 2)) * 6:
        pen.circle(tuple(spot), random.uniform(5, 11), 150)


DEFECTS = {scratch: 70, crack: -80, pits: -70, stain: -70}  # and the change of brightness


def draw_defects(folder):
    """Return the table of boxes."""
    random, rows = np.random.default_rng(0), [HEADER]
    for split, count in COUNTS.items():
        for defect, change in DEFECTS.items():
            (class_folder := folder / split / defect.__name__).mkdir(parents=True, exist_ok=True)
            for number in range(count):
                mask = Image.new("L", (SIDE, SIDE))
                defect(ImageDraw.Draw(mask), random.uniform(45, SIDE - 45, 2), random)
                box = np.add(mask.getbbox(), (-MARGIN, -MARGIN, MARGIN, MARGIN))
                grain, clouds = (
                    ndimage.gaussian_filter(random.normal(size=(SIDE, SIDE)), blur)
                    for blur in ((0.6, 3), 20)
                )
                surface = random.uniform(100, 160) + 50 * grain + 600 * clouds
                surface += change / 255 * np.asarray(mask.filter(ImageFilter.GaussianBlur(0.6)))
                Image.fromarray(surface.clip(0, 255).astype("uint8")).save(
                    class_folder / f"{number}.png"
                )
                rows.append([class_folder / f"{number}.png", *box])
    return written(folder / "boxes.csv", rows)


def bird_boxes(cub, file):
    """Each box is the least that holds the parts which CUB's crowd workers marked."""
    parts = defaultdict(list)
    with (cub / "part_locations.csv").open() as table:
        for row in csv.DictReader(table):
            parts[row["image"]].append((float(row["x"]), float(row["y"])))
    photos = sorted(parts)[:: len(parts) // (2 * BIRDS)]  # About half are test photos.
    corners = ([*np.min(parts[photo], 0), *np.max(parts[photo], 0)] for photo in photos)
    return written(
        file, [HEADER, *([a, *np.clip(b, 0, 1)] for a, b in zip(photos, corners, strict=True))]
    )


def written(file, rows):
    with file.open("w", newline="") as table:
        csv.writer(table).writerows(rows)
    return file


def rates(out, boxes):
    figures = mcbm.Run(out, device="cpu").evaluate(boxes=boxes)["boxes"]
    return {name: figure for name, figure in figures.items() if not name.startswith("by_")}


def run(cub, work):
    figures = {"birds": rates(grounded_run(cub, work), bird_boxes(cub, work / "bird-boxes.csv"))}
    boxes = draw_defects(work / "defects")
    for short, backbone in BACKBONES.items():
        out = work / f"defects-{short}"
        mcbm.fit(work / "defects", out=out, backbone=backbone, controls=False, device="cpu")
        figures[f"defects, {short}"] = rates(out, boxes)
        photos, out = clutter.draw_set(work / "clutter"), work / f"clutter-{short}"
        model = mcbm.fit(photos, out=out, backbone=backbone, controls=False, device="cpu")
        figures[f"clutter, {short}"] = {"reason": clutter.on_the_mark(model, photos)}
    return figures
