"""Opening a run's backbone without its library, which takes seconds to import."""

from contextlib import suppress
from pathlib import Path

import torch

from mcbm import progress
from mcbm.backbones.backbone import Backbone, trial_batch
from mcbm.backbones.graph import Graph, GraphBackbone
from mcbm.backbones.loading import check_backbone
from mcbm.runtime.errors import McbmError
from mcbm.store import records
from mcbm.store.files import cache_folder

_MOST_PARAMETERS = 100_000_000  # The export holds several copies of them.


def _file(saved: object) -> Path:
    return cache_folder("graphs") / f"{records.key(saved)}.safetensors"


def prepare_quick_start(backbone: Backbone, folder: Path) -> None:
    """Cache the graph of the backbone that is saved in `folder`, if it computes the same."""
    suits = backbone.spec.library in ("transformers", "timm") and backbone.device.type == "cpu"
    small = sum(p.numel() for p in backbone.parameters()) < _MOST_PARAMETERS
    if not (suits and small and backbone.worth_rounding) or open_quickly(folder):
        return
    progress.say("Exporting the backbone, so that predict starts sooner. This is done once.")
    with suppress(McbmError):  # Not every model can be exported.
        graph = Graph.of(backbone, like=backbone)
        if _agree(GraphBackbone(graph, backbone.spec), backbone):
            graph.save(_file(check_backbone(folder)))


@torch.no_grad()
def _agree(copy: Backbone, backbone: Backbone) -> bool:
    pixels = trial_batch(backbone.spec.preprocess)
    actual, expected = copy.encode(pixels), backbone.encode(pixels, backbone.finer)
    return all((actual[k] - value).norm() <= 1e-4 * value.norm() for k, value in expected.items())


def open_quickly(folder: Path) -> Backbone | None:
    """Return the backbone that is saved in `folder`, for the CPU, if its graph is in the cache."""
    saved = check_backbone(folder)
    with suppress(McbmError):
        return GraphBackbone(records.load(_file(saved), Graph), saved.spec)
    return None
