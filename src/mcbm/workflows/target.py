"""Finding a target's operating point, on predictions for photos that did not shape them."""

from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy.stats import mannwhitneyu
from torch import Tensor
from torch.nn import functional

from mcbm import maths, progress
from mcbm.concepts.corrections import Correction
from mcbm.data.dataset import Dataset
from mcbm.data.sampling import training_sample
from mcbm.discovery.windows import learned_again
from mcbm.editing.edits import Teach
from mcbm.evaluation.record import TargetFigures
from mcbm.features.feature_set import FeatureSet
from mcbm.features.place import WINDOWS
from mcbm.grounding.patterns import learning_rows
from mcbm.model.bottleneck import Bottleneck
from mcbm.model.concept import Ref
from mcbm.model.heads import HeadTask, LevelHead
from mcbm.model.layer import ConceptLayer, Layer, Probes
from mcbm.model.presence import centred_on_presence
from mcbm.model.target import OperatingPoint, least_lead_for, shift_for
from mcbm.runtime.errors import McbmError
from mcbm.store.stages import Stages, stage
from mcbm.workflows.edit import Editor

_FOLDS = 5
_ENOUGH_VALIDATION = 5000  # photos; folds would then add little but time
_SAME_PROBE = 0.8  # the cosine to a pattern's probe, which removing a shortcut bends a little
_FLATTERED = 0.01  # the chance that honest folds beat the validation photos by as much


@dataclass(frozen=True)
class HeldOut:
    rows: Tensor
    logits: Tensor
    """(rows, C), before the temperature."""
    has_reason: Tensor
    """(rows, C) whether a concept would speak for that class."""

    @classmethod
    def of(cls, task: HeadTask, head: LevelHead, rows: Tensor) -> "HeldOut":
        values = torch.cat([task.layer(task.seen.vectors[r]) for r in rows.split(maths.CHUNK)])
        border = ConceptLayer(task.layer).border
        reasons = (values > border.relu()).float() @ head.weight.relu()
        if (normal := task.seen.dataset.normal) is not None:
            reasons[:, normal] = (values < -(-border).relu()).float() @ -head.weight[:, normal]
        return cls(rows, values @ head.weight + head.bias, reasons > 0)

    @classmethod
    def joined(cls, parts: list["HeldOut"]) -> "HeldOut":
        return cls(*map(torch.cat, zip(*(vars(part).values() for part in parts), strict=True)))

    def leads(self, labels: Tensor) -> Tensor:
        """Return how far the true class leads the best other one."""
        truth = labels[self.rows, None]
        return self.logits.gather(1, truth)[:, 0] - self.logits.scatter(1, truth, -1e9).amax(1)


def aimed(
    parts: Bottleneck, editor: Editor, task: HeadTask, cached: Stages
) -> tuple[Bottleneck, TargetFigures | None]:
    """Put the model at its target's operating point. If there is none, every photo is unsure."""
    if (target := editor.concepts.target) is None:
        return parts, None
    held, data = _held_out(editor, task, parts.head(), cached), task.seen.dataset
    labels, problem = data.labels[held.rows], None
    kept = _one_of_each_group(data, held.rows)
    logits, has_reason, labels = held.logits[kept], held.has_reason[kept], labels[kept]
    try:
        for label, weights in zip(data.classes, parts.head().weight.T, strict=True):
            if label in target.recall and not weights.any():
                raise McbmError(
                    f"No concept speaks for {label!r}, so no recall can be promised for it. Teach "
                    "or add one, or undo the edit that took its last."
                )
        shift, least = shift_for(logits, labels, target.recall, data.classes), 0.0
        if target.accuracy:
            top, said = (logits + shift).topk(2)
            sure = has_reason.gather(1, said[:, :1])[:, 0]
            leads, right = top[:, 0] - top[:, 1], said[:, 0] == labels
            least = least_lead_for(leads[sure], right[sure], target.accuracy)
        point = OperatingPoint(shift.tolist(), least)
    except McbmError as error:
        point, problem = OperatingPoint.never_sure(len(data.classes)), str(error)
    figures = TargetFigures(
        **vars(target),
        shift=dict(zip(data.classes, point.shift, strict=True)),
        held_out_photos=len(labels),
        problem=problem,
    )
    return replace(parts, point=point), figures


def _groups(data: Dataset) -> Tensor:
    return torch.tensor(data.groups) if data.groups else torch.arange(len(data.labels))


def _one_of_each_group(data: Dataset, rows: Tensor) -> list[int]:
    """Photos of one patient, or near copies, are not so many independent trials."""
    kinds = zip(_groups(data)[rows].tolist(), data.labels[rows].tolist(), strict=True)
    return list({kind: k for k, kind in enumerate(kinds)}.values())


def _held_out(editor: Editor, task: HeadTask, head: LevelHead, cached: Stages) -> HeldOut:
    """Predict the validation photos, and each fold of training photos by a model of the others.

    A backbone that has learned from the training photos flatters the folds, which are then unused.
    """
    data = task.seen.dataset
    validation = HeldOut.of(task, head, data.n_train + data.used[data.val].nonzero()[:, 0])
    if len(validation.rows) >= _ENOUGH_VALIDATION or editor.backbone_is_tuned:
        return validation
    folds = []
    for fold in progress.track(
        _folds(editor.learning.dataset), "Predicting held-out photos", _FOLDS
    ):
        rest = replace(task.seen, dataset=data.without(fold.tolist()))
        if (rows := fold[data.used[fold]]).numel() and _has_every_class(rest.dataset):
            layer = replace(_layer_without(editor, fold, rest, cached), costs=task.layer.costs)
            folds.append(
                cached(predict_fold)(replace(task, seen=rest, layer=layer), task.layer, head, rows)
            )
    if not folds:
        return validation
    leads = HeldOut.joined(folds).leads(data.labels), validation.leads(data.labels)
    flattered = mannwhitneyu(*leads, alternative="greater").pvalue < _FLATTERED
    return validation if flattered else HeldOut.joined([*folds, validation])


def _has_every_class(data: Dataset) -> bool:
    return len(data.labels[data.train][data.used[data.train]].unique()) == len(data.classes)


def _folds(data: Dataset) -> list[Tensor]:
    """Deal out whole groups, class by class."""
    firsts, group_of = _groups(data)[data.train].unique(return_inverse=True)
    mixed = torch.randperm(len(firsts), generator=maths.generator(0))
    order = mixed[data.labels[firsts[mixed]].argsort(stable=True)]
    numbers = (order.argsort() % _FOLDS)[group_of]
    return [(numbers == fold).nonzero()[:, 0] for fold in range(_FOLDS)]


def _layer_without(editor: Editor, fold: Tensor, rest: FeatureSet, cached: Stages) -> Layer:
    """Return the edited concepts, with their lessons and patterns learned without a fold."""
    concept_set, draft = editor.concepts, editor.fitted.draft
    hidden = [Correction(digest, "", None) for digest in rest.dataset.photos.take(fold).digests]
    concept_set = replace(concept_set, corrections=[*concept_set.corrections, *hidden])
    for concept in editor.concepts.concepts:
        if (lesson := concept_set.taught.get(concept.id)) and not lesson.dropped:
            with progress.muted(), suppress(McbmError):  # The fold may hold all of its answers.
                again = Teach(Ref.to(concept), {}).apply(concept_set, editor)
                concept_set = (
                    again if len(again.concepts) == len(concept_set.concepts) else concept_set
                )
    layer, patterns = concept_set.layer, [k for k, c in enumerate(draft.concepts) if c.is_pattern]
    for old in draft.layer.take(patterns).probes if patterns else ():
        if old.place.kind == "windows":
            new = cached(patterns_without)(editor.learning, old, fold)
            layer = replace(layer, probes=[_moved(group, old, new) for group in layer.probes])
    return centred_on_presence(layer, rest.learned)


def _moved(probes: Probes, old: Probes, new: Probes) -> Probes:
    """Change each probe that stems from one of the `old` as that has changed."""
    if probes.place != old.place:
        return probes
    cosines = functional.normalize(probes.weight[:, 1:]) @ functional.normalize(old.weight[:, 1:]).T
    cosine, source = cosines.max(1)
    change = (new.weight - old.weight)[source] * (cosine > _SAME_PROBE)[:, None]
    return replace(probes, weight=probes.weight + change)


@stage("fold-patterns")
def patterns_without(seen: FeatureSet, patterns: Probes, fold: Tensor) -> Probes:
    data, rows = seen.dataset, learning_rows(seen)
    rows = rows[~torch.isin(rows, fold)].sort().values
    photos = seen.read(rows, WINDOWS), patterns.place, data.labels[rows]
    return replace(
        patterns, weight=learned_again(patterns.weight, *photos, seen.device, data.normal)
    )


@stage("fold")
def predict_fold(task: HeadTask, model: Layer, head: LevelHead, rows: Tensor) -> HeldOut:
    """Return a fold's predictions on the scale of the run's own `model` and `head`.

    A logit becomes the one of equal rank among photos that both have learned from. Photos in which
    nothing is found lie so close together that the least offset would move a threshold past them.
    """
    own, shared = task.fitter.at_penalty(head), training_sample(task.seen.dataset, maths.CHUNK)
    held = HeldOut.of(task, own, rows)
    scales = HeldOut.of(task, own, shared), HeldOut.of(replace(task, layer=model), head, shared)
    logits, old, new = (x.logits - x.logits.mean(1, keepdim=True) for x in (held, *scales))
    columns = zip(logits.T, old.T.sort().values, new.T.sort().values, strict=True)
    return replace(held, logits=torch.tensor(np.stack([np.interp(*x) for x in columns], 1)).float())
