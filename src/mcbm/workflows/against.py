"""`evaluate --against`: two runs on the photos that neither has learned from."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from scipy.stats import binomtest
from torch import Tensor

from mcbm import progress
from mcbm.concepts.corrections import corrected
from mcbm.data.dataset import Dataset
from mcbm.data.listing import Example
from mcbm.data.photos import Photos, check_photos
from mcbm.data.scale import as_the_run_reads
from mcbm.editing.behaviour import Behaviour, likeness, pair_up
from mcbm.errors import some
from mcbm.evaluation import metrics
from mcbm.features.extract import Extractor
from mcbm.model.heads import concept_values
from mcbm.model.layer import ConceptLayer
from mcbm.runtime.errors import McbmError
from mcbm.runtime.names import fold, spelled_as
from mcbm.workflows.evaluate import features_of, not_learned
from mcbm.workflows.saved import Fitted, Saved

_ALPHA = 0.05
Plain = dict[str, Any]


@dataclass(frozen=True)
class Contender:
    saved: Saved
    fitted: Fitted
    extract: Extractor

    def test_photos(self) -> list[Example]:
        data = corrected(self.fitted.dataset, self.saved.corrections)
        rows = (row for row in range(len(data.labels))[data.test] if data.used[row])
        return [Example(Path(data.photos.paths[r]), data.classes[data.labels[r]]) for r in rows]

    def on(self, examples: list[Example]) -> tuple[list[str], Behaviour]:
        """Return its classes for these photos, and how its concepts behave on them."""
        parts, spec = self.saved.parts, self.extract.backbone.spec
        photos = Photos.of([example.path for example in examples], spec.reading)
        photos = as_the_run_reads(photos, spec.preprocess.bit_depth, spec.reading)
        data = Dataset(photos, torch.zeros(len(photos), dtype=torch.long), parts.classes, 0, 0)
        values = concept_values(parts.layer, features_of(data, self.fitted, self.extract).vectors)
        chances = ConceptLayer(parts.layer).probability(values)
        behaviour = Behaviour([c.id for c in parts.concepts], torch.arange(len(values)), chances)
        return [parts.classes[c] for c in metrics.decide(parts.head(), values)[1]], behaviour


def compare_runs(this: Contender, other: Contender, given: list[Example] | None) -> Plain:
    """Without `given` photos, take the test photos of both, by this run's labels."""
    examples = this.test_photos() + other.test_photos() if given is None else given
    for run in (other, this):
        examples = not_learned(examples, run.saved, run.fitted, run.extract)[0]
    digests = check_photos([e.path for e in examples], reading=this.extract.backbone.spec.reading)
    once = {digests[example.path]: example for example in reversed(examples)}
    classes = [c for c in this.saved.parts.classes if c in other.saved.parts.classes]
    examples = [replace(e, label=spelled_as(e.label, classes)) for e in reversed(once.values())]
    if left_out := {example.label for example in examples}.difference(classes):
        progress.warn(f"Only one of the runs knows {some(sorted(left_out))}, which is left out.")
    if not (examples := [example for example in examples if example.label in classes]):
        raise McbmError(
            "The runs have no photo of a shared class that neither has learned from. Give new "
            "labelled photos: mcbm evaluate RUN DATA --against OTHER"
        )
    (now, behaves), (then, behaved) = this.on(examples), other.on(examples)
    truth = torch.tensor([classes.index(example.label) for example in examples])
    said = [torch.tensor([[*classes, c].index(c) for c in labels]) for labels in (now, then)]
    gained, lost = (int(((a == truth) & (b != truth)).sum()) for a, b in (said, said[::-1]))
    chance = float(binomtest(gained, gained + lost).pvalue) if gained + lost else 1.0
    changed = (
        {"image": str(example.path), "label": example.label, "predicted": new, "other": old}
        for example, new, old in zip(examples, now, then, strict=True)
        if new != old
    )
    return {
        "photos": len(examples),
        "this": _figures(said[0], truth, classes),
        "other": _figures(said[1], truth, classes),
        "gained": gained,
        "lost": lost,
        "p_value": chance,
        "better": None if chance >= _ALPHA else "this" if gained > lost else "other",
        "changed": list(changed),
        "concepts": _concepts(this, other, pair_up(likeness(behaved, behaves))),
    }


def _figures(said: Tensor, truth: Tensor, classes: list[str]) -> Plain:
    recalls = {classes[c]: hits / n for c, (hits, n) in metrics.recalls(said, truth).items()}
    return asdict(metrics.accuracies(said, truth)) | {"per_class_recall": recalls}


def _concepts(this: Contender, other: Contender, pairs: dict[int, int]) -> dict[str, list[str]]:
    """A concept has stayed if it behaves as one did, or has its name. A pattern's says nothing."""
    new, old = this.saved.parts.concepts, other.saved.parts.concepts
    names = {fold(concept.name): j for j, concept in enumerate(old) if not concept.is_pattern}
    pairs = pairs | {k: names[fold(c.name)] for k, c in enumerate(new) if fold(c.name) in names}
    return {
        "kept": [concept.name for k, concept in enumerate(new) if k in pairs],
        "new": [concept.name for k, concept in enumerate(new) if k not in pairs],
        "gone": [concept.name for j, concept in enumerate(old) if j not in pairs.values()],
    }
