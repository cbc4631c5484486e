"""The default method with the real models, on drawn pictures whose truth is known."""

import os
import shutil
from itertools import product
from random import Random

import numpy as np
import pytest
import torch

import mcbm
from mcbm.config import SIGLIP, Compute
from mcbm.data import drawn
from mcbm.demo import demo
from mcbm.words.clip import Clip
from mcbm.words.subjects import synonyms

pytestmark = pytest.mark.slow
CELL = 1 / 16  # of a map
ATTRIBUTES = (tuple(drawn.COLOURS), drawn.SHAPES, drawn.PATTERNS)


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    out = tmp_path_factory.mktemp("demo")
    torch.set_num_threads(min(4, os.cpu_count()))
    yield out, *demo(out, "cpu")
    torch.set_num_threads(1)


def test_it_is_grounded_and_finds_what_was_planted(made):
    _, metrics, recovered = made
    assert metrics["grounded"] and metrics["accuracy"] > 0.9 and metrics["named_share"] > 0.8
    assert [word for word, name in recovered.items() if not name] in ([], ["square"])


@pytest.mark.parametrize(("changed", "seed"), list(product(range(3), range(3))))
def test_a_changed_attribute_moves_only_its_concepts_and_the_decision_follows(made, changed, seed):
    model, random = mcbm.load(made[0]), Random(10 * changed + seed)
    names = {word: name for word, name in made[2].items() if name}
    before = [random.choice(choices) for choices in ATTRIBUTES]
    after = [*before]
    after[changed] = random.choice(
        [choice for choice in ATTRIBUTES[changed] if choice != before[changed]]
    )
    values = []
    for look in (before, after):
        picture = drawn.draw(*look, Random(seed))
        (prediction,), why = model.predict(picture), model.explain(picture)
        values.append({word: prediction.concepts[name] for word, name in names.items()})
        assert prediction.label == drawn.class_of(*look)
        assert {word for word in names if values[-1][word] > 0} == {*look} & names.keys()
        filled = np.asarray(drawn.draw(*look[:2], "plain", Random(seed)))
        on_shape = np.argwhere(np.ptp(filled, axis=2) > 60)[:, ::-1] / len(filled)
        for reason in why.contributions:
            if reason.named and reason.value > 0:  # An outline lies on both sides of the edge.
                assert np.linalg.norm(on_shape - reason.peak, axis=1).min() < CELL
    moves = {word: values[1][word] - values[0][word] for word in names}
    falls, rises = -moves.pop(before[changed], -np.inf), moves.pop(after[changed], np.inf)
    assert min(falls, rises) > 2 * max(map(abs, moves.values()))


def test_a_users_phrases_are_admitted_one_by_one(made, tmp_path):
    right = ["polka dots", "diagonal stripes", "triangle"]
    wrong = "fur|a barcode|concrete|wheels|petals|a beak|rust|a nucleus|handwriting|a crack|smoke"
    wrong += "|a zipper|a weld|brick|granules|a ladder|an eye|a keyboard|bubbles|a leaf|hair"
    wrong = [*wrong.split("|"), *(f"{word} triangle" for word in ("furry", "wooden", "wet"))]
    (tmp_path / "own.txt").write_text("\n".join(right + wrong))
    settings = {"vocabulary": tmp_path / "own.txt", "controls": False, "device": "cpu", "lean": 0.5}
    refused = mcbm.fit(made[0] / "drawings", out=tmp_path / "run", **settings).metrics[
        "refused_phrases"
    ]
    assert set(refused) <= set(wrong) and len(refused) > 0.95 * len(wrong)


def test_an_added_phrase_gets_a_detector_and_a_wrong_one_is_no_word(made, tmp_path):
    run = mcbm.Run(shutil.copytree(made[0], tmp_path / "run"))
    with run.batch():
        run.add("polka dots"), run.add("fur")
    assert [(c["name"], c["named"]) for c in run.concepts()[-2:]] == [
        ("polka dots", True),
        ("fur", False),
    ]
    predictions = mcbm.load(tmp_path / "run").predict(made[0] / "drawings" / "test")
    assert (
        np.mean([(p.concepts["polka dots"] > 0) == ("dotted" in p.image) for p in predictions])
        > 0.9
    )


def test_a_synonym_of_a_class_is_told_from_its_parts():
    texts = ["couch", "an airplane", "cushion", "fuselage", "wing"]
    matches = synonyms(Clip(SIGLIP, Compute(device="cpu")), texts, ["01_sofa", "Aeroplane"])
    assert matches.tolist() == [True, True, False, False, False]
