"""From what a model's cells give, to the maps and peaks that an explanation shows."""

import numpy as np

_BLUR = 0.09  # of the crop


def lit(cells: np.ndarray) -> np.ndarray:
    """Scale the positive part of a map to a top of 1."""
    return cells.clip(0) / max(float(cells.max()), 1e-12)


def salient(cells: np.ndarray) -> np.ndarray:
    """Like `lit`, but a quarter is lit at most."""
    return lit(cells - max(np.sort(cells, axis=None)[(3 * cells.size - 1) // 4], 0))


def nearness(shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Return the centres (cells, 2) of a map's cells, and how near each is to each, from 0 to 1."""
    points = (np.indices(shape).reshape(2, -1).T + 0.5) / shape
    return points, np.exp(-np.square(points[:, None] - points).sum(2) / (2 * _BLUR**2))


def peak(heat: np.ndarray) -> tuple[float, float] | None:
    """Return the centre of a map's strongest patch, as (x, y) fractions; None if it is all zero."""
    weights = heat.clip(0).ravel()
    if not weights.any():
        return None
    points, near = nearness(heat.shape)
    weights = weights * near[(near @ weights).argmax()]
    y, x = (weights @ points / weights.sum()).tolist()
    return x, y


def peak_in_photo(
    heat: np.ndarray | None, box: tuple[float, float, float, float]
) -> tuple[float, float] | None:
    """Return a map's peak in the photo. The map covers `box`, which may reach into padding."""
    if heat is None or (at := peak(heat)) is None:
        return None
    x, y = (np.array(box[:2]) + np.subtract(box[2:], box[:2]) * at).clip(0, 1).tolist()
    return x, y
