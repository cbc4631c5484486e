"""Explanations of a model that has its run at hand, and so can draw them."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from PIL import Image

from mcbm.model.bottleneck import Bottleneck
from mcbm.model.heads import Head
from mcbm.model.layer import ConceptLayer
from mcbm.runtime import explanation
from mcbm.runtime.explainer import ConceptFacts, Explainer


@dataclass(frozen=True)
class Explanation(explanation.Explanation):
    _photo: Image.Image = field(repr=False, compare=False)
    _patches: list[list[str]] = field(repr=False, compare=False)
    """For each contribution that is shown by example: like patches, as data URLs."""
    _estimated: bool = field(repr=False, compare=False)
    """Whether its maps are estimates, as those of a model that is not grounded are."""

    def save(self, path: str | Path) -> None:
        """Write the figure as PNG, SVG or PDF, by the file's extension."""
        from mcbm.model import drawing

        drawing.save(self._figure(), path)

    def _repr_png_(self) -> bytes:
        from mcbm.model import drawing

        return drawing.render(self._figure(), "png")

    def _figure(self) -> Any:
        from mcbm.model import drawing

        return drawing.explanation(self, self._photo, self._patches, self._estimated)


def explainer_of(
    parts: Bottleneck, layer: ConceptLayer | None = None, head: Head | None = None
) -> Explainer:
    """Build an explainer; from a model's modules if given, which `load_state_dict` may change."""
    layer, head = layer or ConceptLayer(parts.layer), head or Head(parts.head())
    figures = (
        figure.tolist() for figure in (layer.present, layer.absent, layer.border, layer.sharpness)
    )
    concepts = [
        ConceptFacts(
            concept.name,
            concept.kind,
            concept.named,
            concept.weak,
            concept.checked,
            concept.seen_in,
            concept.region,
            None if concept.region is None else parts.region_names[concept.region],
            concept.located,
            present,
            absent,
            border,
            sharpness,
            concept.confirmed,
        )
        for concept, present, absent, border, sharpness in zip(
            parts.concepts, *figures, strict=True
        )
    ]
    temperature = float(head.temperature)
    weight, bias = (
        temperature * x.detach().cpu().double().numpy() for x in (head.weight, head.bias)
    )
    point = vars(parts.point) if parts.point else {}
    return Explainer(parts.classes, concepts, weight, bias, temperature, parts.normal, **point)
