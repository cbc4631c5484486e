"""Near copies: how many planted ones join their original, and how many different photos join."""

import tempfile
from collections import Counter
from pathlib import Path

import torch
from PIL import Image

from mcbm.data.duplicates import near_copy_sets
from mcbm.data.photos import Photos

EACH = 20


def box(photo, *fractions):
    return [f * side for f, side in zip(fractions, photo.size * 2, strict=True)]


COPIES = {
    "saved again": lambda p: p,
    "half the size": lambda p: p.resize((p.width // 2, p.height // 2)),
    "cropped by 3% a side": lambda p: p.crop(box(p, 0.03, 0.03, 0.97, 0.97)),
    "cropped by 8% at a corner": lambda p: p.crop(box(p, 0.08, 0, 1, 0.92)),
    "shifted by 3%": lambda p: p.crop(box(p, 0.03, 0, 1.03, 1)),
    "mirrored": lambda p: p.transpose(Image.Transpose.FLIP_LEFT_RIGHT),
    "turned": lambda p: p.transpose(Image.Transpose.ROTATE_90),
}


def joined_in(folder):
    """`folder` has a folder for each class. Every copy is saved as a JPEG of quality 70."""
    paths = sorted(Path(folder).rglob("*.jpg"))
    classes = sorted({path.parent.name for path in paths})
    labels = torch.tensor([classes.index(path.parent.name) for path in paths])
    alone = next(near_copy_sets(Photos.of(paths), labels))
    rows = torch.randperm(len(paths), generator=torch.Generator().manual_seed(0))
    rows = rows[: EACH * len(COPIES)]
    with tempfile.TemporaryDirectory() as spare:
        copies = [Path(spare, f"{k}.jpg") for k in range(len(rows))]
        for k, (row, path) in enumerate(zip(rows, copies, strict=True)):
            [*COPIES.values()][k // EACH](Image.open(paths[row])).save(path, quality=70)
        sets = next(near_copy_sets(Photos.of(paths + copies), torch.cat([labels, labels[rows]])))
    joined = (sets[len(paths) :] == sets[rows]).reshape(-1, EACH).mean(1)
    different = sum(n for n in Counter(alone).values() if n > 1) / len(paths)
    return {"different photos joined": different} | dict(zip(COPIES, joined.tolist(), strict=True))


def run(cub, work):
    sets = "solar/photos", "blood/photos/train", "flowers"
    return {name: joined_in(cub.parent / name) for name in sets}
