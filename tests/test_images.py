import struct
import zlib
from random import Random

import numpy as np
import pytest
from PIL import Image

from mcbm import McbmError
from mcbm.data.photos import check_photos
from mcbm.runtime import images
from mcbm.runtime.images import open_image
from tests.support.tiny import picture

CLEAN = picture("red", Random(0)).crop((0, 0, 48, 40))
GREY = CLEAN.convert("L")


def rotated():
    exif = Image.Exif()
    exif[0x0112] = 6
    return CLEAN.rotate(90, expand=True), {"exif": exif}


FORMS = {
    "upper.PNG": (CLEAN, {}),
    "png-named.JPEG": (CLEAN, {"format": "PNG"}),
    "cmyk.jpg": (CLEAN.convert("CMYK"), {"quality": 98}),
    "palette.png": (CLEAN.quantize(), {}),
    "alpha.png": (CLEAN.convert("RGBA"), {}),
    "rotated.png": rotated(),
    "rotated.jpg": (rotated()[0], rotated()[1] | {"quality": 98, "subsampling": 0}),
    "rotated.tif": rotated(),
    "lossless.webp": (CLEAN, {"lossless": True}),
    "animated.gif": (CLEAN, {"save_all": True, "append_images": [CLEAN.rotate(90)]}),
    "phone.heic": (CLEAN, {"quality": -1, "chroma": 444}),
    "grey.png": (GREY, {}),
    "grey-16.png": (Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257), {}),
    "grey-16.tiff": (Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257), {}),
    "grey-float.tiff": (Image.fromarray(np.asarray(GREY, dtype=np.float32) / 255), {}),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_ordinary_form_decodes_to_the_clean_picture(name, tmp_path):
    image, options = FORMS[name]
    image.save(tmp_path / name, **options)
    expected = GREY.convert("RGB") if "grey" in name else CLEAN
    assert list(images.find_images(tmp_path)) == [tmp_path / name]
    assert abs(np.asarray(open_image(tmp_path / name), float) - np.asarray(expected)).mean() < 2


def test_transparency_becomes_white():
    assert open_image(Image.new("RGBA", (2, 2), (9, 9, 9, 0))).getpixel((0, 0)) == (255, 255, 255)


def test_a_50_megapixel_photo_is_decoded_reduced(tmp_path):
    Image.new("L", (8660, 5774), 90).save(tmp_path / "large.jpg")
    assert 1024 <= open_image(tmp_path / "large.jpg").height < 2048


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [17_000, 60_000])
def test_too_many_pixels_are_refused_from_the_header(side, tmp_path):
    CLEAN.save(tmp_path / "huge.png")
    content = (tmp_path / "huge.png").read_bytes()
    header = b"IHDR" + struct.pack(">II", side, side) + content[24:29]
    (tmp_path / "huge.png").write_bytes(
        content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:]
    )
    with pytest.raises(McbmError, match="250 megapixels"):
        open_image(tmp_path / "huge.png")


def test_heic_without_its_reader_names_the_cure(tmp_path, monkeypatch):
    CLEAN.save(tmp_path / "a.heic")
    monkeypatch.setattr(images, "HEIC", False)
    monkeypatch.delitem(Image.OPEN, "HEIF")
    with pytest.raises(McbmError, match="pillow-heif"):
        open_image(tmp_path / "a.heic")


def test_all_unreadable_photos_are_named_and_can_be_skipped(tmp_path):
    paths = [tmp_path / name for name in ("good.jpg", "cut.jpg", "empty.jpg", "gone.jpg")]
    CLEAN.resize((400, 400)).save(paths[0])
    paths[1].write_bytes(paths[0].read_bytes()[:-900])
    paths[2].touch()
    with pytest.raises(McbmError, match=r"(?s)--skip-unreadable.*cut.jpg.*empty.jpg.*gone.jpg"):
        check_photos(paths)
    assert list(check_photos(paths, skip_unreadable=True)) == paths[:1]


def test_too_little_memory_is_named_with_the_cure(tmp_path, monkeypatch):
    def fail(*_):
        raise MemoryError

    CLEAN.save(tmp_path / "a.png")
    monkeypatch.setattr(Image.core, "new", fail)
    with pytest.raises(McbmError, match=r"a\.png: there is not enough memory.*scale it down"):
        open_image(tmp_path / "a.png")
