"""Finding by experiment where in the photo each cell of a network's maps lies.

Tokens need not be in reading order, and a map may have its channels at either end. So one part of
a picture is changed, and the cell that answers most is noted.
"""

from collections.abc import Callable
from dataclasses import replace

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor, nn

from mcbm import maths, progress
from mcbm.backbones.backbone import Backbone, Spec, trial_batch
from mcbm.backbones.taps import Taps, has_aspect

_MOST_CELLS = 1024  # The search takes a pass for each.
_SPOTS = 3  # a side, in a test of an order

MapOf = Callable[[Tensor], Tensor]
"""From pixels to maps (N, H, W, channels)."""


@torch.no_grad()
def arranged(net: nn.Module, spec: Spec) -> Taps:
    """Return the taps with the cells of both maps in reading order. A map with none is dropped."""

    def order_of(taps: Taps, role: str) -> tuple[int, ...] | None:
        backbone = Backbone(net, replace(spec, taps=taps))
        pictures = trial_batch(spec.preprocess).to(backbone.device)
        finer = backbone.finer if role == "finer" else None
        if role not in backbone.encode(pictures[:1], finer):
            return None
        return find_order(lambda pixels: backbone.encode(pixels, finer)[role], pictures)

    if (order := order_of(spec.taps, "maps")) == ():
        progress.warn(
            "The cells of the backbone's feature map could not be matched to places in the photo. "
            "So concepts describe the whole photo, and have no maps."
        )
        return replace(spec.taps, spatial=None)
    taps = replace(spec.taps, order=order)
    if (finer_order := order_of(taps, "finer")) == ():
        flipped = replace(taps, finer_flipped=True)
        if (other := order_of(flipped, "finer")) != ():
            return replace(flipped, finer_order=other)
    return replace(taps, finer_order=finer_order)


def find_order(map_of: MapOf, pictures: Tensor) -> tuple[int, ...] | None:
    """Return the cell at each place; None for reading order, and () if no order holds.

    The order is found on one of the two `pictures`, and tested on the other.
    """
    height, width = shape = map_of(pictures[:1]).shape[1:3]
    if not has_aspect(height, width, pictures.shape[2] / pictures.shape[3]):
        return ()
    places = torch.cartesian_prod(torch.arange(height), torch.arange(width))
    rows, columns = ((torch.arange(_SPOTS) * 2 + 1) * side // (2 * _SPOTS) for side in shape)
    spots = torch.cartesian_prod(rows.unique(), columns.unique())
    answers = _answers(map_of, pictures[0], shape, spots)
    distances = torch.cdist(spots.float(), places.float())

    def miss(order: Tensor) -> float:
        """The distance from a change to the cell that answers most, as a share of chance's."""
        peaks = answers[:, order].argmax(1, keepdim=True)
        return float(distances.gather(1, peaks).mean() / distances.mean())

    if (as_read := miss(torch.arange(len(places)))) < 0.2:
        return None
    if len(places) <= _MOST_CELLS:
        every = _answers(map_of, pictures[1], shape, places)
        order = torch.from_numpy(linear_sum_assignment(every.numpy(), maximize=True)[1])
        # Cells with a wide view answer loosely in any order, so another must be far better.
        if miss(order) < min(0.2, as_read / 3):
            return tuple(order.tolist())
    return None if as_read < 0.6 else ()


def _answers(map_of: MapOf, picture: Tensor, shape: torch.Size, places: Tensor) -> Tensor:
    """Return how much each cell changes when each place does: (places, cells)."""
    changed = picture.repeat(len(places), 1, 1, 1)
    sides, low, high = torch.tensor(picture.shape[1:]), picture.min(), picture.max()
    for pixels, place in zip(changed, places, strict=True):
        (top, left), (bottom, right) = (
            ((place + end) * sides // torch.tensor(shape)).tolist() for end in (0, 1)
        )
        part = pixels[:, top:bottom, left:right]
        part.copy_(torch.where(part > (low + high) / 2, low, high))
    before = map_of(picture[None])
    parts = (map_of(changed[rows]) - before for rows in maths.chunks(len(places), 16))
    change = torch.cat([part.float().norm(dim=3).flatten(1).cpu() for part in parts])
    # Some tokens hold the whole picture, and answer to every change.
    return change - change.median(0).values
