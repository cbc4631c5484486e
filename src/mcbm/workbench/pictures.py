"""A run's photos as JPEG files for the page, whatever their own format."""

from collections.abc import Sequence

from mcbm.data.photos import Photos
from mcbm.data.pictures import encoded
from mcbm.runtime.errors import McbmError
from mcbm.runtime.images import UnreadableImageError
from mcbm.workflows.review import cut_out

_SMALL, _LARGE = 400, 4096  # pixels


def picture(photos: Photos, row: int, large: bool, box: Sequence[float] = ()) -> bytes:
    if not 0 <= row < len(photos):
        raise UnreadableImageError(f"There is no photo {row}.")
    if box:
        if not (len(box) == 4 and 0 <= box[0] < box[2] <= 1 and 0 <= box[1] < box[3] <= 1):
            raise McbmError("A box is left, top, right and bottom, as fractions of the photo.")
        return encoded(cut_out(photos, row, box), _SMALL, quality=92)
    if large:
        return encoded(photos.open(row, _LARGE), _LARGE, quality=92)
    return encoded(photos.open(row), _SMALL, quality=82)
