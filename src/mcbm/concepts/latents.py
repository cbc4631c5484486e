"""An SAE's latents on a data set: where they fire, and the photos that stand for them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial

import torch
from torch import Tensor

from mcbm import maths, progress
from mcbm.backbones.black_box import BlackBox
from mcbm.concepts.concept_set import Exemplars
from mcbm.concepts.examples import Examples, naming_examples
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

Groups = list[list[int]]
"""Each concept's latents."""


@stage("discovery")
def discover(
    seen: FeatureSet, black_box: BlackBox, settings: SaeSettings, seed: int
) -> tuning.Discovery:
    with progress.bar("Training sparse autoencoders", tuning.MOST_TRIALS) as advance:
        discovery = tuning.discover(
            *seen.pooled_in_use(), black_box, settings, seed, seen.device, advance
        )
        advance(tuning.MOST_TRIALS - len(discovery.trials))
    return discovery


@stage("saliency")
def fit_saliency(seen: FeatureSet) -> Saliency | None:
    if "maps" not in seen.extractor().backbone.shapes:
        return None
    rows = maths.sample_rows(seen.dataset.n_train, _SALIENCY_PHOTOS)
    rows = rows[seen.dataset.used[rows]]
    return Saliency.of(seen.vectors[rows], seen.maps(rows).mean((1, 2), dtype=torch.float32))


@dataclass(frozen=True)
class Looks(ABC):
    """Latents or patterns, before they have names. Their codes choose the photos to ask about."""

    features: FeatureSet
    seed: int

    @cached_property
    @abstractmethod
    def codes(self) -> Codes: ...

    @cached_property
    @abstractmethod
    def examples(self) -> list[Examples]: ...

    def grouped(self, groups: Groups) -> Codes:
        """Return one activation per concept."""
        return self.codes.grouped(groups, self.features.dataset.train)


@dataclass(frozen=True)
class Latents(Looks):
    sae: Sae
    saliency: Saliency | None

    @cached_property
    def codes(self) -> Codes:
        features = self.features
        return Codes.of(self.sae, features.pooled, features.device).only(features.dataset.used)

    @cached_property
    def examples(self) -> list[Examples]:
        plain = naming_examples(self.codes, self.features, self.seed)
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


def presence_codes(layer: Layer, features: FeatureSet) -> Codes:
    """Treat concepts as latents, which fire where they are present."""
    border, blocks = ConceptLayer(layer).border, features.vectors.split(maths.CHUNK)
    return Codes.of_blocks((layer(x) - border).relu() for x in blocks).only(features.dataset.used)


def find_latents(
    seen: FeatureSet,
    black_box: BlackBox,
    settings: Settings,
    cached: Stages,
    pinned: tuning.Discovery | None = None,
) -> tuple[tuning.Discovery, Latents]:
    discovery = pinned or cached(discover)(seen, black_box, settings.sae, settings.seed)
    discovery = discovery.first(settings.max_concepts)
    return discovery, Latents(seen, settings.seed, discovery.sae, cached(fit_saliency)(seen))


@stage("exemplars")
def find_exemplars(latents: Latents, groups: Groups) -> list[Exemplars]:
    units, train = latents.grouped(groups), latents.features.dataset.train
    tops = [units.active(k, train)[0][:_EXEMPLARS] for k in range(len(groups))]
    heat = latents.heat_of(tops)
    return [
        Exemplars(rows.tolist(), heat(rows, members))
        for rows, members in zip(tops, groups, strict=True)
    ]
