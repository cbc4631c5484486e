"""What a mark does to a model: paste it into other classes' photos, and cover it in its own."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import cycle
from typing import Literal, NamedTuple

import scipy
import torch
from torch import Tensor

from mcbm import maths
from mcbm.backbones.black_box import BlackBox, select_outputs
from mcbm.concepts.mark import Box, Mark
from mcbm.data.sampling import stratified
from mcbm.features.feature_set import FeatureSet
from mcbm.inspection import patches
from mcbm.model.bottleneck import Bottleneck
from mcbm.model.heads import Head

HELD_OUT = 4
"""Every fourth of a mark's places is for experiments. Removal learns from the others."""
_PASTED, _COVERED = 20, 10
_SHOWN = 2
CANDIDATES, _ALPHA = 8, 0.05

Classifier = Callable[[Tensor, Tensor | None], Tensor]
"""From what `patches.encode` returns to class logits."""


@dataclass(frozen=True)
class Effect:
    """How far the mark raises the probability of its class, beyond what a control does."""

    pasted: float
    covered: float
    significant: bool | None = None
    """Whether either is beyond chance, for as many marks as an inspection tries."""

    @classmethod
    def of(cls, pasted: Tensor, covered: Tensor) -> "Effect":
        """Summarise the differences between each edited photo and its control."""
        varied = (
            effects.double().numpy()
            for effects in (pasted, covered)
            if len(effects) > 1 and effects.any()
        )
        chances = (
            scipy.stats.ttest_1samp(effects, 0, alternative="greater").pvalue for effects in varied
        )
        significant = any(chance < _ALPHA / (2 * CANDIDATES) for chance in chances)
        return cls(float(pasted.mean()), float(covered.mean()), significant)

    @property
    def size(self) -> float:
        return max(self.pasted, self.covered)


class Example(NamedTuple):
    kind: Literal["pasted", "covered"]
    before: Tensor
    after: Tensor
    box: Box
    probability_before: float
    probability_after: float
    photos: list[str]


def concept_model(parts: Bottleneck) -> Classifier:
    head = Head(parts.head())
    return lambda rows, _: head(parts.layer(rows))


def black_box_model(black_box: BlackBox) -> Classifier:
    def logits(rows: Tensor, outputs: Tensor | None) -> Tensor:
        if black_box.outputs is not None and outputs is not None:
            return select_outputs(outputs, black_box.outputs)
        return black_box.logits(rows[:, : black_box.weight.shape[1]])

    return logits


class Experiment:
    """Edited photos with their controls, on which any classifier can be tried.

    A pasted mark's control is the same cut-out from a photo of another class than the
    mark's. A covered one's is its own photo, covered as much in another place.
    """

    def __init__(self, seen: FeatureSet, mark: Mark) -> None:
        data = seen.dataset
        sources = patches.patches_of(mark, seen, slice(0, HELD_OUT * _PASTED, HELD_OUT))
        self._seen, self._label = seen, data.classes.index(mark.label)
        rows = torch.randperm(len(data.labels), generator=maths.generator(0))
        rows = rows[data.used[rows] & (data.labels[rows] != self._label)]
        fresh = rows[rows >= data.n_train]  # Validation photos, unless there are too few.
        targets = stratified(fresh if len(fresh) >= _PASTED // 2 else rows, data.labels, _PASTED)
        plain, chosen = patches.crops_of(seen, targets), sources[:_COVERED]
        donors = plain[data.labels[targets].argsort()].roll(1, 0)[
            data.labels[targets].argsort().argsort()
        ]
        trios = list(zip(plain, donors, cycle(sources), strict=False))
        self._groups = [
            [patches.paste(crop, source.crop, source.mask) for crop, _, source in trios],
            [patches.paste(crop, donor, source.mask) for crop, donor, source in trios],
            [patches.cover(source.crop, patches.elsewhere(source.mask)) for source in chosen],
            [patches.cover(source.crop, source.mask) for source in chosen],
            [*plain[:_SHOWN], *(source.crop for source in chosen[:_SHOWN])],
        ]
        rows_of = [source.row for _, _, source in trios]
        self._rows = {
            "pasted": list(zip(targets.tolist(), rows_of, strict=True)),
            "covered": [(source.row, source.row) for source in chosen],
        }
        self._masks = [source.mask for _, _, source in trios]
        self._encoded = patches.encode(seen, torch.stack([c for g in self._groups for c in g]))

    def _chances(self, model: Classifier) -> tuple[Tensor, ...]:
        chances = model(*self._encoded).softmax(1)[:, self._label]
        return chances.split([len(group) for group in self._groups])

    def effect(self, model: Classifier) -> Effect:
        pasted, control, kept, covered, _ = self._chances(model)
        return Effect.of(pasted - control, kept - covered)

    def examples(self, model: Classifier) -> list[Example]:
        """Return the first few of each kind, whatever they show."""
        chances, shown = self._chances(model), []
        untouched = zip(self._groups[4], chances[4].tolist(), strict=True)
        kinds: dict[Literal["pasted", "covered"], int] = {"pasted": 0, "covered": 3}
        for kind, group in kinds.items():
            for k, after in enumerate(self._groups[group][:_SHOWN]):
                (before, chance), box = next(untouched), patches.box_of(self._masks[k])
                photos = [self._seen.dataset.photos.digests[row] for row in self._rows[kind][k]]
                later = float(chances[group][k])
                shown.append(Example(kind, before, after, box, chance, later, photos))
        return shown
