"""What a fit takes over from the run that it replaces, and what it has changed."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch

from mcbm import options, progress
from mcbm.backbones.backbone import Backbone
from mcbm.concepts.concept_set import ConceptSet
from mcbm.concepts.corrections import Correction, corrected
from mcbm.config import Settings
from mcbm.data.dataset import Dataset
from mcbm.data.known import class_samples
from mcbm.discovery.regions import one_each
from mcbm.editing.behaviour import Behaviour
from mcbm.editing.edits import Correct, Keep, NameRegion, Remove, is_dropped
from mcbm.editing.refit import with_earlier_detectors, with_known_ids, worked_on
from mcbm.errors import some
from mcbm.evaluation.metrics import decide, recalls
from mcbm.features.feature_set import FeatureSet
from mcbm.features.regions import WINDOW_COUNT
from mcbm.grounding.regions import Clusters, NamedRegions
from mcbm.methods.pinned import Asked, Pinned
from mcbm.model.heads import concept_values
from mcbm.runtime.errors import McbmError
from mcbm.store import migrate, records
from mcbm.store.answers import has_answers
from mcbm.store.run import Folder
from mcbm.workflows import saved as stored
from mcbm.workflows.edit import Editor
from mcbm.workflows.saved import Fitted, Saved

_BEHAVIOUR_FILE = "behaviour.safetensors"
_SAE_INPUTS = ("sae", "seed", "max_concepts", "probe", "classes", "layer_passes", "precision")


@dataclass(frozen=True)
class _Known:
    fit: str
    """The key of the concept layer that it is of."""
    behaviour: Behaviour


def seen_key(dataset: Dataset) -> str:
    return records.key(dataset.photos.digests[dataset.seen])


class Earlier:
    """A run as it is before a fit. Any of its files may be missing or damaged."""

    def __init__(self, run: Folder) -> None:
        self._run, self.log = run, stored.open_log(run)
        self.saved, self.fitted = stored.last_fit(run)
        self._pinned, history = stored.read_pinned(run, self.fitted), self.log.read()
        self._edits = [step.edit for step in history.steps]
        self._settled = [step.edit for step in history.without_queue().steps]
        steps = [*history.steps, *history.undone]
        self._reserved = {ref.id for step in steps for ref in step.edit.refs}
        self._origins: dict[str, str] = {}
        self.remembered: dict[str, object] = {}
        """What to store with the new model, for the fit after it."""

    def corrections(self, listed: Dataset) -> list[Correction]:
        """Return the corrected labels and the exclusions that a fit learns with."""
        corrections: list[Correction] = []
        for edit in (edit for edit in self._settled if isinstance(edit, Correct)):
            corrections = edit.in_terms_of(listed).onto(corrections)
        try:
            corrected(listed, corrections)
        except McbmError as error:
            raise McbmError(
                f"Your relabelled and excluded photos do not suit this data set. {error} Add "
                "photos, or take a correction back with `mcbm inspect --include` or `--relabel`."
            ) from error
        return corrections

    def asked(self, listed: Dataset) -> Asked | None:
        """Return what the run's paid questions were chosen from, unless the photos have changed."""
        asked = self._pinned.asked
        if not (asked and has_answers(self._run.path) and asked.photos == seen_key(listed)):
            return None
        now = dict(zip(asked.classes, listed.classes, strict=False))
        corrections = [replace(c, label=now.get(c.label or "")) for c in asked.corrections]
        return replace(asked, corrections=corrections, classes=listed.classes)

    def _of_backbone(self, backbone: Backbone) -> Fitted | None:
        names = migrate.backbone_names(backbone)
        return self.fitted if self.fitted and self.fitted.backbone in names else None

    def pinned(
        self,
        shown: Dataset,
        asked: Asked | None,
        backbone: Backbone,
        settings: Settings,
        grounded: bool,
    ) -> Pinned:
        """Return what a fit takes as it was. Its questions are chosen from the photos `shown`.

        A run with paid answers keeps its SAE or its patterns while their inputs stay: the questions
        follow from them, and they come out a little differently on another machine. A run keeps
        its regions if a person has named one, or has worked on the concepts that read them.
        """
        pinned = Pinned(self._pinned.known, asked)
        if not (earlier := self._of_backbone(backbone)) or grounded != bool(earlier.draft.regions):
            return pinned
        old, draft = corrected(earlier.dataset, earlier.asked.corrections), earlier.draft
        given, seen = options.as_json(settings), shown.seen
        unchanged = (
            asked
            and all(earlier.settings[name] == given[name] for name in _SAE_INPUTS)
            and (old.photos.ids[old.seen], old.n_train) == (shown.photos.ids[seen], shown.n_train)
            and (old.normal == shown.normal or not grounded)
            and torch.equal(old.labels[seen], shown.labels[seen])
            and torch.equal(old.used[seen], shown.used[seen])
        )
        if not (regions := draft.regions):
            return replace(pinned, discovery=draft.discovery) if unchanged else pinned
        if unchanged and draft.window_patterns:
            each = one_each(regions.mean, regions.projection, regions.centres)
            clusters = Clusters(each, draft.subject_clusters)
            pinned = replace(pinned, clusters=clusters, patterns=draft.window_patterns)
        if (
            any(isinstance(e, NameRegion) for e in self._edits)
            or worked_on(self._edits) & draft.ids
        ):
            kept = replace(regions, windows=WINDOW_COUNT)
            named = NamedRegions(kept, draft.region_names, {}, draft.subject_clusters)
            pinned = replace(pinned, regions=named)
        return pinned

    def carried_over(self, concept_set: ConceptSet, features: FeatureSet) -> ConceptSet:
        """Return a new fit's concepts with the ids and detectors that the edits need."""
        known, seen = self._behaviour(features), features.seen
        concept_set, self._origins = with_known_ids(
            concept_set, seen, known, self._edits, self._reserved
        )
        if earlier := self._of_backbone(features.extractor().backbone):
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
                rows = Behaviour.rows_of(features.seen.dataset)
                now = Behaviour.of(fitted.draft, self._earlier_features(fitted, features, rows))
                return now.remembering(outdated, self._reserved) if outdated else now
        return None

    def _earlier_features(
        self, fitted: Fitted, features: FeatureSet, rows: list[int]
    ) -> FeatureSet:
        """Run the earlier backbone on the new fit's photos, since its own may have moved."""
        if self._of_backbone(features.extractor().backbone):
            extract = features.extractor()
        else:
            progress.say("Running the earlier backbone, to compare the two fits.")
            extract = stored.open_extractor(self._run, fitted, None, str(features.device))
        data = features.dataset
        sample = Dataset(data.photos.take(rows), data.labels[rows], data.classes, len(rows), 0)
        return FeatureSet.of(extract, sample).with_regions(fitted.draft.regions)

    def check_nothing_lapses(self, editor: Editor) -> None:
        """Refuse a fit that would go on without what an edit has secured."""
        had = {c.id for c in (self.saved.parts.concepts if self.saved else ())}
        lost = had - {concept.id for concept in editor.concepts.concepts}
        for step in editor.steps:
            edit, reason = step.edit, editor.unmet.get(step.id)
            kept = (ref for ref in edit.refs if isinstance(edit, Keep) and ref.id in lost)
            if gone := [ref.name for ref in kept if not is_dropped(ref, editor.steps, had)]:
                reason = f"It finds no concept that behaves as {some(map(repr, gone))} did."
            elif isinstance(edit, Remove):  # If its photos are gone, so is the mark.
                there = (spot.digest in editor.fitted.dataset.label_of for spot in edit.mark.places)
                reason = reason if 2 * sum(there) > len(edit.mark.places) else None
            elif not (isinstance(edit, Correct) or step.id in editor.unerased):
                reason = None
            if reason and self.saved and step.id in self.saved.holding - {*self.saved.unerased}:
                raise McbmError(
                    f"This fit cannot keep your edit `{edit}`, so the run stays as it was. "
                    f"{reason} Fit to a new --out, or first take the edit back with "
                    "`mcbm concepts undo`."
                )

    def _recalls(
        self, after: Saved, features: FeatureSet
    ) -> tuple[int, dict[str, list[float | None]]]:
        """Score both models on the test photos that both have, by today's labels and classes."""
        assert self.saved is not None
        data, fitted = corrected(features.dataset, after.corrections), self.fitted
        old = fitted.dataset if fitted else data
        tested = set(map(data.now, old.photos.digests[old.test] if fitted else ())) - data.hidden
        rows = [r for r in range(len(data.labels))[data.test] if data.photos.digests[r] in tested]
        scores = {name: [None, after.metrics.per_class_recall.get(name)] for name in data.classes}
        with suppress(McbmError):  # The earlier backbone may be the user's own code.
            if fitted and rows:
                samples = class_samples(old.label_of, old.classes)
                now = [data.class_now(name, samples.get(name, ())) for name in old.classes]
                moved = torch.tensor([data.classes.index(name) if name else -1 for name in now])
                then = self._earlier_features(fitted, features, rows).vectors
                both = (self.saved.parts, then), (after.parts, features.vectors[rows])
                was, is_ = (decide(p.head(), concept_values(p.layer, x))[1] for p, x in both)
                hits = [recalls(said, data.labels[rows]) for said in (moved[was], is_)]
                scores |= {data.classes[c]: [h[c][0] / h[c][1] for h in hits] for c in hits[0]}
                return len(rows), scores
        return 0, scores

    def changes(self, after: Saved, features: FeatureSet) -> dict[str, Any] | None:
        """Say how the new model differs from the run's last, if it had one of another fit."""
        if (before := self.saved) is None or before.fitted == after.fitted:
            return None
        ids = {concept.id for concept in before.parts.concepts}
        origins = {
            c.id: c.id if c.id in self._reserved else self._origins.get(c.id)
            for c in after.parts.concepts
        }
        photos, scores = self._recalls(after, features)
        texts = zip(after.edits, after.metrics.edits, strict=True)
        return {
            "kept": [c.name for c in after.parts.concepts if origins[c.id] in ids],
            "new": [c.name for c in after.parts.concepts if origins[c.id] not in ids],
            "gone": [c.name for c in before.parts.concepts if c.id not in origins.values()],
            "set_aside": [text for step, text in texts if step.id in after.set_aside],
            "accuracy_by_class": scores,
            "photos": photos,
        }
