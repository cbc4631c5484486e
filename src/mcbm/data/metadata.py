"""Hugging Face's folders of photos, which have a metadata table beside them."""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import replace
from itertools import takewhile
from pathlib import Path

from mcbm import progress
from mcbm.config import Columns
from mcbm.data.columns import column_for
from mcbm.data.label_table import open_table, photos_of, read_label_table
from mcbm.data.listing import Example, Listing, split_named
from mcbm.data.tables import NoHeaderError
from mcbm.errors import some
from mcbm.runtime.errors import McbmError
from mcbm.runtime.images import find_images, is_clutter
from mcbm.runtime.names import fold

_NAMES = ("metadata.csv", "metadata.jsonl", "metadata.parquet")


def _files_in(root: Path) -> list[Path]:
    """Return the metadata tables in a folder or up to two below it, one a folder."""
    found = (
        file for depth in range(3) for name in _NAMES for file in root.glob("*/" * depth + name)
    )
    kept = [file for file in found if not any(map(is_clutter, file.relative_to(root).parts))]
    return sorted({file.parent: file for file in reversed(kept)}.values())


def read(root: Path, columns: Columns, by_folders: Callable[[Path], Listing]) -> Listing:
    """Take the classes from the tables, unless they have none or the folders say the same."""
    files, cells, labelled = _files_in(root), {}, []
    for file in files:
        try:
            table, image = open_table(file, columns)
        except McbmError as error:
            if not isinstance(error, NoHeaderError) and columns.label != "":
                raise McbmError(
                    f'{error} To go by the folders, pass --columns.label "".'
                ) from error
            progress.warn(f"The metadata is not used. {error}")
            continue
        for line, photo in photos_of(table, image, file.parent).items():
            cells[photo] = dict(zip(table.header, table.rows[line], strict=True))
        if column_for("label", table.header, columns, file):
            labelled += read_label_table(file, columns).examples
    folders = _folders_of(labelled, root) if columns.label is None else {}
    if not labelled or _folders_agree(folders, files[0]):
        return Listing(
            [replace(e, columns=cells.get(e.path, {})) for e in by_folders(root).examples]
        )
    if folders:
        progress.warn(
            f"The classes come from {files[0].name}, and not from the folders "
            f'{some(sorted({*folders.values()}))}. For those, pass --columns.label "".'
        )
    if left := [photo.name for photo in find_images(root) if photo not in cells]:
        progress.warn(
            f"{len(left)} photos are not in the metadata, and are left out: {some(left)}."
        )
    return Listing([replace(e, split=_split_of(e.path, root)) for e in labelled])


def _above(photo: Path, root: Path) -> tuple[str, ...]:
    return photo.parent.relative_to(root).parts if photo.is_relative_to(root) else ()


def _split_of(photo: Path, root: Path) -> str | None:
    return next(filter(None, map(split_named, _above(photo, root))), None)


def _folders_of(examples: list[Example], root: Path) -> dict[Example, str]:
    """Return the folder that could be each photo's class: the first that not all of them share."""
    parts = {e: [name for name in _above(e.path, root) if not split_named(name)] for e in examples}
    levels = zip(*parts.values(), strict=False)
    shared = len(list(takewhile(lambda names: len(set(names)) == 1, levels)))
    return {example: fold(names[shared]) for example, names in parts.items() if names[shared:]}


def _folders_agree(folders: dict[Example, str], file: Path) -> bool:
    """Say whether the folders are the table's classes. Stop if they nearly are."""
    pairs, within = folders.items(), defaultdict[str, Counter[str]](Counter)
    for example, folder in pairs:
        within[folder][fold(example.label)] += 1
    labels = {fold(example.label) for example, _ in pairs}
    named = bool(labels & within.keys())
    meant = {name: name if named else seen.most_common(1)[0][0] for name, seen in within.items()}
    others = [example for example, folder in pairs if fold(example.label) != meant[folder]]
    renamed = len(set(meant.values())) == len(within) == len(labels) and 5 * len(others) < len(
        pairs
    )
    if others and (named or renamed):
        raise McbmError(
            f"The folders and {file} disagree on the class of {len(others)} photos, such as "
            f"{others[0].path.name}. Which is right? For the table, name its column with "
            '--columns.label; for the folders, pass --columns.label "".'
        )
    return named or renamed
