"""Maps of a data set's photos, from their cached features, in the form that the page draws."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from mcbm.discovery.saliency import heat
from mcbm.errors import McbmError
from mcbm.features.feature_set import FeatureSet
from mcbm.features.regions import RegionPool, Regions, visibility
from mcbm.maths import chunks
from mcbm.model.bottleneck import Bottleneck
from mcbm.model.layer import ConceptLayer
from mcbm.model.maps import lit, region_maps
from mcbm.store import records
from mcbm.store.cache import VectorCache

Wanted = Mapping[int, Sequence[int]]
"""For some rows of the data set, the concepts to map."""
Found = dict[int, dict[int, str]]
"""By row and concept."""

_DIGITS = np.frombuffer(b"0123456789abcdef", np.uint8)
_IN_SIGHT = 0.05
_AT_ONCE = 64  # photos
_BACKBONE = threading.Lock()  # Its hooks serve one batch at a time.


def as_text(light: Tensor | np.ndarray) -> str:
    """Write a map (H, W), from 0 to 1, as a hexadecimal digit a cell, with "/" between rows."""
    cells = light.float().numpy() if isinstance(light, Tensor) else light
    levels = (15 * np.fmax(cells, 0).clip(max=1)).round().astype(int)  # NaN becomes 0.
    return b"/".join(_DIGITS[levels]).decode()


class _PoolOfOnePhoto(RegionPool):
    """Projects a photo's cells once, and not again for its masks and for each of its maps."""

    def __init__(self, regions: Regions, cells: Tensor) -> None:
        super().__init__(regions)
        self._tokens = super().tokens(cells)

    def tokens(self, cells: Tensor) -> Tensor:
        return self._tokens


class Maps:
    """Computes the same maps as `Model.explain`, for photos that are cached or on disk."""

    def __init__(self, parts: Bottleneck, features: FeatureSet) -> None:
        self._parts, self._features = parts, features
        self._pool = RegionPool(parts.regions) if parts.regions else None
        probes = parts.layer.probes
        self._grounded = set(probes.concept.tolist()) if probes and self._pool else set()
        self._layer = lru_cache(64)(lambda concepts: ConceptLayer(parts.layer.take(list(concepts))))

    @cached_property
    def _directions(self) -> Tensor:
        assert self._parts.saliency is not None
        return self._parts.directions @ self._parts.saliency.lift

    @torch.inference_mode()
    def of_concepts(self, wanted: Wanted) -> Found:
        texts: Found = {row: {} for row in wanted}
        grounded = {row: [k for k in asked if k in self._grounded] for row, asked in wanted.items()}
        for row, cells in self._read("cells", [row for row, asked in grounded.items() if asked]):
            texts[row] |= self._in_regions(row, cells[None], grounded[row])
        if saliency := self._parts.saliency:
            others = {row: set(asked) - self._grounded for row, asked in wanted.items()}
            for row, maps in self._read("maps", [row for row, asked in others.items() if asked]):
                concepts = sorted(others[row])
                heats = heat(maps[None], saliency.centre, self._directions[concepts])
                texts[row] |= zip(concepts, map(as_text, heats.numpy()), strict=True)
        return texts

    @torch.inference_mode()
    def of_region(self, rows: Sequence[int], regions: list[int]) -> dict[int, str]:
        assert self._pool is not None
        return {
            row: as_text(self._pool.masks(cells[None])[0, regions].sum(0).view(cells.shape[:2]))
            for row, cells in self._read("cells", rows)
        }

    def stored(self, wanted: Wanted, run: Path) -> Found:
        """Like `of_concepts`, but kept in the run, so that an edit redoes only what it changed."""
        file, known = run / "stages" / "maps.safetensors", dict[str, str]()
        with suppress(records.DamagedError):
            known = records.load(file, dict[str, str])
        keys, ids = self._keys(), self._features.dataset.photos.ids
        names = {(row, k): ids[row] + keys[k] for row, asked in wanted.items() for k in asked}
        new = {
            row: [k for k in asked if names[row, k] not in known] for row, asked in wanted.items()
        }
        made = {
            names[row, k]: text
            for row, by_concept in self.of_concepts(new).items()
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
        parts, layer = self._parts, self._parts.layer
        shared = records.key(parts.regions, parts.saliency, self._features.ids.rest)
        probes = layer.probes and [tensor.numpy() for tensor in vars(layer.probes).values()]
        rows = [
            tensor.numpy()
            for tensor in (layer.weight, layer.bias, layer.bend)
            if tensor is not None
        ]

        def numbers(k: int) -> list[np.ndarray]:
            assert probes
            return [*(x[k : k + 1] for x in rows), *(x[probes[0] == k] for x in probes[1:])]

        return [
            records.key(shared, numbers(k), concept.region)
            if k in self._grounded
            else records.key(shared, parts.directions[k])
            for k, concept in enumerate(parts.concepts)
        ]

    def _in_regions(self, row: int, cells: Tensor, concepts: list[int]) -> dict[int, str]:
        """Return one photo's maps. An absent concept shows where it was looked for, if in sight."""
        assert self._parts.regions is not None
        pool = _PoolOfOnePhoto(self._parts.regions, cells)
        layer, masks = self._layer(tuple(concepts)), None
        values = layer(self._features.vectors[row, None])[0]
        maps = region_maps(layer, pool, cells)[0]
        for k, cell_map, value in zip(concepts, maps, values, strict=True):
            region = self._parts.concepts[k].region
            if region is not None and not (value > 0 and (cell_map > 0).any()):
                masks = pool.masks(cells)[0] if masks is None else masks
                cell_map.copy_(
                    masks[region].view_as(cell_map) * (visibility(masks[region]) > _IN_SIGHT)
                )
        return dict(zip(concepts, map(as_text, lit(maps).numpy()), strict=True))

    def _read(self, channel: str, rows: Sequence[int]) -> Iterator[tuple[int, Tensor]]:
        """Yield each row's cells or feature map. The backbone runs only for those not cached."""
        photos, ids = self._features.dataset.photos, self._features.ids
        names = dict(zip(rows, photos.take(rows).ids, strict=True))
        for part in chunks(len(rows), _AT_ONCE):
            left = list(rows[part])
            for encoder in dict.fromkeys((ids.rest, ids.first)):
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
