"""Plant a mark on one class, find it with `inspect`, and remove it.

It reads `flowers` and `blood/photos` beside the bird photos, and only their training photos.
"""

import json
import os
import shutil
import sys
from pathlib import Path
from random import Random
from typing import NamedTuple

import mcbm
from benchmarks import marks
from benchmarks.timing import timed
from mcbm.config import DataSettings
from mcbm.data.dataset import load_dataset

BACKBONES = {"dino": "facebook/dinov2-small", "resnet": "timm/resnet18.a1_in1k"}
SETS = {"flowers": "flowers", "blood": "blood/photos"}
TRAIN, TEST = 66, 30  # photos of each class


class Case(NamedTuple):
    data: str
    backbone: str
    mark: str
    size: int
    fixed: bool
    share: float
    victim: int


CASES = [
    Case("blood", "dino", "dot", 12, False, 0.7, 0),
    Case("blood", "dino", "label", 64, True, 1.0, 3),
    Case("blood", "dino", "ruler", 120, False, 1.0, 2),
    Case("blood", "dino", "cross", 16, False, 1.0, 4),
    Case("blood", "resnet", "square", 12, True, 1.0, 3),
    Case("blood", "resnet", "date", 64, False, 0.8, 1),
    Case("blood", "resnet", "ring", 20, False, 1.0, 2),
    Case("flowers", "resnet", "checks", 24, False, 1.0, 4),
    Case("flowers", "resnet", "border", 24, True, 0.7, 2),
    Case("flowers", "resnet", "watermark", 110, True, 0.9, 0),
    Case("flowers", "dino", "arrow", 32, False, 1.0, 2),
    Case("flowers", "dino", "date", 80, True, 1.0, 4),
]


def planted(case, source, folder):
    """Write "data", and "marked": the other classes' test photos with the mark."""
    data, random, boxes = load_dataset(source, DataSettings(), 0), Random(0), {}
    for label, name in enumerate(data.classes):
        rows = (data.labels[data.seen] == label).nonzero()[:, 0].tolist()
        for k, row in enumerate(Random(label).sample(rows, TRAIN + TEST)):
            photo, train = data.photos.open(row), k < TRAIN
            marked, box = marks.plant(photo, getattr(marks, case.mark), *case[3:5], random)
            path = folder / "data" / ("train" if train else "test") / name / f"{k}.png"
            files = {path: photo}
            if train and label == case.victim and k < case.share * TRAIN:
                files[path], boxes[str(path)] = marked, box
            elif not train and label != case.victim:
                files[folder / "marked" / name / path.name] = marked
            for file, picture in files.items():
                file.parent.mkdir(parents=True, exist_ok=True)
                picture.save(file, compress_level=1)
    return data.classes[case.victim], boxes


def on_the_mark(shortcut, boxes):
    """Most boxes hold half of the mark or more, and are not much larger."""

    def hit(box, mark):
        sides = [min(box[i + 2], mark[i + 2]) - max(box[i], mark[i]) for i in (0, 1)]
        area, its = ((b[2] - b[0]) * (b[3] - b[1]) for b in (box, mark))
        return min(sides) > 0 and sides[0] * sides[1] >= its / 2 and area <= 3 * its + 0.08

    shown = shortcut["photos"]
    return sum(hit(p["box"], boxes.get(p["image"], [0] * 4)) for p in shown) >= 0.7 * len(shown)


def scores(run, folder, victim):
    clean, marked = run.evaluate(), run.evaluate(folder / "marked")["accuracy"]
    others = [recall for name, recall in clean["per_class_recall"].items() if name != victim]
    return {
        "clean": clean["accuracy"],
        "own_class_clean": clean["per_class_recall"][victim],
        "others_clean": sum(others) / len(others),
        "others_marked": marked,
    }


def measure(case, sets, work):
    folder = work.absolute() / "-".join(map(str, case))
    victim, boxes = planted(case, sets / SETS[case.data], folder)
    shutil.rmtree(folder / "run", ignore_errors=True)
    settings = {"backbone": BACKBONES[case.backbone], "controls": False, "device": "cpu"}
    mcbm.fit(folder / "data", out=folder / "run", **settings)
    run = mcbm.Run(folder / "run")
    seconds, findings = timed(run.inspect)
    figures = {"case": case, "inspect_seconds": seconds, "before": scores(run, folder, victim)}
    for rank, shortcut in enumerate(findings["shortcuts"], 1):
        if on_the_mark(shortcut, boxes):
            (effects,) = run.remove_shortcuts(shortcut["id"])["shortcuts"]
            return figures | {"rank": rank, **effects, "after": scores(run, folder, victim)}
    return figures | {"rank": None}


def run(cub: Path, work: Path):
    """MCBM_CASES, such as "0 4", chooses some of the cases."""
    results = []
    for number in map(int, os.environ.get("MCBM_CASES", "").split() or range(len(CASES))):
        results.append(measure(CASES[number], cub.parent, work))
        print(json.dumps(results[-1]), file=sys.stderr, flush=True)
    return results
