"""Finding the SAE's width and penalty, which the paper sets by hand, and pruning it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from mcbm import maths
from mcbm.backbones.black_box import BlackBox
from mcbm.config import SaeSettings
from mcbm.discovery.codes import Codes
from mcbm.discovery.quality import Cut, Quality, ReconstructionScorer, choose_cut
from mcbm.discovery.sae import NO_STRETCH, Sae, Stretch, Training, train_sae
from mcbm.recipe import RECIPE
from mcbm.runtime.errors import McbmError

_SMALL_VALIDATION = 500
MOST_TRIALS = 2 * len(RECIPE.paper.penalties) + 1


@dataclass(frozen=True)
class Trial:
    width: int
    penalty: float
    focus: float
    quality: Quality


@dataclass(frozen=True)
class Discovery:
    sae: Sae
    """The latents that are kept, those that matter most to the black box first."""
    chosen: Trial
    trials: list[Trial]
    pruned: Quality
    counts: Tensor
    """On how many training photos each latent of the unpruned SAE fires."""
    photos: int
    curve: list[Cut]
    cutoff: int

    def first(self, count: int | None) -> "Discovery":
        """Keep only the most influential latents."""
        return replace(self, sae=self.sae.take(torch.arange(len(self.sae.bias))[:count]))


def first_width(features: int, photos: int, classes: int) -> int:
    """Guess at about five latents a class, within 4x the features and what the photos support."""
    wanted = 2 ** math.ceil(math.log2(max(5 * classes, min(256, photos / 8))))
    return max(4, min(wanted, 4 * features, photos // 2))


def discover(
    features: Tensor,
    labels: Tensor,
    n_train: int,
    black_box: BlackBox,
    settings: SaeSettings,
    seed: int,
    device: torch.device,
    on_trial: Callable[[int], None] = lambda _: None,
) -> Discovery:
    """Train on the first `n_train` rows; the rest are validation rows.

    The penalty is lowered, and then the width doubled, for as long as that recovers clearly
    more of the black box's loss. A general backbone may spend nearly all its variance on what the
    task does not need; then the search is repeated with a loss that favours what the head reads.
    """
    train, validation = features[:n_train], features[n_train:]
    first = n_train if len(validation) >= _SMALL_VALIDATION else 0
    rows = first + maths.sample_rows(len(features) - first, maths.CHUNK)
    scorer = ReconstructionScorer(
        features[rows], labels[rows], black_box, maths.is_imbalanced(labels)
    )
    trials: list[Trial] = []

    def attempt(width: int, penalty: float, focus: float) -> tuple[Sae, Trial]:
        training = Training(
            width,
            penalty,
            settings.learning_rate,
            settings.epochs,
            settings.patience,
            settings.normalise,
            seed,
        )
        stretch = Stretch.of_head(black_box.weight, features[rows], focus) if focus else NO_STRETCH
        sae = train_sae(train, validation, training, device, stretch)
        trials.append(Trial(width, penalty, focus, scorer.quality(sae)))
        on_trial(1)
        return sae, trials[-1]

    def is_better(new: Trial, old: Trial) -> bool:
        gain = new.quality.recovered_loss - old.quality.recovered_loss
        return gain > RECIPE.paper.worthwhile and new.quality.l0 <= RECIPE.paper.most_active

    width = settings.width or first_width(train.shape[1], n_train, len(black_box.bias))
    unit = 1.0 if settings.normalise else float(features[rows].var(0).sum().sqrt())
    penalties = (
        [settings.penalty] if settings.penalty else [p * unit for p in RECIPE.paper.penalties]
    )

    def search(focus: float) -> tuple[Sae, Trial]:
        best = attempt(width, penalties[0], focus)
        for penalty in penalties[1:]:
            if best[1].quality.recovered_loss >= RECIPE.paper.good_enough:
                break
            denser = attempt(width, penalty, focus)
            if not is_better(denser[1], best[1]):
                break
            best = denser
        return best

    sae, chosen = search(settings.focus or 0)
    if settings.focus is None and chosen.quality.recovered_loss < RECIPE.paper.poor:
        focused = search(RECIPE.paper.focus)
        sae, chosen = focused if is_better(focused[1], chosen) else (sae, chosen)
    can_grow = settings.width is None and 2 * width <= min(4 * train.shape[1], n_train // 4)
    if can_grow and chosen.quality.recovered_loss < RECIPE.paper.good_enough:
        wider = attempt(2 * width, chosen.penalty, chosen.focus)
        sae, chosen = wider if is_better(wider[1], chosen) else (sae, chosen)

    counts, sums = Codes.of(sae, train, device).totals(slice(0, n_train))
    if not counts.any():
        raise McbmError(
            "No SAE latent fires on any photo. Lower --sae.penalty, and check that the photos "
            "differ from each other."
        )
    curve = scorer.pruning_curve(sae, counts)
    cut = choose_cut(curve, chosen.quality.recovered_loss, settings.tolerance)
    influence = sums * (sae.decoder @ black_box.weight.T).std(1)
    order = influence.argsort(descending=True, stable=True)
    kept = sae.take(order[counts[order] >= cut.cutoff])
    pruned = scorer.quality(kept)
    return Discovery(kept, chosen, trials, pruned, counts, n_train, curve, cut.cutoff)
