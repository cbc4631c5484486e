"""The finished model."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from mcbm.backbones.backbone import Backbone
from mcbm.backbones.batches import ahead, batch_size, within_memory
from mcbm.data.arrays import Array, to_image
from mcbm.data.scale import warn_of_other_depth
from mcbm.errors import some
from mcbm.features.cells import cell_features
from mcbm.features.regions import PooledCells, RegionPool
from mcbm.maths import chunks
from mcbm.model.bottleneck import Bottleneck
from mcbm.model.explanation import Explanation, explainer_of
from mcbm.model.familiarity import Unfamiliar
from mcbm.model.heads import Head
from mcbm.model.layer import ConceptLayer
from mcbm.model.maps import cell_maps
from mcbm.runtime.errors import McbmError
from mcbm.runtime.explainer import EXTRAS, Changes, Explainer, Seen, flagged, limits
from mcbm.runtime.explanation import Prediction
from mcbm.runtime.images import (
    Photo,
    UnreadableImageError,
    open_image,
    path_of,
    photos_in,
    traits,
)
from mcbm.runtime.reading import is_spoiled
from mcbm.store import migrate

Images = Photo | Array | Iterable[Photo | Array]


class Model(nn.Module):
    """A concept bottleneck classifier. Get one from `mcbm.fit` or `mcbm.load`."""

    _directions: Tensor | None
    _centre: Tensor | None

    def __init__(self, backbone: Backbone, parts: Bottleneck, metrics: dict[str, Any]) -> None:
        super().__init__()
        self.classes = list(parts.classes)
        self.concepts = [concept.name for concept in parts.concepts]
        self.metrics = metrics
        self._parts, self._level = parts, parts.level
        self._backbone = backbone
        self._finer = backbone.finer if parts.regions else None
        self._regions = RegionPool(parts.regions) if parts.regions else None
        self._layer = ConceptLayer(parts.layer)
        self._head = Head(parts.head())
        self._unfamiliar = Unfamiliar(parts.familiarity) if parts.familiarity else None
        others = [head for head in parts.heads if head.level != parts.level]
        self._levels = [head.level for head in others]
        self._heads = nn.ModuleList(map(Head, others))
        estimates = parts.estimates
        self.register_buffer("_directions", estimates.directions if estimates else None)
        self.register_buffer("_centre", estimates.centre if estimates else None)
        self.register_load_state_dict_pre_hook(migrate.state_dict)
        self.to(backbone.device).eval()

    def preprocess(self, image: Photo | Array) -> Tensor:
        """Return a photo as the (3, H, W) tensor that `forward` takes batches of."""
        steps = self._backbone.spec.preprocess
        return steps.normalise(steps.stack([self._open(image)[0]]))[0].contiguous()

    def _open(self, image: Photo | Array) -> tuple[Image.Image, bool]:
        """Return the photo, and whether it is off the run's scale."""
        photo = to_image(image) if isinstance(image, Array) else image
        bits, reading = self._backbone.spec.preprocess.bit_depth, self._backbone.spec.reading
        warn_of_other_depth([(path_of(photo), span := traits(photo, reading).span)], bits, reading)
        return open_image(photo, bits=bits, reading=reading), is_spoiled(span, bits, reading)

    def forward(
        self,
        pixels: Tensor,
        *,
        ncc: float | None = None,
        set: Changes | None = None,
        _trace: dict[str, Tensor] | None = None,
    ) -> Tensor:
        """Return the calibrated class logits for a batch of preprocessed photos.

        `ncc` and `set` are as in `explain`. What is computed on the way is put in `_trace`.
        """
        trace = {} if _trace is None else _trace
        features, regions = self._backbone(pixels, trace=trace, finer=self._finer), None
        if self._regions is not None:
            trace["cells"] = cell_features(trace, pixels, self._backbone.spec.preprocess)
            regions = self._regions(trace["cells"])
        if self._unfamiliar is not None and _trace is not None:
            trace["mcbm.unfamiliar"] = self._unfamiliar(features)
        values = trace["unchanged"] = self._layer(features, regions)
        if set:
            values = values.clamp(*values.new_tensor(limits(self._explainer().concepts, set)))
        trace["concepts"] = values
        return self._head_at(ncc)(values)

    def _explainer(self, ncc: float | None = None) -> Explainer:
        return explainer_of(self._parts, self._layer, self._head_at(ncc))

    def _located(self, trace: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return what the runtime makes an explanation's maps from."""
        if self._regions is not None:
            return {
                "mcbm.cells": cell_maps(self._layer, PooledCells(self._regions, trace["cells"]))
            }
        if self._directions is None or self._centre is None:
            return {}
        salient = (trace["maps"].float() - self._centre.float()) @ self._directions.float().T
        return {"mcbm.saliency": salient.permute(0, 3, 1, 2)}

    def _head_at(self, level: float | None) -> Any:
        if level in (None, self._level):
            return self._head
        if self._parts.point:
            raise McbmError(
                f"The run's target holds only for its own NCC of {self._level:g}. Fit with --ncc "
                f"{level:g}, or clear the target."
            )
        if level not in self._levels:
            known = some(
                (f"{known_level:g}" for known_level in sorted([self._level, *self._levels])), 10
            )
            raise McbmError(
                f"This model has no head for NCC {level:g}, only {known}. Fit with that --ncc."
            )
        return self._heads[self._levels.index(level)]

    @torch.inference_mode()
    def _run(self, crops: Tensor, **options: Any) -> dict[str, Tensor]:
        """Call the model on `Preprocess.stack`'s bytes, and return its trace."""
        trace: dict[str, Tensor] = {}
        pixels = self._backbone.spec.preprocess.normalise(crops.to(self._backbone.device))
        trace["logits"] = self(pixels, **options, _trace=trace)
        return trace

    def predict(self, images: Images, *, ncc: float | None = None) -> list[Prediction]:
        """Classify files, folders, PIL images or arrays, by the head of another `ncc` if given."""
        predictions = []
        for result in self._stream(gather(images), ncc):
            if isinstance(result, UnreadableImageError):
                raise result
            predictions.append(result)
        return predictions

    def _stream(
        self, photos: list[Photo], ncc: float | None
    ) -> Iterator[Prediction | UnreadableImageError]:
        """Yield a prediction for each photo, or the reason why there is none."""
        explainer = self._explainer(ncc)
        for photo, seen in zip(photos, self._outputs(photos, ncc), strict=True):
            yield (
                seen
                if isinstance(seen, UnreadableImageError)
                else explainer.predict(seen, path_of(photo))
            )

    def _outputs(
        self, photos: list[Photo], ncc: float | None, **measures: Callable[[Tensor], Tensor]
    ) -> Iterator[Seen | UnreadableImageError]:
        """`measures` give further outputs, from the crops."""
        backbone, steps, warned = self._backbone, self._backbone.spec.preprocess, False
        bits, reading = steps.bit_depth, backbone.spec.reading

        def decode(batch: list[Photo]) -> tuple[list[Any], list[Tensor], list[Any]]:
            outcomes: list[Any] = []
            crops, depths = [], []
            for photo in batch:
                try:
                    span = traits(photo, reading).span
                    crops.append(steps.stack([open_image(photo, bits=bits, reading=reading)]))
                    depths.append((path_of(photo), span))
                    outcomes.append(None)
                except UnreadableImageError as error:
                    outcomes.append(error)
            return outcomes, crops, depths

        def decide(crops: Tensor) -> dict[str, Tensor]:
            further = {name: measure(crops) for name, measure in measures.items()}
            return _given_out(self._run(crops, ncc=ncc)) | further

        batches = (photos[part] for part in chunks(len(photos), batch_size(backbone.device)))
        for outcomes, crops, depths in ahead(decode, batches, backbone.device):
            warned = warned or warn_of_other_depth(depths, bits, reading)
            results = _by_photo(within_memory(backbone, decide, torch.cat(crops)) if crops else {})
            rows = map(flagged, results, (is_spoiled(span, bits, reading) for _, span in depths))
            for outcome in outcomes:
                yield outcome or next(rows)

    def explain(
        self,
        image: Photo | Array,
        *,
        set: Changes | None = None,
        ncc: float | None = None,
    ) -> Explanation:
        """Explain one decision. `set` overrides concepts: a number, "present" or "absent"."""
        return self._explained(image, set, ncc)[0]

    @torch.inference_mode()
    def _explained(
        self, image: Photo | Array, changes: Changes | None = None, ncc: float | None = None
    ) -> tuple[Explanation, dict[str, Tensor]]:
        """Return also what was computed on the way."""
        steps, (photo, spoiled) = self._backbone.spec.preprocess, self._open(image)
        trace = self._run(steps.stack([photo]), ncc=ncc, set=changes)
        seen = flagged(self._seen(trace | {"concepts": trace["unchanged"]}), spoiled)
        why = self._explainer(ncc).explain(seen, changes, steps.box(photo.size))
        shown = {c.name: self._parts.patches.get(c.id, []) for c in self._parts.concepts}
        patches = [[] if item.named else shown[item.concept] for item in why.contributions]
        estimated = self._directions is not None
        return Explanation(**vars(why), _photo=photo, _patches=patches, _estimated=estimated), trace

    @torch.inference_mode()
    def _seen(self, trace: dict[str, Tensor]) -> Seen:
        """Return what the runtime explains the one photo of a trace from."""
        return next(_by_photo(_given_out(trace) | self._located(trace)))


def _given_out(trace: dict[str, Tensor]) -> dict[str, Tensor]:
    return {
        name: tensor
        for name, tensor in trace.items()
        if name in ("features", "concepts", "logits", *EXTRAS)
    }


def _by_photo(results: dict[str, Tensor]) -> Iterator[Seen]:
    arrays = (tensor.float().cpu().numpy() for tensor in results.values())
    return (dict(zip(results, rows, strict=True)) for rows in zip(*arrays, strict=True))


def gather(images: Images) -> list[Photo]:
    """Replace each folder by the photos below it, and each array by its photo or its batch."""
    single = images.ndim < 4 if isinstance(images, Array) else isinstance(images, Photo)
    items: Any = [images] if single else images
    return photos_in(to_image(item) if isinstance(item, Array) else item for item in items)
