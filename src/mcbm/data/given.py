"""Photos that came without a file. They are written to the cache, and a run takes a copy."""

import shutil
from dataclasses import replace
from pathlib import Path

from mcbm.data.dataset import Dataset
from mcbm.store.files import atomic, cache_folder

FOLDER = "given-photos"


def kept_in(run: Path, dataset: Dataset) -> Dataset:
    """Put the photos that exist only in the cache into the run."""
    cached, paths = cache_folder("unpacked"), list(dataset.photos.paths)
    for row, path in enumerate(map(Path, paths)):
        if path.parent.parent == cached and path.exists():
            inner = path.name if path.parent.name == "memory" else path.relative_to(cached)
            paths[row] = str(copy := run.absolute() / FOLDER / inner)
            if not copy.exists():
                with atomic(copy) as partial:
                    shutil.copyfile(path, partial)
    return _at(paths, dataset)


def found_in(run: Path, dataset: Dataset) -> Dataset:
    """Follow those photos to where the run is now."""
    folder = run.absolute() / FOLDER
    if not folder.exists():
        return dataset
    ends = (path.replace("\\", "/").rpartition(f"/{FOLDER}/") for path in dataset.photos.paths)
    pairs = zip(ends, dataset.photos.paths, strict=True)
    return _at([str(folder / end) if kept else path for (_, kept, end), path in pairs], dataset)


def _at(paths: list[str], dataset: Dataset) -> Dataset:
    return replace(dataset, photos=replace(dataset.photos, paths=paths))
