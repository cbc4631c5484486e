"""A run's photos as JPEG files for the page, whatever their own format."""

from mcbm.data.photos import Photos
from mcbm.data.pictures import encoded
from mcbm.runtime.images import UnreadableImageError, open_image

_SMALL, _LARGE = 400, 4096  # pixels


def picture(photos: Photos, row: int, large: bool) -> bytes:
    if not 0 <= row < len(photos):
        raise UnreadableImageError(f"There is no photo {row}.")
    photo, path = photos.open(row), photos.paths[row]
    if not large:
        return encoded(photo, _SMALL, quality=82)
    if path.lower().endswith((".jpg", ".jpeg")):  # `open` decodes a large one at a reduced size.
        photo = open_image(path, at_least=_LARGE)
    return encoded(photo, _LARGE, quality=92)
