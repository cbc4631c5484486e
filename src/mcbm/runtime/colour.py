"""From any of Pillow's modes and any colour profile to sRGB."""

import io
from functools import lru_cache

import numpy as np
from PIL import Image, ImageCms

_SPACES = {"1": "L", "L": "L", "LA": "L", "CMYK": "CMYK"}


def to_rgb(image: Image.Image, managed: bool) -> Image.Image:
    """Transparency becomes white."""
    transform = to_srgb(image) if managed else None
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    result = (
        transform.apply(image.convert(transform.input_mode)) if transform else image.convert("RGB")
    )
    result.info.pop("icc_profile", None)
    return result


def to_srgb(image: Image.Image) -> ImageCms.ImageCmsTransform | None:
    """Return None if the photo's profile changes nothing, or is one that viewers would ignore."""
    profile = image.info.get("icc_profile")
    return _transform(profile, _SPACES.get(image.mode, "RGB")) if profile else None


@lru_cache(32)
def _transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        transform = ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
    except (OSError, ImageCms.PyCMSError):
        return None
    trial = Image.frombytes(mode, (256, 1), np.random.default_rng(0).bytes(256 * len(mode)))
    change = np.asarray(transform.apply(trial), int) - np.asarray(trial.convert("RGB"))
    return transform if abs(change).max() > 2 else None
