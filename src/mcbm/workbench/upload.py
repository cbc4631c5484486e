"""Explaining a photo that was dropped on the page. It is not kept."""

import tempfile
from pathlib import Path
from typing import Any

from mcbm.data.pictures import data_url
from mcbm.model.model import Model
from mcbm.report.maps import as_text
from mcbm.runtime.images import UnreadableImageError

_SIDE = 1280


def explain_upload(model: Model, content: bytes) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "photo")).write_bytes(content)
        try:
            explanation, trace = model._explained(file)
        except UnreadableImageError as error:
            cause = str(error).removeprefix(f"{file}: ")
            raise UnreadableImageError(f"That file cannot be used: {cause}.") from error
    seen, explainer = model._seen(trace), model._explainer()
    values = list(zip(model.concepts, seen["concepts"].tolist(), strict=True))
    maps = ((name, explainer.map_of(seen, k, value)) for k, (name, value) in enumerate(values))
    return {
        "picture": data_url(explanation._photo, _SIDE, quality=88),
        "values": values,
        "unfamiliar": explanation.unfamiliar,
        "maps": [(name, as_text(heat)) for name, heat in maps if heat is not None],
    }
