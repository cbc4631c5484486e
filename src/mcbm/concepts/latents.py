"""An SAE's latents on a data set: where they fire, and the photos that stand for them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial

import torch
from torch import Tensor

from mcbm import maths, progress
from mcbm.annotators.roles import Examples
from mcbm.backbones.black_box import BlackBox
from mcbm.concepts.concept_set import Exemplars
from mcbm.concepts.examples import naming_examples
from mcbm.config import SaeSettings, Settings
from mcbm.discovery import tuning
from mcbm.discovery.codes import Codes
from mcbm.discovery.sae import Sae
from mcbm.discovery.saliency import Saliency
from mcbm.features.feature_set import FeatureSet
from mcbm.model.layer import ConceptLayer, Layer
from mcbm.store.stages import Stages, stage

_EXEMPLARS = 5
_SALIENCY_PHOTOS = 1024

Groups = dict[str, list[int]]
"""Each concept's name, and its latents."""


@stage("discovery", version=1)
def discover(
    seen: FeatureSet, black_box: BlackBox, settings: SaeSettings, seed: int
) -> tuning.Discovery:
    labels, n_train = seen.dataset.labels, seen.dataset.n_train
    with progress.bar("Training sparse autoencoders", tuning.MOST_TRIALS) as advance:
        discovery = tuning.discover(
            seen.vectors, labels, n_train, black_box, settings, seed, seen.device, advance
        )
        advance(tuning.MOST_TRIALS - len(discovery.trials))
    return discovery


@stage("saliency", version=2)
def fit_saliency(seen: FeatureSet) -> Saliency | None:
    if "maps" not in seen.extractor().backbone.shapes:
        return None
    rows = maths.sample_rows(seen.dataset.n_train, _SALIENCY_PHOTOS)
    return Saliency.of(seen.vectors[rows], seen.maps(rows).mean((1, 2), dtype=torch.float32))


@dataclass(frozen=True)
class Units(ABC):
    """What is named, and what chooses the photos that a labeller is asked about."""

    features: FeatureSet
    seed: int

    @cached_property
    @abstractmethod
    def codes(self) -> Codes: ...

    @cached_property
    @abstractmethod
    def examples(self) -> list[Examples]: ...

    def units(self, groups: Groups) -> Codes:
        """Return one activation per concept."""
        return self.codes.grouped(list(groups.values()), self.features.dataset.train)


@dataclass(frozen=True)
class Latents(Units):
    sae: Sae
    saliency: Saliency | None

    @cached_property
    def codes(self) -> Codes:
        return Codes.of(self.sae, self.features.pooled, self.features.device)

    @cached_property
    def examples(self) -> list[Examples]:
        vectors, train = self.features.pooled, self.features.dataset.train
        plain = naming_examples(self.codes, vectors, train, self.seed)
        lit = cache(lambda: self.heat_of([shown.top for shown in plain]))

        def heat(latent: int) -> Tensor | None:
            return lit()(plain[latent].top, [latent])

        return [replace(shown, heat=partial(heat, j)) for j, shown in enumerate(plain)]

    def heat_of(self, sets: list[Tensor]) -> Callable[[Tensor, Sequence[int]], Tensor | None]:
        """Fetch the maps of many sets of rows at once; return `heat(rows, latents)` for them."""
        if (saliency := self.saliency) is None:
            return lambda rows, latents: None
        fetched = torch.cat([*sets, torch.zeros(0, dtype=torch.long)]).unique()
        maps = self.features.maps(fetched)
        return lambda rows, latents: saliency.heat(
            maps[torch.searchsorted(fetched, rows.contiguous())], self.sae.decoder[latents].sum(0)
        )


def presence_codes(layer: Layer, vectors: Tensor) -> Codes:
    """Treat concepts as latents, which fire where they are present."""
    border, blocks = ConceptLayer(layer).border, maths.chunks(len(vectors))
    return Codes.of_blocks((layer(vectors[rows]) - border).relu() for rows in blocks)


def find_latents(
    seen: FeatureSet, black_box: BlackBox, settings: Settings, cached: Stages
) -> tuple[tuning.Discovery, Latents]:
    discovery = cached(discover)(seen, black_box, settings.sae, settings.seed)
    discovery = discovery.first(settings.max_concepts)
    return discovery, Latents(seen, settings.seed, discovery.sae, cached(fit_saliency)(seen))


@stage("exemplars", version=1)
def find_exemplars(latents: Latents, groups: Groups) -> list[Exemplars]:
    units, train = latents.units(groups), latents.features.dataset.train
    tops = [units.active(k, train)[0][:_EXEMPLARS] for k in range(len(groups))]
    heat = latents.heat_of(tops)
    return [
        Exemplars(rows.tolist(), heat(rows, members))
        for rows, members in zip(tops, groups.values(), strict=True)
    ]
