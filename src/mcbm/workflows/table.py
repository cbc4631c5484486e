"""Every photo's result."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from mcbm import maths
from mcbm.concepts.corrections import corrected
from mcbm.evaluation.fidelity import black_box_logits
from mcbm.features.feature_set import FeatureSet
from mcbm.inspection.findings import split_of
from mcbm.model.explanation import explainer_of
from mcbm.model.familiarity import Unfamiliar
from mcbm.model.heads import Head
from mcbm.model.layer import ConceptLayer
from mcbm.workflows.saved import Fitted, Saved


def rows_of_photos(saved: Saved, fitted: Fitted, features: FeatureSet) -> Iterator[dict[str, Any]]:
    """Yield a row for each photo that is not excluded, with its label as corrected."""
    data, parts = corrected(fitted.dataset, saved.corrections), saved.parts
    head = Head(parts.head())
    explainer = explainer_of(parts, ConceptLayer(parts.layer), head)
    unfamiliar = Unfamiliar(parts.familiarity) if parts.familiarity else None
    for rows in data.used.nonzero()[:, 0].split(maths.CHUNK):
        values = parts.layer(features.vectors[rows])
        logits, theirs = head(values), _black_box(fitted, features, rows)
        outputs = {"concepts": values, "logits": logits}
        outputs |= {"mcbm.unfamiliar": unfamiliar(features.pooled[rows])} if unfamiliar else {}
        for n, (row, chances) in enumerate(
            zip(rows.tolist(), logits.softmax(1).tolist(), strict=True)
        ):
            said = explainer.predict({name: output[n].numpy() for name, output in outputs.items()})
            yield {
                "image": data.photos.paths[row],
                "split": ("train", "val", "test")[split_of(data, row)],
                "label": data.classes[data.labels[row]],
                "predicted": said.label,
                "black_box": data.classes[theirs[n]] if theirs[n] >= 0 else None,
                "unsure": said.unsure,
                "unfamiliar": said.unfamiliar,
                "probabilities": dict(zip(data.classes, chances, strict=True)),
                "concepts": said.concepts,
            }


def _black_box(fitted: Fitted, features: FeatureSet, rows: Tensor) -> Tensor:
    """Return its classes; or -1 for photos that it was not run on, if it reads other features."""
    said, tested = torch.full_like(rows, -1), rows >= fitted.dataset.test.start
    said[tested] = fitted.black_box_test[rows[tested] - fitted.dataset.test.start]
    if fitted.black_box and not tested.all():
        said[~tested] = black_box_logits(fitted.black_box, features, rows[~tested]).argmax(1)
    return said
