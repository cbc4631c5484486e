"""A network with its preprocessing, tapped for features."""

import inspect
import timeit
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from mcbm.backbones.calling import pool
from mcbm.backbones.copying import copied
from mcbm.backbones.devices import has_fast_bfloat16
from mcbm.backbones.preprocess import Preprocess
from mcbm.backbones.taps import Taps, as_map, call, find_finer, listening
from mcbm.fields import added
from mcbm.maths import generator
from mcbm.runtime.reading import UNMANAGED, Reading
from mcbm.store.records import key

Head = tuple[Tensor, Tensor]
"""The weight (outputs, D) and the bias of a linear head."""

Reference = dict[str, Tensor]

MOST_FEATURES = 8192  # Their covariance is held in memory.
_FINE = 12  # cells a side
_LARGE = 5_000_000  # parameters; below this, decoding the photos takes longer


@dataclass(frozen=True)
class Spec:
    """All that is needed, beside the weights, to build the backbone again."""

    library: Literal[
        "timm", "transformers", "torchvision", "pytorchcv", "factory", "module", "onnx"
    ]
    architecture: str
    preprocess: Preprocess = field(default_factory=Preprocess)
    arguments: dict[str, Any] = field(default_factory=dict)
    classes: list[str] | None = None
    """The names of the network's outputs, where it states them."""
    taps: Taps = field(default_factory=Taps)
    reading: Reading = added(UNMANAGED)


def trial_batch(preprocess: Preprocess) -> Tensor:
    """Return two fixed, smooth, colourful inputs."""
    coarse = torch.rand(2, 3, 9, 9, generator=generator(0)) * 255
    crops = functional.interpolate(coarse, preprocess.size, mode="bilinear")
    return preprocess.normalise(crops.permute(0, 2, 3, 1)).contiguous()


def _tokens_first(_module: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """Lay out the keys of SigLIP's pooling head, or torch copies its weights for every token."""
    if len(inputs) != 3 or inputs[1] is not inputs[2] or inputs[0] is inputs[1]:
        return inputs
    keys = inputs[1].transpose(0, 1).contiguous().transpose(0, 1)
    return inputs[0], keys, keys


class Backbone(nn.Module):
    """Maps normalised pixels (N, 3, H, W) to features (N, D)."""

    precision = "float32"

    def __init__(self, net: nn.Module, spec: Spec, new_head: Head | None = None) -> None:
        super().__init__()
        self.new_head = new_head
        """A head that was fine-tuned along with the network, and replaces its own."""
        self.net = net.eval().requires_grad_(False)
        self.spec = spec
        self.splits: dict[str, str] = {}
        """By digest: the split that each photo had when the network was fine-tuned."""
        # A user's own code may call .view(), which needs the ordinary layout.
        self._channels_last = spec.library not in ("factory", "module", "pytorchcv")
        self.most_photos: int | None = None
        """The batch size to keep to, once the device's memory has run out."""

    @property
    def device(self) -> torch.device:
        return next(self.parameters(), torch.empty(0)).device

    @property
    def head(self) -> Head | None:
        if self.new_head or self.spec.taps.head is None:
            return self.new_head
        layers: list[Any] = [self.net.get_submodule(name) for name in self.spec.taps.heads]
        weight = torch.cat([layer.weight.detach().flatten(1).cpu() for layer in layers], dim=1)
        biases = (layer.bias.cpu() for layer in layers if layer.bias is not None)
        return weight / len(layers), sum(biases, torch.zeros(len(weight))) / len(layers)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the weights, the preprocessing and as much of the code as can be read."""
        code = ""
        if self.spec.library in ("factory", "module"):
            code = repr(self.net)
            with suppress(OSError, TypeError):
                code += inspect.getsource(type(self.net))
        weights = [key(name, tensor) for name, tensor in self.net.state_dict().items()]
        # The reading is in the ids of the photos to which it matters.
        return key(replace(self.spec, classes=None, reading=UNMANAGED), code, weights)

    @cached_property
    def reference(self) -> Reference:
        """The outputs for two fixed inputs. Loading may put an equal, stored record here."""
        pixels = trial_batch(self.spec.preprocess)
        pixels[1] += torch.rand(pixels.shape[1:], generator=generator(1)) - 0.5
        with torch.no_grad(), torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)
            encoded = self._encode_exactly(pixels)
        rows = {name: value.flatten(1).cpu() for name, value in encoded.items()}
        return {name: x[:, :: 1 + x.shape[1] // 2048].float().clone() for name, x in rows.items()}

    def _encode_exactly(self, pixels: Tensor) -> dict[str, Tensor]:
        """Run on the CPU, which rounds most alike everywhere, unless the code needs its device."""
        if self.device.type != "cpu":
            with suppress(RuntimeError, ValueError, AssertionError):
                return copied(self).cpu().encode(pixels)
        return self.encode(pixels.to(self.device))

    def matches(self, earlier: Reference) -> bool:
        """Say whether it computes what was recorded, but for another machine's rounding."""

        def close(now: Tensor, then: Tensor) -> bool:
            slack = 1e-4 * then.norm() + 1e-3 * (then[0] - then[1]).norm()
            return now.shape == then.shape and bool((now - then).norm() <= slack)

        reference = self.reference
        return reference.keys() == earlier.keys() and all(
            close(reference[k], earlier[k]) for k in reference
        )

    @cached_property
    def identity(self) -> str:
        """The cache key of its features. Code can change without a trace in the fingerprint."""
        return key(self.fingerprint, self.reference)

    @property
    def name(self) -> str:
        """Of its folder in a run, and of its cached graph."""
        reading = [self.spec.reading] * (self.spec.reading != UNMANAGED)
        return f"backbone-{key(self.identity, self.new_head, *reading)}"

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape, for one photo, of each thing that `encode` returns."""
        return {name: tuple(value.shape[1:]) for name, value in self._trial().items()}

    @cached_property
    def finer(self) -> str | None:
        """An earlier module with a finer map, if the last map is too coarse to hold parts."""
        side = self.shapes.get("maps", (_FINE,))[0]
        if side >= _FINE or self.spec.taps.finer_order == ():
            return None
        pixels = trial_batch(self.spec.preprocess).to(next(self.parameters(), torch.empty(0)))
        return find_finer(self.net, self.spec.preprocess.for_network(pixels), self.spec.taps, side)

    def forward(
        self, pixels: Tensor, trace: dict[str, Tensor] | None = None, finer: str | None = None
    ) -> Tensor:
        """Return the features, and put all that `encode` returns in `trace`."""
        trace = {} if trace is None else trace
        trace |= self.encode(pixels, finer)
        return trace["features"]

    def encode(self, pixels: Tensor, finer: str | None = None) -> dict[str, Tensor]:
        """Return "features"; "maps" (N, H, W, channels) if there are any; and "outputs" if the
        network's own output does not follow from the features by a linear head.
        The module `finer` gives a second map, "finer"."""
        taps = self.spec.taps
        heard: dict[str, Tensor] = {}

        def hear(role: str, given: Tensor, output: Tensor) -> None:
            heard[role] = given if role in heads else output.clone()

        heads = {f"head {name}": name for name in taps.heads}
        roles = {"layer": taps.layer, "maps": taps.spatial, "finer": finer, **heads}
        modules = {role: self.net.get_submodule(name) for role, name in roles.items() if name}
        pixels = self.spec.preprocess.for_network(pixels).to(next(self.parameters(), pixels).dtype)
        with listening(modules, hear):
            output = call(self.net, pixels if self._channels_last else pixels.contiguous(), taps)
        parts = [heard[role] for role in heads] or [heard.get("layer", output)]
        pooled = [pool(part, taps.channels_last and part.shape[1] > 1) for part in parts]
        result = {"features": torch.cat(pooled, dim=1) if len(pooled) > 1 else pooled[0]}
        if taps.other_head or (taps.layer and not taps.head and output.ndim == 2):
            result["outputs"] = pool(output)
        height, width = self.spec.preprocess.size
        for role in ("maps", "finer"):
            maps = (
                as_map(heard[role], height / width, *taps.layout(role)) if role in heard else None
            )
            result |= {} if maps is None else {role: maps}
        return result

    @torch.inference_mode()
    def encode_crops(self, crops: Tensor) -> dict[str, Tensor]:
        """Like `encode`, from `Preprocess.stack`'s bytes."""
        return self.encode(self.spec.preprocess.normalise(crops.to(self.device)), self.finer)

    @property
    def size(self) -> int:
        return sum(p.numel() for p in self.parameters())

    @property
    def is_large(self) -> bool:
        """Whether a faster way to run it would pay."""
        return self.size > _LARGE

    @torch.inference_mode()
    def seconds_a_photo(self) -> float:
        """Time a photo a thread, twice, since the first pass of a new size is slow."""
        count = min(torch.get_num_threads(), 8)
        pixels = trial_batch(self.spec.preprocess)[[0] * count].to(self.device)
        return min(timeit.repeat(lambda: self.encode(pixels), repeat=2, number=1)) / count

    def at_precision(self, precision: str) -> "Backbone":
        """Return this backbone, or a bfloat16 copy: for "auto", if that is fast and runs."""
        automatic = precision == "auto" and self.is_large and has_fast_bfloat16(self.device)
        if precision != "bfloat16" and not automatic:
            return self
        half = Backbone(copied(self.net).to(torch.bfloat16), self.spec)
        half.identity, half.precision = f"{self.identity}-bfloat16", "bfloat16"
        if self._channels_last:
            for parameter in half.parameters():
                if parameter.ndim == 4:
                    parameter.data = parameter.data.contiguous(memory_format=torch.channels_last)
        for module in half.modules():
            if isinstance(module, nn.MultiheadAttention) and module.batch_first:
                module.register_forward_pre_hook(_tokens_first)
        if not automatic:
            return half
        try:
            exact, rough = (model._trial()["features"].float() for model in (self, half))
        except RuntimeError:  # Some networks mix in float32 constants.
            return self
        return half if (rough - exact).norm() < 0.1 * exact.norm() else self

    @torch.inference_mode()
    def _trial(self) -> dict[str, Tensor]:
        return self.encode(trial_batch(self.spec.preprocess)[:1].to(self.device))
