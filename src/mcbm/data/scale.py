"""One bit depth for a whole data set, and what a user is told about it."""

from collections.abc import Iterable
from dataclasses import replace

from mcbm import progress
from mcbm.data.dataset import Dataset
from mcbm.data.photos import Photos
from mcbm.runtime.depth import DARK, misfit


def at_depth(dataset: Dataset, bits: int | None) -> Dataset:
    return replace(dataset, photos=replace(dataset.photos, bits=bits))


def announce(photos: Photos) -> None:
    """Say at what depth deep photos are read, and warn if it does not suit them."""
    bits, used = photos.bits, photos.bits_used()
    if deep := [own for own in used if own]:
        read = bits or 16
        progress.say(
            f"{len(deep)} photos have more than 8 bits a channel. They are read as {read}-bit: "
            f"{2**read - 1:,} is white. --bit-depth sets another depth."
        )
        if clipped := sum(own > read for own in deep) if bits else 0:
            progress.warn(
                f"{clipped} photos have values above {2**read - 1:,}, which all become white. "
                f"--bit-depth {max(deep)} keeps them apart."
            )
        dark = [own for own in deep if 1 < own <= read - DARK]
        if 2 * len(dark) > len(deep):
            progress.warn(
                f"{len(dark)} photos use at most {max(dark)} of {read} bits, so are nearly black. "
                f"Pass --bit-depth {max(dark)}."
            )


def warn_of_other_depth(photos: Iterable[tuple[object, int | None]], bits: int | None) -> bool:
    """Warn of the first (photo, depth used) that does not suit a run of `bits`, if there is one."""
    problem = next(filter(None, (misfit(photo, used, bits) for photo, used in photos)), None)
    if problem:
        progress.warn(f"{problem} Others may, too.")
    return bool(problem)
