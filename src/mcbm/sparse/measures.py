"""How many concepts a head uses (paper, section 4)."""

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from mcbm.maths import chunks
from mcbm.runtime.errors import McbmError

_BLOCK = 2**20  # contributions held at once


def nec(weight: Tensor | ArrayLike) -> float:
    """Return the mean number of non-zero weights per class, for a weight (K, C)."""
    weight = torch.as_tensor(weight)
    return int(weight.count_nonzero()) / weight.shape[1]


def ncc(x: Tensor | ArrayLike, weight: Tensor | ArrayLike, tau: float = 0.95) -> float:
    """Return how many concepts cover `tau` of the absolute contributions to a class.

    The mean is over all rows of x (N, K) and all classes of weight (K, C).
    """
    x, weight = torch.as_tensor(x), torch.as_tensor(weight).detach()
    if x.ndim != 2 or weight.ndim != 2 or x.shape[1] != len(weight) or not 0 <= tau <= 1:
        raise McbmError("NCC needs x of shape (N, K), weight of shape (K, C) and tau in [0, 1].")
    width = int(weight.count_nonzero(0).max())
    if not width:
        return 0.0
    # Half precision is too coarse to sum in, and NumPy cannot sort bfloat16.
    weight = weight.to(torch.promote_types(weight.dtype, torch.float32))
    sizes, columns = weight.T.abs().topk(width)
    total = torch.zeros((), dtype=torch.long, device=weight.device)
    for rows in chunks(len(x), max(1, _BLOCK // sizes.numel())):
        block = x[rows].detach().to(weight.device).abs().index_select(1, columns.flatten())
        total += _needed(block.view(-1, *sizes.shape) * sizes, tau)
    return int(total) / (len(x) * len(sizes))


def ncc_of_predictions(x: Tensor, weight: Tensor, bias: Tensor, tau: float) -> float:
    """Like `ncc`, for each row's predicted class only, which unused classes cannot flatter."""
    total = 0
    for rows in chunks(len(x)):
        predicted = torch.addmm(bias, x[rows], weight).argmax(1)
        total += int(_needed((x[rows] * weight.T[predicted]).abs(), tau))
    return total / len(x)


def _needed(sizes: Tensor, tau: float) -> Tensor:
    """Count, over all rows, the largest entries that it takes to cover tau of each."""
    on_cpu = sizes.device.type == "cpu"  # where NumPy sorts about ten times faster
    ascending = torch.from_numpy(np.sort(sizes.numpy())) if on_cpu else sizes.sort().values
    # Summing from the small end keeps tau = 1 exact.
    tails = ascending.cumsum(-1)
    return (tails > (1 - tau) * tails[..., -1:]).count_nonzero()
