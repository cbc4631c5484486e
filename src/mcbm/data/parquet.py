"""Hugging Face image sets: parquet files with the photos inside.

The photos are unpacked to the cache once, because grids and reports need them one at a time.
"""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from mcbm import progress
from mcbm.config import Columns
from mcbm.data.listing import Listing, choose_splits, split_within
from mcbm.data.rows import (
    LABEL_KEYS,
    Part,
    Row,
    key_for,
    labelled_on_the_hub,
    listing_of,
    suffix_of,
)
from mcbm.errors import some
from mcbm.runtime.errors import McbmError, brief
from mcbm.runtime.images import is_clutter
from mcbm.store.files import cache_folder, cache_photo, stamp
from mcbm.store.records import key


def download(name: str) -> Path:
    """Fetch "owner/name", or only its folder "owner/name/config"."""
    from huggingface_hub import snapshot_download

    repository, folder = "/".join(name.split("/")[:2]), "/".join(name.split("/")[2:])
    wanted = f"{folder}/*.parquet" if folder else "*.parquet"
    try:
        snapshot = snapshot_download(repository, repo_type="dataset", allow_patterns=wanted)
        return Path(snapshot, folder)
    except Exception as error:  # The client raises its own, its transport's and the system's.
        raise McbmError(
            f"The data set {name} does not exist here, and could not be downloaded from the "
            f"Hugging Face hub ({brief(error)}). Check the path or the id."
        ) from error


@contextmanager
def _reading(file: Path) -> Iterator[None]:
    try:
        yield
    except pa.ArrowException as error:
        raise McbmError(f"{file} cannot be read as parquet: {brief(error)}") from error


def _image_column(schema: pa.Schema) -> str | None:
    holds_bytes = (f for f in schema if pa.types.is_struct(f.type) and "bytes" in f.type.names)
    return next((field.name for field in holds_bytes), None)


def image_files(path: Path) -> list[Path]:
    """Return the parquet files at or just below `path` that hold photos."""
    nearby = [path] if path.is_file() else [*path.glob("*.parquet"), *path.glob("*/*.parquet")]
    nearby = nearby or [*path.glob("data/*/*.parquet"), *path.glob("default/*/*.parquet")]
    if not nearby and any(path.glob("*/train/*.parquet")):
        nearby = list(path.glob("*/*/*.parquet"))
    files = []
    for file in sorted(nearby):
        if file.suffix == ".parquet" and not is_clutter(file.name):
            with _reading(file):
                files += [file] if _image_column(pq.read_schema(file)) else []
    return files


def _place(file: Path, root: Path) -> tuple[str, str]:
    """Return the config and the split that the hub's ways of naming files give to this one."""
    folders = list(file.relative_to(root).parts[:-1])
    name = re.sub(r"-\d+-of-\d+.*", "", file.stem)
    sharded = name != file.stem and name != "data"
    if folders and (split_within(folders[-1]) or not (sharded or split_within(name))):
        name = folders.pop()
    return "/".join(folders), name if file != root else ""


def _splits(files: list[Path], root: Path) -> dict[Path, str | None]:
    """Return the files to read, which are those of one config, with the split of each."""
    places = {file: _place(file, root) for file in files}
    configs = sorted({config for config, name in places.values() if split_within(name)})
    if len(configs) > 1:
        usual = [config for config in configs if config in ("", "data", "default")]
        if len(usual) != 1:
            raise McbmError(
                f"{root} has several configs: {some(configs, 10)}. Add one to its path or id, as "
                f"in DATA/{configs[-1]}."
            )
        progress.warn(f"Only the default config of {root} is read, of {some(configs, 10)}.")
        places = {file: place for file, place in places.items() if place[0] == usual[0]}
    chosen = choose_splits((name for _, name in places.values()), root)
    return {file: chosen[name] for file, (_, name) in places.items() if name in chosen}


def read(files: list[Path], root: Path, columns: Columns) -> Listing:
    splits = _splits(files, root)
    tracked = progress.track(splits.items(), "Unpacking parquet files", len(splits))
    return listing_of(_part(file, split, columns) for file, split in tracked)


def _part(file: Path, split: str | None, columns: Columns) -> Part:
    folder, rows = cache_folder("unpacked", key(*stamp(file))), []
    with _reading(file):
        table = pq.ParquetFile(file)
        schema = table.schema_arrow
        metadata = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
        features = metadata.get("info", {}).get("features", {})
        named = {column: f["names"] for column, f in features.items() if "names" in f}
        image = key_for("image", schema.names, columns.image or _image_column(schema), [])
        label = key_for("label", schema.names, columns.label, [*LABEL_KEYS, *named])
        batches = table.iter_batches(batch_size=256)
        for number, row in enumerate(row for batch in batches for row in batch.to_pylist()):
            if labelled_on_the_hub(row[label]) is not None:
                stored = row.pop(image)
                photo = folder / f"{file.stem}-{number:07d}{suffix_of(stored)}"
                if stored["bytes"] is None:
                    photo = file.parent / (stored.get("path") or "")
                else:
                    cache_photo(photo, stored["bytes"])
                rows.append(Row(photo, row[label], row))
    return Part(split, rows, named.get(label, []))
