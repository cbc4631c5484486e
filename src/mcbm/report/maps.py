"""Maps of a data set's photos, from their cached features, in the form that the page draws."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from mcbm.discovery.saliency import heat
from mcbm.features.feature_set import FeatureSet
from mcbm.features.regions import PooledCells
from mcbm.maths import chunks
from mcbm.model.bottleneck import Bottleneck
from mcbm.model.layer import ConceptLayer
from mcbm.model.maps import cell_maps, lit
from mcbm.runtime.errors import McbmError
from mcbm.store import records
from mcbm.store.cache import VectorCache

Wanted = Mapping[int, Sequence[int]]
"""For some rows of the data set, the concepts to map."""
Found = dict[int, dict[int, str]]
"""By row and concept."""

_DIGITS = np.frombuffer(b"0123456789abcdef", np.uint8)
_AT_ONCE = 64  # photos
_BACKBONE = threading.Lock()  # Its hooks serve one batch at a time.


def as_text(light: Tensor | np.ndarray) -> str:
    """Write a map (H, W), from 0 to 1, as a hexadecimal digit a cell, with "/" between rows."""
    cells = light.float().numpy() if isinstance(light, Tensor) else light
    levels = (15 * np.fmax(cells, 0).clip(max=1)).round().astype(int)  # NaN becomes 0.
    return b"/".join(_DIGITS[levels]).decode()


class Maps:
    """Computes the same maps as `Model.explain`, for photos that are cached or on disk."""

    def __init__(self, parts: Bottleneck, features: FeatureSet) -> None:
        self._parts, self._features = parts, features
        self._module = ConceptLayer(parts.layer)
        self._layer = lru_cache(64)(lambda concepts: ConceptLayer(parts.layer.take(list(concepts))))

    @torch.inference_mode()
    def shown(self, wanted: Wanted) -> Wanted:
        """Keep the concepts that have a map, and are present in the photo."""
        mapped = list(map(self._parts.has_map, self._parts.concepts))
        blocks = torch.tensor(list(wanted), dtype=torch.long).split(_AT_ONCE)
        values = torch.cat([self._parts.layer(self._features.vectors[rows]) for rows in blocks])
        present = zip(wanted.items(), (values > self._module.border).tolist(), strict=True)
        return {row: [k for k in asked if has[k] and mapped[k]] for (row, asked), has in present}

    def of_concepts(self, wanted: Wanted) -> Found:
        return self._computed(self.shown(wanted))

    @torch.inference_mode()
    def _computed(self, wanted: Wanted) -> Found:
        texts, estimates = {row: dict[int, str]() for row in wanted}, self._parts.estimates
        rows = [row for row, asked in wanted.items() if asked]
        for row, cells in self._read("maps" if estimates else "cells", rows):
            if estimates:
                maps = heat(cells[None], estimates.centre, estimates.directions[wanted[row]])
            else:
                pooled = PooledCells(self._features.pool, cells[None])
                maps = lit(cell_maps(self._layer(tuple(wanted[row])), pooled)[0])
            texts[row] |= zip(wanted[row], map(as_text, maps.numpy()), strict=True)
        return texts

    @torch.inference_mode()
    def of_region(self, rows: Sequence[int], regions: list[int]) -> dict[int, str]:
        return {
            row: as_text(self._features.pool.masks_of(cells[None])[0, regions].sum(0))
            for row, cells in self._read("cells", rows)
        }

    def stored(self, wanted: Wanted, run: Path) -> Found:
        """Like `of_concepts`, but kept in the run, so that an edit redoes only what it changed."""
        file, known = run / "stages" / "maps.safetensors", dict[str, str]()
        with suppress(records.DamagedError):
            known = records.load(file, dict[str, str])
        wanted, keys, ids = self.shown(wanted), self._keys(), self._features.dataset.photos.ids
        names = {(row, k): ids[row] + keys[k] for row, asked in wanted.items() for k in asked}
        new = {
            row: [k for k in asked if names[row, k] not in known] for row, asked in wanted.items()
        }
        made = {
            names[row, k]: text
            for row, by_concept in self._computed(new).items()
            for k, text in by_concept.items()
        }
        known |= made
        if made:
            records.save(file, {name: known[name] for name in names.values() if name in known})
        return {
            row: {k: known[names[row, k]] for k in asked if names[row, k] in known}
            for row, asked in wanted.items()
        }

    def _keys(self) -> list[str]:
        """Return, for each concept, a hash of all that its maps depend on."""
        parts, layer, encoder = self._parts, self._parts.layer, self._features.ids.encoder
        if parts.estimates:
            shared = records.key(parts.estimates.centre, encoder)
            return [records.key(shared, direction) for direction in parts.estimates.directions]
        shared, rows = records.key(parts.regions, encoder), [layer.bias, layer.bend]
        numbers = [[x[k : k + 1] for x in rows if x is not None] for k in range(len(layer.bias))]
        probes = [list[object]() for _ in numbers]
        for group in layer.probes:
            place = records.key(group.place)
            for k, *probe in zip(*group.rows, strict=True):
                probes[k] += [place, *probe]
        return [records.key(shared, *own) for own in zip(numbers, probes, strict=True)]

    def _read(self, channel: str, rows: Sequence[int]) -> Iterator[tuple[int, Tensor]]:
        """Yield each row's cells or feature map. The backbone runs only for those not cached."""
        photos, ids = self._features.dataset.photos, self._features.ids
        names = dict(zip(rows, photos.take(rows).ids, strict=True))
        for part in chunks(len(rows), _AT_ONCE):
            left = list(rows[part])
            for encoder in (ids.encoder, *(ids.then or ())[:1]):
                cached = VectorCache(encoder, channel).peek([names[row] for row in left])
                for row in left:
                    if names[row] in cached:
                        yield row, cached[names[row]].float()
                left = [row for row in left if names[row] not in cached]
            if left := [row for row in left if Path(photos.paths[row]).is_file()]:
                with suppress(McbmError):  # A photo has changed, or the backbone is the user's own.
                    with _BACKBONE:
                        made = self._features.extractor()(photos.take(left), channel)
                    yield from zip(left, made.float(), strict=True)
