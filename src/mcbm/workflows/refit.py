"""What a fit takes over from the run that it replaces, and what it has changed."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch

from mcbm import options, progress
from mcbm.annotators.registry import ANSWERS_FILE
from mcbm.concepts.concept_set import ConceptSet
from mcbm.concepts.corrections import Correction, corrected
from mcbm.concepts.latents import discover
from mcbm.config import Settings
from mcbm.data.dataset import Dataset
from mcbm.discovery.regions import one_each
from mcbm.editing.behaviour import Behaviour
from mcbm.editing.edits import Correct, NameRegion
from mcbm.editing.refit import with_earlier_detectors, with_known_ids, worked_on
from mcbm.features.feature_set import FeatureSet
from mcbm.features.regions import WINDOW_COUNT
from mcbm.grounding.patterns import learn_patterns
from mcbm.grounding.regions import Clusters, NamedRegions, cluster_cells, name_regions
from mcbm.runtime.errors import McbmError
from mcbm.store import migrate, records
from mcbm.store.run import Folder
from mcbm.store.stages import Stages
from mcbm.workflows import saved as stored
from mcbm.workflows.saved import Fitted, Saved

_BEHAVIOUR_FILE = "behaviour.safetensors"
_SAE_INPUTS = ("sae", "seed", "max_concepts", "probe", "classes", "layer_passes", "precision")


@dataclass(frozen=True)
class _Known:
    fit: str
    """The key of the concept layer that it is of."""
    behaviour: Behaviour


def corrections_in(run: Folder, dataset: Dataset) -> list[Correction]:
    """Return the corrected labels and the exclusions that a fit learns with."""
    edits = (step.edit for step in stored.open_log(run).read().without_queue().steps)
    return usable([c for edit in edits if isinstance(edit, Correct) for c in edit.photos], dataset)


def usable(corrections: list[Correction], dataset: Dataset) -> list[Correction]:
    kept = [c for c in corrections if c.label is None or c.label in dataset.classes]
    with suppress(McbmError):
        corrected(dataset, kept)
        return kept
    return []


class Earlier:
    """A run as it is before a fit. Any of its files may be missing or damaged."""

    def __init__(self, run: Folder) -> None:
        self._run, self.log = run, stored.open_log(run)
        self.saved: Saved | None = None
        self.fitted: Fitted | None = None
        with suppress(McbmError):
            self.saved = stored.read_saved(run)
        files = sorted(run.path.glob("fitted-*.safetensors"), key=lambda file: file.stat().st_mtime)
        with suppress(McbmError, IndexError):
            file = run.path / self.saved.fitted if self.saved else files[-1]
            self.fitted = records.load(file, Fitted, migrate.fit)
        history = self.log.read()
        self._edits = [step.edit for step in history.steps]
        steps = [*history.steps, *history.undone]
        self._reserved = {ref.id for step in steps for ref in step.edit.refs}
        self._origins: dict[str, str] = {}
        self.remembered: dict[str, object] = {}
        """What to store with the new model, for the fit after it."""

    def _of_backbone(self, features: FeatureSet) -> Fitted | None:
        names = migrate.backbone_names(features.extractor().backbone)
        return self.fitted if self.fitted and self.fitted.backbone in names else None

    def stages(self, features: FeatureSet, settings: Settings) -> Stages:
        """Return the run's stages, with what a fit of the same backbone takes as it was.

        A run with paid answers keeps its SAE and its patterns while their inputs stay: the
        questions follow from them, and they come out a little differently on another machine. A run
        keeps its regions if a person has named one, or has worked on the concepts that read them.
        """
        cached = Stages(self._run.path)
        if not (earlier := self._of_backbone(features)):
            return cached
        old = corrected(earlier.dataset, earlier.asked.corrections if earlier.asked else [])
        new, draft, given = features.seen.dataset, earlier.draft, options.as_json(settings)
        if (
            (self._run.path / ANSWERS_FILE).exists()
            and draft.discovery
            and all(earlier.settings[name] == given[name] for name in _SAE_INPUTS)
            and (old.photos.ids[old.seen], old.n_train) == (new.photos.ids, new.n_train)
            and torch.equal(old.labels[old.seen], new.labels)
            and torch.equal(old.used[old.seen], new.used)
        ):
            if not (regions := draft.regions):
                cached.given[discover] = draft.discovery
            elif draft.window_patterns:
                clusters = one_each(regions.mean, regions.projection, regions.centres)
                cached.given[cluster_cells] = Clusters(clusters, draft.subject_clusters)
                cached.given[learn_patterns] = draft.window_patterns
        named = any(isinstance(edit, NameRegion) for edit in self._edits)
        if draft.regions and (named or worked_on(self._edits) & draft.ids):
            kept = replace(draft.regions, windows=WINDOW_COUNT)
            cached.given[name_regions] = NamedRegions(
                kept, draft.region_names, {}, draft.subject_clusters
            )
        return cached

    def carried_over(self, concept_set: ConceptSet, features: FeatureSet) -> ConceptSet:
        """Return a new fit's concepts with the ids and detectors that the edits need."""
        known, seen = self._behaviour(features), features.seen
        concept_set, self._origins = with_known_ids(
            concept_set, seen, known, self._edits, self._reserved
        )
        if earlier := self._of_backbone(features):
            concept_set = with_earlier_detectors(concept_set, seen, earlier.draft, self._edits)
        now = Behaviour.of(concept_set, seen)
        now = now.remembering(known, self._reserved) if known else now
        self.remembered[_BEHAVIOUR_FILE] = _Known(records.key(concept_set.layer.bias), now)
        return concept_set

    def _behaviour(self, features: FeatureSet) -> Behaviour | None:
        """Return how the earlier concepts behaved: as stored, or else measured again."""
        fitted, outdated = self.fitted, None
        with suppress(McbmError):
            known = records.load(self._run.path / _BEHAVIOUR_FILE, _Known)
            if not fitted or known.fit == records.key(fitted.draft.layer.bias):
                return known.behaviour
            outdated = known.behaviour
        if fitted:
            with suppress(McbmError):
                now = Behaviour.of(fitted.draft, self._earlier_features(fitted, features))
                return now.remembering(outdated, self._reserved) if outdated else now
        return None

    def _earlier_features(self, fitted: Fitted, features: FeatureSet) -> FeatureSet:
        """Run the earlier backbone on the new fit's photos, since its own may have moved."""
        if self._of_backbone(features):
            extract = features.extractor()
        else:
            progress.say("Running the earlier backbone, to know its concepts again.")
            extract = stored.open_extractor(self._run, fitted, None, str(features.device))
        data = features.seen.dataset
        rows = Behaviour.rows_of(data)
        sample = Dataset(data.photos.take(rows), data.labels[rows], data.classes, len(rows), 0)
        return FeatureSet.of(extract, sample).with_regions(fitted.draft.regions)

    def changes(self, after: Saved) -> dict[str, Any] | None:
        """Say how the new model differs from the run's last, if it had one of another fit."""
        if (before := self.saved) is None or before.fitted == after.fitted:
            return None
        ids = {concept.id for concept in before.parts.concepts}
        origins = {
            c.id: c.id if c.id in self._reserved else self._origins.get(c.id)
            for c in after.parts.concepts
        }
        was, now = before.metrics.per_class_recall, after.metrics.per_class_recall
        return {
            "kept": [c.name for c in after.parts.concepts if origins[c.id] in ids],
            "new": [c.name for c in after.parts.concepts if origins[c.id] not in ids],
            "gone": [c.name for c in before.parts.concepts if c.id not in origins.values()],
            "set_aside": [str(step.edit) for step in after.edits if step.id in after.set_aside],
            "accuracy_by_class": {name: [was.get(name), now.get(name)] for name in was | now},
        }
