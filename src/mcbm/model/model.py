"""The finished model."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from mcbm.backbones.backbone import Backbone
from mcbm.backbones.batches import ahead, batch_size, within_memory
from mcbm.data.arrays import Array, to_image
from mcbm.data.images import Photo, UnreadableImageError, bits_used, find_images, open_image
from mcbm.data.scale import warn_of_other_depth
from mcbm.discovery.saliency import heat
from mcbm.errors import McbmError, some
from mcbm.features.cells import cell_features
from mcbm.features.regions import RegionPool, visibility
from mcbm.maths import chunks
from mcbm.model.bottleneck import Bottleneck
from mcbm.model.concept import find_concept
from mcbm.model.explanation import Changes, Explanation, Pictures, explain, intervene
from mcbm.model.familiarity import Unfamiliar
from mcbm.model.heads import Head
from mcbm.model.layer import ConceptLayer
from mcbm.model.maps import lit, peak, region_maps
from mcbm.store import migrate

_IN_SIGHT = 0.05

Images = Photo | Array | Iterable[Photo | Array]


@dataclass(frozen=True)
class Prediction:
    image: str | None
    """The photo's path, if it came from a file."""
    label: str
    probability: float
    concepts: dict[str, float] = field(repr=False)
    """Each concept's standardised logit."""
    unfamiliar: bool | None = None
    """Whether the photo is unlike the training photos. None if the run cannot tell."""


class Model(nn.Module):
    """A concept bottleneck classifier. Get one from `mcbm.fit` or `mcbm.load`."""

    _directions: Tensor | None
    _centre: Tensor | None

    def __init__(self, backbone: Backbone, parts: Bottleneck, metrics: dict[str, Any]) -> None:
        super().__init__()
        self.classes = list(parts.classes)
        self.concepts = [concept.name for concept in parts.concepts]
        self.metrics = metrics
        self._concepts, self._level = parts.concepts, parts.level
        self._backbone = backbone
        self._finer = backbone.finer if parts.regions else None
        self._regions = RegionPool(parts.regions) if parts.regions else None
        self._region_names, self._patches = parts.region_names, parts.patches
        self._layer = ConceptLayer(parts.layer)
        self._head = Head(parts.head())
        self._unfamiliar = Unfamiliar(parts.familiarity) if parts.familiarity else None
        others = [head for head in parts.heads if head.level != parts.level]
        self._levels = [head.level for head in others]
        self._heads = nn.ModuleList(map(Head, others))
        saliency = parts.saliency
        self.register_buffer("_directions", parts.directions @ saliency.lift if saliency else None)
        self.register_buffer("_centre", saliency.centre if saliency else None)
        self.register_load_state_dict_pre_hook(migrate.state_dict)
        self.to(backbone.device).eval()

    def preprocess(self, image: Photo | Array) -> Tensor:
        """Return a photo as the (3, H, W) tensor that `forward` takes batches of."""
        steps = self._backbone.spec.preprocess
        return steps.normalise(steps.stack([self._open(image)]))[0].contiguous()

    def _open(self, image: Photo | Array) -> Image.Image:
        photo = to_image(image) if isinstance(image, Array) else image
        bits = self._backbone.spec.preprocess.bit_depth
        warn_of_other_depth([(_path_of(photo), bits_used(photo))], bits)
        return open_image(photo, bits=bits)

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
            trace["unfamiliar"] = self._unfamiliar(features)
        values = self._layer(features, regions)
        trace["concepts"] = intervene(self._concepts, self._layer, values, set or {})
        return self._head_at(ncc)(trace["concepts"])

    def _head_at(self, level: float | None) -> Any:
        if level in (None, self._level):
            return self._head
        if level not in self._levels:
            known = some((f"{own:g}" for own in sorted([self._level, *self._levels])), 10)
            raise McbmError(
                f"This model has no head for NCC {level:g}, only {known}. Fit with that --ncc."
            )
        return self._heads[self._levels.index(level)]

    @torch.inference_mode()
    def _run(self, crops: Tensor, **options: Any) -> dict[str, Tensor]:
        """Call the model on `Preprocess.stack`'s bytes, and return its trace with the "logits"."""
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
        backbone, steps, warned = self._backbone, self._backbone.spec.preprocess, False
        self._head_at(ncc)

        def decode(batch: list[Photo]) -> tuple[list[Any], list[Tensor], list[Any]]:
            outcomes: list[Any] = []
            crops, depths = [], []
            for photo in batch:
                try:
                    depths.append((_path_of(photo), bits_used(photo)))
                    crops.append(steps.stack([open_image(photo, bits=steps.bit_depth)]))
                    outcomes.append(_path_of(photo))
                except UnreadableImageError as error:
                    outcomes.append(error)
            return outcomes, crops, depths

        def decide(crops: Tensor) -> dict[str, Tensor]:
            trace = self._run(crops, ncc=ncc)
            return {n: trace[n] for n in ("logits", "concepts", "unfamiliar") if n in trace}

        batches = (photos[part] for part in chunks(len(photos), batch_size(backbone.device)))
        for outcomes, crops, depths in ahead(decode, batches, backbone.device):
            warned = warned or warn_of_other_depth(depths, steps.bit_depth)
            rows: Iterator[Any] = iter(())
            if crops:
                trace = within_memory(backbone, decide, torch.cat(crops))
                chances = trace["logits"].float().softmax(1).cpu()
                rows = zip(trace["concepts"].tolist(), chances, _flags(trace), strict=True)
            for outcome in outcomes:
                if isinstance(outcome, UnreadableImageError):
                    yield outcome
                    continue
                values, chance, unfamiliar = next(rows)
                named = dict(zip(self.concepts, values, strict=True))
                label = self.classes[chance.argmax()]
                yield Prediction(outcome, label, float(chance.max()), named, unfamiliar)

    @torch.inference_mode()
    def explain(
        self,
        image: Photo | Array,
        *,
        set: Changes | None = None,
        ncc: float | None = None,
    ) -> Explanation:
        """Explain one decision. `set` overrides concepts: a number, "present" or "absent"."""
        steps, photo = self._backbone.spec.preprocess, self._open(image)
        trace = self._run(steps.stack([photo]), ncc=ncc, set=set)
        modules, outputs = (self._layer, self._head_at(ncc)), (trace["concepts"], trace["logits"])
        explanation = explain(self.classes, self._concepts, *modules, *(x[0] for x in outputs))
        left, top, right, bottom = box = steps.box(photo.size)
        located, maps, patches = [], [], []
        if self._regions is not None:
            trace["concept_maps"] = region_maps(self._layer, self._regions, trace["cells"])
        for item in explanation.contributions:
            k = find_concept(self._concepts, item.concept)
            maps.append(shown := self._shown_map(trace, k, item.value > 0))
            patches.append([] if item.named else self._patches.get(self._concepts[k].id, []))
            at = None if shown is None else peak(shown)
            at = at and (_within(left, right, at[0]), _within(top, bottom, at[1]))
            region = self._concepts[k].region
            name = None if region is None else self._region_names[region]
            located.append(replace(item, peak=at, region=name))
        explanation = replace(explanation, contributions=located, unfamiliar=_flags(trace)[0])
        return replace(explanation, _pictures=Pictures(photo, box, maps, patches))

    def _shown_map(self, trace: dict[str, Tensor], concept: int, present: bool) -> Tensor | None:
        """Return what each cell adds to a grounded concept, and else the concept's saliency.

        A grounded concept that is absent shows where it was looked for, if that is in sight.
        """
        region, probes = self._concepts[concept].region, self._layer.probes
        if self._regions is None or probes is None or concept not in probes.concept:
            if self._directions is None or self._centre is None:
                return None
            return heat(trace["maps"], self._centre, self._directions[concept])[0].cpu()
        found = trace["concept_maps"][:, concept]
        if region is not None and not (present and (found > 0).any()):
            mask = self._regions.masks(trace["cells"])[:, region]
            found = mask.view_as(found) * (visibility(mask) > _IN_SIGHT)
        return lit(found)[0].cpu()


def _flags(trace: dict[str, Tensor]) -> list[Any]:
    return trace["unfamiliar"].tolist() if "unfamiliar" in trace else [None] * len(trace["logits"])


def _path_of(photo: Photo) -> str | None:
    return None if isinstance(photo, Image.Image) else str(photo)


def gather(images: Images) -> list[Photo]:
    """Replace each folder by the photos below it, and each array by its photo or its batch."""
    photos: list[Photo] = []
    single = images.ndim < 4 if isinstance(images, Array) else isinstance(images, Photo)
    items: Any = [images] if single else images
    for given in items:
        item = to_image(given) if isinstance(given, Array) else given
        if not isinstance(item, Photo):
            raise McbmError(f"Give paths, PIL images or arrays, not {type(item).__name__}.")
        if isinstance(item, Image.Image) or not Path(item).is_dir():
            photos.append(item)
        elif found := list(find_images(Path(item))):
            photos += found
        else:
            raise McbmError(f"There are no photos in {item}.")
    return photos


def _within(start: float, end: float, share: float) -> float:
    """Return a place in a crop as a fraction of the photo. A padded crop reaches beyond that."""
    return min(max(start + share * (end - start), 0.0), 1.0)
