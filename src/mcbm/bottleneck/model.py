"""The finished model."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from mcbm.backbones.backbone import Backbone
from mcbm.backbones.extract import ahead, batch_size
from mcbm.bottleneck.explanation import Explanation, explain, intervene
from mcbm.bottleneck.parts import Bottleneck, find_concept
from mcbm.data.images import Photo, UnreadableImageError, find_images, open_image
from mcbm.errors import McbmError
from mcbm.maths import chunks


@dataclass(frozen=True)
class Prediction:
    image: str | None
    """The photo's path, if it came from a file."""
    label: str
    probability: float
    concepts: dict[str, float] = field(repr=False)
    """Each concept's standardised logit."""


class Model(nn.Module):
    """A concept bottleneck classifier. Get one from `mcbm.fit` or `mcbm.load`."""

    def __init__(self, backbone: Backbone, parts: Bottleneck, metrics: dict[str, Any]) -> None:
        super().__init__()
        self.classes = list(parts.classes)
        self.concepts = [concept.name for concept in parts.concepts]
        self.metrics = metrics
        self._parts = parts
        self._backbone = backbone
        head = parts.head()
        self._layer = _linear(parts.layer.weight, parts.layer.bias)
        self._floor: Tensor | None
        self.register_buffer("_floor", parts.layer.floor)
        self._head = _linear(head.weight.T / head.temperature, head.bias / head.temperature)
        self.to(backbone.device).eval()

    def preprocess(self, image: Photo) -> Tensor:
        """Return a photo as the (3, H, W) tensor that `forward` takes batches of."""
        steps = self._backbone.spec.preprocess
        return steps.normalise(steps.stack([open_image(image)]))[0].contiguous()

    def forward(self, pixels: Tensor) -> Tensor:
        """Return the calibrated class logits for a batch of preprocessed photos."""
        return self._head(self._concept_values(pixels))

    def _concept_values(self, pixels: Tensor) -> Tensor:
        values = self._layer(self._backbone(pixels).to(self._layer.weight.dtype))
        return values if self._floor is None else values.maximum(self._floor)

    def predict(
        self, images: Photo | Iterable[Photo], *, ncc: float | None = None
    ) -> list[Prediction]:
        """Classify files, folders or PIL images, with the head of another `ncc` if given."""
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
        head, backbone = self._parts.head(ncc), self._backbone

        def decode(batch: list[Photo]) -> tuple[list[Any], list[Tensor]]:
            outcomes: list[Any] = []
            crops = []
            for photo in batch:
                try:
                    crops.append(backbone.spec.preprocess.stack([open_image(photo)]))
                    outcomes.append(None if isinstance(photo, Image.Image) else str(photo))
                except UnreadableImageError as error:
                    outcomes.append(error)
            return outcomes, crops

        batches = (photos[part] for part in chunks(len(photos), batch_size(backbone.device)))
        for outcomes, crops in ahead(decode, batches, backbone.device):
            rows: Iterator[Tensor] = iter(())
            if crops:
                features = backbone.encode_crops(torch.cat(crops))["features"]
                rows = iter(self._parts.layer(features.float().cpu()))
            for outcome in outcomes:
                if isinstance(outcome, UnreadableImageError):
                    yield outcome
                    continue
                values = next(rows)
                best, label = (head.logits(values) / head.temperature).softmax(0).max(0)
                named = dict(zip(self.concepts, values.tolist(), strict=True))
                yield Prediction(outcome, self.classes[label], float(best), named)

    def explain(
        self,
        image: Photo,
        *,
        set: Mapping[str, float | str] | None = None,
        ncc: float | None = None,
    ) -> Explanation:
        """Explain one decision. `set` overrides concepts: a number, "present" or "absent"."""
        parts, steps = self._parts, self._backbone.spec.preprocess
        photo = open_image(image)
        encoded = self._backbone.encode_crops(steps.stack([photo]))
        values = intervene(parts, parts.layer(encoded["features"].float().cpu())[0], set or {})
        explanation = explain(parts, parts.head(ncc), values)

        def pictures() -> tuple[Image.Image, Tensor | None]:
            shown = [find_concept(parts.concepts, c.concept) for c in explanation.contributions]
            if parts.lens is None or not shown:
                return steps.crop(photo), None
            maps = encoded["maps"].cpu()
            heat = [parts.lens.heat(maps, parts.patterns[k]) for k in shown]
            return steps.crop(photo), torch.cat(heat)

        return replace(explanation, _pictures=pictures)


def gather(images: Photo | Iterable[Photo]) -> list[Photo]:
    """Replace each folder by the photos below it."""
    photos: list[Photo] = []
    for item in [images] if isinstance(images, str | Path | Image.Image) else images:
        if not isinstance(item, str | Path | Image.Image):
            raise McbmError(f"Give paths or PIL images, not {type(item).__name__}.")
        if isinstance(item, Image.Image) or not Path(item).is_dir():
            photos.append(item)
        elif found := list(find_images(Path(item))):
            photos += found
        else:
            raise McbmError(f"There are no photos in {item}.")
    return photos


def _linear(weight: Tensor, bias: Tensor) -> nn.Linear:
    linear = nn.Linear(weight.shape[1], len(weight), device="meta")
    linear.weight, linear.bias = (nn.Parameter(t.clone(), False) for t in (weight, bias))
    return linear
