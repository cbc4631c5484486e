"""Patterns in windows: a sparse autoencoder finds looks, and each is tuned into a detector."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional

from mcbm import maths
from mcbm.features.place import BEST_WINDOWS, Place
from mcbm.recipe import RECIPE


@dataclass(frozen=True)
class _Windows:
    """The windows of some photos that matter most, whitened and without their intercept."""

    x: Tensor
    """(N, windows, F - 1)"""
    gate: Tensor
    """(N, windows)"""
    labels: Tensor
    normal: int | None
    """The class for which no pattern may speak."""
    centre: Tensor
    whitening: Tensor

    @classmethod
    def of(
        cls, windows: Tensor, place: Place, labels: Tensor, normal: int | None, device: torch.device
    ) -> "_Windows":
        gate = place.matters(windows)
        gate, kept = gate.topk(RECIPE.patterns.kept_windows if place.gate else gate.shape[1])
        x = windows[torch.arange(len(windows))[:, None], kept, 1:].to(device)
        centre, whitening = _whitening(x, gate.to(device))
        gate = place.matters(windows, RECIPE.gate.focus).gather(1, kept).to(device)
        return cls(x.sub_(centre) @ whitening, gate, labels.to(device), normal, centre, whitening)

    @cached_property
    def weights(self) -> Tensor:
        """(N,) what each photo counts for."""
        labels = self.labels.cpu()
        even = maths.class_weights(labels) if maths.is_imbalanced(labels) else labels * 0 + 1.0
        return even.to(self.x)

    def probes(self, directions: Tensor, thresholds: Tensor) -> Tensor:
        slopes = directions @ self.whitening.T
        intercepts = (-thresholds - slopes @ self.centre)[:, None]
        return RECIPE.patterns.sharpness * torch.cat([intercepts, slopes], dim=1).cpu()


@torch.inference_mode(False)  # Unlike the rest of a fit, this needs gradients.
def find_patterns(
    windows: Tensor,
    place: Place,
    labels: Tensor,
    width: int,
    seed: int,
    device: torch.device,
    normal: int | None = None,
) -> Tensor:
    """Return the weights (patterns, F) of probes for `place`, the most telling first.

    `windows` is (N, windows, F). With a `normal` class, they are patterns of what that lacks.
    """
    random, shown = maths.generator(seed), _Windows.of(windows, place, labels, normal, device)
    drawn = _telling(shown, random) if normal is None else _abnormal(shown)
    directions, thresholds, influence = _tuned(
        shown, top_k_autoencoder(drawn, width, random), random
    )
    return shown.probes(directions, thresholds)[
        influence.argsort(descending=True, stable=True).cpu()
    ]


@torch.inference_mode(False)
def learned_again(
    probes: Tensor,
    windows: Tensor,
    place: Place,
    labels: Tensor,
    device: torch.device,
    normal: int | None,
) -> Tensor:
    """Return probes of the same looks, as these photos alone would have taught them.

    Each starts from the mean of the windows where it is highest, which keeps its look and drops
    what tuning has learned of other photos.
    """
    shown = _Windows.of(windows, place, labels, normal, device)
    best = [place.chances(part, probes).max(1) for part in windows.split(RECIPE.patterns.batch)]
    chances, where = map(torch.cat, zip(*best, strict=True))
    chances, rows = chances.topk(min(RECIPE.patterns.typical, len(chances)), dim=0)
    tops = (windows[rows, where.gather(0, rows), 1:].to(device) - shown.centre) @ shown.whitening
    latents = functional.normalize((tops * chances.to(tops)[..., None]).sum(0))
    return shown.probes(*_tuned(shown, latents, maths.generator(0))[:2])


def _whitening(x: Tensor, gate: Tensor) -> tuple[Tensor, Tensor]:
    """Return the centre of the windows that matter, and a map that damps their widest axes.

    What all of a subject's windows share would else hide what tells them apart. The mapped windows
    have a mean square length of 1.
    """
    rows = maths.sample_rows(len(x), 512)
    flat, share = x[rows].flatten(0, 1), gate[rows].flatten() / gate[rows].sum()
    flat = flat - (centre := share @ flat)
    variances, axes = torch.linalg.eigh((flat.T @ (flat * share[:, None])).cpu())
    gains = (variances.relu() + variances.mean().clamp_min(1e-9)).rsqrt()
    gains /= (variances * gains**2).sum().clamp_min(1e-9).sqrt()
    return centre, ((axes * gains) @ axes.T).to(x)


def _telling(shown: _Windows, random: torch.Generator) -> Tensor:
    """Draw windows by their gate, times the square of how well each alone tells its class."""
    gate = (shown.gate * shown.weights[:, None]).flatten().cpu()
    drawn = torch.multinomial(
        gate, min(RECIPE.patterns.drawn, 2 * len(gate)), True, generator=random
    )
    x, labels = shown.x.flatten(0, 1)[drawn], shown.labels[drawn // shown.x.shape[1]]
    classes = int(shown.labels.max()) + 1

    def loss(rows: slice, logits: Tensor) -> tuple[Tensor, Tensor]:
        value = functional.cross_entropy(logits, labels[rows], reduction="sum")
        return value, logits.softmax(1) - functional.one_hot(labels[rows], classes)

    whitener = maths.Whitener(x[: maths.CHUNK].cpu(), x.device)
    weight, bias = (t.to(x) for t in whitener.fit(x, classes, loss, 1e-4, 15, 0.2 / classes))
    tells = functional.linear(x, weight, bias).softmax(1).gather(1, labels[:, None])[:, 0]
    return x[torch.multinomial(tells.cpu() ** 2 + 1e-9, len(x), True, generator=random)]


def _abnormal(shown: _Windows) -> Tensor:
    """Return each other photo's windows that are least like any of a normal photo."""
    normal = shown.labels == shown.normal
    usual = shown.x[normal].flatten(0, 1)
    usual = functional.normalize(usual[maths.sample_rows(len(usual), RECIPE.patterns.drawn)])
    found = []
    for x, gate in zip(shown.x[~normal].split(32), shown.gate[~normal].split(32), strict=True):
        novelty = gate * (1 - (functional.normalize(x, dim=2) @ usual.T).amax(2))
        found.append(x.take_along_dim(novelty.topk(RECIPE.patterns.abnormal).indices[..., None], 1))
    return torch.cat(found).flatten(0, 1)


def top_k_autoencoder(x: Tensor, width: int, random: torch.Generator) -> Tensor:
    """Return the unit decoder rows of an autoencoder that rebuilds a row from its best latents."""
    start = functional.normalize(x[torch.randint(len(x), (width,), generator=random)])
    encoder, decoder = (0.6 * start).requires_grad_(), start.clone().requires_grad_()
    optimiser = torch.optim.Adam([encoder, decoder], RECIPE.patterns.sae_rate, fused=True)
    for rows in torch.randint(
        len(x),
        (RECIPE.patterns.sae_steps, min(RECIPE.patterns.sae_batch, len(x))),
        generator=random,
    ):
        codes = (batch := x[rows]) @ encoder.T
        least = codes.detach().topk(min(RECIPE.patterns.active, width)).values[:, -1:].relu()
        rebuilt = (codes * (codes >= least)) @ functional.normalize(decoder)
        optimiser.zero_grad()
        (rebuilt - batch).square().sum(1).mean().backward()
        optimiser.step()
    return functional.normalize(decoder.detach())


def _tuned(shown: _Windows, latents: Tensor, random: torch.Generator) -> tuple[Tensor, ...]:
    """Return directions, thresholds and their influence on a head that is then thrown away."""
    x, gate, labels, weights = shown.x, shown.gate, shown.labels, shown.weights
    members = functional.one_hot(labels).to(x)
    evident = torch.tensor([c != shown.normal for c in range(members.shape[1])]).to(x)

    def values(directions: Tensor, thresholds: Tensor, rows: Tensor | slice) -> Tensor:
        cosines = (functional.normalize(directions) @ x[rows].flatten(0, 1).T).unflatten(
            1, (-1, x.shape[1])
        )
        with torch.no_grad():
            chances = (
                (cosines - thresholds[:, None, None]).mul_(RECIPE.patterns.sharpness).sigmoid_()
            )
            best = chances.mul_(gate[rows]).topk(BEST_WINDOWS, sorted=False).indices
        chances = (
            RECIPE.patterns.sharpness * (cosines.gather(2, best) - thresholds[:, None, None])
        ).sigmoid()
        return (chances * gate[rows].expand_as(cosines).gather(2, best)).mean(2).T

    def evidence(found: Tensor) -> Tensor:
        if shown.normal is not None:  # In a sum, every pattern would learn every kind of defect.
            best = (found[..., None] * head).topk(min(RECIPE.patterns.deciding, len(head)), dim=1)
            return RECIPE.patterns.boost * best.values.sum(1)
        kept = torch.rand(found.shape, generator=random).to(x) > RECIPE.patterns.dropout
        return (found * kept / (1 - RECIPE.patterns.dropout)) @ head

    def on_all(directions: Tensor, thresholds: Tensor) -> Tensor:
        return torch.cat(
            [values(directions, thresholds, r) for r in maths.chunks(len(x), RECIPE.patterns.batch)]
        )

    # A threshold starts where about one class's share of the photos pass it, inside the gate.
    shut = (gate < gate.amax(1, keepdim=True) / 2)[..., None]
    tops = [
        (x[r] @ latents.T - 2 * shut[r]).amax(1)
        for r in maths.chunks(len(x), RECIPE.patterns.batch)
    ]
    share = 1 / len(evident) if shown.normal is None else (members @ evident).mean() / evident.sum()
    thresholds = torch.cat(tops).quantile(1 - share, dim=0)
    means = on_all(latents, thresholds).T @ (members / members.sum(0).clamp_min(1))
    head, bias = 5 * (means - means.mean(1, keepdim=True)).relu() * evident, 0 * evident
    directions = latents.clone()
    groups = [
        ([directions, thresholds], RECIPE.patterns.rate),
        ([head, bias], RECIPE.patterns.head_rate),
    ]
    optimiser = torch.optim.Adam(
        [{"params": [p.requires_grad_() for p in group], "lr": rate} for group, rate in groups],
        fused=True,
    )
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1, 0, RECIPE.patterns.steps)
    for _ in range(RECIPE.patterns.steps):
        rows = torch.randperm(len(x), generator=random)[: RECIPE.patterns.batch]
        logits = evidence(values(directions, thresholds, rows)) + bias
        mistakes = functional.cross_entropy(logits, labels[rows], reduction="none") * weights[rows]
        drift = (functional.normalize(directions) - latents).square().sum(1)
        optimiser.zero_grad()
        (mistakes.mean() + RECIPE.patterns.ridge * drift.mean()).backward()
        optimiser.step()
        schedule.step()
        head.detach().clamp_(min=0).mul_(evident)
    directions, thresholds = functional.normalize(directions.detach()), thresholds.detach()
    influence = head.detach().std(1) * on_all(directions, thresholds).std(0)
    return directions, thresholds, influence
