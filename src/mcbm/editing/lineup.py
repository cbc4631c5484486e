"""The patches that a person sees in a review: a concept's card, and a line-up to tick."""

from dataclasses import dataclass

import torch
from torch import Tensor

from mcbm import maths
from mcbm.backbones.preprocess import Preprocess
from mcbm.concepts.concept_set import ConceptSet
from mcbm.concepts.spots import Spot, in_windows, peaks_of
from mcbm.data.sampling import training_sample
from mcbm.features.feature_set import FeatureSet
from mcbm.features.place import WINDOWS, Place
from mcbm.features.regions import window_centres
from mcbm.model.concept import Concept
from mcbm.model.layer import ConceptLayer, Layer
from mcbm.runtime.errors import McbmError
from mcbm.store.records import key

_ON_A_CARD, _EACH_KIND, _FEWEST = 8, 7, 4  # patches
_SEARCHED, _REJECTED = 24, 64  # photos
_OVERLAP = 0.3  # of the crop; the patches of nearer points have a part in common
_APART = 0.15  # and that of a point this near to a peak holds the peak


@dataclass(frozen=True)
class Patch:
    spot: Spot
    fires: bool
    ticked: bool = False

    @property
    def id(self) -> str:
        return key(self.spot)[:8]


def gate_of(draft: ConceptSet) -> Place:
    """Return what tells the windows on a photo's subject."""
    return draft.window_patterns.probes[0].place if draft.window_patterns else WINDOWS


class Showing:
    """One concept on a sample of training photos. The same concept gives the same patches."""

    def __init__(self, concept: Concept, layer: Layer, seen: FeatureSet, view: Preprocess) -> None:
        self._concept, self._layer, self._seen, self._view = concept, layer, seen, view
        self._rows = training_sample(seen.dataset, maths.CHUNK)
        self._values = layer(seen.vectors[self._rows])[:, 0]
        order = self._values.argsort(stable=True)
        self._firing = self._rows[order[self._values[order] > ConceptLayer(layer).border]]
        """From weak to strong."""

    @property
    def share(self) -> float:
        """Of the photos, in which it is present."""
        return len(self._firing) / len(self._rows)

    def _spots(self, rows: Tensor, points: Tensor) -> list[Spot]:
        pairs = zip(rows.tolist(), points, strict=True)
        return [Spot.of_crop(self._seen.dataset, row, point, self._view) for row, point in pairs]

    def _at_peaks(self, rows: Tensor) -> list[Spot]:
        return self._spots(rows, peaks_of(self._layer, self._seen, rows)) if len(rows) else []

    def _evenly(self, count: int) -> Tensor:
        count = min(count, len(self._firing))
        return self._firing[
            ((torch.arange(count) + 0.5) * len(self._firing) / max(count, 1)).long()
        ]

    def card(self) -> list[Spot]:
        return self._at_peaks(self._evenly(_ON_A_CARD))

    def look(self) -> list[Spot]:
        """Return enough of its patches to know it by."""
        return self._at_peaks(self._evenly(_REJECTED))

    def lineup(self, gated: Place) -> list[Patch]:
        """Mix patches where it fires, drawn at random, with as many others of the same classes."""
        review, labels = self._concept.review, self._seen.dataset.labels
        seed = key(self._concept.id, review.attempts if review else 0)
        random = maths.generator(int(seed[:8], 16))
        firing = self._firing.sort().values
        firing = firing[torch.randperm(len(firing), generator=random)]
        seen_before = torch.isin(firing, self._evenly(_ON_A_CARD))
        firing = firing[seen_before.int().argsort(stable=True)[:_EACH_KIND]]
        if len(firing) < _FEWEST:
            raise McbmError(
                f"{self._concept.name!r} is in too few training photos to check a name."
            )
        others: list[Spot] = []
        for label, count in zip(*labels[firing].unique(return_counts=True), strict=True):
            others += self._others(labels[self._rows] == label, int(count), firing, gated, random)
        patches = [Patch(s, True) for s in self._at_peaks(firing)]
        patches += [Patch(spot, False) for spot in others]
        return [patches[n] for n in torch.randperm(len(patches), generator=random).tolist()]

    def _others(
        self, of_class: Tensor, count: int, taken: Tensor, gated: Place, random: torch.Generator
    ) -> list[Spot]:
        """Return patches of a class's subject, from the photos that have least of the concept."""
        free = of_class & ~torch.isin(self._rows, taken)
        free = free if free.sum() >= count else of_class
        rows = self._rows[free][self._values[free].argsort(stable=True)[:_SEARCHED]]
        luck = torch.rand(len(rows), generator=random)
        present = torch.isin(rows, self._firing)
        if not self._layer.probes:
            rows = rows[(present + luck).argsort()[:count]]
            return self._spots(rows, torch.full((len(rows), 2), torch.nan))
        centres = window_centres()
        apart = (peaks_of(self._layer, self._seen, rows)[:, None] - centres).abs().amax(2)
        strength = in_windows(self._layer, self._seen, rows, gated=False)[..., 0]
        shared = (1 - (centres[:, None] - centres).abs() / _OVERLAP).relu().prod(2)
        shown = (strength[:, None] * shared).amax(2) + (apart < _APART) * present[:, None]
        on_subject = gated.matters(self._seen.read(rows, WINDOWS)) - (centres - 0.5).norm(dim=1) / 4
        best, where = (on_subject - 2 * shown).max(1)
        picked = (best + luck / 2).argsort(descending=True)[:count]
        return self._spots(rows[picked], centres[where[picked]])
