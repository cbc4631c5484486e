"""One scale for all the deep photos of a data set, and what a user is told about it."""

from collections.abc import Iterable
from dataclasses import replace

from mcbm import progress
from mcbm.data.photos import Photos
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


def announce(photos: Photos) -> None:
    """Say on what scale deep photos are read, and warn if it does not suit them."""
    bits, spans = photos.bits, [trait.span for trait in photos.traits() if trait.span]
    if spans and photos.reading.value_range:
        black, white = photos.reading.value_range
        progress.say(
            f"{len(spans)} photos are read with {black:g} as black and {white:g} as white. "
            "--value-range sets other values."
        )
    elif deep := [depth_holding(high) for _, high in spans]:
        read = bits or 16
        progress.say(
            f"{len(deep)} photos have more than 8 bits a channel. They are read as {read}-bit: "
            f"{2**read - 1:,} is white. --bit-depth sets another depth."
        )
        if clipped := sum(span > read for span in deep) if bits else 0:
            progress.warn(
                f"{clipped} photos have values above {2**read - 1:,}, which all become white. "
                f"--bit-depth {max(deep)} keeps them apart."
            )
        if negative := sum(low < 0 for low, _ in spans):
            progress.warn(
                f"{negative} photos have values below zero, which all become black. "
                "--value-range keeps them apart."
            )
        dark = [span for span in deep if 1 < span <= read - DARK]
        if 2 * len(dark) > len(deep):
            progress.warn(
                f"{len(dark)} photos use at most {max(dark)} of {read} bits, so are nearly black. "
                f"Pass --bit-depth {max(dark)}."
            )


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
