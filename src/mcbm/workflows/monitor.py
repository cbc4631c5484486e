"""`mcbm monitor`: what has changed in photos that have no labels."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mcbm import progress
from mcbm.data.pictures import data_url
from mcbm.errors import counted
from mcbm.evaluation import drift
from mcbm.evaluation.drift import Sample
from mcbm.features.regions import patch_around
from mcbm.model.bottleneck import Bottleneck
from mcbm.model.maps import peaks
from mcbm.model.model import Model
from mcbm.report.scripts import static_page
from mcbm.runtime.errors import McbmError
from mcbm.runtime.images import Photo, path_of

_BY_CLASSES, _BY_OTHERS = 0.025, 0.005
"""The chance of a false alarm: by the classes' shares, and by each of the four other tests."""
_NAMED = 0.1  # Once there is an alarm: the chance that a concept is wrongly named in it.
_TO_LABEL, _CANDIDATES = 12, 48
_FEW = 30  # photos
_PATCHES, _MOST_SHOWN, _PIXELS = 6, 8, 160
Plain = dict[str, Any]


@dataclass(frozen=True)
class Watched:
    """The readable ones of some new photos, and what the model makes of them."""

    photos: list[Photo]
    sample: Sample
    light: Tensor
    values: Tensor
    unreadable: list[str]


def watch(model: Model, photos: list[Photo]) -> Watched:
    read, rows, unreadable = [], [], []
    results = model._outputs(photos, None, light=drift.light_of)
    for photo, seen in zip(
        photos, progress.track(results, "Classifying photos", len(photos)), strict=True
    ):
        if isinstance(seen, McbmError):
            progress.warn(str(seen))
            unreadable.append(str(path_of(photo)))
        else:
            read.append(photo)
            rows.append(seen)
    if not rows:
        raise McbmError("Give one or more photos that can be read, or a folder of them.")
    if len(rows) < _FEW:
        progress.warn(f"With {counted(len(rows), 'photo')}, only a gross change can show.")
    pooled, values, light = (
        torch.from_numpy(np.stack([seen[name] for seen in rows]))
        for name in ("features", "concepts", "light")
    )
    sample = Sample.of(model._parts, pooled, values)
    odd = torch.tensor(
        [[bool(seen.get("mcbm.unfamiliar"))] for seen in rows]
    )  # also by their scale
    return Watched(read, replace(sample, doubts=sample.doubts | odd), light, values, unreadable)


def compared(
    parts: Bottleneck, usual: list[Sample], light: list[Tensor] | None, watched: Watched
) -> Plain:
    """Return what `Run.monitor` does."""
    new, used = watched.sample, parts.head().weight.any(1).nonzero()[:, 0].tolist()
    now, then = _shares(parts, [new]), _shares(parts, usual)
    by_class = drift.moves(new.probabilities, [old.probabilities for old in usual])
    class_moves = by_class.beyond(_BY_CLASSES)
    changes = [
        _in_words(f"the class {label!r}", now["classes"][label], then["classes"][label])
        for label, move in zip(parts.classes, class_moves, strict=True)
        if move
    ]
    doubts = drift.moves(new.doubts, [old.doubts for old in usual]).beyond(_BY_OTHERS)
    names = (name for name, move in zip(("unsure", "unfamiliar"), doubts, strict=True) if move > 0)
    changes += [_in_words(f"an {name} photo", now[name], then[name]) for name in names]
    lit = drift.moves(watched.light, light).beyond(_BY_OTHERS).tolist() if light else ()
    ways = [words[move > 0] for words, move in zip(drift.LIGHT, lit, strict=False) if move]
    if ways or drift.look_has_changed(new.features, [old.features for old in usual], _BY_OTHERS):
        changes.append(f"the photos are {' and '.join(ways) or 'different as a whole'}")
    concepts = []
    if used:
        moves = drift.moves(new.chances[:, used], [old.chances[:, used] for old in usual])
        if changes or moves.beyond(_BY_OTHERS).any():
            # The classes follow from the concepts. So if they moved, the concepts that moved most
            # clearly are named, even at a higher chance than `_NAMED`.
            clearest = 2 * float(moves.chance.min()) if class_moves.any() else 0
            named = moves.beyond(max(_NAMED, clearest))
            moved = (k for k, move in zip(used, named, strict=True) if move)
            concepts = [_concept(parts, k, new, usual) for k in moved]
            concepts.sort(key=lambda concept: concept["usual"] - concept["share"])
    return {
        "changed": bool(changes or concepts),
        "changes": changes + [concept["text"] for concept in concepts],
        "photos": len(new.doubts),
        **now,
        "usual": then,
        "concepts": concepts,
        "label_next": [path_of(watched.photos[row]) for row in _worth_labelling(new)],
        "unreadable": watched.unreadable,
    }


def _shares(parts: Bottleneck, samples: list[Sample]) -> Plain:
    """Doubts count in the last sample alone, since training photos are hardly ever unfamiliar."""
    said = torch.cat([sample.probabilities.argmax(1) for sample in samples])
    shares = (said.bincount(minlength=len(parts.classes)).double() / len(said)).tolist()
    unsure, unfamiliar = samples[-1].doubts.double().mean(0).tolist()
    return {
        "unfamiliar": unfamiliar,
        "unsure": unsure,
        "classes": dict(zip(parts.classes, shares, strict=True)),
    }


def _concept(parts: Bottleneck, k: int, new: Sample, usual: list[Sample]) -> Plain:
    chances = new.chances[:, k], torch.cat([old.chances[:, k] for old in usual])
    name, (now, then) = parts.concepts[k].name, (float((x > 0.5).double().mean()) for x in chances)
    return {"name": name, "share": now, "usual": then, "text": _in_words(name, now, then)}


def _in_words(name: str, now: float, then: float) -> str:
    if f"{now:.0%}" == f"{then:.0%}":
        return f"{name} is as common, at {now:.0%} of the photos, but more or less clear"
    how = "more common" if now > then else "rarer"
    if then and now >= 1.45 * then:
        how = f"{now / then:.1f} times as common"
    return f"{name} is {how}: {now:.0%} of the photos, against {then:.0%}"


def _worth_labelling(new: Sample) -> list[int]:
    """Of the unsure photos and the closest calls, take ones that are unlike each other."""
    (first, second), unsure = new.probabilities.float().topk(2).values.T, new.doubts[:, 0]
    order = (first - second + 2 * ~unsure).argsort(stable=True)
    rows = order[: min(max(int(unsure.sum()), _TO_LABEL), _CANDIDATES)]
    features = new.features[rows].float()
    apart, chosen = torch.cdist(features, features), [0]
    while len(chosen) < min(_TO_LABEL, len(rows)):
        chosen.append(int(apart[chosen].amin(0).index_fill(0, torch.tensor(chosen), -1).argmax()))
    return rows[chosen].tolist()


def page_of(result: Plain, model: Model, watched: Watched) -> str:
    """Add pictures to a result: patches of the concepts that changed, and the photos to label."""
    parts, steps = model._parts, model._backbone.spec.preprocess

    def patch(row: int, k: int) -> str:
        photo = model._open(watched.photos[row])[0]
        seen = model._seen(model._run(steps.stack([photo])))
        heat = model._explainer().map_of(seen, k, float(seen["concepts"][k]))
        if heat is not None and parts.concepts[k].located:
            box = patch_around(peaks(torch.from_numpy(heat)[None]).nan_to_num(0.5))[0]
            photo = steps.part(photo, box.tolist(), (_PIXELS,) * 2)
        return data_url(photo, _PIXELS)

    def shown(concept: Plain) -> Plain:
        k = model.concepts.index(concept["name"])
        rows = watched.values[:, k].argsort(descending=True)[:_PATCHES]
        now = [patch(row, k) for row in rows[watched.sample.chances[rows, k] > 0.5].tolist()]
        return concept | {"now": now, "then": parts.patches.get(parts.concepts[k].id, [])}

    def to_label(row: int) -> Plain:
        path = path_of(photo := watched.photos[row])
        return {
            "name": Path(path).name if path else f"photo {row + 1}",
            "label": parts.classes[watched.sample.probabilities[row].argmax()],
            "picture": data_url(model._open(photo)[0], 2 * _PIXELS),
        }

    concepts = list(map(shown, result["concepts"][:_MOST_SHOWN]))
    photos = list(map(to_label, _worth_labelling(watched.sample)))
    return static_page("monitor.html", result=result, concepts=concepts, photos=photos)
