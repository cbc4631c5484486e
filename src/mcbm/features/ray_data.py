"""Embedding photos on Ray Data. Workers read the photos; the driver alone writes the cache."""

import json
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from mcbm.backbones.backbone import Backbone
from mcbm.backbones.graph import fastest
from mcbm.data.photos import Photos
from mcbm.errors import missing_extra
from mcbm.runtime.errors import McbmError, brief

Encode = Callable[[Backbone, Photos], dict[str, Tensor]]

_READ = ("2.61",)
"""The versions of Ray in whose Python source these names cover every request for metadata."""
_REPLACED = {
    "ray._private.ray_constants.ENABLE_RAY_CLUSTER": False,
    "ray._private.services.start_api_server": lambda *_, **__: (None, None),
    "ray._private.accelerators.tpu._get_tpu_metadata": lambda key: None,
}


class _Worker:
    def __init__(self, shared: Any, encode: Encode, threads: int, like: Photos) -> None:
        import ray

        torch.set_num_threads(threads)
        cuda = ray.get_gpu_ids() and torch.cuda.is_available()  # Ray counts other makes too.
        self.backbone = fastest(ray.get(shared).to("cuda" if cuda else "cpu"))
        self.encode, self.like = encode, like

    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        results = []
        for listed in batch["photos"]:
            photos = replace(self.like, **json.loads(listed))
            encoded = self.encode(self.backbone, photos)
            results.append(safetensors.torch.save({k: v.contiguous() for k, v in encoded.items()}))
        return {"number": batch["number"], "result": np.array(results, dtype=object)}


@contextmanager
def on_this_machine() -> Iterator[None]:
    """Keep a cluster that is started meanwhile on loopback, and away from metadata addresses.

    Ray has no option for the second. Its dashboard process asks cloud providers where it runs, even
    with the dashboard and usage statistics turned off, and so does its search for a TPU's type.
    """
    import ray

    advice = f"Install ray[data]=={_READ[-1]}.*, or start Ray yourself and pass --ray auto."
    if ray.__version__.rpartition(".")[0] not in _READ:
        raise McbmError(
            f"--ray local is not known to keep Ray {ray.__version__} from asking cloud metadata "
            f"addresses, so it was not started. {advice}"
        )
    switches = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
    with ExitStack() as patches:
        patches.enter_context(patch.dict(os.environ, switches))
        for name, value in _REPLACED.items():
            try:
                patches.enter_context(patch(name, value))
            except (AttributeError, ImportError):
                raise McbmError(
                    f"This Ray has no {name}, which --ray local replaces to keep it on this "
                    f"machine, so it was not started. {advice}"
                ) from None
        yield


def encode_on_ray(
    address: str, backbone: Backbone, batches: list[Photos], encode: Encode
) -> Iterator[dict[str, Tensor]]:
    """Yield each batch's result in order. The batches are those of a run without Ray."""
    if "://" in address:
        raise McbmError(
            f"--ray {address} is an address for Ray Client or Ray Jobs, and Ray Data needs its "
            "driver inside the cluster. Run mcbm on one of its machines with --ray auto, for "
            "example through `ray job submit`."
        )
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    try:
        import ray
        import ray.data
    except ImportError:
        raise missing_extra("--ray", "ray", f"'ray[data]=={_READ[-1]}.*'") from None
    ours = not ray.is_initialized()
    try:
        if ours:
            with on_this_machine() if address == "local" else nullcontext():
                ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
        yield from _run(ray, backbone, batches, encode)
    except (ConnectionError, ray.exceptions.RayError) as error:
        raise McbmError(
            f"Ray at {address} failed: {brief(getattr(error, 'cause', error))} Every worker needs "
            "mcbm, and the photos at the same paths. The same command goes on from here."
        ) from error
    finally:
        if ours:
            ray.shutdown()


def _run(
    ray: Any, backbone: Backbone, batches: list[Photos], encode: Encode
) -> Iterator[dict[str, Tensor]]:
    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = context.print_on_execution_start = False
    context.execution_options.preserve_order = True
    logging.getLogger("ray.data").setLevel(logging.ERROR)
    resources = ray.cluster_resources()
    gpus, cpus = int(resources.get("GPU", 0)), int(resources["CPU"])
    if len(ray.nodes()) == 1 and backbone.device.type != "cuda":
        gpus = 0
    # One CPU stays free: actors that take them all would starve Ray's own tasks.
    threads = min(4, max(1, cpus - 1))
    listed = ({"paths": b.paths, "digests": b.digests, "pixels": b.pixels} for b in batches)
    items = [{"number": n, "photos": json.dumps(photos)} for n, photos in enumerate(listed)]
    device = backbone.device
    shared = ray.put(backbone.cpu())
    backbone.to(device)
    results = ray.data.from_items(items, override_num_blocks=max(1, len(items) // 4)).map_batches(
        _Worker,
        batch_size=1,
        compute=ray.data.ActorPoolStrategy(size=gpus or max(1, (cpus - 1) // threads)),
        fn_constructor_args=(shared, encode, threads, batches[0].take([])),
        num_cpus=1 if gpus else threads,
        num_gpus=min(gpus, 1),
    )
    early, due = {}, 0
    for row in results.iter_rows():
        early[int(row["number"])] = row["result"]
        while due in early:
            yield safetensors.torch.load(early.pop(due))
            due += 1
