"""The fast path on a CPU: a backbone as a cached ONNX graph, which ONNX Runtime runs."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from mcbm import progress
from mcbm.backbones.backbone import Backbone, Spec, trial_batch
from mcbm.backbones.loading import check_backbone
from mcbm.backbones.tracing import session, to_onnx
from mcbm.runtime.errors import McbmError, brief
from mcbm.store import records
from mcbm.store.files import cache_folder, caching_in, used

_MOST_PARAMETERS = 350_000_000  # An ONNX graph in memory must stay under 2 GB.
_AGREEMENT = 1e-4
_OPSET = 23  # The first with attention as one operator, which saves an eighth of the time.


@dataclass(frozen=True)
class Graph:
    graph: Tensor
    """The bytes of an ONNX file, which gives all that `Backbone.encode` does, for one photo."""

    @classmethod
    @torch.no_grad()
    def of(cls, backbone: Backbone, like: Backbone) -> "Graph":
        """Export `backbone`, with the outputs of `like`, which can be run."""
        pixels = trial_batch(like.spec.preprocess)[:1]
        names = list(like.encode(pixels, like.finer))
        whole = _Outputs(backbone, like.finer)
        program = to_onnx(whole, pixels, names, optimize=False, opset_version=_OPSET)
        serialised = bytearray(program.model_proto.SerializeToString())
        return cls(torch.frombuffer(serialised, dtype=torch.uint8))

    def save(self, file: Path) -> None:
        with caching_in(file.parent):
            records.save(file, self)


class _Outputs(nn.Module):
    def __init__(self, backbone: Backbone, finer: str | None) -> None:
        super().__init__()
        self.backbone, self.finer = backbone, finer

    def forward(self, pixels: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.backbone.encode(pixels, self.finer).values())


class GraphBackbone(Backbone):
    finer = None  # The graph gives that map unasked.

    def __init__(self, graph: Graph, spec: Spec, net: nn.Module | None = None) -> None:
        super().__init__(net or nn.Identity(), spec)
        try:  # A photo a thread scales better than several threads a photo.
            self._session = session(graph.graph.numpy().tobytes(), threads=1)
        except Exception as error:  # ONNX Runtime's errors have no common base.
            raise McbmError(f"ONNX Runtime cannot run this model: {brief(error)}") from error

    def encode(self, pixels: Tensor, finer: str | None = None) -> dict[str, Tensor]:
        def one(photo: Tensor) -> list[Tensor]:
            return list(map(torch.from_numpy, self._session.run(None, {"image": photo.numpy()})))

        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            results = zip(*pool.map(one, pixels.contiguous().split(1)), strict=True)
        names = (output.name for output in self._session.get_outputs())
        return dict(zip(names, map(torch.cat, results), strict=True))


def fastest(backbone: Backbone) -> Backbone:
    """Return the graph of a large float32 backbone on a CPU, if it has one; else the backbone."""
    suits = backbone.device.type == "cpu" and backbone.precision == "float32"
    if not (suits and backbone.is_large and backbone.size < _MOST_PARAMETERS):
        return backbone
    try:
        graph = records.load(_file(backbone.name), Graph)
    except records.DamagedError:
        progress.say("Exporting the network, so that it runs faster. This is done once.")
        (graph := _checked_export(backbone)).save(_file(backbone.name))
    with suppress(McbmError):
        return GraphBackbone(graph, backbone.spec, backbone.net)
    return backbone


def open_quickly(folder: Path) -> Backbone | None:
    """Return the cached graph of a run's backbone. Its library would take seconds to import."""
    if (spec := check_backbone(folder).spec).library not in ("factory", "module"):
        with suppress(McbmError):
            return GraphBackbone(records.load(_file(folder.name), Graph), spec)
    return None


def _file(name: str) -> Path:
    return used(cache_folder("graphs") / f"{name}.safetensors")


@torch.no_grad()
def _checked_export(backbone: Backbone) -> Graph:
    """If the export fails or computes something else, return an empty graph, which notes that."""
    with suppress(McbmError):
        graph, pixels = Graph.of(backbone, like=backbone), trial_batch(backbone.spec.preprocess)
        actual = GraphBackbone(graph, backbone.spec).encode(pixels)
        expected = backbone.encode(pixels, backbone.finer)
        if all((actual[k] - x).norm() <= _AGREEMENT * x.norm() for k, x in expected.items()):
            return graph
    return Graph(torch.zeros(0, dtype=torch.uint8))
