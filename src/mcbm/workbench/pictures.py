"""A run's photos as JPEG files for the page, whatever their own format."""

from mcbm.data.photos import Photos
from mcbm.data.pictures import encoded
from mcbm.runtime.images import UnreadableImageError

_SMALL, _LARGE = 400, 4096  # pixels


def picture(photos: Photos, row: int, large: bool) -> bytes:
    if not 0 <= row < len(photos):
        raise UnreadableImageError(f"There is no photo {row}.")
    if large:
        return encoded(photos.open(row, _LARGE), _LARGE, quality=92)
    return encoded(photos.open(row), _SMALL, quality=82)
