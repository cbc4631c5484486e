"""Making concepts indifferent to a mark, by learning from photos with and without it."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from mcbm import maths, progress
from mcbm.concepts import detectors
from mcbm.concepts.concept_set import ConceptSet
from mcbm.concepts.mark import Mark
from mcbm.data.dataset import Dataset
from mcbm.data.sampling import stratified
from mcbm.errors import some
from mcbm.features.feature_set import FeatureSet
from mcbm.features.place import PHOTO, Place, best_windows, gate_of
from mcbm.inspection import patches
from mcbm.inspection.experiment import HELD_OUT
from mcbm.model.concept import Concept, region_title
from mcbm.model.layer import Layer, Probes, by_place
from mcbm.runtime.names import fold
from mcbm.store.stages import stage

_PASTED = 160
_UNEDITED = 2048  # photos on which concepts keep their values
_STIFFNESS = 100.0  # the cost of moving with the mark, against that of moving at all
_RIDGE = 2.0  # of a feature's mean variance
_STEPS, _BATCH, _RATE, _HOLD = 150, 64, 0.05, 0.1
_TAKEN_OVER = 1.0  # deviations by which the mark raises a concept that was about it


@dataclass(frozen=True)
class Pairs:
    """Features of edited training photos. The same photos unedited are `rows` of the data set."""

    rows: Tensor
    edited: Tensor
    covered: Tensor
    """Flags those that lost the mark. The others, of other classes, gained it."""

    @staticmethod
    def joined(parts: Sequence["Pairs"]) -> "Pairs":
        return Pairs(*map(torch.cat, zip(*(vars(part).values() for part in parts), strict=True)))

    def of(self, dataset: Dataset) -> "Pairs":
        """Leave out those of excluded photos."""
        return Pairs(*(rows[dataset.used[self.rows]] for rows in vars(self).values()))


@stage("pairs", version=1)
def learn_pairs(seen: FeatureSet, mark: Mark) -> Pairs:
    data, cut_outs = seen.dataset, patches.patches_of(mark, seen)
    sources = [patch for k, patch in enumerate(cut_outs) if k % HELD_OUT] or cut_outs
    rows = torch.randperm(data.n_train, generator=maths.generator(0))
    rows = rows[data.labels[rows] != data.classes.index(mark.label)]
    targets = stratified(rows, data.labels, _PASTED)
    crops = [patches.cover(source.crop, source.mask) for source in sources]
    clearest = sources[: math.ceil(len(sources) / 2)]  # They carry the least of the subject.
    for crop, source in zip(patches.crops_of(seen, targets), itertools.cycle(clearest)):
        crops.append(patches.paste(crop, source.crop, source.mask))
    batches = torch.stack(crops).split(32)
    tracked = progress.track(batches, "Pasting and covering the mark", len(batches))
    edited = torch.cat([patches.encode(seen, batch)[0] for batch in tracked])
    rows = torch.cat([torch.tensor([source.row for source in sources]), targets])
    return Pairs(rows, edited, torch.arange(len(rows)) < len(sources))


class Indifference:
    """Ridge regressions whose outputs are penalised for differing within a pair."""

    def __init__(self, seen: FeatureSet, pairs: Pairs) -> None:
        data, before = seen.dataset, seen.vectors[pairs.rows]
        rows = maths.sample_rows(data.n_train, _UNEDITED)
        rows = rows[~torch.isin(rows, pairs.rows[pairs.covered]) & data.used[rows]]
        self.seen = seen
        self.marked = torch.where(pairs.covered[:, None], before, pairs.edited)
        self.unmarked = torch.where(pairs.covered[:, None], pairs.edited, before)
        self.clean = torch.cat([seen.vectors[rows], pairs.edited[pairs.covered]])
        """Training photos, with the mark covered where it is known."""
        self.original = torch.cat([seen.vectors[rows], before[pairs.covered]])

    def _inputs(self, vectors: Tensor, place: Place) -> Tensor:
        copies = self.seen.of_vectors(vectors)
        vars(copies)["pooled_moments"] = self.seen.pooled_moments
        return copies.read(torch.arange(len(vectors)), place)

    def _regress(self, place: Place, x: Tensor, y: Tensor, start: Tensor) -> Tensor:
        """Return a weight (F, K) that adds y to the outputs of `start`, and ignores the pairs."""
        moves = self._inputs(self.marked, place) - self._inputs(self.unmarked, place)
        moves *= math.sqrt(_STIFFNESS * len(x) / len(moves))
        penalty = _RIDGE * float(x[:, 1:].square().sum(0).mean()) + 1e-9 * len(x)
        rows, targets = torch.cat([x, moves]), torch.cat([y, -moves @ start])
        return start + maths.ridge(rows, targets, penalty).weight

    def corrected(self, layer: Layer) -> Layer:
        """Return concepts that are as they were without the mark, and the same with it."""

        def solve(place: Place, weight: Tensor) -> Tensor:
            x = self._inputs(self.clean, place)
            return self._regress(place, x, torch.zeros(len(x), len(weight)), weight.T).T

        if layer.weight.any():
            mean, scale = self.seen.pooled_moments
            start = torch.cat(
                [(layer.bias + layer.weight @ mean)[:, None], layer.weight * scale], 1
            )
            pooled = detectors.layer_of(self.seen, PHOTO, solve(PHOTO, start))
            reads = layer.weight.any(1)
            bias = pooled.bias.where(reads, layer.bias)
            layer = replace(layer, weight=pooled.weight * reads[:, None], bias=bias)
        moved = (
            self._retuned(group)
            if group.place.kind == "windows"
            else replace(group, weight=solve(group.place, group.weight))
            for group in layer.probes
        )
        return replace(layer, probes=by_place(moved))

    @torch.inference_mode(False)  # Unlike the rest of an edit, this needs gradients.
    def _retuned(self, group: Probes) -> Probes:
        """Do the same for detectors of windows, and their gate. Their pooling is not linear."""
        place, random = group.place, maths.generator(0)
        marked, unmarked, clean = (
            self._inputs(x, place) for x in (self.marked, self.unmarked, self.clean)
        )
        as_before = [place.outputs(x, group.weight.clone()) for x in (unmarked, clean)]
        starts = [group.weight.clone(), torch.tensor(place.gate or [0.0] * clean.shape[2])]
        sizes = [start[..., 1:].square().mean(-1, keepdim=True).sqrt() for start in starts]
        moves = [torch.zeros_like(start, requires_grad=True) for start in starts]
        optimiser = torch.optim.Adam(moves, _RATE)
        schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1, 0, _STEPS)
        for _ in range(_STEPS):
            weight, gate = (a + b * c for a, b, c in zip(starts, sizes, moves, strict=True))
            loss = _HOLD * (moves[0].square().mean() + moves[1].square().mean())
            for x, wanted in zip((marked, clean), as_before, strict=True):
                rows = torch.randperm(len(x), generator=random)[:_BATCH]
                opened = gate_of(x[rows], gate)[..., None] if place.gate else 1
                values = best_windows((x[rows] @ weight.T).sigmoid() * opened)
                loss = loss + (values - wanted[rows]).square().mean() / as_before[1].var(0).mean()
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            schedule.step()
        place = replace(place, gate=place.gate and tuple(gate.tolist()))
        return replace(group, place=place, weight=weight.detach())

    def relearned(self, layer: Layer) -> tuple[Layer, list[Place]]:
        """Predict each concept from the rest of the photo, in the region where that works best."""
        places, values = self.seen.places, layer(self.original)
        floor = values.quantile(0.25, dim=0)  # A region that is out of sight gives this.
        y, weights, losses = values - floor, [], []
        for place in places:
            x = self._inputs(self.clean, place)
            weights.append(
                weight := self._regress(place, x, y, torch.zeros(x.shape[1], y.shape[1]))
            )
            losses.append(-(weight * (x.T @ y)).sum(0))
        best = torch.stack(losses).argmin(0).tolist()
        parts = [
            detectors.layer_of(self.seen, places[r], weights[r][:, k][None])
            for k, r in enumerate(best)
        ]
        new = Layer.joined(parts)
        new = replace(layer, weight=new.weight, bias=new.bias + floor, probes=new.probes)
        return new, [places[r] for r in best]


def without_mark(
    concept_set: ConceptSet, seen: FeatureSet, pairs: Pairs, last: Pairs
) -> ConceptSet:
    """Correct all concepts for all `pairs`.

    One that was about the `last` mark goes, with its name and its rules. In its place comes a
    pattern, which is learned from the rest of its photos.
    """
    covered = last.edited[last.covered]
    rise = (
        concept_set.layer(seen.vectors[last.rows[last.covered]]) - concept_set.layer(covered)
    ).mean(0)
    solver, concepts = Indifference(seen, pairs), list(concept_set.concepts)
    layer = solver.corrected(concept_set.layer)
    taken = (rise > _TAKEN_OVER).nonzero()[:, 0].tolist()
    if taken := [k for k in taken if concepts[k].id not in concept_set.taught]:
        progress.warn(_gone([concepts[k] for k in taken], concept_set.removed[-1]))
        new, places = solver.relearned(concept_set.layer.take(taken))
        layer, numbers = layer.replaced(taken, new), itertools.count(1)
        names, looks = {fold(c.name) for c in concepts}, {c.look for c in concepts}
        for k, region in zip(taken, (place.region for place in places), strict=True):
            title = (
                "the photo" if region is None else region_title(concept_set.region_names, region)
            )
            for look in (f"relearned pattern {n} in" for n in numbers):
                if look not in looks and fold(name := f"{look} {title}") not in names:
                    break
            relearned = Concept(name, edited=True, region=region, look=look, kind="pattern")
            concepts[k] = replace(relearned, id=concepts[k].id)
    shown = {c.id for k, c in enumerate(concepts) if k not in taken}
    kept = {id: urls for id, urls in concept_set.patches.items() if id in shown}
    return replace(
        concept_set, concepts=concepts, layer=layer.standardised(seen.learned), patches=kept
    )


def _gone(concepts: list[Concept], mark: Mark) -> str:
    def described(concept: Concept) -> str:
        rules = some(f"{rule!r} for {label!r}" for label, rule in concept.rules.items())
        return repr(concept.name) + f" with its rule {rules}" * bool(rules)

    concepts = sorted(concepts, key=lambda concept: concept.is_pattern and not concept.rules)
    return (
        f"The shortcut of {mark.label!r} is removed, and so is what detected it: "
        f"{some(map(described, concepts), 10)}. Relearned patterns read the rest of those photos."
    )
