"""TIFF, DICOM and colour profiles, as instruments and phones write them."""

import io
import json
import struct
import sys
from random import Random

import imagecodecs
import numpy as np
import pydicom
import pytest
import tifffile
from PIL import Image, ImageCms
from pydicom.dataset import Dataset as Tags

import mcbm
from mcbm import McbmError, progress
from mcbm import runtime as mcbm_runtime
from mcbm.config import DataSettings
from mcbm.data.dataset import load_dataset
from mcbm.data.photos import Photos
from mcbm.runtime.images import find_images, open_image
from mcbm.runtime.reading import UNMANAGED, Reading
from tests.support import tiny
from tests.test_format_2 import FIXTURE

RGB = np.asarray(tiny.picture("red", Random(0)).crop((0, 0, 48, 40)))
GREY = RGB[..., 1]
DEEP, DEEP_GREY = RGB * np.uint16(257), GREY * np.uint16(257)
OTHER = np.full_like(GREY, 9)
FOUR = np.dstack([RGB, OTHER])


def gap(image, expected):
    return abs(np.asarray(image, int) - np.atleast_3d(expected)).max()


def tiff(path, *pages):
    with tifffile.TiffWriter(path) as file:
        for values, options in pages:
            file.write(values, **options)
    return path


PLAIN = {"metadata": None}
TIFFS = {
    "planes": (
        [(DEEP.transpose(2, 0, 1), {"photometric": "rgb", "planarconfig": "separate"})],
        RGB,
    ),
    "tiles": ([(DEEP, {"tile": (16, 16), "compression": "lzw", "predictor": True})], RGB),
    "floats": ([((RGB / 255).astype("f4"), {"photometric": "rgb"})], RGB),
    "zero is white": ([(65535 - DEEP_GREY, {"photometric": "miniswhite"})], GREY),
    "zero is white in bytes": ([(255 - GREY, {"photometric": "miniswhite"})], GREY),
    "turned": ([(np.rot90(DEEP), {"extratags": [(274, "H", 1, 6)]})], RGB),
    "clear": ([(np.dstack([DEEP, 0 * DEEP_GREY]), {"extrasamples": [2]})], 0 * RGB + 255),
    "thumbnail": ([(RGB[::7, ::5], {"subfiletype": 1, **PLAIN}), (RGB, PLAIN)], RGB),
    "pyramid": ([(RGB, PLAIN), (RGB[::2, ::2], PLAIN), (RGB[::4, ::4], PLAIN)], RGB),
    "levels within": ([(DEEP, {"subifds": 1}), (DEEP[::2, ::2], {"subfiletype": 1})], RGB),
}


@pytest.mark.parametrize("form", TIFFS)
def test_a_tiff_is_its_picture(form, tmp_path):
    pages, expected = TIFFS[form]
    path = tiff(tmp_path / "a.tif", *pages)
    assert gap(open_image(path), expected) == 0


@pytest.mark.parametrize(
    ("values", "options"),
    [
        (FOUR, {"photometric": "rgb", "extrasamples": [0]}),
        (FOUR * np.uint16(257), {"photometric": "rgb", "extrasamples": [0]}),
        (np.dstack([FOUR, OTHER]), {"photometric": "minisblack", "planarconfig": "contig"}),
        (FOUR.transpose(2, 0, 1), {"photometric": "minisblack", "metadata": {"axes": "CYX"}}),
    ],
)
def test_further_bands_are_refused_or_chosen(values, options, tmp_path):
    path = tiff(tmp_path / "a.tif", (values, options))
    with pytest.raises(McbmError, match=r"a\.tif: it has [45] bands.*--bands"):
        open_image(path)
    assert gap(open_image(path, reading=Reading(bands=(1, 2, 3))), RGB) == 0
    assert gap(open_image(path, reading=Reading(bands=(4, 4, 4))), OTHER) == 0
    with pytest.raises(McbmError, match="reads band 9"):
        open_image(path, reading=Reading(bands=(1, 2, 9)))


@pytest.mark.parametrize("options", [PLAIN, {}], ids=["pages", "series"])
def test_a_stack_is_refused_or_a_page_is_chosen(options, tmp_path):
    path = tiff(tmp_path / "a.tif", (OTHER, options), (GREY, options))
    for photo in (path, Image.open(path)):
        with pytest.raises(McbmError, match=r"a\.tif: it is a stack of 2 pages.*--page"):
            open_image(photo)
    for page, expected in ((2, GREY), ("max", GREY.clip(9)), ("mean", (GREY + 9.0) // 2)):
        assert gap(open_image(path, reading=Reading(page=page)), expected) == 0


def dicom(path, values, kind="MONOCHROME2", **tags):
    data = Tags()
    data.set_pixel_data(values, kind, 8 * values.itemsize)
    data.SOPClassUID = pydicom.uid.SecondaryCaptureImageStorage
    data.update(tags)
    data.save_as(path, enforce_file_format=True)
    return path


def within(name, **tags):
    outer, inner = Tags(), Tags()
    inner.update(tags)
    setattr(outer, name, [inner])
    return outer


def table(entries, first, bits):
    item = Tags()
    item.add_new("LUTDescriptor", "SS", [len(entries), first, bits])
    item.add_new("LUTData", "OW", np.array(entries, "<u2").tobytes())
    return {"VOILUTSequence": [item]}


WINDOW = {"WindowCenter": [-243.5, 0], "WindowWidth": [511, 9]}  # from -499 to 11
RESCALE = {"RescaleSlope": 2, "RescaleIntercept": -699}
STORED = GREY.astype("i2") + 100
DICOMS = {
    "window": (STORED, WINDOW | RESCALE, GREY),
    "monochrome 1": (STORED, WINDOW | RESCALE | {"kind": "MONOCHROME1"}, 255 - GREY),
    "empty function": (STORED, WINDOW | RESCALE | {"VOILUTFunction": ""}, GREY),
    "table of 12 bits": (STORED, table(np.arange(256) * 4095 // 255, 100, 12), GREY),
    "table of 12 bits as 16": (STORED, table(np.arange(256) * 4095 // 255, 100, 16), GREY),
    "long table of bytes": (4 * STORED, table(np.arange(1024) // 4, 400, 8), GREY),
    "short table": (STORED, table([0, 65535], 200, 16), 255 * (GREY > 100)),
    "no window": (DEEP_GREY, {"kind": "MONOCHROME1"}, 255 - GREY),
    "colour": (RGB, {"kind": "RGB"}, RGB),
    "enhanced": (
        STORED,
        {
            "SharedFunctionalGroupsSequence": [within("FrameVOILUTSequence", **WINDOW)],
            "PerFrameFunctionalGroupsSequence": [
                within("PixelValueTransformationSequence", **RESCALE)
            ],
        },
        GREY,
    ),
}


@pytest.mark.parametrize("form", DICOMS)
def test_a_dicom_file_is_shown_as_a_viewer_shows_it(form, tmp_path):
    values, tags, expected = DICOMS[form]
    path = dicom(tmp_path / "1.2.840.17", values, **tags)
    (tmp_path / "README").write_text("No photo.")
    assert list(find_images(tmp_path)) == [path] and gap(open_image(path), expected) <= 1


@pytest.mark.parametrize("form", ["lossless JPEG", "no preamble", "no header at all"])
def test_a_dicom_file_is_read_however_it_is_stored(form, tmp_path):
    data = pydicom.dcmread(path := dicom(tmp_path / "17", DEEP_GREY))
    if form == "lossless JPEG":
        frame = imagecodecs.jpeg8_encode(DEEP_GREY, lossless=True, predictor=1, bitspersample=16)
        data.PixelData = pydicom.encaps.encapsulate([frame])
        data.file_meta.TransferSyntaxUID = pydicom.uid.JPEGLosslessSV1
    else:
        data.preamble = None
    if form == "no header at all":
        del data.file_meta
    data.save_as(path)
    assert list(find_images(tmp_path)) == [path] and gap(open_image(path), GREY) == 0


def test_bands_are_chosen_of_an_rgb_tiff_too_and_other_files_have_none(photos, tmp_path):
    path = tiff(tmp_path / "a.tif", (RGB, PLAIN))
    assert gap(open_image(path, reading=Reading(bands=(3, 2, 1))), RGB[..., ::-1]) == 0
    assert Photos.of([path], Reading(bands=(3, 2, 1))).reading.revised
    with pytest.raises(McbmError, match="--bands chooses among the bands of TIFF files"):
        load_dataset(photos, DataSettings(bands=(2, 2, 2)), 0)


@pytest.mark.parametrize("mode", ["P", "YCbCr", "JPEG"])
def test_each_page_of_a_stack_has_its_own_colours(mode, tmp_path):
    pages = [Image.new("RGB", (16, 16), colour) for colour in ((200, 30, 0), (0, 60, 180))]
    first, second = (page.quantize(4) if mode == "P" else page.convert("YCbCr") for page in pages)
    packed = {"compression": "jpeg"} if mode == "JPEG" else {}
    first.save(path := tmp_path / "a.tif", save_all=True, append_images=[second], **packed)
    for page, expected in ((2, (0, 60, 180)), ("max", (200, 60, 180)), ("mean", (100, 45, 90))):
        assert gap(open_image(path, reading=Reading(page=page)), [[expected]]) <= 4


def test_a_reader_that_is_missing_is_named(tmp_path, monkeypatch):
    files = {"dicom": dicom(tmp_path / "a.dcm", GREY), "tiff": tiff(tmp_path / "a.tif", (DEEP, {}))}
    plain = tiff(tmp_path / "b.tif", (RGB, {}))
    for module in ("pydicom", "tifffile"):
        monkeypatch.setitem(sys.modules, module, None)
    for extra, path in files.items():
        with pytest.raises(McbmError, match=f"{path.name}: .* needs the '{extra}' extra"):
            open_image(path)
    assert gap(open_image(plain), RGB) == 0


def converted(photos, root, write):
    for number, path in enumerate(sorted(photos.rglob("*.png"))):
        (copy := root / path.relative_to(photos)).parent.mkdir(parents=True, exist_ok=True)
        write(copy, np.asarray(Image.open(path)), number)
    return root


def test_patients_stay_in_one_split_and_out_of_the_run(photos, quick, tmp_path):
    def write(path, values, number):
        who = {"PatientID": f"SECRET{number // 5}", "PatientName": "SECRET^Name"}
        dicom(path.with_name(f"{number}.dcm"), values, "RGB", **who)

    root = converted(photos / "train", tmp_path / "scans", write)
    data = load_dataset(root, DataSettings(), 0)
    patients = [pydicom.dcmread(path).PatientID for path in data.photos.paths]
    parts = [set(patients[rows]) for rows in (data.train, data.val, data.test)]
    assert sum(map(len, parts)) == len(set(patients)) == 24 and all(parts)
    mcbm.fit(root, out=tmp_path / "run", **quick)
    mcbm.Run(tmp_path / "run").add("mine", sorted(root.glob("alfa/*"))[:5])
    files = [file for file in (tmp_path / "run").rglob("*") if file.is_file()]
    assert not any(b"SECRET" in file.read_bytes() for file in files)


@pytest.mark.slow
def test_a_run_keeps_one_scale_for_signed_values_and_its_bands(photos, quick, cli, tmp_path):
    def write(path, values, _):
        bands = np.dstack([0 * values[..., 0], values]).astype("f4") * 4 - 600
        tiff(path.with_suffix(".tif"), (bands, {"photometric": "minisblack", "planarconfig": 1}))

    root, run = converted(photos, tmp_path / "signed", write), tmp_path / "run"
    status, _, err = cli("fit", root, "--bands", 2, 3, 4, out=run, **quick)
    black, white = map(float, err.split("are read with ")[1].split()[0:5:4])
    assert status == 0 and (black, white) == (-600, 420)
    model, photo = mcbm.load(run), root / "test/bravo/bravo-test0.tif"
    assert gap(model.explain(photo)._photo, Image.open(photos / "test/bravo/bravo-test0.png")) == 0
    assert mcbm.Run(run).evaluate(root)["accuracy"] == model.metrics["accuracy"] > 0.9
    mcbm.Run(run).export_onnx(tmp_path / "m.onnx")
    (shipped,) = mcbm_runtime.load(tmp_path / "m.onnx").predict(photo)
    assert shipped.concepts == pytest.approx(model.predict(photo)[0].concepts, abs=1e-3)
    write(tmp_path / "cold", -10 * RGB.astype(int), 0)
    with progress.collect_warnings() as warnings:
        model.predict(tmp_path / "cold.tif")
    assert "the run reads -600 as black" in warnings[0]
    assert json.loads((run / "run.json").read_text())["settings"]["bands"] == [2, 3, 4]


def swapped_profile():
    """sRGB's, with its red and its blue exchanged."""
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    table = 132 + 12 * struct.unpack(">I", profile[128:132])[0]
    tags = profile[:table].replace(b"rXYZ", b"----").replace(b"bXYZ", b"rXYZ")
    return tags.replace(b"----", b"bXYZ") + profile[table:]


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.webp", "alpha.png", "deep.tif"])
def test_a_colour_profile_is_followed(name, tmp_path):
    image = Image.fromarray(RGB[..., ::-1]).convert("RGBA" if "alpha" in name else "RGB")
    image.save(path := tmp_path / name, icc_profile=swapped_profile(), lossless=True)
    if "deep" in name:
        tiff(path, (DEEP[..., ::-1], {"iccprofile": swapped_profile()}))
    assert gap(open_image(path), RGB) <= 1 and gap(open_image(Image.open(path)), RGB) <= 1
    assert gap(open_image(path, reading=UNMANAGED), RGB[..., ::-1]) == 0
    assert Photos.of([path]).ids != Photos.of([path]).digests


@pytest.mark.parametrize("damaged", [False, True])
def test_a_profile_that_is_srgb_or_damaged_changes_nothing(damaged, tmp_path):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    Image.fromarray(RGB).save(
        path := tmp_path / "a.png", icc_profile=srgb[: 50 if damaged else None]
    )
    assert gap(open_image(path), RGB) == 0 and Photos.of([path]).ids == Photos.of([path]).digests


def test_a_run_keeps_the_colours_that_it_was_fitted_with(fitted):
    file = io.BytesIO()
    Image.fromarray(RGB[..., ::-1]).save(file, "png", icc_profile=swapped_profile())
    old = mcbm.load(FIXTURE / "run")
    assert gap(mcbm.load(fitted).explain(Image.open(file))._photo, RGB) <= 1
    assert gap(old.explain(Image.open(file))._photo, RGB[..., ::-1]) == 0


def test_frames_of_a_video_stay_in_one_split(tmp_path):
    random, video_of = np.random.default_rng(0), {}
    for video in range(20):
        scene = Image.fromarray(random.integers(0, 255, (8, 12, 3), "u1")).resize((192, 128))
        (folder := tmp_path / "ab"[video % 2]).mkdir(exist_ok=True)
        for shift in range(0, 30, 3):  # The last frame shares little with the first.
            path = folder / f"{random.integers(10**9)}.jpg"
            scene.crop((shift, 0, shift + 128, 128)).save(path)
            video_of[str(path)] = video

    def videos_by_split(**given):
        data = load_dataset(tmp_path, DataSettings(**given), 0)
        videos = [video_of[path] for path in data.photos.paths]
        return [len(set(videos[rows])) for rows in (data.train, data.val, data.test)]

    assert videos_by_split() == [14, 2, 4] and sum(videos_by_split(join_near_copies=False)) > 30
