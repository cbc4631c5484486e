"""A transformer with its linear layers in int8, run by ONNX Runtime.

A few channels and tokens hold values hundreds of times the others', which ruins plain int8. So each
channel is centred and rescaled, as in SmoothQuant (Xiao et al., 2023), and each token gets its own
scale. The wildest channels of an MLP stay in float32, as in LLM.int8() (Dettmers et al., 2022). The
calibration uses fixed noise pictures, so the result does not depend on any data set.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from mcbm import maths, progress
from mcbm.backbones.backbone import Backbone
from mcbm.backbones.copying import copied
from mcbm.backbones.graph import Graph, GraphBackbone
from mcbm.backbones.preprocess import Preprocess
from mcbm.backbones.taps import listening
from mcbm.store import records
from mcbm.store.files import cache_folder, used

_NOISE = {3: 0.3, 6: 0.3, 13: 0.15, 30: 0.12, 70: 0.06, 224: 0.04}  # cells a side, and strength
_FEWEST_TOKENS = 16  # A layer that sees fewer costs little, and cannot be calibrated.
_PICTURES = 6
_EXACT_SHARE = 1 / 24  # of an MLP's hidden channels
_SMOOTHING = 0.42  # how much of the channels' unevenness moves into the weights
_VERSION = 2


class Int8Linear(nn.Module):
    """An int8 linear layer for ONNX export. It cannot run in PyTorch."""

    def __init__(self, layer: nn.Linear, inputs: Tensor) -> None:
        super().__init__()
        self.centre = inputs.median(0).values
        deviations, (outputs, width) = inputs - self.centre, layer.weight.shape
        self.exact = deviations.abs().amax(0).topk(int(_EXACT_SHARE * width) * (width > outputs))[1]
        self.exact_weight = layer.weight.T[self.exact]
        rounded = torch.ones(width).index_fill(0, self.exact, 0)
        spread = functional.normalize(deviations * rounded, torch.inf).square().mean(0).sqrt()
        spread += 0.3 * spread.median() + 1e-9
        strength = layer.weight.square().mean(0).sqrt().clamp_min(1e-9)
        smoothing = spread**_SMOOTHING / strength ** (1 - _SMOOTHING)
        self.stretch = rounded / smoothing
        self.codes, self.steps = quantised(layer.weight * rounded * smoothing)
        self.bias = layer(self.centre)

    def forward(self, x: Tensor) -> Tensor:
        x, rest = x - self.centre, self.bias
        if len(self.exact):
            rest = rest + x.index_select(-1, self.exact) @ self.exact_weight
        x = x * self.stretch
        scale = x.abs().amax(-1, keepdim=True) + 1e-12
        product = torch.onnx.ops.symbolic(
            "com.microsoft::DynamicQuantizeMatMul",
            (x / scale, self.codes, self.steps),
            dtype=x.dtype,
            shape=(*x.shape[:-1], len(self.steps)),
            version=1,
        )
        return product * scale + rest


def quantised(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Return int8 codes (inputs, outputs) and each output's step, for a weight (outputs, inputs).

    AVX2 adds the products of two neighbours in 16 bits. That cannot overflow while the two codes
    sum to 128 at most, which costs less than the usual cure of 7 bits.
    """
    pairs = functional.pad(weight, (0, weight.shape[1] % 2)).unflatten(1, (-1, 2)).sum(2)
    steps = torch.maximum(weight.abs().amax(1), pairs.abs().amax(1)).clamp_min(1e-12) / 127
    return (weight.T / steps).round().to(torch.int8).contiguous(), steps


class Int8Backbone(GraphBackbone):
    """An int8 copy of the backbone `exact`. It is converted once, and kept in the cache."""

    precision = "int8"

    def __init__(self, exact: Backbone) -> None:
        import onnxruntime

        identity = f"{exact.identity}-int8-{_VERSION}"
        name = records.key(identity, onnxruntime.__version__)
        file = used(cache_folder("int8") / f"{name}.safetensors")
        try:
            graph = records.load(file, Graph)
        except records.DamagedError:
            progress.say("Converting the annotator to int8. This is done once.")
            (graph := _graph(exact)).save(file)
        super().__init__(graph, exact.spec, exact.net)
        self.identity, self.shapes = identity, exact.shapes


@torch.no_grad()
def _graph(exact: Backbone) -> Graph:
    shared = {id(weight): weight for weight in exact.parameters()}
    net, pixels = copied(exact.net, shared), _noise(exact.spec.preprocess, _PICTURES)
    layers = {name: module for name, module in net.named_modules() if isinstance(module, nn.Linear)}
    backbone, converted = Backbone(net, exact.spec), dict[str, Int8Linear]()

    def calibrate(name: str, given: Tensor, _output: Tensor) -> None:
        if given.ndim == 3 and given.shape[1] >= _FEWEST_TOKENS:
            converted[name] = Int8Linear(layers[name], given.flatten(0, 1))

    with listening(dict(layers), calibrate):
        backbone.encode(pixels)
    for name, layer in converted.items():
        net.set_submodule(name, layer)
    return Graph.of(backbone, like=exact)


def _noise(steps: Preprocess, count: int) -> Tensor:
    """Return inputs with edges, gradients and grain at all scales, on ever more plain ground.

    A transformer keeps its largest values in the tokens of plain ground.
    """
    random, picture = maths.generator(0), torch.zeros(count, 3, *steps.size)
    for k, (side, strength) in enumerate(_NOISE.items()):
        colour, grey = (torch.randn(count, n, side, side, generator=random) for n in (3, 1))
        mode = "bilinear" if k % 2 else "nearest"
        picture += strength * functional.interpolate(colour / 2 + grey, steps.size, mode=mode)
    brightness, tint, hills = (
        torch.randn(count, *shape, generator=random) for shape in ((1, 1, 1), (3, 1, 1), (1, 7, 7))
    )
    hills = functional.interpolate(hills, steps.size, mode="bicubic")
    level = torch.linspace(-1, 1, count).view(-1, 1, 1, 1)
    picture = picture.where(hills > level, 0.4 * brightness + 0.17 * tint)
    return steps.normalise(127.5 * (1 + picture.clamp(-1, 1)).permute(0, 2, 3, 1)).contiguous()
