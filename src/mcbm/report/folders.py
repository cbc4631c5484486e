"""What a report says of folders. It is passed on, so it names files, but not where they lie."""

import os
import re
from pathlib import Path
from typing import Any

from mcbm.data import given
from mcbm.data.dataset import Dataset
from mcbm.store.files import cache_folder

_FILES = ("images", "test", "weights", "classes", "vocabulary", "sae_data")
_PLAIN_FOLDERS = {"train", "training", "images", "image", "imgs", "photos", "data"}


def _common_folder(dataset: Dataset) -> Path:
    first, last = (Path(end(dataset.photos.paths)) for end in (min, max))
    return next((parent for parent in first.parents if last.is_relative_to(parent)), Path())


def dataset_name(dataset: Dataset) -> str | None:
    """Return the name of the folder that holds the photos, unless mcbm unpacked them itself."""
    folder = _common_folder(dataset)
    if given.FOLDER in folder.parts[-2:] or folder.is_relative_to(cache_folder().absolute()):
        return None
    plain = folder.name.lower() in _PLAIN_FOLDERS and folder.parent != Path.home()
    return None if folder == Path.home() else (folder.parent if plain else folder).name or None


def folders_of(settings: dict[str, Any], dataset: Dataset) -> list[str]:
    """Return those around the photos and the files that the settings name, the longest first."""
    given = settings | settings["baseline"]
    texts = (
        re.sub(r"^[a-z]{2,}:", "", value) for value in given.values() if isinstance(value, str)
    )
    paths = [Path(text) for text in texts if re.match(r"~|\.|/[^/]|\w:", text)]
    paths += [Path(given[name]) for name in _FILES if given.get(name)]
    paths += [_common_folder(dataset), Path.home() / "file"]
    forms = (form for path in paths for form in (path, path.expanduser().absolute()))
    parents = {parent for form in forms for parent in form.parents if parent != parent.parent}
    return sorted((f"{parent}{os.sep}" for parent in parents), key=len, reverse=True)


def without_folders(value: Any, folders: list[str]) -> Any:
    if isinstance(value, dict):
        return {name: without_folders(inner, folders) for name, inner in value.items()}
    if isinstance(value, list):
        return [without_folders(inner, folders) for inner in value]
    known = "|".join(map(re.escape, folders))
    return re.sub(rf"(?<![\w/])(?:{known})", "", value) if isinstance(value, str) else value
