"""The marks of a data set that are worth an experiment."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from mcbm import maths, progress
from mcbm.concepts.mark import Mark, Spot
from mcbm.data.sampling import stratified
from mcbm.features.feature_set import FeatureSet
from mcbm.inspection import foreign
from mcbm.inspection.marks import Matches, Tokens, find_marks
from mcbm.inspection.patches import crops_of
from mcbm.store.stages import stage

_OTHERS = 96  # photos that a class is compared with
_MOST_OWN, _FEWEST_OWN, _ALL_OWN = 128, 24, 4096  # photos that are searched
_PER_CLASS = 3
_TRUE_FEATURE = 0.05  # the weight of a mark that does not look foreign


@dataclass(frozen=True)
class Candidate:
    mark: Mark
    share: float
    """Of its class's photos."""
    share_elsewhere: float
    signs: list[str]
    """Why it looks foreign."""
    weight: float
    """How foreign it looks, times how well it sets its class apart."""
    firmly_foreign: bool = False


@stage("marks")
def find_candidates(seen: FeatureSet, names: list[str], count: int) -> list[Candidate]:
    """Search each class's training photos, and keep the most foreign and distinct marks."""
    data, backbone = seen.dataset, seen.extractor().backbone
    rows = torch.randperm(data.n_train, generator=maths.generator(0))
    rows, classes = rows[data.used[rows]], len(names)
    sample = stratified(rows, data.labels, _OTHERS + _OTHERS // (classes - 1))
    tokens_of = Tokens(cells := seen.cells(sample), backbone.shapes["maps"][-1])
    tokens, each = tokens_of(cells), min(_MOST_OWN, max(_FEWEST_OWN, _ALL_OWN // classes))
    ranked = []
    for label in progress.track(range(classes), "Searching for marks", classes):
        class_rows = rows[data.labels[rows] == label][:each]
        others = data.labels[sample] != label
        unlike = crops_of(seen, sample[others][: foreign.COMPARED])
        for matches in find_marks(tokens_of(seen.cells(class_rows)), tokens[others], _PER_CLASS):
            some = min(foreign.COMPARED, len(matches.photos))
            picks = torch.linspace(0, 0.7 * (len(matches.photos) - 1), some).long().unique()
            crops = crops_of(seen, class_rows[matches.photos[picks]])
            looks = foreign.foreignness(matches, crops, picks, unlike)
            weight = matches.margin * (_TRUE_FEATURE + looks.score)
            ranked.append((weight, looks, matches, class_rows, names[label]))
    ranked.sort(key=lambda item: -item[0])
    return [
        Candidate(
            Mark(name, list(_places(seen, class_rows, matches))),
            len(matches.photos) / len(class_rows),
            float(matches.elsewhere.float().mean()),
            looks.signs,
            weight,
            looks.is_firm,
        )
        for weight, looks, matches, class_rows, name in ranked[:count]
    ]


def _places(seen: FeatureSet, rows: Tensor, matches: Matches) -> Iterator[Spot]:
    photos, steps = seen.dataset.photos, seen.extractor().backbone.spec.preprocess
    for row, mask in zip(rows[matches.photos].tolist(), matches.masks, strict=True):
        yield Spot.of(photos.digests[row], steps.box(photos.open(row).size), mask)
