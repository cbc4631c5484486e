"""Decoding batches of photos ahead of the network.

These are threads and not a DataLoader's processes: Pillow releases the GIL, and processes would
make users guard their scripts with `if __name__ == "__main__"` on Windows and macOS.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import torch
from torch import Tensor

from mcbm.backbones.backbone import Backbone
from mcbm.data.photos import Photos

A = TypeVar("A")
B = TypeVar("B")


def batch_size(device: torch.device) -> int:
    return 16 if device.type == "cpu" else 128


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
