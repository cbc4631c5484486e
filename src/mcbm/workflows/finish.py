"""From a fit to a finished model: the edits, the sparse heads and the metrics."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor

from mcbm import maths, progress
from mcbm.concepts.concept_set import ConceptSet, Exemplars, estimates_for
from mcbm.concepts.corrections import corrected
from mcbm.concepts.evidence import by_people, class_shares
from mcbm.concepts.sampling import training_sample
from mcbm.config import LEVELS
from mcbm.data.dataset import Dataset
from mcbm.discovery.tuning import Discovery
from mcbm.editing.rules import under_rules
from mcbm.editing.taught import answers_by_name, warn_of_one_sided
from mcbm.errors import NO_FIT
from mcbm.evaluation import fidelity, metrics
from mcbm.evaluation.cautions import cautions
from mcbm.evaluation.check import TRACKED, PeoplesLabels, held_out
from mcbm.evaluation.record import Control, Measure, Metrics, Reliance, SaeFigures
from mcbm.features.feature_set import FeatureSet, kept_rows
from mcbm.grounding.admit import beats_shuffled
from mcbm.grounding.costs import costs_after_relabelling
from mcbm.grounding.exemplars import top_photos
from mcbm.model.bottleneck import Bottleneck
from mcbm.model.concept import Concept
from mcbm.model.familiarity import Familiarity, learn_familiarity
from mcbm.model.heads import (
    Copies,
    Followed,
    HeadTask,
    LevelHead,
    concept_values,
    learn_heads,
    relearn_head,
)
from mcbm.model.layer import ConceptLayer, Layer
from mcbm.model.presence import centred_on_presence
from mcbm.report.content import ReportContent
from mcbm.runtime.errors import McbmError
from mcbm.runtime.names import fold
from mcbm.store import records
from mcbm.store.run import PEOPLE_FILE, Folder
from mcbm.store.stages import Stages
from mcbm.workflows.edit import Editor
from mcbm.workflows.findings import current_findings
from mcbm.workflows.levels import OtherLevels
from mcbm.workflows.saved import Fitted, Saved

_MOSTLY = 0.8
_ALL_LEVELS_UP_TO = 100_000  # training photos times classes; all heads then take a second or two
_UNPLACED = 0.45  # of a concept's deviation; merging two kinds gives each at least a half
_SEEN_IN, _MOST_CLASSES = 0.15, 3
_FLATTERED = (
    "You have relabelled or excluded {} test photos. If you chose them by the model's mistakes, "
    "the test figures flatter it."
)


def finish(editor: Editor, cached: Stages, every_level: bool) -> Saved:
    """Fit the heads to the edited concepts, and measure the model.

    Without `every_level`, a large run gets only the head in use, and a file for fitting the others.
    """
    fitted, settings = editor.fitted, editor.settings
    dataset = corrected(fitted.dataset, editor.concepts.corrections)
    features = editor.features
    features = features if dataset is fitted.dataset else replace(features, dataset=dataset)
    concept_set = _with_peoples_evidence(editor.concepts, features, editor.run)
    keep, used = kept_rows(dataset.n_train, fitted.replicate), dataset.used
    pairs = editor.pairs(concept_set.removed) if concept_set.removed else None
    copies = Copies(pairs.rows, pairs.edited) if pairs else None
    scored = slice(None) if used[dataset.test].all() else used[dataset.test]
    truth = dataset.labels[dataset.test][scored]

    follows = _followed(editor)

    def task_for(layer: Layer) -> HeadTask:
        return HeadTask(features.seen, layer, settings.head, keep, copies, follows)

    def is_unedited(task: HeadTask, unedited: Layer) -> bool:
        return task.layer is unedited and features is editor.features and copies is None

    def heads_for(
        task: HeadTask, levels: Sequence[float], unedited: Layer, sources: Tensor
    ) -> list[LevelHead]:
        """After edits, start from the unedited heads. The result then follows from the edits alone.

        `sources` has each concept's place in the unedited layer, or -1.
        """
        if is_unedited(task, unedited) or not _mostly_kept(sources, len(unedited.bias)):
            return learn_heads(task, levels, cached)
        before = replace(task, seen=editor.features.seen, layer=unedited, copies=None)
        return [
            cached(relearn_head)(
                task, replace(head, weight=head.weight[sources] * (sources >= 0)[:, None])
            )
            for head in learn_heads(before, levels, cached)
        ]

    has_own = concept_set.taught and not any(concept.is_pattern for concept in concept_set.concepts)
    names = {fold(concept.name) for concept in concept_set.concepts}
    no_words = not concept_set.vocabulary_fits and not has_own
    with progress.collect_warnings() as warnings:
        if no_words:
            progress.warn(NO_FIT)
        warn_of_one_sided(concept_set)
        unedited = centred_on_presence(fitted.draft.layer, features.train)
        same = concept_set.layer is fitted.draft.layer
        layer = unedited if same else centred_on_presence(concept_set.layer, features.train)
        target = features.seen
        if follows:
            target = replace(target, dataset=replace(target.dataset, labels=follows.classes[:, 0]))
        relabelled = costs_after_relabelling(layer, concept_set.concepts, editor.learning, target)
        ruled = under_rules(replace(concept_set, layer=relabelled), dataset.classes)
        origin = unedited, _sources(concept_set, fitted.draft)
        task, large = task_for(ruled), dataset.n_train * len(dataset.classes) > _ALL_LEVELS_UP_TO
        deferred = large and not every_level and not is_unedited(task, unedited)
        heads = [] if deferred else heads_for(task, LEVELS, *origin)
        if deferred or settings.ncc not in LEVELS:
            heads = sorted(
                [*heads, *heads_for(task, [settings.ncc], *origin)], key=lambda h: h.level
            )
        parts = Bottleneck(
            dataset.classes,
            _with_classes(concept_set.concepts, layer, features),
            layer,
            heads,
            settings.ncc,
            estimates_for(concept_set, features.train),
            concept_set.regions,
            concept_set.region_names,
            _familiarity(features.seen, cached),
            _patches(concept_set),
        )

        values = concept_values(layer, features.test)
        parts = metrics.with_support(parts, values[scored])
        aucs = metrics.concept_aucs(parts, values, concept_set.held_out, dataset.test.start)
        test = features.pooled[dataset.test], values[scored], truth, fitted.black_box_test[scored]
        measured = metrics.measure(parts, *test, aucs, fitted.facts.backbone_parameters)
        imbalanced = maths.is_imbalanced(dataset.labels[dataset.train])
        main: Measure = "balanced_accuracy" if imbalanced else "accuracy"
        controls = {}
        for name, linear in concept_set.controls.items():
            control_layer = centred_on_presence(linear, features.train)
            (head,) = heads_for(
                task_for(control_layer),
                [settings.ncc],
                control_layer,
                torch.arange(len(control_layer.bias)),
            )
            _, predicted = metrics.decide(head, concept_values(control_layer, features.test))
            control = metrics.accuracies(predicted[scored], truth)
            earned = measured.by(main) - control.by(main)
            controls[name] = Control(
                **vars(control), ncc=head.ncc, concepts=len(control_layer.bias), earned=earned
            )
        record = Metrics(
            **vars(measured),
            **vars(fitted.facts),
            main_measure=main,
            labelled_by=concept_set.labelled_by,
            vocabulary_fits=not no_words,
            refused_phrases=[text for text in concept_set.refused if fold(text) not in names],
            lean=concept_set.lean,
            controls=controls,
            sae=_sae_figures(concept_set.discovery) if concept_set.discovery else None,
            unanswered=concept_set.unanswered,
            learned_by_black_box={
                name: auc >= TRACKED for name, auc in concept_set.learned.items()
            },
            black_box_relies_on=_reliance(parts, fitted, features),
            edits=[str(step.edit) for step in editor.steps],
        )
        kinds = {text: kind for kind, text in cautions(parts, record)}
        if count := int(((dataset.labels != fitted.dataset.labels) | ~used)[dataset.test].sum()):
            kinds[_FLATTERED.format(count)] = "test photos"
        for text in kinds:
            progress.warn(text)
    first = [NO_FIT] * no_words
    warnings = list(dict.fromkeys([*first, *fitted.warnings, *editor.warnings, *warnings]))
    others = OtherLevels(task.fitter, values[scored], truth) if deferred else None
    if others:
        records.save(editor.run.path / others.file_name, others)
    return Saved(
        parts,
        fitted.backbone,
        fitted.file_name,
        editor.steps,
        aucs,
        replace(record, warnings=warnings),
        answers_by_name(concept_set),
        concept_set.corrections,
        concept_set.removed,
        [step.id for step in editor.set_aside],
        other_levels=others.file_name if others else None,
        warning_kinds=kinds,
    )


def _followed(editor: Editor) -> Followed | None:
    black_box, wanted = editor.fitted.black_box, editor.settings.follow == "black-box"
    return fidelity.followed(black_box, editor.features.seen) if black_box and wanted else None


def _reliance(parts: Bottleneck, fitted: Fitted, features: FeatureSet) -> dict[str, Reliance]:
    with suppress(McbmError):  # A head that is not linear needs the backbone, which may be code.
        return fidelity.reliance(parts, fitted.black_box, features) if fitted.black_box else {}
    return {}


def _sources(concept_set: ConceptSet, unedited: ConceptSet) -> Tensor:
    places = {concept.id: k for k, concept in enumerate(unedited.concepts)}
    return torch.tensor([places.get(concept.id, -1) for concept in concept_set.concepts])


def _with_classes(concepts: list[Concept], layer: Layer, features: FeatureSet) -> list[Concept]:
    """Say of each concept how much the class explains of it, where it is seen, and if it has a map.

    A map would mislead for a concept that has much of its value from the whole photo.
    """
    classes = features.dataset.classes
    rows = training_sample(features.dataset, max(maths.CHUNK, 8 * len(classes)))
    values, labels = layer(features.vectors[rows]), features.dataset.labels[rows]
    presence = (values - ConceptLayer(layer).border).relu()
    mass = torch.zeros(len(classes), len(concepts)).index_add_(0, labels, presence)
    parts, tops = (mass / mass.sum(0)).T.topk(min(_MOST_CLASSES, len(classes)))
    seen_in = (
        [classes[c] for c in top[part > _SEEN_IN]] for part, top in zip(parts, tops, strict=True)
    )
    probed, unplaced = layer.probed, (features.pooled[rows] @ layer.weight.T).std(0) > _UNPLACED
    located = (k in probed and not unplaced[k] for k in range(len(concepts)))
    described = zip(concepts, class_shares(values, labels).tolist(), seen_in, located, strict=True)
    return [
        replace(concept, class_share=share, seen_in=classes_seen, located=has_map)
        for concept, share, classes_seen, has_map in described
    ]


def _patches(concept_set: ConceptSet) -> dict[str, list[str]]:
    """Return each pattern's like patches, without those of excluded photos."""
    labels = {correction.digest: correction.label for correction in concept_set.corrections}
    return {
        c.id: [
            url
            for digest, url in concept_set.patches[c.id].items()
            if labels.get(digest, "") is not None
        ]
        for c in concept_set.concepts
        if c.id in concept_set.patches
    }


def _mostly_kept(sources: Tensor, unedited: int) -> bool:
    return int((sources >= 0).sum()) >= _MOSTLY * max(len(sources), unedited)


def _familiarity(seen: FeatureSet, cached: Stages) -> Familiarity:
    data = seen.dataset
    validation = data.n_train + data.used[data.val].nonzero()[:, 0]
    return cached(learn_familiarity)(seen, training_sample(data, data.n_train), validation)


def _with_peoples_evidence(
    concept_set: ConceptSet, features: FeatureSet, run: Folder
) -> ConceptSet:
    """Score each concept against the column of its name in the table of `concepts check`."""
    if not (run.path / PEOPLE_FILE).exists():
        return concept_set
    people = records.load(run.path / PEOPLE_FILE, PeoplesLabels)
    concepts = list(concept_set.concepts)
    labels, named = people.of(features.dataset), people.named(concepts)
    values = concept_values(concept_set.layer.take(list(named)), features.vectors)
    for column, (k, attribute) in zip(values.T, named.items(), strict=True):
        evidence = by_people(*held_out(column, labels[:, attribute], features.dataset), True)
        if evidence.auc is not None:
            admitted = concepts[k].admitted or _follows(
                column, labels[:, attribute], features.dataset
            )
            concepts[k] = replace(concepts[k], evidence=evidence, admitted=admitted)
    return replace(concept_set, concepts=concepts)


def _follows(values: Tensor, labels: Tensor, dataset: Dataset) -> bool:
    """Say whether a concept follows the labels of held-out photos better than shuffled ones."""
    rows = dataset.n_train + (labels[dataset.n_train :] >= 0).nonzero()[:, 0]
    rows = rows[maths.sample_rows(len(rows), maths.CHUNK)]
    return bool(beats_shuffled(values[rows, None].expand_as, labels[rows, None].float()))


def report_content(
    saved: Saved, fitted: Fitted, features: FeatureSet, cached: Stages, run: Folder
) -> ReportContent:
    parts, shown = saved.parts, dict[int, Exemplars]()
    if parts.regions:
        # A rename keeps the concept's latents and its column, and so its pictures.
        fitted_as = {(c.column, *c.latents) for c in fitted.draft.concepts if c.column is not None}
        new = [k for k, c in enumerate(parts.concepts) if (c.column, *c.latents) not in fitted_as]
        with suppress(McbmError):  # Maps need the backbone, and the photos or their cached cells.
            tops = cached(top_photos)(features.seen, parts.layer.take(new)) if new else []
            shown = dict(zip(new, tops, strict=True))
    return ReportContent(
        parts,
        fitted.draft,
        corrected(fitted.dataset, saved.corrections),
        concept_values(saved.parts.layer, features.test),
        fitted.black_box_test,
        saved.aucs,
        saved.metrics.plain(),
        fitted.settings,
        shown,
        current_findings(run, saved, fitted.dataset, pictures=True),
        features,
        saved.history,
    )


def _sae_figures(discovery: Discovery) -> SaeFigures:
    chosen = discovery.chosen
    return SaeFigures(
        **vars(chosen.quality),
        width=chosen.width,
        penalty=chosen.penalty,
        focus=chosen.focus,
        dead=int((discovery.counts == 0).sum()),
        kept=len(discovery.sae.bias),
        pruned=discovery.pruned,
    )
