"""One scale for all the deep photos of a data set, and what a user is told about it."""

from collections.abc import Iterable
from dataclasses import replace

from mcbm import progress
from mcbm.data.photos import Photos
from mcbm.runtime.errors import McbmError
from mcbm.runtime.reading import DARK, Reading, Span, depth_holding, misfit


def on_one_scale(photos: Photos, seen: int, bits: int | None) -> Photos:
    """Put all photos on one scale: `bits`, or the least depth that holds the first `seen`.

    If they have values below zero, or any depth would leave them nearly black, take their range.
    """
    spans = [trait.span for trait in photos.traits()]
    spans_seen = list(filter(None, spans[:seen])) or list(filter(None, spans))
    if not spans_seen:
        return photos
    low, high = min(low for low, _ in spans_seen), max(high for _, high in spans_seen)
    reading, depth = photos.reading, bits or depth_holding(high)
    if not (bits or reading.value_range) and low < high and (low < 0 or 16 * high < 2**depth - 1):
        reading = replace(reading, value_range=(min(low, 0), high))
    return replace(photos, bits=depth, reading=reading)


def announce(photos: Photos, seen: int, chosen: bool) -> None:
    """Say on what scale deep photos are read.

    Unless the user has `chosen` it, refuse one that spoils the first `seen`, which it learns from.
    """
    spans, limits = [trait.span for trait in photos.traits()], photos.reading.value_range
    if not (count := sum(map(bool, spans))):
        return
    bits = photos.bits or 16
    black, white = limits or (0, 2**bits - 1)
    progress.say(
        f"{count} photos are read with {black:g} as black and {white:g} as white. --value-range "
        "sets other values."
        if limits
        else f"{count} photos have more than 8 bits a channel. They are read as {bits}-bit: "
        f"{white:,} is white. --bit-depth sets another depth."
    )
    problem = _spoiled(list(filter(None, spans[:seen])), photos)
    if problem and not chosen:
        again = f"--value-range {black:g} {white:g}" if limits else f"--bit-depth {bits}"
        raise McbmError(f"{problem} To read them as they are all the same, pass {again}.")
    if problem := problem or _spoiled(list(filter(None, spans)), photos):
        progress.warn(problem)


def _spoiled(spans: list[Span], photos: Photos) -> str | None:
    """Say how the scale spoils photos with these spans of values, if it does."""
    if photos.reading.value_range:
        lost = sum(misfit(None, span, photos.bits, photos.reading) is not None for span in spans)
        return (
            f"{lost} photos have values well outside the run's range. --value-range widens it."
            if lost
            else None
        )
    bits, deep = photos.bits or 16, [depth_holding(high) for _, high in spans]
    if clipped := sum(depth > bits for depth in deep) if photos.bits else 0:
        return (
            f"{clipped} photos have values above {2**bits - 1:,}, which all become white. "
            f"--bit-depth {max(deep)} keeps them apart."
        )
    if negative := sum(low < 0 for low, _ in spans):
        return (
            f"{negative} photos have values below zero, which all become black. "
            "--value-range keeps them apart."
        )
    dark = [depth for depth in deep if 1 < depth <= bits - DARK]
    if 2 * len(dark) > len(deep):
        return (
            f"{len(dark)} photos use at most {max(dark)} of {bits} bits, so are nearly black. "
            f"Pass --bit-depth {max(dark)}."
        )
    return None


def warn_of_other_depth(
    photos: Iterable[tuple[object, Span | None]], bits: int | None, reading: Reading
) -> bool:
    """Warn of the first (photo, span of values) that does not suit a run, if there is one."""
    problems = (misfit(photo, span, bits, reading) for photo, span in photos)
    if problem := next(filter(None, problems), None):
        progress.warn(f"{problem} Others may, too.")
    return bool(problem)


def as_the_run_reads(photos: Photos, bits: int | None, reading: Reading) -> Photos:
    if (photos.bits, photos.reading.value_range) != (bits, reading.value_range):
        spans = (trait.span for trait in photos.traits())
        warn_of_other_depth(zip(photos.paths, spans, strict=True), bits, reading)
    return photos.read_as(bits, reading)
