"""What all kinds of annotator have in common."""

import threading
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import mcbm
from mcbm.annotators import registry
from mcbm.annotators.annotator import Annotator
from mcbm.annotators.respondent import Proposal
from mcbm.concepts.detectors import Labelled, learn_detectors
from mcbm.data.photos import Photos
from mcbm.features.place import PHOTO, WINDOWS, Place
from mcbm.features.regions import WINDOW_COUNT
from mcbm.model.layer import ConceptLayer
from mcbm.store.run import Folder
from mcbm.workflows.saved import read_fitted, read_saved
from tests.support import tiny, varied


class ByFileName(Annotator):
    """A new kind of annotator, which reads a photo's colours from its file's name."""

    cache_key = "file names"

    def __init__(self, run, noun):
        self.colours, self.noun = list(map(varied.colours_of, run.dataset.photos.paths)), noun

    def suggest(self, looks, forbidden):
        counts = (
            Counter(c for row in look.top for c in sorted(self.colours[row])) for look in looks
        )
        return [[Proposal(f"{c} {self.noun}") for c, _ in count.most_common(2)] for count in counts]

    def answer(self, questions):
        return [
            torch.tensor([float(q.concept.split()[0] in self.colours[row]) for row in q.rows])
            for q in questions
        ]


@pytest.mark.parametrize("grounding", ["on", "off"])
def test_a_new_kind_takes_one_class_and_one_line(
    grounding, pair_photos, by_default, tmp_path, monkeypatch
):
    monkeypatch.setitem(registry.KINDS, "names", ByFileName)
    settings = by_default | {"annotator": "names:hue", "judge": "names:tint", "lean": 0}
    settings |= {"grounding": grounding, "out": tmp_path / "run", "controls": False}
    model = mcbm.fit(pair_photos, **settings)
    assert len(model.concepts) > 1
    assert set(model.concepts) <= {f"{colour} hue" for colour in tiny.CLASSES.values()}
    assert model.metrics["concept_auc"]["macro"] > 0.9
    assert {c["evidence"] for c in mcbm.Run(tmp_path / "run").concepts()} == {"independent"}
    assert mcbm.estimate(pair_photos, **settings)["calls"] == 0


@pytest.mark.parametrize("grounding", [pytest.param("on", marks=pytest.mark.slow), "off"])
def test_corrections_reach_concepts_with_paid_answers_and_cost_nothing(
    grounding, pair_photos, by_default, server, tmp_path
):
    paid = {"annotator": "openai:x", "judge": "openai:y", "base_url": server.url, "lean": 0.8}
    paid |= {"questions": {"samples": 20, "references": 1}, "grounding": grounding}
    settings = by_default | paid | {"out": (out := tmp_path / "run"), "controls": False}

    def fit():
        mcbm.fit(pair_photos, **settings)
        draft = read_fitted(Folder(out), read_saved(Folder(out))).draft
        return {c.name: draft.layer.take([k]) for k, c in enumerate(draft.concepts)}

    before, run = fit(), mcbm.Run(out)
    first, second, _ = (sorted(f.iterdir()) for f in sorted((pair_photos / "train").iterdir()))
    with run.batch():
        run.exclude(first[:20])
        run.relabel(dict.fromkeys(second[:20], "alfa"))
    server.calls.clear()
    after, features = fit(), run._features(read_saved(Folder(out)))[1]
    assert not server.calls and {n for n in before if not n.startswith("pattern")} <= set(after)
    for name in before.keys() & after.keys():
        assert (before[name](features.test) - after[name](features.test)).abs().max() > 1e-3


@pytest.mark.slow
def test_new_questions_leave_out_excluded_photos(own_photos, quick, server, tmp_path, monkeypatch):
    paid = {"annotator": "openai:x", "base_url": server.url, "controls": False}
    settings = quick | paid | {"out": tmp_path / "run", "questions": {"samples": 20}}
    mcbm.fit(own_photos, **settings)
    excluded = sorted((own_photos / "train" / "alfa").iterdir())[:15]
    mcbm.Run(tmp_path / "run").exclude(excluded)
    next((own_photos / "train" / "bravo").iterdir()).unlink()  # Now new questions are due.
    opened, real = set(), Photos.open

    def noted(photos, row, *rest):
        if threading.current_thread() is not threading.main_thread():  # as requests are drawn
            opened.add(Path(photos.paths[row]))
        return real(photos, row, *rest)

    monkeypatch.setattr(Photos, "open", noted)
    server.calls.clear()
    mcbm.fit(own_photos, **settings)
    assert server.calls and any(path.parent.name == "alfa" for path in opened)
    assert opened.isdisjoint(excluded)


@pytest.mark.parametrize("place", [PHOTO, Place.of(0), WINDOWS, None])
def test_an_excluded_photos_label_changes_no_detector(place, grounded):
    seen = mcbm.Run(grounded)._features(read_saved(Folder(grounded)))[1].seen
    seen = seen if place else replace(seen, regions=None, vectors=seen.pooled)
    rows = torch.arange(seen.dataset.n_train)
    labels = (seen.dataset.labels[rows] == 0).float()[:, None]
    spoiled = labels.where(rows[:, None] % 4 > 0, 1 - labels)

    def values(features, y):
        taught = y[:, None].expand(-1, WINDOW_COUNT, 1) if place == WINDOWS else y
        labelled = Labelled([place or PHOTO], taught.__getitem__, 0.1, rows, y.__getitem__)
        layer = learn_detectors(features, labelled)
        return ConceptLayer(layer).probability(layer(seen.train))

    without = replace(seen, dataset=seen.dataset.without(rows[::4].tolist()))
    assert torch.equal(values(without, labels), values(without, spoiled))
    assert not torch.allclose(values(seen, labels), values(seen, spoiled), atol=1e-2)
