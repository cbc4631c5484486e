"""DICOM files, as a viewer shows them. Of a patient's data only a hash leaves this module."""

import hashlib
from pathlib import Path
from typing import Any

import numpy as np

from .errors import reader
from .reading import DARK, Reading, Samples, check_pixels

_PER_FRAME = ("PixelValueTransformationSequence", "FrameVOILUTSequence")


def read(path: Path, reading: Reading) -> Samples:
    pydicom = reader("pydicom", "dicom", "a DICOM file")
    data, pixels = pydicom.dcmread(path, force=True), pydicom.pixels
    if "TransferSyntaxUID" not in data.file_meta:
        implicit, uid = data.original_encoding[0], pydicom.uid
        syntax = uid.ImplicitVRLittleEndian if implicit else uid.ExplicitVRLittleEndian
        data.file_meta.TransferSyntaxUID = syntax
    if "Rows" not in data:
        raise ValueError("this DICOM file holds no picture")
    frames = int(data.get("NumberOfFrames") or 1)
    check_pixels(frames * data.Rows * data.Columns)
    who = data.get("PatientID") or data.get("PatientName") or data.get("StudyInstanceUID")
    patient = hashlib.sha256(str(who).encode()).hexdigest()[:16] if who else ""
    kind, values = data.PhotometricInterpretation, data.pixel_array
    values = reading.pick_page(values if frames > 1 else values[None])
    if kind == "PALETTE COLOR":
        values = pixels.apply_color_lut(values, data)[..., :3]
        return Samples((values >> 8 * (values.itemsize - 1)).astype(np.uint8), patient=patient)
    if values.ndim == 2:
        _lift_frame_settings(data, reading.page - 1 if isinstance(reading.page, int) else 0)
        values = _windowed(pixels, pixels.apply_modality_lut(values, data), data)
    inverse = kind == "MONOCHROME1" or data.get("PresentationLUTShape") == "INVERSE"
    revised = bool(data.get("VOILUTSequence"))
    return Samples(values, inverse, None, 1, data.get("ICCProfile"), patient, revised)


def _lift_frame_settings(data: Any, frame: int) -> None:
    """Copy an enhanced file's rescaling and window to the top level, where pydicom reads them."""
    per_frame = list(data.get("PerFrameFunctionalGroupsSequence") or [])
    frame_settings = per_frame[frame : frame + 1] or per_frame
    for group in [*(data.get("SharedFunctionalGroupsSequence") or []), *frame_settings]:
        for name in _PER_FRAME:
            for item in (group.get(name) or [])[:1]:
                data.update(item)


def _windowed(pixels: Any, values: np.ndarray, data: Any) -> np.ndarray:
    """Return bytes if the file has a window. Else the values get the scale of their data set."""
    if data.get("VOILUTSequence"):
        return _looked_up(pixels, values, data)
    if data.get("WindowCenter") is None or not data.get("WindowWidth"):
        return values
    data.VOILUTFunction = data.get("VOILUTFunction") or "LINEAR"
    with np.errstate(over="ignore"):  # as a sigmoid does at the ends
        ends = pixels.apply_voi_lut(np.array([-(2**30), 2**30]), data)
    shown = (pixels.apply_voi_lut(values, data) - float(ends.min())) / float(np.ptp(ends))
    return np.rint(255 * shown.clip(0, 1)).astype(np.uint8)


def _looked_up(pixels: Any, values: np.ndarray, data: Any) -> np.ndarray:
    """Apply the file's table. pydicom's own index into it wraps around outside the table."""
    table = data.VOILUTSequence[0]
    count, first, bits = table.LUTDescriptor
    table.LUTDescriptor[2] = 16  # That index has the type of the entries.
    shown = pixels.apply_voi(np.arange(first, first + (count or 2**16)), data)
    if not shown.max() >> bits - DARK:  # Some files state 16 bits for entries of 12.
        bits = max(1, int(shown.max()).bit_length())
    places = (values.round().astype(np.int64) - first).clip(0, len(shown) - 1)
    return np.rint(255 * (shown / (2**bits - 1)).clip(0, 1)).astype(np.uint8)[places]
