"""`mcbm demo`: the real pipeline on drawn pictures, where the right concepts are known."""

from pathlib import Path
from typing import Any

import torch

from mcbm import maths
from mcbm.api import fit
from mcbm.data import drawn
from mcbm.store.run import Folder

_FOUND = 0.9  # ROC-AUC
_NOUNS = {"striped": "stripes", "dotted": "dots", "checked": "checks"}


def demo(out: Path, device: str) -> tuple[dict[str, Any], dict[str, str | None]]:
    """Return the metrics, and for each planted concept the model's concept that is it, if any.

    Such a concept has the planted word in its name, and picks out the right test pictures.
    """
    pictures = out / "drawings"
    with Folder(out).writing():
        if not pictures.exists():
            drawn.draw_set(pictures)
    model = fit(pictures, out=out, device=device, ncc=2, grounding="auto")  # Two tell any class.
    predictions = model.predict(pictures / "test")
    truth = [Path(p.image or "").stem.split("-") for p in predictions]
    values = torch.tensor([list(p.concepts.values()) for p in predictions])
    concept_of = {}
    for word in drawn.PLANTED:
        aucs = maths.auc(values, torch.tensor([[word in planted] for planted in truth])).tolist()
        said = _NOUNS.get(word, word)
        named = [(auc, n) for auc, n in zip(aucs, model.concepts, strict=True) if said in n.split()]
        concept_of[word] = max(named)[1] if named and max(named)[0] >= _FOUND else None
    return model.metrics, concept_of
