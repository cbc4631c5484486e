"""Running photos through a backbone once, into the cache."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import torch
from torch import Tensor
from torch.nn import functional

from mcbm import progress
from mcbm.backbones.backbone import Backbone, trial_batch
from mcbm.backbones.batches import ahead, batch_size, decode_batch, within_memory
from mcbm.backbones.graph import fastest
from mcbm.config import Compute
from mcbm.data.photos import Photos
from mcbm.data.scale import as_the_run_reads
from mcbm.features.cells import cell_features
from mcbm.features.regions import RegionPool, Regions
from mcbm.maths import CHUNK, chunks
from mcbm.runtime.errors import McbmError
from mcbm.store.cache import VectorCache, scratch
from mcbm.store.records import key

MAP_SIDE = 8
"""Feature maps are cached at no more than this many cells a side."""
_SHARD_BATCHES, _DRAWN_AT_ONCE = 16, 64
_ALL_CELLS_BELOW = 3 * 2**30  # bytes; beyond, only samples keep their cells
_ALL_MAPS_BELOW = 2**30  # bytes; beyond, only the maps that are looked at are computed

Encoded = dict[str, Tensor]


def encode_batch(
    backbone: Backbone, crops: Tensor, channels: Sequence[str], regions: Regions | None = None
) -> Encoded:
    """Return the channels in the form in which they are cached."""
    encode = partial(_encode_part, backbone, channels, regions)
    return within_memory(backbone, encode, crops, padded=True)


def _encode_part(
    backbone: Backbone, channels: Sequence[str], regions: Regions | None, crops: Tensor
) -> Encoded:
    encoded, steps = backbone.encode_crops(crops), backbone.spec.preprocess
    if regions or "cells" in channels:
        encoded["cells"] = cell_features(encoded, steps.normalise(crops.to(backbone.device)), steps)
    if regions:
        encoded[channel_of(regions)] = RegionPool(regions).to(backbone.device)(encoded["cells"])
    result = {name: encoded[name].float() for name in channels}
    if "maps" in result:
        maps = result["maps"].permute(0, 3, 1, 2).cpu()
        small = functional.adaptive_avg_pool2d(maps, _map_shape(encoded["maps"].shape[1:])[:2])
        result["maps"] = small.permute(0, 2, 3, 1).bfloat16()
    return {name: value.cpu() for name, value in result.items()}


def channel_of(regions: Regions) -> str:
    return f"regions-{key(regions)}"


def _map_shape(full: tuple[int, ...]) -> tuple[int, int, int]:
    height, width, depth = full
    step = math.ceil(max(height, width) / MAP_SIDE)
    return math.ceil(height / step), math.ceil(width / step), depth


@dataclass(frozen=True)
class FeatureIds:
    """Where in the cache a data set's features are, so that reading them needs no model."""

    encoder: str
    width: int
    regions: str | None = None
    """The channel of any region features, which follow the pooled ones in each row."""
    region_width: int = 0
    then: tuple[str, int] | None = None
    """Another encoder, and the row from which the features are that one's."""

    def read(self, photos: Photos) -> Tensor | None:
        """Return the features, unless some are no longer cached."""
        out = scratch(len(photos), self.width + self.region_width)
        sides = {"features": slice(self.width), self.regions: slice(self.width, None)}
        other, start = self.then or (self.encoder, len(photos))
        for encoder, rows in ((self.encoder, slice(start)), (other, slice(start, None))):
            for name, columns in sides.items():
                if name and VectorCache(encoder, name).read(photos.ids[rows], out[rows, columns]):
                    return None
        return out


class Extractor:
    """Runs a backbone over photos, and returns the cached results as memory-mapped tensors."""

    def __init__(
        self, backbone: Backbone, compute: Compute, name: str, annotator: bool = False
    ) -> None:
        """An `annotator` reads photos at their own bit depth, and "auto" lowers its precision."""
        self.backbone = backbone
        self.compute = compute
        self.name = name
        self._annotator = annotator
        self._along = [name for name in backbone.shapes if name != "maps"]
        """What every pass caches, so that asking for it later costs no second pass."""
        self._regions: Regions | None = None

    def keep_maps_if_small(self, photos: int) -> None:
        if "maps" in self.backbone.shapes:
            small = (
                photos * 2 * math.prod(_map_shape(self.backbone.shapes["maps"])) < _ALL_MAPS_BELOW
            )
            self._along += ["maps"] * small

    def keep_cells(self, photos: int = 0) -> bool:
        """Cache cells along with the features, unless this many photos' would be too large."""
        if "maps" in self.backbone.shapes and "cells" not in self._along:
            self._along += ["cells"] * (photos * 4 * math.prod(self._cell_shape) < _ALL_CELLS_BELOW)
        return "cells" in self._along

    def pool_along(self, regions: Regions) -> None:
        """Cache these regions' features along with the photos' own."""
        self._regions = regions

    @cached_property
    @torch.inference_mode()
    def _cell_shape(self) -> tuple[int, ...]:
        backbone, steps = self.backbone, self.backbone.spec.preprocess
        pixels = trial_batch(steps)[:1].to(backbone.device)
        return cell_features(backbone.encode(pixels, backbone.finer), pixels, steps).shape[1:]

    @cached_property
    def rounded(self) -> Backbone:
        """The backbone at the precision that is used."""
        exact = self.compute.precision == "auto" and not self._annotator
        return self.backbone if exact else self.backbone.at_precision(self.compute.precision)

    @cached_property
    def fast(self) -> Backbone:
        return fastest(self.rounded)

    def round_as(self, rounded: Backbone) -> None:
        self.rounded = rounded
        vars(self).pop("fast", None)

    def _cache(self, channel: str) -> VectorCache:
        return VectorCache(self.rounded.identity, channel)

    def expect(self, photos: Photos, along: int = 0) -> float:
        """Add the photos that are not cached to the time left, and return their seconds.

        If there are any, `along` further pictures are expected too.
        """
        count = self._cache("features").missing(photos.ids)
        count += along * bool(count)
        each = self.fast.seconds_a_photo() if count and not self.compute.ray else 0
        progress.expect(self._task, count, each)
        return count * each

    @property
    def _task(self) -> str:
        return f"Running {self.name}, {self.rounded.precision}"

    @property
    def ids(self) -> FeatureIds:
        return FeatureIds(self.rounded.identity, self.backbone.shapes["features"][0])

    def __call__(
        self, photos: Photos, channel: str | Regions = "features", out: Tensor | None = None
    ) -> Tensor:
        """Return one row per photo.

        The channel is "features", "outputs", "maps", "cells", or regions to pool features in.
        """
        if not self._annotator:
            spec = self.backbone.spec
            photos = as_the_run_reads(photos, spec.preprocess.bit_depth, spec.reading)
        out = self._empty(len(photos), channel) if out is None else out
        self._fill(photos, channel, out)
        return out

    def drawn(self, channel: str, ids: list[str], draw: Callable[[int], Tensor]) -> Tensor:
        """Return the features of crops that are no photos. `draw` makes each, by its number."""
        out, cache = torch.zeros(len(ids), self.ids.width), self._cache(channel)
        missing = cache.read(ids, out)
        shards = [missing[shard] for shard in chunks(len(missing), _DRAWN_AT_ONCE)]
        stacks = ahead(
            lambda rows: torch.stack(list(map(draw, rows))), shards, self.backbone.device
        )
        with progress.bar(self._task, len(missing)) as advance:
            for rows, crops in zip(shards, stacks, strict=True):
                out[rows] = encode_batch(self.fast, crops, ["features"])["features"]
                cache.add([ids[row] for row in rows], out[rows])
                advance(len(rows))
        return out

    def _empty(self, count: int, channel: str | Regions) -> Tensor:
        if isinstance(channel, Regions):
            return scratch(count, *channel.stored_shape)
        if channel == "maps":
            return scratch(count, *_map_shape(self.backbone.shapes["maps"]), dtype=torch.bfloat16)
        shape = self._cell_shape if channel == "cells" else self.backbone.shapes[channel]
        return scratch(count, *shape)

    def _pool_cached(
        self, photos: Photos, rows: list[int], regions: Regions, out: Tensor
    ) -> list[int]:
        """Pool the cells that are cached, and return the other rows."""
        pool, left = RegionPool(regions), []
        parts = list(chunks(len(rows), 256))
        shown = len(parts) * (len(rows) > CHUNK)
        for part in progress.track(parts, "Pooling cells in regions", shown):
            part_rows, cells = rows[part], torch.empty(len(rows[part]), *self._cell_shape)
            missing = self._cache("cells").read(photos.take(part_rows).ids, cells)
            left += [part_rows[i] for i in missing]
            if cached := sorted(set(range(len(part_rows))).difference(missing)):
                done = [part_rows[i] for i in cached]
                out[done] = torch.cat([pool(cells[i, None]) for i in cached])
                self._cache(channel_of(regions)).add(photos.take(done).ids, out[done])
        return left

    def _fill(self, photos: Photos, wanted: str | Regions, out: Tensor) -> None:
        regions = wanted if isinstance(wanted, Regions) else None
        channel = wanted if isinstance(wanted, str) else channel_of(wanted)
        rows = self._cache(channel).read(photos.ids, out)
        if regions and rows:
            rows = self._pool_cached(photos, rows, regions, out)
        if not rows:
            return
        # The wanted channel is written last: if it is there, so are the others.
        along = self._along if channel in ("features", "cells") else []
        if along and self._regions:
            regions, along = self._regions, [*along, channel_of(self._regions)]
        channels = [*(name for name in along if name != channel), channel]
        size = batch_size(self.backbone.device)
        batches = [photos.take(rows[part]) for part in chunks(len(rows), size)]
        results = self._encode(batches, channels, regions)
        with progress.bar(self._task, len(rows)) as advance:
            for shard in chunks(len(rows), size * _SHARD_BATCHES):
                parts = []
                for _ in chunks(len(rows[shard]), size):
                    parts.append(next(results))
                    advance(len(parts[-1][channel]))
                members = photos.take(rows[shard])
                for name in channels:
                    values = torch.cat([part[name] for part in parts])
                    if not values.isfinite().all():
                        raise McbmError(f"{self.name} gives NaN or infinity. Check its weights.")
                    self._cache(name).add(members.ids, values)
                out[rows[shard]] = values
        next(results, None)  # lets the workers end

    def _encode(
        self, batches: list[Photos], channels: list[str], regions: Regions | None
    ) -> Iterator[Encoded]:
        if self.compute.ray:
            from mcbm.features.ray_data import encode_on_ray

            encode = partial(_decode_and_encode, channels=channels, regions=regions)
            return encode_on_ray(self.compute.ray, self.rounded, batches, encode)
        backbone = self.fast
        decoded = ahead(partial(decode_batch, backbone), batches, backbone.device)
        return (encode_batch(backbone, crops, channels, regions) for crops in decoded)


def _decode_and_encode(
    backbone: Backbone, batch: Photos, channels: Sequence[str], regions: Regions | None
) -> Encoded:
    return encode_batch(backbone, decode_batch(backbone, batch), channels, regions)
