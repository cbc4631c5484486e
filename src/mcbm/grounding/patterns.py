"""The two kinds of pattern: detectors of one look in one small place, and whole-photo latents."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from mcbm import maths, progress
from mcbm.concepts.detectors import layer_of
from mcbm.concepts.examples import Examples, naming_examples
from mcbm.concepts.latents import Looks, presence_codes
from mcbm.data.sampling import training_sample
from mcbm.discovery.codes import Codes
from mcbm.discovery.sae import Sae
from mcbm.discovery.windows import find_patterns
from mcbm.features.feature_set import FeatureSet
from mcbm.features.place import WINDOWS, Place
from mcbm.features.regions import patch_around, window_centres
from mcbm.grounding.survey import Survey
from mcbm.grounding.twins import distinct
from mcbm.model.concept import Concept
from mcbm.model.layer import Layer, described
from mcbm.recipe import RECIPE
from mcbm.store.records import key
from mcbm.store.stages import stage


def learning_rows(seen: FeatureSet) -> Tensor:
    """A sample of training photos, so that the cost of learning does not grow with the data."""
    classes = len(seen.dataset.classes)
    wanted = min(
        max(RECIPE.patterns.photos, RECIPE.patterns.photos_per_class * classes),
        RECIPE.patterns.most_photos,
    )
    return training_sample(seen.dataset, max(wanted, RECIPE.patterns.fewest_per_class * classes))


def window_patterns(
    seen: FeatureSet, rows: Tensor, gated: Place, width: int | None, seed: int
) -> Layer:
    """Learn detectors from these photos. Of those that are one look, the most telling stays."""
    data, (fewest, most), recipe = seen.dataset, RECIPE.patterns.widths, RECIPE.patterns
    usual = max(recipe.width_per_class * len(data.classes), fewest)
    if data.normal is not None:
        usual = recipe.defects_per_class * (len(data.classes) - 1)
    photos = seen.read(rows, WINDOWS), gated, data.labels[rows]
    weight = find_patterns(*photos, width or min(usual, most), seed, seen.device, data.normal)
    layer, x = layer_of(seen, gated, weight), seen.vectors[rows]
    found = (layer(x) > RECIPE.patterns.found).float()
    alive = ((found.sum(0) > 1) & (found.mean(0) < 1)).nonzero()[:, 0].tolist() or [0]
    layer = described(layer.take(alive).standardised(x), x, found[:, alive].__getitem__)
    layer = layer.take(distinct(layer(x), Survey.of(seen, layer, gated)))
    softness = recipe.softness if data.normal is None else 0  # A defect's size decides.
    return replace(layer, softness=torch.full_like(layer.bias, softness))


@stage("patterns")
def learn_patterns(seen: FeatureSet, gated: Place, width: int | None, seed: int) -> Layer:
    progress.say("Finding patterns in the windows that matter.")
    return window_patterns(seen, learning_rows(seen), gated, width, seed).standardised(seen.learned)


def overall_looks(sae: Sae, train: maths.Rows) -> Layer:
    """Return the latents before their ReLU, so that a pattern is present where its latent fires."""
    counts, sums = Codes.of(sae, train, torch.device("cpu")).totals(slice(0, len(train)))
    typical = (sums / counts.clamp_min(1)).float().clamp_min(1e-6)
    softness = torch.full_like(typical, RECIPE.overall.softness)
    linear = sae.encoder, sae.bias - sae.encoder @ sae.centre
    layer = Layer(
        *linear, typical, -typical, RECIPE.overall.typical_odds / typical, softness=softness
    )
    return layer.standardised(train)


def overall_concept(sae: Sae, latent: int) -> Concept:
    name = f"overall look {latent + 1}"
    return Concept(name, [latent], kind="pattern", id=key(sae.encoder[latent]))


@stage("homes")
def find_homes(seen: FeatureSet, patterns: Layer, names: Sequence[str | None]) -> list[int | None]:
    """Return the region that each pattern lies in, if any: a named one, or else the smallest."""
    survey = Survey.of(seen, patterns, WINDOWS)
    holds = (survey.inside > RECIPE.patterns.lies_in) & (survey.areas < RECIPE.patterns.small)
    ranks = (survey.areas + torch.tensor([not name for name in names])).where(holds, torch.inf)
    return [int(rank.argmin()) if rank.isfinite().any() else None for rank in ranks]


@dataclass(frozen=True)
class Patterns(Looks):
    layer: Layer
    homes: list[int | None]
    region_names: list[str | None]

    @cached_property
    def codes(self) -> Codes:
        return presence_codes(self.layer, self.features)

    @cached_property
    def examples(self) -> list[Examples]:
        data, (detectors,) = self.features.dataset, self.layer.probes
        plain = naming_examples(self.codes, self.features, self.seed)

        def with_patches(j: int, shown: Examples) -> Examples:
            windows = self.features.read(shown.top, WINDOWS)
            best = detectors.place.chances(windows, detectors.weight[[j]])[..., 0].argmax(1)
            patches = patch_around(window_centres()[best])
            return replace(
                shown, patches=patches, region_name=self._lies_in(j), classes=data.classes
            )

        return [with_patches(j, shown) for j, shown in enumerate(plain)]

    def _lies_in(self, j: int) -> str | None:
        return None if (home := self.homes[j]) is None else self.region_names[home]

    def concept(self, j: int) -> Concept:
        """Return "pattern 12", or "pattern 12 in wings" if it lies in a region with a name."""
        name, home, (detectors,) = f"pattern {j + 1}", self.homes[j], self.layer.probes
        return Concept(
            f"{name} in {where}" if (where := self._lies_in(j)) else name,
            [j],
            region=home,
            look=None if home is None else f"{name} in",
            kind="pattern",
            id=key(detectors.weight[j]),
        )
