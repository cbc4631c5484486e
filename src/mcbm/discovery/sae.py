"""The paper's sparse autoencoder (equation 1) and its training."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from mcbm import maths
from mcbm.discovery.active import Active

_BATCH = 256
_STEPS = 600  # enough for small sets; larger ones get _MIN_EPOCHS
_MIN_EPOCHS = 8
_BLOCK = 2**18  # weights
_SPARSE_BELOW = 0.08  # of the codes
_PEAK_RATE = 0.25  # divided by sqrt(features): a step relative to a unit vector's entries


@dataclass(frozen=True)
class Sae:
    """h = ReLU(encoder (a - centre) + bias); the reconstruction is h decoder + centre."""

    encoder: Tensor
    """(latents, features)"""
    bias: Tensor
    decoder: Tensor
    """(latents, features)"""
    centre: Tensor

    def before_relu(self, features: Tensor) -> Tensor:
        return functional.linear(features.to(self.centre) - self.centre, self.encoder, self.bias)

    def encode(self, features: Tensor) -> Tensor:
        return self.before_relu(features).relu_()

    def decode(self, codes: Tensor) -> Tensor:
        return torch.addmm(self.centre, codes, self.decoder)

    def take(self, latents: Tensor) -> "Sae":
        return Sae(self.encoder[latents], self.bias[latents], self.decoder[latents], self.centre)

    def to(self, device: torch.device | str) -> "Sae":
        return Sae(*(t.to(device) for t in (self.encoder, self.bias, self.decoder, self.centre)))


@dataclass(frozen=True)
class Training:
    width: int
    penalty: float
    learning_rate: float | None = None
    epochs: int | None = None
    patience: int = 50
    normalise: bool = True
    seed: int = 0


@dataclass(frozen=True)
class Stretch:
    """Lengthens a few directions of the feature space, so that errors along them cost more."""

    axes: Tensor
    """(directions, features), orthonormal."""
    gain: float

    @classmethod
    def of_head(cls, weight: Tensor, features: Tensor, share: float) -> "Stretch":
        """Stretch what a head (C, D) reads until it holds at least `share` of the variance."""
        axes = torch.linalg.svd(weight - weight.mean(0), full_matrices=False).Vh[: len(weight) - 1]
        centred = features - features.mean(0)
        now = float((centred @ axes.T).square().sum() / centred.square().sum().clamp_min(1e-12))
        return cls(axes, math.sqrt(max(1, share / (1 - share) * (1 - now) / max(now, 1e-6))))

    def __call__(self, rows: Tensor, power: int = 1) -> Tensor:
        if self.gain == 1:
            return rows
        axes = self.axes.to(rows)
        return rows + (self.gain**power - 1) * (rows @ axes.T) @ axes


NO_STRETCH = Stretch(torch.zeros(0), 1)


def train_sae(
    train: Tensor,
    validation: Tensor,
    training: Training,
    device: torch.device,
    stretch: Stretch = NO_STRETCH,
) -> Sae:
    """Minimise squared error + penalty * L1 with Adam; keep the best epoch on `validation`.

    Decoder rows stay at unit length, or the penalty could be dodged by scaling. With
    `normalise`, the loss is taken on centred features of unit mean square norm, so that one
    range of penalties suits every backbone; the result always reads and writes raw features.
    """
    n, size = train.shape
    random = maths.generator(training.seed)
    sample = train[maths.sample_rows(n, maths.CHUNK, training.seed)].to(device, torch.float32)
    stretch, mean = replace(stretch, axes=stretch.axes.to(device)), sample.mean(0)
    sample = stretch(sample - mean)
    spread = sample.square().sum(1).mean().sqrt().clamp_min(1e-12)
    scale = spread if training.normalise else torch.ones_like(spread)
    held = stretch(validation[: maths.CHUNK].to(device) - mean) / scale

    trainer = _Trainer(_initial(sample, training.width, spread / scale, random))
    per_epoch = math.ceil(n / _BATCH)
    epochs = training.epochs or max(_MIN_EPOCHS, math.ceil(_STEPS / per_epoch))
    steps = epochs * per_epoch
    warm_up = min(steps // 10, 500)
    best, lowest, waited = trainer.snapshot(), math.inf, 0
    step = 0
    for _ in range(epochs):
        for block in torch.randperm(n, generator=random).tensor_split(math.ceil(per_epoch / 64)):
            rows = stretch(train[block].to(device) - mean).div_(scale)
            for batch in rows.tensor_split(math.ceil(len(rows) / _BATCH)):
                step += 1
                decay = min(1.0, step / 10, max(0.02, 2.5 * (1 - step / steps)))
                rate = training.learning_rate or _PEAK_RATE / math.sqrt(size) * decay * 0.2
                trainer.step(batch, training.penalty * min(1, step / (warm_up + 1)), rate)
        loss = trainer.loss(held, training.penalty)
        waited += 1
        if loss < lowest or step <= warm_up:
            best, lowest, waited = trainer.snapshot(), loss if step > warm_up else math.inf, 0
        if waited >= training.patience:
            break
    decoder, centre = (stretch(rows, -1) * scale for rows in (best.decoder, best.centre))
    return Sae(stretch(best.encoder) / scale, best.bias, decoder, centre + mean).to("cpu")


def _initial(centred: Tensor, width: int, norm: Tensor, random: torch.Generator) -> Sae:
    """Start each latent at a training photo, so that none starts dead."""
    picks = torch.randperm(max(width, len(centred)), generator=random)[:width] % len(centred)
    noise = torch.randn(width, centred.shape[1], generator=random).to(centred)
    decoder = functional.normalize(
        functional.normalize(centred[picks]) + 0.1 * functional.normalize(noise)
    )
    bias = -0.15 * norm * torch.ones_like(decoder[:, 0])
    # Scale the encoder so that the first reconstructions have the right size.
    x = functional.normalize(centred[:512]) * norm
    rebuilt = functional.linear(x, decoder, bias).relu() @ decoder
    gain = ((rebuilt * x).sum() / rebuilt.square().sum().clamp_min(1e-12)).clamp(1e-3, 1)
    return Sae(decoder * gain, bias * gain, decoder, torch.zeros_like(decoder[0]))


class _Trainer:
    """Adam with the gradients written out, and no graph.

    On a CPU a large SAE is updated a block of latents at a time, while that is in the core's cache.
    """

    def __init__(self, sae: Sae) -> None:
        self.sae = sae
        self.parameters = [sae.encoder, sae.bias, sae.decoder, sae.centre]
        width, size = sae.decoder.shape
        self.large = sae.bias.is_cpu and width * size > _BLOCK
        self.blocks = list(maths.chunks(width, max(1, _BLOCK // size) if self.large else width))
        groups = [[sae.encoder[rows], sae.decoder[rows]] for rows in self.blocks]
        self.optimisers = [
            torch.optim.Adam(group, betas=(0.9, 0.99), fused=True)
            for group in [[sae.bias, sae.centre], *groups]
        ]

    def gradients(self, x: Tensor, penalty: float) -> Iterator[list[Tensor]]:
        """Yield those of the bias and the centre, then of each block's encoder and decoder."""
        sae, scale = self.sae, 2 / len(x)
        centred = x - sae.centre
        codes = torch.addmm(sae.bias, centred, sae.encoder.T).relu_()
        if self.large and len(nonzero := codes.nonzero()) < _SPARSE_BELOW * codes.numel():
            active = Active(*nonzero.T, *codes.shape)
            values = codes[active.rows, active.columns]
            error = active.times(values, sae.decoder).sub_(centred).mul_(scale)
            back = active.sampled(error, sae.decoder).add_(penalty / len(x))
            bias = torch.zeros_like(sae.bias).index_add_(0, active.columns, back)
            blocks = active.transposed_times([(back, centred), (values, error)], self.blocks)
        else:
            error = torch.addmm(centred, codes, sae.decoder, beta=-scale, alpha=scale)
            back = (error @ sae.decoder.T).add_(penalty / len(x)).mul_(codes.sign())
            bias = back.sum(0)
            blocks = ([back.T[block] @ centred, codes.T[block] @ error] for block in self.blocks)
        yield [bias, error.sum(0) - bias @ sae.encoder]
        yield from blocks

    def step(self, x: Tensor, penalty: float, rate: float) -> None:
        for optimiser, gradients in zip(self.optimisers, self.gradients(x, penalty), strict=True):
            (group,) = optimiser.param_groups
            group["lr"], decoder = rate, group["params"][1]
            if is_block := optimiser is not self.optimisers[0]:
                # The part of the gradient that would only change a row's length is of no use.
                along = torch.linalg.vecdot(gradients[1], decoder)[:, None]
                gradients[1].addcmul_(decoder, along, value=-1)
            for parameter, gradient in zip(group["params"], gradients, strict=True):
                parameter.grad = gradient
            optimiser.step()
            optimiser.zero_grad()
            if is_block:
                decoder /= decoder.norm(dim=1, keepdim=True)

    def loss(self, x: Tensor, penalty: float) -> float:
        codes = self.sae.encode(x)
        return float((self.sae.decode(codes) - x).square().sum() + penalty * codes.sum()) / len(x)

    def snapshot(self) -> Sae:
        return Sae(*(parameter.clone() for parameter in self.parameters))
