"""ImageNet with its validation photos in one flat folder, as ILSVRC and Kaggle ship it."""

from pathlib import Path

from mcbm.data.listing import Example, Listing
from mcbm.data.tables import read_table
from mcbm.data.text import read_lines
from mcbm.runtime.errors import McbmError
from mcbm.runtime.images import find_images, subfolders


def read(root: Path) -> Listing | None:
    """Return None unless `root` has that layout. Classes are WordNet ids."""
    kaggle = root / "ILSVRC" / "Data" / "CLS-LOC"
    photos = kaggle if kaggle.is_dir() else root
    if not (photos / "train").is_dir():
        return None
    if photos != kaggle and not any((photos / "val").glob("ILSVRC2012_val_*")):
        return None
    examples = [
        Example(photo, folder.name, "train")
        for folder in subfolders(photos / "train")
        for photo in find_images(folder)
    ]
    labels = _validation_labels(root)
    for photo in find_images(photos / "val"):
        if photo.stem not in labels:
            raise McbmError(
                f"{photo} has no label. Put Kaggle's LOC_val_solution.csv or the unpacked "
                f"ILSVRC2012 devkit in {root}."
            )
        examples.append(Example(photo, labels[photo.stem], "val"))
    return Listing(examples)


def _validation_labels(root: Path) -> dict[str, str]:
    if (solution := root / "LOC_val_solution.csv").exists():
        table = read_table(solution)
        image, boxes = table.require("ImageId"), table.require("PredictionString")
        return {row[image]: row[boxes].partition(" ")[0] for row in table.rows.values()}
    for truth in root.glob("*/data/ILSVRC2012_validation_ground_truth.txt"):
        from scipy.io import loadmat

        synsets = loadmat(truth.with_name("meta.mat"), squeeze_me=True)["synsets"]
        wordnet = {str(int(synset[0])): str(synset[1]) for synset in synsets}
        return {
            f"ILSVRC2012_val_{number:08d}": wordnet[label]
            for number, label in enumerate(read_lines(truth), start=1)
        }
    return {}
