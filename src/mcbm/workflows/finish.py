"""From a fit to a finished model: the edits, the sparse heads and the metrics."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor

from mcbm import maths, progress
from mcbm.annotators.registry import parse
from mcbm.concepts.concept_set import ConceptSet, estimates_for
from mcbm.concepts.corrections import corrected, without_names
from mcbm.concepts.evidence import class_shares
from mcbm.config import LEVELS
from mcbm.data.sampling import training_sample
from mcbm.discovery.tuning import Discovery
from mcbm.editing.edits import Add
from mcbm.editing.rules import under_rules
from mcbm.editing.taught import lessons_by_name, warn_of_one_sided
from mcbm.errors import NO_FIT
from mcbm.evaluation import fidelity, metrics
from mcbm.evaluation.cautions import cautions
from mcbm.evaluation.check import TRACKED
from mcbm.evaluation.drift import usual_photos
from mcbm.evaluation.reasons import with_truth
from mcbm.evaluation.record import (
    Control,
    Measure,
    Measured,
    Metrics,
    Reliance,
    SaeFigures,
    chance_warning,
)
from mcbm.features.feature_set import FeatureSet, kept_rows
from mcbm.grounding.costs import beside_normal, costs_after_relabelling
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
from mcbm.runtime.errors import McbmError
from mcbm.runtime.names import fold
from mcbm.store import records
from mcbm.store.stages import Stages
from mcbm.workflows.add import image_text_model
from mcbm.workflows.edit import Editor
from mcbm.workflows.levels import OtherLevels
from mcbm.workflows.people import labels_of_test_photos, peoples_labels, with_evidence
from mcbm.workflows.pictures import like_patches
from mcbm.workflows.saved import Fitted, Saved
from mcbm.workflows.target import aimed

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
    people = peoples_labels(editor.run, editor.concepts)
    concept_set = with_evidence(editor.concepts, features, people) if people else editor.concepts
    keep, used = kept_rows(dataset.n_train, fitted.replicate), dataset.used
    pairs = editor.pairs(concept_set.removed) if concept_set.removed else None
    copies = Copies(pairs.rows, pairs.edited) if pairs else None
    scored = slice(None) if used[dataset.test].all() else used[dataset.test]
    truth = dataset.labels[dataset.test][scored]
    shown = fitted.dataset.without(dataset.excluded)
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
    misfit = no_words and settings.words
    with progress.collect_warnings() as warnings:
        if misfit:
            progress.warn(NO_FIT)
        warn_of_one_sided(concept_set)
        unedited = centred_on_presence(fitted.draft.layer, features.train)
        same = concept_set.layer is fitted.draft.layer and not dataset.excluded
        layer = unedited if same else centred_on_presence(concept_set.layer, features.learned)
        target = features.seen
        if follows:
            target = replace(target, dataset=replace(target.dataset, labels=follows.classes[:, 0]))
        relabelled = costs_after_relabelling(layer, concept_set.concepts, editor.learning, target)
        relabelled = beside_normal(relabelled, concept_set.concepts, target)
        ruled = under_rules(replace(concept_set, layer=relabelled), dataset.classes)
        unedited = beside_normal(unedited, fitted.draft.concepts, editor.features.seen)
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
            estimates_for(concept_set, features.learned),
            concept_set.regions,
            concept_set.region_names,
            _familiarity(features.seen, cached),
            like_patches(concept_set, features.seen, cached),
            dataset.normal,
        )
        plain = parts.head()
        parts, aim = aimed(parts, editor, task, cached)

        values = concept_values(layer, features.test)
        parts = metrics.with_support(parts, values[scored])
        table = fitted.draft if parse(settings.annotator)[0] == "table" else None
        known = labels_of_test_photos(parts.concepts, dataset, people, table)
        concepts, names_right = with_truth(parts, values[scored], known[scored])
        parts, aucs = (
            replace(parts, concepts=concepts),
            metrics.concept_aucs(parts, values, concept_set.held_out, dataset),
        )
        measured = replace(on_test_photos(parts, aucs, fitted, features), names_right=names_right)
        imbalanced = maths.is_imbalanced(dataset.labels[dataset.train][used[dataset.train]])
        right = metrics.decide(plain, values[scored])[1] == truth
        weights = maths.class_weights(truth) if imbalanced else torch.ones(len(truth))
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
            earned = (measured.without_target or measured).by(main) - control.by(main)
            controls[name] = Control(
                **vars(control),
                ncc=head.ncc,
                concepts=len(control_layer.bias),
                earned=earned,
                significant=metrics.clearly_better(right, predicted[scored] == truth, weights),
            )
        record = Metrics(
            **vars(measured),
            **vars(fitted.facts),
            main_measure=main,
            labelled_by=_labelled_by(concept_set, editor),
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
            target=aim,
            edits=[str(step.edit.in_terms_of(shown)) for step in editor.steps],
        )
        kinds = {text: kind for kind, text in cautions(parts, record)}
        if count := int(((dataset.labels != fitted.dataset.labels) | ~used)[dataset.test].sum()):
            kinds[_FLATTERED.format(count)] = "test photos"
        if at_chance := chance_warning(record):
            kinds = {at_chance: "chance"} | kinds
        for text in kinds:
            progress.warn(text)
    every = [at_chance, NO_FIT * misfit, *fitted.warnings, *editor.warnings, *warnings]
    warnings = list(dict.fromkeys(without_names(text, dataset) for text in every if text))
    lessons = lessons_by_name(concept_set)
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
        {name: lesson.answers for name, lesson in lessons.items()},
        concept_set.corrections,
        concept_set.removed,
        [step.id for step in editor.set_aside],
        other_levels=others.file_name if others else None,
        warning_kinds=kinds,
        unerased=editor.unerased,
        rounds={name: lesson.rounds for name, lesson in lessons.items()},
        last_entry=editor.last_entry,
        usual=usual_photos(parts, features),
    )


def on_test_photos(
    parts: Bottleneck, aucs: list[float | None], fitted: Fitted, features: FeatureSet
) -> Measured:
    """Measure a model on the test photos that are not excluded, by the labels of `features`."""
    data = features.dataset
    scored = slice(None) if data.used[data.test].all() else data.used[data.test]
    values, truth = (
        concept_values(parts.layer, features.test)[scored],
        data.labels[data.test][scored],
    )
    test = features.pooled[data.test][scored], values, truth, fitted.black_box_test[scored]
    return metrics.measure(parts, *test, aucs, fitted.facts.backbone_parameters)


def _labelled_by(concept_set: ConceptSet, editor: Editor) -> str:
    """Say where the labels of the model's named concepts came from."""
    added = {s.edit.concept.id: s.edit for s in editor.steps if isinstance(s.edit, Add)}

    def source(concept: Concept) -> str | None:
        if concept.id in concept_set.taught:
            return "your answers"
        if concept.review and concept.confirmed:
            return "your review"
        if edit := added.get(concept.id):
            return (
                "your examples" if edit.examples else f"siglip:{image_text_model(editor.settings)}"
            )
        return concept_set.labelled_by if concept.id in named else None

    named = {concept.id for concept in editor.fitted.draft.concepts if not concept.is_pattern}
    return " and ".join(dict.fromkeys(filter(None, map(source, concept_set.concepts)))) or "nobody"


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


def _mostly_kept(sources: Tensor, unedited: int) -> bool:
    return int((sources >= 0).sum()) >= _MOSTLY * max(len(sources), unedited)


def _familiarity(seen: FeatureSet, cached: Stages) -> Familiarity:
    data = seen.dataset
    validation = data.n_train + data.used[data.val].nonzero()[:, 0]
    return cached(learn_familiarity)(seen, training_sample(data, data.n_train), validation)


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
