"""What a reviewer's verdicts do: name a concept by ticked patches, or reject its look."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from scipy.stats import hypergeom

from mcbm import maths
from mcbm.backbones.preprocess import Preprocess
from mcbm.concepts.concept_set import ConceptSet
from mcbm.concepts.spots import Spot, in_windows, located, peaks_of
from mcbm.data.sampling import training_sample
from mcbm.editing import combining
from mcbm.editing.lineup import Patch
from mcbm.features.feature_set import FeatureSet
from mcbm.features.regions import window_centres
from mcbm.model.concept import Evidence, Ref, Review
from mcbm.model.layer import ConceptLayer, Layer
from mcbm.runtime.names import fold

_CHANCE = 0.05  # at the first attempt; divided by the square of a later one's number
_MOSTLY = 2 / 3  # of the patches where a concept fires must show its name
_NEAR = 0.15  # of the crop: half a patch
_TAKES_OVER, _IS_MOSTLY = 0.3, 0.5  # of a rejected look's patches; of a concept's own
_SAME_PHOTOS = 0.7  # for concepts without a place


def chance_of(review: Review) -> float:
    """Return how often ticks at random would favour the concept's patches so much (Fisher)."""
    ticks, patches = review.hits + review.false_hits, review.firing + review.others
    return float(hypergeom.sf(review.hits - 1, patches, review.firing, ticks))


def evidence_of(review: Review) -> Evidence:
    if not (review.firing and review.others):
        return Evidence(None, None, True, True, True, confirmed=False)
    right = review.hits / review.firing
    auc = (1 + right - review.false_hits / review.others) / 2
    fires = (torch.arange(review.firing + review.others) < review.firing).float()
    interval = maths.auc_interval(auc, fires, torch.zeros(len(fires), dtype=torch.long))
    evidence = Evidence(auc, None, True, True, True, interval)
    beyond_chance = evidence.passed and chance_of(review) <= _CHANCE / review.attempts**2
    return replace(evidence, confirmed=beyond_chance and right >= _MOSTLY)


def tallied(earlier: Review | None, name: str, patches: Sequence[Patch]) -> Review:
    """Add a line-up to the earlier ones for this name. Those for other names count as attempts."""
    old = earlier or Review()
    old = old if fold(old.name) == fold(name) else Review(attempts=old.attempts)
    firing = [patch.ticked for patch in patches if patch.fires]
    others = [patch.ticked for patch in patches if not patch.fires]
    counts = old.hits + sum(firing), old.firing + len(firing)
    return Review(
        name, old.attempts + 1, *counts, old.false_hits + sum(others), old.others + len(others)
    )


def as_it_fires(
    patches: Sequence[Patch], concept: Layer, seen: FeatureSet, view: Preprocess
) -> list[Patch]:
    """Say anew in which patches a concept fires, since it has another backbone now."""
    rows, points = located([patch.spot for patch in patches], seen, view)
    present = concept(seen.vectors[rows])[:, 0] > ConceptLayer(concept).border
    apart = (peaks_of(concept, seen, rows.clamp_min(0)) - points).abs().amax(1)
    fires = present & ((apart < _NEAR) | points[:, 0].isnan())
    pairs = zip(patches, fires.tolist(), rows.tolist(), strict=True)
    return [replace(patch, fires=now) for patch, now, row in pairs if row >= 0]


def named(concept_set: ConceptSet, k: int, review: Review, train: maths.Rows) -> ConceptSet:
    """Give a concept its reviewed name if that is confirmed. It then joins any of that name."""
    concepts, evidence = list(concept_set.concepts), evidence_of(review)
    concept = replace(concepts[k], review=review)
    namesake = Ref("", review.name).find(concepts)
    if evidence.confirmed:
        concept = replace(concept.renamed(review.name), kind="named").judged(evidence)
    elif namesake == k and not concept.is_pattern:
        concept = concept.judged(evidence)
    concepts[k] = concept
    concept_set = replace(concept_set, concepts=concepts)
    if not evidence.confirmed or namesake is None or namesake == k:
        return concept_set
    merged, first = combining.merged(concept_set, [namesake, k], None, train), concepts[namesake]
    *others, both = merged.concepts
    both = replace(both, evidence=first.evidence, admitted=first.admitted)
    return replace(merged, concepts=[*others, both])


def sharing_the_look(
    concept_set: ConceptSet, spots: Sequence[Spot], share: float, seen: FeatureSet, view: Preprocess
) -> list[int]:
    """Return the concepts that would take over a look's patches. A `share` of the photos has it.

    What a person has confirmed or taught is not among them.
    """
    if not spots or not ((found := located(spots, seen, view))[0] >= 0).any():
        return []
    rows, points = (column[found[0] >= 0] for column in found)
    layer, border = concept_set.layer, ConceptLayer(concept_set.layer).border
    there, placed = layer(seen.vectors[rows]) > border, bool(points.isfinite().any())
    if placed:
        best, where = in_windows(layer, seen, rows).max(1)
        there &= (best > 0) & ((window_centres()[where] - points[:, None]).abs().amax(2) < _NEAR)
    sample = seen.vectors[training_sample(seen.dataset, maths.CHUNK)]
    covered = there.float().mean(0)
    own = covered * share / (layer(sample) > border).float().mean(0).clamp_min(1e-6)
    if placed:
        same = (covered >= _TAKES_OVER) | (own >= _IS_MOSTLY)
    else:
        same = covered.minimum(own) >= _SAME_PHOTOS
        same[sorted(layer.probed)] = False
    return [
        k
        for k, concept in enumerate(concept_set.concepts)
        if same[k] and not (concept.confirmed or concept.id in concept_set.taught)
    ]
