"""Reviewing patterns by their patches, and teaching by points. A script gives ticks and clicks."""

import json
import math
import shutil
from collections import Counter
from itertools import islice, product
from pathlib import Path
from random import Random

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.stats import fisher_exact
from sklearn.linear_model import LogisticRegression

import mcbm
from mcbm.concepts.calibration import calibrated
from mcbm.concepts.pointed import learn_from_points
from mcbm.concepts.spots import Spot
from mcbm.data import drawn
from mcbm.editing.review import chance_of, evidence_of
from mcbm.model.concept import Review
from mcbm.model.layer import ConceptLayer, Layer
from mcbm.runtime import load as load_shipped
from mcbm.runtime.maps import peak_in_photo
from tests.support import tiny, varied


def colour_in(patch):
    """Return the colour that is in the middle of a patch, if any."""
    photo, (left, top, right, bottom) = Image.open(patch["image"]), patch["box"]
    pixel = photo.getpixel((photo.width * (left + right) / 2, photo.height * (top + bottom) / 2))
    near = (name for name, rgb in drawn.COLOURS.items() if math.dist(pixel, rgb) < 70)
    return next(near, None)


def colour_of(card):
    colours = list(filter(None, map(colour_in, card["patches"]))) or [None]
    return max(colours, key=colours.count)


def confirm(run, card, name=None):
    colour = colour_of(card)
    ticked = [patch["id"] for patch in run.lineup(card["name"]) if colour_in(patch) == colour]
    return run.confirm_name(card["name"], name or f"a {colour} shape", ticked)


def patterns(run):
    return [card for card in run.review(99) if card["kind"] == "pattern"]


def test_cards_come_by_their_share_and_show_where_the_concept_peaks(grounded):
    cards, model = mcbm.Run(grounded).review(3), mcbm.load(grounded)
    shares = sorted((c["support"] for c in mcbm.Run(grounded).concepts()), reverse=True)
    assert [card["share"] for card in cards] == shares[:3]
    for card in cards:
        paths = [patch["image"] for patch in card["patches"]]
        values = [prediction.concepts[card["name"]] for prediction in model.predict(paths)]
        assert values == sorted(values) and values[0] > 0 and all("/train/" in p for p in paths)
        left, top, right, bottom = card["patches"][-1]["box"]
        x, y = next(
            c.peak for c in model.explain(paths[-1]).contributions if c.concept == card["name"]
        )
        assert left < x < right and top < y < bottom


@pytest.mark.slow
def test_a_confirmed_name_costs_nothing_and_counts_everywhere(grounded_run, pair_photos, tmp_path):
    run = mcbm.Run(grounded_run)
    card, before = patterns(run)[0], run.table()
    result = confirm(run, card, "=mine")
    assert result["confirmed"] and result["before"]["confirmed_share"] == 0
    assert result["after"]["confirmed_share"] == pytest.approx(card["share"], abs=0.01)
    assert [row["predicted"] for row in run.table()] == [row["predicted"] for row in before]
    why = mcbm.load(grounded_run).explain(photo := card["patches"][-1]["image"])
    speaking = [c for c in why.contributions if c.contribution > 0]
    (own,) = (c for c in speaking if c.confirmed)
    share = own.contribution / sum(c.contribution for c in speaking)
    assert own.concept == "=mine" and why.confirmed_share == pytest.approx(share, abs=0.05)
    run.export_onnx(tmp_path / "model.onnx")
    shipped = load_shipped(tmp_path / "model.onnx").explain(photo)
    assert shipped.to_dict()["confirmed_share"] == pytest.approx(why.confirmed_share, abs=1e-3)
    again = mcbm.fit(pair_photos, out=grounded_run, seed=1, controls=False)
    assert [c["name"] for c in run.concepts() if c["confirmed"]] == ["=mine"]
    assert again.metrics["confirmed_share"] > 0 == run.undo()["after"]["confirmed_share"]


def test_wrong_ticks_give_no_name_and_take_a_machines_name_its_standing(grounded_run):
    run = mcbm.Run(grounded_run)
    pattern, first = patterns(run)[0], run.lineup("red paint")
    with run.batch():
        everything = [patch["id"] for patch in run.lineup(pattern["name"])]
        assert not run.confirm_name(pattern["name"], "mine", everything)["confirmed"]
        assert not run.confirm_name("red paint", "red paint", [])["confirmed"]
    named = {concept["name"]: concept["named"] for concept in run.concepts()}
    assert not named[pattern["name"]] and not named["red paint"]
    assert run.lineup("red paint") != first
    with pytest.raises(mcbm.McbmError, match="ask for its line-up again"):
        run.confirm_name("red paint", "red paint", [patch["id"] for patch in first])


def test_coin_flips_confirm_a_name_under_one_time_in_twenty_however_often_tried():
    random, confirmed = np.random.default_rng(0), 0
    for _ in range(400):
        hits, false_hits = random.binomial(7, 0.5, (2, 4)).cumsum(1).tolist()
        tries = [
            Review("it", n + 1, hits[n], 7 * n + 7, false_hits[n], 7 * n + 7) for n in range(4)
        ]
        confirmed += any(evidence_of(review).confirmed for review in tries)
    assert confirmed <= 20 and evidence_of(Review("it", 1, 6, 7, 1, 7)).confirmed


def test_the_chance_of_ticks_is_fishers():
    for hits, false_hits in product(range(8), range(6)):
        table = [[hits, 7 - hits], [false_hits, 5 - false_hits]]
        chance = chance_of(Review("it", 1, hits, 7, false_hits, 5))
        assert chance == pytest.approx(fisher_exact(table, "greater").pvalue)


def test_patterns_that_get_one_name_become_one_concept_that_is_present_where_either_was(
    grounded_run,
):
    run = mcbm.Run(grounded_run)
    cards, before = patterns(run), run.table()
    with run.batch():
        pair = list(islice((c for c in cards if confirm(run, c, "bright")["confirmed"]), 2))
    assert len(pair) == 2
    assert [c["name"] for c in run.concepts() if c["confirmed"]] == ["bright"]
    assert not {card["name"] for card in pair} & set(mcbm.load(grounded_run).concepts)
    either = [any(row["concepts"][card["name"]] > 0 for card in pair) for row in before]
    now = [row["concepts"]["bright"] > 0 for row in run.table()]
    assert np.mean(np.equal(either, now)) > 0.85


def cited_on(run, patches):
    """Return the largest share of the patches in which one pattern is cited, and peaks."""
    model, counts = mcbm.load(run), Counter()
    for patch in patches:
        left, top, right, bottom = patch["box"]
        for reason in model.explain(patch["image"]).contributions:
            x, y = reason.peak or (-1, -1)
            counts[reason.concept] += (
                reason.kind == "pattern" and left < x < right and top < y < bottom
            )
    return max(counts.values()) / len(patches)


@pytest.mark.slow
def test_no_pattern_takes_over_a_rejected_look_also_in_a_later_fit(grounded_run, pair_photos, cli):
    run = mcbm.Run(grounded_run)

    def is_taken_over(card):
        run.drop(card["name"])
        share = cited_on(grounded_run, card["patches"])
        return run.undo() and share >= 0.5

    card = next(filter(is_taken_over, patterns(run)))
    status, out, _ = cli("concepts", "reject", grounded_run, card["name"])
    assert status == 0 and card["name"] in out and "points of accuracy" in out
    assert cited_on(grounded_run, card["patches"]) < 0.3
    mcbm.fit(pair_photos, out=grounded_run, seed=1, controls=False)
    assert cited_on(grounded_run, card["patches"]) < 0.3


def test_the_commands_take_a_review_from_pictures_to_verdicts(grounded_run, cli, tmp_path):
    listed = cli("concepts", "review", grounded_run, "--json", count=20, out=tmp_path / "a.png")[1]
    card, other, *_ = (card for card in json.loads(listed) if card["kind"] == "pattern")
    shown = cli("concepts", "lineup", grounded_run, card["name"], "--json", out=tmp_path / "b.png")
    ticked = [p["id"] for p in json.loads(shown[1]) if colour_in(p) == colour_of(card)]
    assert Image.open(tmp_path / "a.png").height > Image.open(tmp_path / "b.png").height
    arguments = "concepts", "confirm-name", grounded_run, card["name"]
    assert "class" in cli(*arguments, "alfa")[2]
    assert "That confirms the name 'mine'" in cli(*arguments, "mine", "--ticked", *ticked)[1]
    assert cli("concepts", "skip", grounded_run, other["name"])[0] == 0
    lines = cli("concepts", "review", grounded_run, count=20)[1].splitlines()
    assert sum(" confirmed" in line for line in lines) == 2


def test_a_run_without_maps_is_reviewed_on_whole_photos_and_takes_no_points(run, photos):
    opened = mcbm.Run(run)
    (card,) = opened.review(1)
    patches = opened.lineup(card["name"])
    assert all(patch["box"] == [0, 0, 1, 1] for patch in (*card["patches"], *patches))
    classes = Counter(Path(patch["image"]).parent for patch in patches)
    assert all(count % 2 == 0 for count in classes.values())  # As many of each kind in a class.
    with pytest.raises(mcbm.McbmError, match="--grounding on"):
        opened.teach("it", points={patches[0]["image"]: (0.5, 0.5)})


@pytest.fixture(scope="module")
def specked(tmp_path_factory, by_default):
    """A run, and the places of a black block that half of its photos have, whatever their class."""
    folder, random, places = tmp_path_factory.mktemp("specked"), Random(0), {}
    for path in sorted(varied.draw_specks(folder / "photos").rglob("*.png"))[::2]:
        photo = Image.open(path)
        x, y = (random.randint(side // 5, 4 * side // 5) for side in photo.size)
        photo.paste("black", (x - 4, y - 4, x + 4, y + 4))
        photo.save(path)
        places[path] = x / photo.width, y / photo.height
    settings = by_default | {"preprocess": {"size": 96}, "controls": False, "lean": 1}
    mcbm.fit(folder / "photos", out=folder / "run", **settings)
    return folder, places


def on_the_thing(run, places):
    model, hits = mcbm.load(run), []
    for path in (path for path in places if "/test/" in str(path)):
        why, trace = model._explained(path)
        seen, k = model._seen(trace), model.concepts.index("a block")
        heat = model._explainer().map_of(seen, k, seen["concepts"][k])
        hits.append(
            np.abs(np.subtract(peak_in_photo(heat, why.box) or 9, places[path])).max() < 0.12
        )
    return np.mean(hits)


def eight_of_each(folder, places):
    train = sorted(folder.glob("photos/train/*/*"))
    return ([p for p in train if (p in places) == side][::5][:8] for side in (True, False))


@pytest.mark.slow
def test_clicks_give_a_concept_its_place_also_with_another_backbone(specked, cli, tmp_path):
    (folder, places), run = specked, shutil.copytree(specked[0] / "run", tmp_path / "run")
    yes, no = eight_of_each(folder, places)
    clicks = [f"{path}={places[path][0]},{places[path][1]}" for path in yes]
    assert cli("concepts", "teach", run, "a block", "--point", *clicks, "--absent", *no)[0] == 0
    assert on_the_thing(run, places) >= 0.8
    other = {"backbone": str(tiny.save_backbone(tmp_path / "b")), "preprocess": {"size": 128}}
    mcbm.fit(folder / "photos", out=run, **other)
    assert on_the_thing(run, places) >= 0.8
    for point, cause in ((f"{yes[0]}=20,31", "from 0 to 1"), (f"{yes[0]}", "PATH=X,Y")):
        assert cause in cli("concepts", "teach", run, "a block", point=point)[2]


def test_boxes_teach_as_clicks_on_their_middles_do(specked, tmp_path):
    (folder, places), run = specked, mcbm.Run(shutil.copytree(specked[0] / "run", tmp_path / "run"))
    yes, no = eight_of_each(folder, places)
    rows = [f"{p},{x - 0.05},{y - 0.05},{x + 0.05},{y + 0.05}" for p, (x, y) in places.items()]
    (tmp_path / "boxes.csv").write_text("\n".join(["image,xmin,ymin,xmax,ymax", *rows]))
    values = []
    for given in ({"boxes": tmp_path / "boxes.csv"}, {"points": {p: places[p] for p in yes}}):
        run.teach("a block", yes, no, **given)
        values.append([row["concepts"]["a block"] for row in run.table()])
        run.undo()
    assert values[0] == pytest.approx(values[1], abs=1e-3)


def test_clicks_at_random_confirm_nothing(grounded):
    editor, random, confirmed = mcbm.Run(grounded)._editor(), Random(0), 0
    digests = editor.learning.dataset.photos.digests
    for _ in range(100):
        answers = {digest: random.random() < 0.5 for digest in random.sample(digests, 24)}
        spots = [Spot(d, (random.random(), random.random())) for d in answers if answers[d]]
        confirmed += learn_from_points(editor.learner, answers, {}, spots)[3].confirmed
    assert confirmed <= 5


@pytest.mark.parametrize("seed", range(3))
def test_a_border_is_that_of_a_logistic_regression_on_the_held_out_scores(seed):
    torch.manual_seed(seed)
    scores, one = torch.rand(3000), torch.ones(1)
    present = (torch.rand(3000) < (4 * (scores - 0.7)).sigmoid()).float()
    oracle = LogisticRegression(C=1e6).fit(scores[:, None], present)
    layer = calibrated(Layer(one[None], 0 * one, one, -one, one), scores, present, scores[:, None])
    chances = ConceptLayer(layer).probability(scores[:, None])[:, 0]
    np.testing.assert_allclose(chances, oracle.predict_proba(scores[:, None])[:, 1], atol=0.01)


def test_advice_for_a_weak_concept_asks_for_answers_then_a_place_then_a_backbone(grounded_run):
    run, random, advice = mcbm.Run(grounded_run), Random(0), []
    with run.batch():
        for count, pointed in ((6, False), (100, False), (40, True)):
            page = run.ask("noise", count)
            yes = random.sample(page, count // 2)
            points = {path: (random.random(), random.random()) for path in yes if pointed}
            advice.append(run.teach("noise", yes, set(page) - set(yes), points=points)["advice"])
    assert advice == ["answers", "place", "backbone"]
