"""An exported model, run by ONNX Runtime."""

import json
import warnings
from collections.abc import Iterable
from dataclasses import fields
from pathlib import Path

import numpy as np
import onnxruntime
from PIL import Image

from .errors import McbmError, brief
from .explainer import EXTRAS, Changes, Explainer, Seen, flagged
from .explanation import Explanation, Prediction
from .images import Photo, open_image, path_of, photos_in, traits
from .preprocess import Steps
from .reading import Reading, is_spoiled, misfit

FORMAT = 3


def _field(number: int, content: bytes) -> bytes:
    """Encode a protobuf field of under 128 bytes."""
    return bytes([number << 3 | 2, len(content)]) + content


def _open(path: Path) -> onnxruntime.InferenceSession:
    """Open the file, with the inner values that explanations need added to its outputs.

    Protobuf messages merge when they are joined. So a model that has only further outputs, put
    after the file's bytes, brings those out.
    """
    content = path.read_bytes()
    extras = (name.encode() for name in EXTRAS)
    outputs = [_field(12, _field(1, name)) for name in extras if _field(2, name) in content]
    options = onnxruntime.SessionOptions()
    beside = "session.model_external_initializers_file_folder_path"
    options.add_session_config_entry(beside, str(path.parent.absolute()))
    content += _field(7, b"".join(outputs))
    return onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])


class Shipped:
    """Predicts and explains as the `Model` that it was exported from."""

    def __init__(self, path: Path) -> None:
        try:
            self._session = _open(path)
        except Exception as error:  # ONNX Runtime's errors have no common base.
            raise McbmError(f"{path} cannot be opened as an ONNX model: {brief(error)}") from error
        metadata = self._session.get_modelmeta().custom_metadata_map
        stored = json.loads(metadata.get("explainer", "{}"))
        if stored.get("format") not in range(1, FORMAT + 1):
            cure = "Upgrade mcbm-runtime." if stored else "Write it with a current `mcbm export`."
            raise McbmError(f"{path} holds no explanations that this version can read. {cure}")
        self._explainer, steps = Explainer.from_plain(stored), json.loads(metadata["preprocessing"])
        self._steps = Steps(**{f.name: steps[f.name] for f in fields(Steps) if f.name in steps})
        self._reading = Reading.from_plain(json.loads(metadata["reading"]))
        self.record = json.loads(metadata.get("record", "null"))
        """What made the model, if the file says."""
        self.classes = self._explainer.classes
        self.concepts = [concept.name for concept in self._explainer.concepts]

    def _see(self, photo: Photo) -> tuple[Seen, Image.Image]:
        bits, reading = self._steps.bit_depth, self._reading
        if problem := misfit(path_of(photo), span := traits(photo, reading).span, bits, reading):
            warnings.warn(problem, stacklevel=3)
        image = open_image(photo, bits=bits, reading=reading)
        pixels = self._steps.scaled(self._steps.crops([image])).transpose(0, 3, 1, 2)
        results = self._session.run(None, {"image": np.ascontiguousarray(pixels)})
        names = (output.name for output in self._session.get_outputs())
        seen = {name: result[0] for name, result in zip(names, results, strict=True)}
        return flagged(seen, is_spoiled(span, bits, reading)), image

    def predict(self, images: Photo | Iterable[Photo]) -> list[Prediction]:
        """Classify files, folders or PIL images."""
        photos = photos_in([images] if isinstance(images, Photo) else images)
        return [self._explainer.predict(self._see(photo)[0], path_of(photo)) for photo in photos]

    def explain(self, image: Photo, *, set: Changes | None = None) -> Explanation:
        """Explain one decision. `set` overrides concepts: a number, "present" or "absent"."""
        seen, photo = self._see(image)
        return self._explainer.explain(seen, set, self._steps.box(photo.size))
