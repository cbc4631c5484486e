"""Grounded concepts: a look in a region, narrowed by one of the black box's latents."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from mcbm import progress
from mcbm.annotators.embedding.vocabulary import RANDOM_WORDS, Phrase
from mcbm.backbones.black_box import BlackBox
from mcbm.concepts import probes
from mcbm.concepts.class_names import ClassNames
from mcbm.concepts.latents import Groups, Latents
from mcbm.concepts.learning import derangement
from mcbm.concepts.looks import Look, LookScorer
from mcbm.concepts.regions import training_sample
from mcbm.config import HeadSettings
from mcbm.data.text import fold
from mcbm.discovery.sae import Sae
from mcbm.features.feature_set import FeatureSet
from mcbm.model.concept import Concept, region_title
from mcbm.model.heads import concept_values, learn_heads
from mcbm.model.layer import Layer, described
from mcbm.store.stages import stage

_TOP_PHOTOS = 20
_REGIONS_PER_LATENT = 6
_LATENT_PHOTOS = 8192
_NAMED_FROM = 0.25  # the look's chance on the latent's top photos
_CITED_FROM = 0.25  # the look's chance on the photos of a class that it would be cited for
ABSENCE_COST, _UNNAMED_COST = 1.5, 2.0
_LATENT_SHARES = (0, 0.72, 0.9)  # at a lean of 0, 0.5 and 1
_KEPT_AT_NCC, _KEPT_LATENTS, _FEW = [5.0, 7.0], 48, 100


@dataclass(frozen=True)
class Variant:
    latents: list[int]
    region: int | None
    phrase: Phrase | None
    """None if no name is true of it."""

    @property
    def look(self) -> Look:
        assert self.phrase is not None
        return self.phrase, self.region


def region_quality(latents: Latents, seen: FeatureSet) -> Tensor:
    """Return how well each region, and last the whole photo, predicts each latent: (R + 1, J)."""
    assert seen.regions is not None
    rows = training_sample(seen.dataset, _LATENT_PHOTOS // 4)
    codes, everywhere = latents.codes.of_rows(rows), [*range(seen.regions.shape[0]), None]
    return torch.stack([probes.explained(probes.inputs(seen, rows, r), codes) for r in everywhere])


@stage("places", version=1)
def place_latents(latents: Latents, seen: FeatureSet) -> list[int]:
    """Return the region that each latent can be read from best."""
    return region_quality(latents, seen)[:-1].argmax(0).tolist()


@stage("names", version=2)
def name_variants(latents: Latents, scorer: LookScorer, class_names: ClassNames) -> list[Variant]:
    """Give each latent the looks that are both usual and raised on its top photos.

    Every latent gets its best names, whether or not others have them too.
    """
    seen, rows = scorer.features, scorer.rows
    progress.say(f"Naming {latents.codes.units} latents.")
    quality = region_quality(latents, seen)
    looks = scorer.place([p for p in scorer.embedder.vocabulary.phrases if not class_names(p.text)])
    where = torch.tensor([len(quality) - 1 if r is None else r for _, r in looks], dtype=torch.long)
    chances = scorer.chances(looks) * seen.visibility(rows, [r for _, r in looks])
    usual, variants = chances.mean(0), []
    strengths, tops = latents.codes.of_rows(rows).topk(min(_TOP_PHOTOS, len(rows)), dim=0)
    for j, (strength, top) in enumerate(zip(strengths.T, tops.T, strict=True)):
        chance = strength @ chances[top] / strength.sum().clamp_min(1e-9)
        fit = chance * (chance - usual) * quality[where, j].clamp_min(0.01) ** 2
        fit, order = fit.masked_fill(chance < _NAMED_FROM, 0).sort(descending=True, stable=True)
        chosen: dict[int | None, Phrase] = {}
        for k in order[fit > 0].tolist():
            if len(chosen) == _REGIONS_PER_LATENT:
                break
            if looks[k][0] not in chosen.values():
                chosen.setdefault(looks[k][1], looks[k][0])
        own = [Variant([j], region, phrase) for region, phrase in chosen.items()]
        variants += own or [Variant([j], int(quality[:-1, j].argmax()), None)]
    return variants


def variants_of(groups: Groups, places: list[int], scorer: LookScorer) -> list[Variant]:
    """Place the names that another annotator gave: in the part they name, else their latent's."""
    variants = []
    phrases = scorer.embedder.vocabulary.lookup(groups)
    for phrase, (name, members) in zip(phrases, groups.items(), strict=True):
        phrase = phrase if phrase.text == name else Phrase(name)
        part = scorer.part_of(phrase)
        variants += [Variant([j], places[j] if part is None else part, phrase) for j in members]
    return variants


def merged(
    variants: Sequence[Variant], sae: Sae, black_box: BlackBox, lean: float
) -> list[Variant]:
    """Merge the latents that have one name and region, and that the black box reads alike.

    An SAE splits a common thing into many rare latents, and five of those cannot cover a class.
    At a `lean` of 0 latents have no share in a named concept, so its variants would be equal.
    """
    favoured = (sae.decoder @ black_box.weight.T).argmax(1).tolist()
    groups: dict[tuple[Phrase | None, int | None, int], list[int]] = {}
    for variant in variants:
        label = favoured[variant.latents[0]] if lean or not variant.phrase else 0
        alike = variant.phrase, variant.region, label
        groups.setdefault(alike, []).extend(variant.latents)
    return [Variant(latents, region, phrase) for (phrase, region, _), latents in groups.items()]


def concepts_of(variants: Sequence[Variant], region_names: Sequence[str | None]) -> list[Concept]:
    """Name the variants. Later ones of a name get a number: "yellow belly, 2"."""
    concepts, counts = [], Counter[str]()
    for k, variant in enumerate(variants):
        phrase, region = variant.phrase, variant.region
        place = "" if region is None else region_title(region_names, region)
        if phrase is None:
            look = f"pattern {variant.latents[0] + 1} in"
            name = f"{look} {place}"
        else:
            of_region = fold(phrase.thing) == fold(place) or phrase.thing in ("colour", "color")
            look = phrase.word if of_region and phrase.thing else f"{phrase.text} in"
            name = phrase.text
        counts[fold(name)] += 1
        name += f", {counts[fold(name)]}" * (counts[fold(name)] > 1)
        concepts.append(
            Concept(name, variant.latents, column=k, region=region, look=look, unnamed=not phrase)
        )
    return concepts


@stage("layer", version=1)
def learn_variants(
    latents: Latents,
    seen: FeatureSet,
    variants: list[Variant],
    scorer: LookScorer | None,
    lean: float,
    keep: Tensor | None,
) -> Layer:
    progress.say("Fitting a concept layer.")
    rows = _kept(training_sample(seen.dataset, _LATENT_PHOTOS), keep)
    codes = latents.codes.of_rows(rows)
    codes = torch.stack([codes[:, variant.latents].sum(1) for variant in variants], dim=1)
    named = torch.tensor([variant.phrase is not None for variant in variants])
    regions = [variant.region for variant in variants]
    scored = rows if scorer is None else scorer.rows
    chances = torch.zeros(len(scored), len(variants))
    if scorer is not None:
        chances[:, named] = scorer.chances([v.look for v in variants if v.phrase])
        chances, scored = (
            (chances, scored) if keep is None else (chances[keep[scored]], scored[keep[scored]])
        )
    odds = (chances + 0.03).log() - (1.03 - chances).log()
    shares = torch.where(named, float(np.interp(lean, (0, 0.5, 1), _LATENT_SHARES)), 1)
    layer = probes.look_and_latent(seen, regions, (scored, odds), (rows, codes), shares)
    layer = layer.standardised(seen.train)
    x, visible = seen.vectors[scored], seen.visibility(scored, regions)
    values = concept_values(layer, x)
    known = torch.where(named, chances * visible, (values > 1).float())
    costs = head_costs(chances.masked_fill(~named, torch.nan), visible, values, seen, scored)
    return replace(described(layer, x, known.__getitem__), costs=costs)


def _kept(rows: Tensor, keep: Tensor | None) -> Tensor:
    return rows if keep is None else rows[keep[rows]]


def head_costs(
    chances: Tensor, visible: Tensor, values: Tensor, seen: FeatureSet, rows: Tensor
) -> Tensor:
    """Return (K, 2, C): what the head pays to count each concept for and against each class.

    The less often a name is true where it would be cited, the more its weight costs; and if it is
    seldom true, it cannot be cited. NaN chances are those of a concept without a name.
    """
    weight, labels = visible * (values.relu() + 0.5), seen.dataset.labels[rows]
    sums = torch.zeros(len(seen.dataset.classes), 2, values.shape[1])
    sums.index_add_(0, labels, torch.stack([chances * weight, weight], dim=1))
    true = sums[:, 0] / (sums[:, 1] + 0.05)
    best = true.nan_to_num(0).amax(1, keepdim=True).clamp_min(1e-6)
    allowed = (true > _CITED_FROM) | (true >= 0.9 * best)  # Every class needs some reason.
    citing = torch.where(allowed, best / true.clamp_min(1e-6), torch.inf)
    unnamed = 1.0 if true.isnan().all() else _UNNAMED_COST
    citing = citing.masked_fill(true.isnan(), unnamed)
    against = torch.where(true.isnan(), unnamed, 1) * ABSENCE_COST
    return torch.stack([citing.T, against.T], dim=1)


@stage("chosen", version=2)
def useful_variants(
    seen: FeatureSet, variants: list[Variant], layer: Layer, balance: bool | None
) -> list[int]:
    """Keep what a sparse head uses, and one variant of each of the most influential latents.

    While that is few, one variant of every other name is kept too.
    """
    heads = learn_heads(seen, layer, _KEPT_AT_NCC, HeadSettings(balance=balance), None)
    used = {int(k) for head in heads for k in head.weight.any(1).nonzero()}
    first = {v.latents[0]: k for k, v in reversed(list(enumerate(variants)))}
    used |= {k for latent, k in first.items() if latent < _KEPT_LATENTS}
    for k, variant in enumerate(variants):
        if len(used) < _FEW and all(variants[j].phrase != variant.phrase for j in used):
            used.add(k)
    return sorted(used)


def shuffled(variants: list[Variant], seed: int) -> list[Variant]:
    """Give each variant's latent the look and the region of another."""
    others = derangement(len(variants), seed).tolist()
    return [
        replace(variants[k], latents=own.latents) for own, k in zip(variants, others, strict=True)
    ]


@stage("layer", version=1)
def learn_random_words(
    scorer: LookScorer, regions: list[int | None], seed: int, keep: Tensor | None
) -> Layer:
    """The paper's control: a random word in each region, without any latent."""
    scores = torch.zeros(len(scorer.rows), len(regions))
    for region in dict.fromkeys(regions):
        own = [k for k, other in enumerate(regions) if other == region]
        words = scorer.random(min(len(regions), RANDOM_WORDS), seed, region)
        scores[:, own] = words[:, [k % RANDOM_WORDS for k in own]]
    kept = torch.ones(len(scores), dtype=torch.bool) if keep is None else keep[scorer.rows]
    targets, seen = (scorer.rows[kept], scores[kept]), scorer.features
    layer = probes.look_and_latent(seen, regions, targets, targets, torch.zeros(len(regions)))
    return layer.standardised(seen.train)
