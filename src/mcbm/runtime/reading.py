"""How a file's numbers become a picture."""

import math
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps

MAX_PIXELS = 250_000_000
DEPTHS = (1, 8, 10, 12, 14, 16, 24, 32)
"""With n bits, 2**n - 1 is white. Floats from 0 to 1 thus count as 1."""
DARK = 4  # bits short of the depth: such a photo uses a sixteenth of the range

Span = tuple[float, float]
"""The lowest and the highest value."""
Page = int | Literal["max", "mean"]


@dataclass(frozen=True)
class Reading:
    """How a run decodes photos. It is stored, so that later photos are read in the same way."""

    colour_managed: bool = True
    """Whether colour profiles are followed, and a deep TIFF's mark that zero is white."""
    value_range: Span | None = None
    """The values that are black and white, where no bit depth gives them."""
    bands: tuple[int, ...] | None = None
    page: Page | None = None
    revised: bool = field(default=False, metadata={"added": True})
    """Whether version 0.1.0 saw other pictures in some of the photos, so its caches are no use."""

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> "Reading":
        stated: dict[str, Any] = {
            name: tuple(value) if isinstance(value, list) else value
            for name, value in plain.items()
        }
        return cls(**stated)

    def pick_page(self, pages: np.ndarray) -> np.ndarray:
        if len(pages) == 1:
            return pages[0]
        if self.page in ("max", "mean"):
            return getattr(pages, str(self.page))(0).astype(pages.dtype)
        return pages[self.page_number(len(pages))]

    def page_number(self, count: int) -> int:
        if not isinstance(self.page, int):
            raise ValueError(
                f"it is a stack of {count} pages. Fit with --page N for one of them, or with "
                "--page max or --page mean for a projection"
            )
        if self.page > count:
            raise ValueError(f"it has {count} pages, and the run reads page {self.page}")
        return self.page - 1


UNMANAGED = Reading(colour_managed=False)


class Samples(NamedTuple):
    """A photo as its file stores it."""

    values: np.ndarray
    """(H, W) or (H, W, 3)."""
    zero_is_white: bool = False
    alpha: np.ndarray | None = None
    """(H, W), from 0 to 1."""
    orientation: int = 1
    profile: bytes | None = None
    patient: str = ""
    revised: bool = False

    @property
    def span(self) -> Span | None:
        """The range of a deep photo's values, or None for an ordinary one."""
        if self.values.dtype == np.uint8:
            return None
        known = self.values[np.isfinite(self.values)]
        return (float(known.min()), float(known.max())) if known.size else (0, 0)

    def part(self, box: tuple[int, int, int, int]) -> "Samples":
        """Cut out the left, top, right and bottom of the upright photo."""
        places = np.arange(math.prod(self.values.shape[:2]), dtype=np.int32)
        image = _upright(Image.fromarray(places.reshape(self.values.shape[:2])), self.orientation)
        inside = np.unravel_index(np.asarray(image.crop(box)), self.values.shape[:2])
        return Samples(self.values[inside], self.zero_is_white, profile=self.profile)

    def image(self, bits: int | None, reading: Reading) -> Image.Image:
        values, span = self.values, self.span
        if span is not None:
            black, white = reading.value_range or (0, 2 ** (bits or self._usual_bits(span)) - 1)
            values = np.nan_to_num(values.astype(np.float32), nan=black).clip(black, white)
            values = np.rint((values - black) * (255 / (white - black))).astype(np.uint8)
        if self.zero_is_white and (reading.colour_managed or not (span and bits)):
            values = 255 - values
        image = Image.fromarray(values)
        if self.alpha is not None:
            image.putalpha(Image.fromarray(np.rint(255 * self.alpha.clip(0, 1)).astype(np.uint8)))
        image.info["icc_profile"] = self.profile
        return _upright(image, self.orientation)

    def _usual_bits(self, span: Span) -> int:
        usual = {"f": (1, 8, 16), "i": (8, 16)}.get(self.values.dtype.kind, (16,))
        return next((bits for bits in usual if span[1] <= 2**bits - 1), depth_holding(span[1]))


def _upright(image: Image.Image, orientation: int) -> Image.Image:
    image.getexif()[ExifTags.Base.Orientation] = orientation
    return ImageOps.exif_transpose(image)


def depth_holding(value: float) -> int:
    return next((bits for bits in DEPTHS if value <= 2**bits - 1), DEPTHS[-1])


def check_pixels(count: int) -> None:
    if count > MAX_PIXELS:
        raise Image.DecompressionBombError


def is_spoiled(span: Span | None, bits: int | None, reading: Reading) -> bool:
    """Say whether a deep photo is off the run's scale, so that the model sees another picture."""
    return bool(span and misfit(None, span, bits, reading))


def misfit(photo: object, span: Span | None, bits: int | None, reading: Reading) -> str | None:
    """Say how a photo whose values have this `span` does not suit a run, if it does not."""
    photo, used = photo or "A photo", span and depth_holding(span[1])
    if span and (reading.value_range or span[0] < 0):
        black, white = reading.value_range or (0, 2 ** (bits or used or 8) - 1)
        if max(black - span[0], span[1] - white) <= (white - black) / 10:
            return None
        return (
            f"{photo} has values from {span[0]:g} to {span[1]:g}, and the run reads {black:g} as "
            f"black and {white:g} as white: it is clipped."
        )
    if bits is None and used:
        result = "it is read on the scale of its file type, and may be too dark"
        depth, run = f"{used} bits", "has no bit depth of its own"
    elif bits and not (used and bits - DARK < used <= bits):
        effect = "is clipped to white" if (used or 0) > bits else "is nearly black"
        result = f"it {effect if used else 'may look different'}"
        depth, run = f"{used or 8} bits", f"reads {bits}"
    else:
        return None
    return f"{photo} uses {depth}, and the run {run}: {result}."
