"""Edits and heads at 100 classes, against 10 classes and against the requested head alone."""

import shutil
from statistics import median
from unittest.mock import patch

import mcbm
from benchmarks import dots
from benchmarks.timing import timed
from mcbm.config import LEVELS, HeadSettings
from mcbm.model.heads import HeadFitter, concept_values
from mcbm.store.run import Folder
from mcbm.workflows.saved import read_features, read_fitted, read_saved

PHOTOS, ROUNDS = 10_000, 3


def fitted_run(work, classes):
    out, photos = work / f"classes-{classes}", work / f"dots-{PHOTOS}-{classes}"
    shutil.rmtree(out, ignore_errors=True)
    mcbm.fit(dots.draw_set(photos, PHOTOS, classes), out=out, **dots.settings(work / "dots-models"))
    return out


def heads(out):
    saved = read_saved(folder := Folder(out))
    seen = read_features(folder, read_fitted(folder, saved), None, "cpu").seen
    values, data = concept_values(saved.parts.layer, seen.vectors), seen.dataset

    def solve(levels):
        problem = values, data.labels, data.n_train, HeadSettings(), "cpu"
        return HeadFitter(*problem).for_layer(saved.parts.layer, data).fit_each(levels)

    (one, _), (every, fitted) = timed(solve, LEVELS[:1]), timed(solve, LEVELS)
    return {
        "concepts": values.shape[1],
        "one_head_s": one,
        "all_over_one": every / one,
        "ncc": [round(head.ncc, 1) for head in fitted],
        "converged": all(head.converged for head in fitted),
    }


def drop_seconds(out):
    run = mcbm.Run(out)
    used = sorted(run.concepts(), key=lambda concept: -len(concept["classes"]))
    return median(timed(run.drop, concept["name"])[0] for concept in used[:ROUNDS])


@patch("mcbm.workflows.finish._ALL_LEVELS_UP_TO", 0)  # Both edits refit only the head in use.
def run(_cub, work):
    few, many = fitted_run(work, 10), fitted_run(work, 100)
    figures, seconds = heads(many), [drop_seconds(few), drop_seconds(many)]
    return figures | {"edit_s": seconds, "edit_at_100_over_10": seconds[1] / seconds[0]}
