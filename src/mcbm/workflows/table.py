"""Every photo's result."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mcbm import maths
from mcbm.data.tables import write_row
from mcbm.evaluation.fidelity import black_box_logits
from mcbm.features.feature_set import FeatureSet
from mcbm.inspection.findings import split_of
from mcbm.model.bottleneck import Bottleneck
from mcbm.model.explanation import explainer_of
from mcbm.model.familiarity import Unfamiliar
from mcbm.model.heads import Head
from mcbm.store.files import atomic
from mcbm.workflows.saved import Fitted

_SAID = ("unsure", "why_unsure", "unfamiliar", "probabilities", "concepts")


def rows_of_photos(
    parts: Bottleneck, fitted: Fitted, features: FeatureSet, tested: Tensor | None
) -> Iterator[dict[str, Any]]:
    """Yield a row for each photo that is not excluded. The black box said `tested`."""
    data, head, explainer = features.dataset, Head(parts.head()), explainer_of(parts)
    unfamiliar = Unfamiliar(parts.familiarity) if parts.familiarity else None
    for rows in data.used.nonzero()[:, 0].split(maths.CHUNK):
        values, theirs = (
            parts.layer(features.vectors[rows]),
            _black_box(fitted, features, rows, tested),
        )
        outputs = {"concepts": values, "logits": head(values)}
        outputs |= {"mcbm.unfamiliar": unfamiliar(features.pooled[rows])} if unfamiliar else {}
        for n, row in enumerate(rows.tolist()):
            said = explainer.predict({name: output[n].numpy() for name, output in outputs.items()})
            yield {
                "image": data.photos.paths[row],
                "split": ("train", "val", "test")[split_of(data, row)],
                "label": data.classes[data.labels[row]],
                "predicted": said.label,
                "black_box": data.classes[theirs[n]] if theirs[n] >= 0 else None,
                **{name: getattr(said, name) for name in _SAID},
            }


def write_table(path: Path, rows: Iterable[dict[str, Any]]) -> None:
    """Write them as CSV, with a column for each class's probability and for each concept."""
    with atomic(path) as partial, partial.open("w", encoding="utf-8-sig", newline="") as file:
        for number, row in enumerate(rows):
            chances, values = row.pop("probabilities"), row.pop("concepts")
            if not number:
                names = (f"concept: {name}" if name in row else name for name in values)
                write_row(file, [*row, *(f"probability: {label}" for label in chances), *names])
            cells = (str(cell).lower() if isinstance(cell, bool) else cell for cell in row.values())
            write_row(file, [*cells, *chances.values(), *values.values()])


def _black_box(fitted: Fitted, features: FeatureSet, rows: Tensor, test: Tensor | None) -> Tensor:
    """Return its classes; or -1 for photos that it was not run on, if it reads other features."""
    said, tested = torch.full_like(rows, -1), rows >= (start := features.dataset.test.start)
    if test is not None:
        said[tested] = test[rows[tested] - start]
    if fitted.black_box and not tested.all():
        said[~tested] = black_box_logits(fitted.black_box, features, rows[~tested]).argmax(1)
    return said
