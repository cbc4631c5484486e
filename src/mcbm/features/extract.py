"""Running photos through a backbone once, into the cache."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import torch
from torch import Tensor
from torch.nn import functional

from mcbm import progress
from mcbm.backbones.backbone import Backbone
from mcbm.backbones.batches import ahead, batch_size, decode_batch
from mcbm.config import Compute
from mcbm.data.photos import Photos
from mcbm.errors import McbmError
from mcbm.maths import chunks
from mcbm.store.cache import VectorCache, scratch

MAP_SIDE = 8
"""Feature maps are cached at no more than this many cells a side."""
_SHARD_BATCHES = 16
_ALL_MAPS_BELOW = 2**30  # bytes; beyond, only the maps that are looked at are computed

Encoded = dict[str, Tensor]


def encode_batch(backbone: Backbone, crops: Tensor, channels: Sequence[str]) -> Encoded:
    """Return the channels in the form in which they are cached."""
    encoded = backbone.encode_crops(crops)
    result = {name: encoded[name].float() for name in channels}
    if "maps" in result:
        maps = result["maps"].permute(0, 3, 1, 2).cpu()
        height, width, _ = _map_shape(backbone)
        small = functional.adaptive_avg_pool2d(maps, (height, width))
        result["maps"] = small.permute(0, 2, 3, 1).bfloat16()
    return {name: value.cpu() for name, value in result.items()}


def _map_shape(backbone: Backbone) -> tuple[int, ...]:
    height, width, depth = backbone.shapes["maps"]
    step = math.ceil(max(height, width) / MAP_SIDE)
    return math.ceil(height / step), math.ceil(width / step), depth


@dataclass(frozen=True)
class FeatureIds:
    """Where in the cache a data set's features are, so that reading them needs no model."""

    first: str
    rest: str
    border: int
    width: int

    def read(self, photos: Photos) -> Tensor | None:
        """Return the features, unless some are no longer cached."""
        out = scratch(len(photos), self.width)
        for encoder, rows in (
            (self.first, slice(self.border)),
            (self.rest, slice(self.border, None)),
        ):
            if VectorCache(encoder, "features").read(photos.digests[rows], out[rows]):
                return None
        return out


class Extractor:
    """Gives a backbone's view of any photos as memory-mapped tensors."""

    def __init__(self, backbone: Backbone, compute: Compute, name: str) -> None:
        self.backbone = backbone
        self.compute = compute
        self.name = name
        self.with_maps = False

    def keep_maps_if_small(self, photos: int) -> None:
        """Cache feature maps along with the features, so that saliency costs no second pass."""
        if "maps" in self.backbone.shapes:
            self.with_maps = photos * 2 * math.prod(_map_shape(self.backbone)) < _ALL_MAPS_BELOW

    @cached_property
    def fast(self) -> Backbone:
        return self.backbone.at_precision(self.compute.precision)

    def ids(self, photos: Photos, exact_from: int | None) -> FeatureIds:
        border = (
            len(photos) if exact_from is None or self.compute.precision != "auto" else exact_from
        )
        (width,) = self.backbone.shapes["features"]
        return FeatureIds(self.fast.identity, self.backbone.identity, border, width)

    def __call__(
        self, photos: Photos, channel: str = "features", exact_from: int | None = None
    ) -> Tensor:
        """Return one row per photo. Rows from `exact_from` on are computed as `predict` would."""
        maps = channel == "maps"
        shape = _map_shape(self.backbone) if maps else self.backbone.shapes[channel]
        out = scratch(len(photos), *shape, dtype=torch.bfloat16 if maps else torch.float32)
        border = self.ids(photos, exact_from).border
        if border:
            self._fill(self.fast, photos.take(range(border)), channel, out[:border])
        if border < len(photos):
            rest = photos.take(range(border, len(photos)))
            self._fill(self.backbone, rest, channel, out[border:])
        return out

    def _fill(self, backbone: Backbone, photos: Photos, channel: str, out: Tensor) -> None:
        rows = VectorCache(backbone.identity, channel).read(photos.digests, out)
        if not rows:
            return
        others = [c for c in self.backbone.shapes if c != "maps" or self.with_maps]
        # The wanted channel is written last: if it is there, so are the others.
        channels = [*(c for c in others if c != channel and channel == "features"), channel]
        size = batch_size(backbone.device)
        batches = [photos.take(rows[part]) for part in chunks(len(rows), size)]
        results = self._encode(backbone, batches, channels)
        with progress.bar(f"Running {self.name}", len(rows)) as advance:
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
                    VectorCache(backbone.identity, name).add(members.digests, values)
                out[rows[shard]] = values
        next(results, None)  # lets the workers end

    def _encode(
        self, backbone: Backbone, batches: list[Photos], channels: list[str]
    ) -> Iterator[Encoded]:
        if self.compute.ray:
            from mcbm.features.ray_data import encode_on_ray

            encode = partial(_decode_and_encode, channels=channels)
            return encode_on_ray(self.compute.ray, backbone, batches, encode)

        decoded = ahead(partial(decode_batch, backbone), batches, backbone.device)
        return (encode_batch(backbone, crops, channels) for crops in decoded)


def _decode_and_encode(backbone: Backbone, batch: Photos, channels: Sequence[str]) -> Encoded:
    return encode_batch(backbone, decode_batch(backbone, batch), channels)
