"""Finding a run's photos again after they have moved."""

from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from mcbm import progress
from mcbm.data.photos import Photos
from mcbm.runtime.errors import McbmError
from mcbm.runtime.images import find_images
from mcbm.store.run import Folder
from mcbm.workflows.saved import open_log, publish, read_fitted, read_saved


def locate_photos(run: Folder, place: Path) -> None:
    """Note the new paths of the missing photos that are below `place`. Content decides."""
    if not place.is_dir():
        raise McbmError(f"{place} is not a folder on the machine that holds the run.")
    saved = read_saved(run)
    fitted = read_fitted(run, saved)
    photos = fitted.dataset.photos
    missing = {row: Path(path) for row, path in enumerate(photos.paths) if not Path(path).is_file()}
    if not missing:
        return
    names = {path.name for path in missing.values()}
    by_digest = _search(place, names, photos.take(missing))
    if not by_digest:
        raise McbmError(f"None of the {len(missing)} missing photos is in {place} or below it.")
    paths = list(photos.paths)
    for row, old in missing.items():
        if copies := by_digest.get(photos.digests[row]):
            paths[row] = str(next((p for p in copies if p.parts[-3:] == old.parts[-3:]), copies[0]))
    fitted = replace(fitted, dataset=replace(fitted.dataset, photos=replace(photos, paths=paths)))
    open_log(run).catch_up()
    publish(run, replace(saved, fitted=fitted.file_name), fitted, None)


def _search(place: Path, names: set[str], lost: Photos) -> dict[str, list[Path]]:
    """Return the files of these photos, by digest. Other names are read only if need be."""
    progress.say("Listing the photos.")
    files, by_digest = list(find_images(place)), defaultdict[str, list[Path]](list)
    digests = set(lost.digests)
    for same_name in (True, False):
        group = [file for file in files if (file.name in names) == same_name]
        if len(by_digest) < len(digests):
            for file in progress.track(group, "Comparing photos", len(group)):
                with suppress(OSError):
                    if digest := lost.find(file):
                        by_digest[digest].append(file)
    return by_digest
