"""Photos that came without a file. They are written to the cache, and a run takes a copy."""

import shutil
from dataclasses import replace
from pathlib import Path

from mcbm.data.dataset import Dataset
from mcbm.store.files import atomic, cache_folder

FOLDER = "given-photos"


def kept_in(run: Path, dataset: Dataset) -> Dataset:
    """Put the photos that exist only in the cache into the run."""
    cached, paths = cache_folder("unpacked", "memory"), list(dataset.photos.paths)
    for row, path in enumerate(map(Path, paths)):
        if path.parent == cached and path.exists():
            paths[row] = str(copy := run.absolute() / FOLDER / path.name)
            if not copy.exists():
                with atomic(copy) as partial:
                    shutil.copyfile(path, partial)
    return _at(paths, dataset)


def found_in(run: Path, dataset: Dataset) -> Dataset:
    """Follow those photos to where the run is now."""
    folder = run.absolute() / FOLDER
    if not folder.exists():
        return dataset
    paths = map(Path, dataset.photos.paths)
    return _at([str(folder / p.name if p.parent.name == FOLDER else p) for p in paths], dataset)


def _at(paths: list[str], dataset: Dataset) -> Dataset:
    return replace(dataset, photos=replace(dataset.photos, paths=paths))
