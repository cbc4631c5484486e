"""Training a black box on the user's photos."""

import math
from dataclasses import dataclass, replace
from itertools import takewhile
from pathlib import Path
from statistics import median

import torch
from PIL import ImageOps
from torch import Tensor, nn
from torch.nn import functional

from mcbm import maths, progress
from mcbm.backbones.backbone import Backbone
from mcbm.backbones.batches import ahead, batch_size, decode_batch
from mcbm.backbones.black_box import BlackBox
from mcbm.backbones.devices import has_fast_bfloat16, is_out_of_memory
from mcbm.backbones.taps import named_layers
from mcbm.config import FinetuneSettings
from mcbm.data.dataset import Dataset
from mcbm.runtime.errors import McbmError
from mcbm.store import records

State = dict[str, Tensor]


@dataclass(frozen=True)
class Checkpoint:
    """Everything at the end of an epoch. Epoch 0 is the frozen probe."""

    inputs: str
    scores: list[float]
    """Balanced accuracy on the validation photos, by epoch."""
    best: State
    last: State
    optimiser: list[State]

    @property
    def best_epoch(self) -> int:
        return max(range(len(self.scores)), key=lambda epoch: (self.scores[epoch], epoch))

    @property
    def stalled(self) -> int:
        """Epochs since the best trained one: scores often dip below the probe's, then rise."""
        latest_first = self.scores[:0:-1]
        return latest_first.index(max(latest_first)) if latest_first else 0


def default_rate(net: nn.Module, *, all_layers: bool) -> float:
    """Batch normalisation lets the weights before it have any scale, and Adam's step does not
    follow it: 3e-4 barely moves timm's resnet18.a1, whose weights are of size 0.24.

    Early layers bear less: at the rate that suits the last ones, they lose what they knew.
    """
    modules = list(net.modules())
    sizes = [m.weight.detach().square().mean().sqrt() for m in modules if isinstance(m, nn.Conv2d)]
    if sizes and any(isinstance(module, nn.BatchNorm2d) for module in modules):
        return (0.005 if all_layers else 0.015) * median(map(float, sizes))
    return 2e-5


def schedule(step: int, steps: int) -> float:
    """Return the share of the peak rate: a cosine decay, after a warm-up over 5% of the steps.

    The warm-up takes at least 20, or a small set's first steps would undo the probe.
    """
    warm = min(1, (step + 1) / max(steps / 20, 20))
    return warm * (1 + math.cos(math.pi * (step + 1) / steps)) / 2


def layers_before(net: nn.Module, first: str | None) -> list[nn.Module]:
    """Return the modules that the network lists before `first`, but for those that hold it."""
    if not first:
        return []
    modules = named_layers(net, first)
    earlier = takewhile(lambda name: name != first, modules)
    return [modules[name] for name in earlier if not first.startswith(f"{name}.")]


class Trainer:
    """Starts from a probe, so that a random head's gradients do not wreck the features."""

    def __init__(
        self, backbone: Backbone, probe: BlackBox, dataset: Dataset, settings: FinetuneSettings
    ) -> None:
        self.backbone, self.dataset, self.settings = backbone, dataset, settings
        self.device = backbone.device
        self.head = nn.Linear(probe.weight.shape[1], len(probe.bias), device=self.device)
        self.head.load_state_dict({"weight": probe.weight, "bias": probe.bias})
        self.model = nn.ModuleDict({"net": backbone.net, "head": self.head}).requires_grad_()
        self.frozen = nn.ModuleList(layers_before(backbone.net, settings.train_from))
        self.frozen.requires_grad_(False)
        self.optimiser = torch.optim.AdamW(self.model.parameters(), weight_decay=0.02, fused=True)
        self.peak_rate = settings.learning_rate or default_rate(
            backbone.net, all_layers=not settings.train_from
        )
        self.photo_weight = maths.class_weights(dataset.labels[dataset.train])

    def train(self, file: Path) -> tuple[Backbone, Checkpoint]:
        """Go on from the checkpoint in `file`, if it is this training's; keep the best epoch."""
        settings = self.settings
        inputs = records.key(
            self.backbone.identity, self.dataset, replace(settings, device="", patience=1)
        )
        state = self._resume(file, inputs)
        while len(state.scores) <= settings.epochs and state.stalled < settings.patience:
            try:
                self._epoch(len(state.scores))
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                raise McbmError(
                    f"The device {self.device} has too little memory to train on "
                    f"{settings.batch_size} photos at a time. Lower --batch-size, or train fewer "
                    "layers with --train-from."
                ) from None
            scores, last = [*state.scores, self.score(self.dataset.val)], self._weights()
            moments = self.optimiser.state_dict()["state"]
            optimiser = [moments.get(i, {}) for i, _ in enumerate(self.model.parameters())]
            best = last if scores[-1] >= max(scores) else state.best
            state = Checkpoint(inputs, scores, best, last, optimiser)
            records.save(file, state)
            progress.say(f"Epoch {len(scores) - 1}: validation balanced accuracy {scores[-1]:.1%}.")
        self.model.load_state_dict(state.best)
        spec = replace(self.backbone.spec, classes=self.dataset.classes)
        head = (self.head.weight.detach().cpu(), self.head.bias.detach().cpu())
        return Backbone(self.backbone.net, spec, head), state

    def _resume(self, file: Path, inputs: str) -> Checkpoint:
        try:
            state = records.load(file, Checkpoint)
        except records.DamagedError:
            state = None
        if state is None or state.inputs != inputs:
            return Checkpoint(inputs, [self.score(self.dataset.val)], self._weights(), {}, [])
        self.model.load_state_dict(state.last)
        moments = {i: moments for i, moments in enumerate(state.optimiser) if moments}
        self.optimiser.load_state_dict(self.optimiser.state_dict() | {"state": moments})
        return state

    def _weights(self) -> State:
        return {
            name: value.detach().cpu().clone() for name, value in self.model.state_dict().items()
        }

    def _logits(self, crops: Tensor) -> Tensor:
        pixels = self.backbone.spec.preprocess.normalise(crops.to(self.device))
        with torch.autocast(self.device.type, torch.bfloat16, has_fast_bfloat16(self.device)):
            features = self.backbone(pixels)
        return self.head(features.float())

    def _epoch(self, epoch: int) -> None:
        settings, dataset = self.settings, self.dataset
        seed = settings.seed * 10_007 + epoch
        order = torch.randperm(dataset.n_train, generator=maths.generator(seed))
        batches = order.tensor_split(max(1, dataset.n_train // settings.batch_size))
        crops = ahead(
            lambda item: self._augmented(*item), ((b, seed) for b in batches), self.device
        )
        self.model.train()
        self.frozen.eval()  # Their batch statistics stay too.
        with torch.random.fork_rng([]):
            torch.manual_seed(seed)  # for dropout
            steps = progress.track(crops, f"Epoch {epoch}", len(batches))
            for step, (batch, rows) in enumerate(zip(steps, batches, strict=True)):
                share = schedule((epoch - 1) * len(batches) + step, settings.epochs * len(batches))
                self.optimiser.param_groups[0]["lr"] = self.peak_rate * share
                labels = dataset.labels[rows].to(self.device)
                losses = functional.cross_entropy(self._logits(batch), labels, reduction="none")
                self.optimiser.zero_grad()
                (losses * self.photo_weight[rows].to(self.device)).mean().backward()
                nn.utils.clip_grad_norm_(self.model.parameters(), 5.0)
                self.optimiser.step()

    def _augmented(self, rows: Tensor, seed: int) -> Tensor:
        """Random crops and flips. Colours are left alone, since concepts will be made of them."""
        steps, images = self.backbone.spec.preprocess, []
        for row in rows.tolist():
            # A generator per photo, because threads would make the global one unrepeatable.
            draws = torch.rand(
                6, generator=maths.generator(seed * 1_000_003 % 2**40 + row)
            ).tolist()
            image = self.dataset.photos.open(row)
            whole, share = not steps.resize or steps.square, 0.65 + 0.35 * draws[0]
            width, height = (
                min((n if whole else min(image.size)) * share * s ** (draws[1] - 0.5), n)
                for s, n in zip((1.3, 1 / 1.3), image.size, strict=True)
            )
            left, top = draws[2] * (image.width - width), draws[3] * (image.height - height)
            image = image.crop((left, top, left + width, top + height))
            image = ImageOps.mirror(image) if draws[4] < 0.5 else image
            upside_down = self.settings.flip_vertical and draws[5] < 0.5
            images.append(ImageOps.flip(image) if upside_down else image)
        return replace(steps, resize=0).stack(images)

    @torch.no_grad()
    def score(self, split: slice) -> float:
        """Return the balanced accuracy on a split."""
        self.model.eval()
        rows, labels = range(len(self.dataset.labels))[split], self.dataset.labels[split]
        parts = (
            self.dataset.photos.take(rows[p])
            for p in maths.chunks(len(rows), min(batch_size(self.device), self.settings.batch_size))
        )
        crops = ahead(lambda part: decode_batch(self.backbone, part), parts, self.device)
        predicted = torch.cat([self._logits(batch).argmax(1) for batch in crops]).cpu()
        return float(((predicted == labels) * maths.class_weights(labels)).mean())
