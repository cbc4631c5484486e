"""Decoding batches of photos ahead of the network.

These are threads and not a DataLoader's processes: Pillow releases the GIL, and processes would
make users guard their scripts with `if __name__ == "__main__"` on Windows and macOS.
"""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import torch
from torch import Tensor

from mcbm.backbones.backbone import Backbone
from mcbm.backbones.devices import is_out_of_memory
from mcbm.data.photos import Photos
from mcbm.runtime.errors import McbmError

_IN_CACHE = 4  # photos a thread. With more, a large network's activations leave the CPU's cache.

A = TypeVar("A")
B = TypeVar("B")


def batch_size(device: torch.device) -> int:
    return 16 if device.type == "cpu" else 128


def within_memory(
    backbone: Backbone,
    work: Callable[[Tensor], dict[str, Tensor]],
    crops: Tensor,
    padded: bool = False,
) -> dict[str, Tensor]:
    """Return `work(crops)`. When memory runs out, this and later batches are done in halves.

    Kernels round differently for each size of batch. If `padded`, all batches have one size, so
    that a photo's result does not depend on the photos that came with it.
    """
    count = len(crops)
    most = batch_size(backbone.device) if padded else count
    if backbone.device.type == "cpu" and backbone.is_large:
        most = min(most, _IN_CACHE * 2 ** int(math.log2(torch.get_num_threads())))
    while True:
        size = min(backbone.most_photos or most, most)
        filler = crops[[0] * (-count % size * padded)]
        try:
            parts = [work(part) for part in torch.cat([crops, filler]).split(size)]
            return {name: torch.cat([part[name] for part in parts])[:count] for name in parts[0]}
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            if size == 1:
                raise McbmError(
                    f"The device {backbone.device} has too little memory for even one photo. Free "
                    "some, or try --precision bfloat16 or another --device."
                ) from None
            backbone.most_photos = size // 2


def ahead(work: Callable[[A], B], items: Iterable[A], device: torch.device) -> Iterator[B]:
    """Map in order, with threads working a bounded distance ahead of the reader."""
    workers = 1 if device.type == "cpu" else 8
    with ThreadPoolExecutor(workers) as pool:
        pending: deque[Future[B]] = deque()
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def decode_batch(backbone: Backbone, batch: Photos) -> Tensor:
    return backbone.spec.preprocess.stack([batch.open(row) for row in range(len(batch))])
