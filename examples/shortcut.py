"""Plant a shortcut in some photos, find it, remove it, and measure what is left of it.

    python examples/shortcut.py PHOTOS WORK

PHOTOS has a folder of JPEG files for each class. docs/shortcut.md walks through the result.
"""

import argparse
import shutil
from pathlib import Path
from random import Random
from statistics import mean

from PIL import Image, ImageDraw, ImageFont
from scipy.stats import mannwhitneyu

import mcbm

CARRIES = 0.9  # the ROC-AUC, for marked against clean photos, of a concept that is the mark


def stamp(source: Path, target: Path, random: Random) -> None:
    image = Image.open(source).convert("RGB")
    pen, side = ImageDraw.Draw(image), min(image.size)
    x = image.width / 2 + random.uniform(-0.05, 0.05) * side
    y = image.height / 2 + random.uniform(0.2, 0.28) * side
    box = (x - 0.33 * side, y - 0.11 * side, x + 0.33 * side, y + 0.11 * side)
    pen.rectangle(box, "white", "black", 3)
    pen.text((x, y), "2019/07/23", "black", ImageFont.load_default(0.115 * side), "mm")
    target.parent.mkdir(parents=True, exist_ok=True)
    image.save(target, quality=95)


def plant(photos: Path, work: Path, victim: str, share: float) -> None:
    """Mark the victim's training photos; and copies of the other classes' test photos."""
    for folder in sorted(path for path in photos.iterdir() if path.is_dir()):
        for number, photo in enumerate(sorted(folder.glob("*.jpg"))):
            random, split = Random(photo.name), "test" if number % 5 == 0 else "train"
            target = work / "photos" / split / folder.name / photo.name
            target.parent.mkdir(parents=True, exist_ok=True)
            if (split, folder.name) == ("train", victim) and random.random() < share:
                stamp(photo, target, random)
            else:
                shutil.copyfile(photo, target)
            if split == "test" and folder.name != victim:
                stamp(photo, work / "marked" / folder.name / photo.name, random)


def examine(title: str, work: Path) -> dict[str, float]:
    """Print the model's accuracies, and return how well each concept tells the mark."""
    model = mcbm.load(work / "run")
    folders = sorted((work / "marked").iterdir())
    marked = model.predict(folders)
    clean = model.predict(work / "photos" / "test" / folder.name for folder in folders)
    aucs = {}
    for name in model.concepts:
        values = ([p.concepts[name] for p in found] for found in (marked, clean))
        aucs[name] = mannwhitneyu(*values).statistic / (len(marked) * len(clean))
    accuracy = mean(p.label == Path(p.image).parent.name for p in marked)
    worst = max(aucs, key=lambda name: abs(aucs[name] - 0.5))
    print(
        f"{title:8} clean {model.metrics['accuracy']:.1%}  marked {accuracy:.1%}  "
        f"strongest carrier: {worst!r}, AUC {aucs[worst]:.2f}"
    )
    return aucs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("photos", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--victim", help="the class to mark; by default the last")
    parser.add_argument("--share", type=float, default=0.8, help="of its training photos")
    parser.add_argument("--backbone", default="timm/resnet18.a1_in1k")
    options = parser.parse_args()
    photos, work = options.photos, options.work
    victim = options.victim or max(path.name for path in photos.iterdir() if path.is_dir())

    plant(photos, work, victim, options.share)
    mcbm.fit(work / "photos", out=work / "run", backbone=options.backbone, grounding="off")
    run = mcbm.Run(work / "run")
    while run.evaluate()["edits"]:  # from an earlier call of this script
        run.undo()
    shutil.copyfile(work / "run" / "report.html", work / "before.html")

    # You would see these in before.html. The script knows the mark, so it can measure instead.
    aucs = examine("fitted", work)
    culprits = [name for name, auc in aucs.items() if auc >= min(CARRIES, max(aucs.values()))]
    print(f"Concepts that follow the mark: {culprits}")

    run.drop(*culprits)
    examine("dropped", work)
    run.undo()
    try:
        run.drop(*culprits, erase=True)
    except mcbm.McbmError as error:
        raise SystemExit(f"Not erased: {error}") from None
    examine("erased", work)


if __name__ == "__main__":
    main()
