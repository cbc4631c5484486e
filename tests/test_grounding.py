"""Grounded fits, on photos of two coloured shapes side by side."""

import json
import re
import shutil
from collections import Counter
from pathlib import Path
from random import Random

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

import mcbm
from mcbm.annotators.llm.pictures import enlarged, framed, outlined
from mcbm.backbones.preprocess import Preprocess
from mcbm.data import drawn
from mcbm.features import extract
from mcbm.grounding.windows import _main_colours
from mcbm.report import page as report_page
from mcbm.store.run import Folder
from mcbm.workflows.saved import read_fitted, read_saved
from tests.support import tiny, varied
from tests.support.server import completion
from tests.test_varied import name_truth


def reasons(model, photo):
    return [c for c in model.explain(photo).contributions if c.value > 0 and c.contribution > 0]


def side_of(reason, path):
    """0 if the photo has the reason's colour on the left, 1 on the right, and else None."""
    colours, colour = Path(path).stem.split("-")[1:], reason.concept.split()[0]
    return colours.index(colour) if colour in colours else None


def shares_of_support(model, photos):
    """The share of the support in words whose colour is in the photo, and peak on its side."""
    cited = [
        (c, side_of(c, p)) for p in photos.rglob("*.png") for c in reasons(model, p) if c.named
    ]
    total = sum(c.contribution for c, _ in cited)
    true = sum(c.contribution for c, side in cited if side is not None)
    pointing = sum(c.contribution for c, side in cited if side == int(2 * c.peak[0]))
    return true / total, pointing / total


def test_reasons_are_true_and_point_at_their_colour(grounded, pair_photos):
    model = mcbm.load(grounded)
    assert model.metrics["grounded"] and model.metrics["accuracy"] > 0.85
    true, pointing = shares_of_support(model, pair_photos / "test")
    assert true > 0.9 and pointing > 0.85 and model.metrics["named_share"] > 0.5
    truth = name_truth(model.predict(pair_photos / "test"))
    assert np.mean([truth[name] for name in tiny.PHRASES if name in truth]) > 0.8


def test_each_look_has_one_name_and_the_metrics_are_the_models(grounded, pair_photos):
    model, predictions = mcbm.load(grounded), mcbm.load(grounded).predict(pair_photos / "test")
    words = [name for name in model.concepts if name in tiny.PHRASES]
    assert sorted(name.split()[0] for name in words) == sorted(drawn.COLOURS)  # Paint is a patch.
    assert set(model.metrics["refused_phrases"]) == set(tiny.PHRASES) - set(words)
    assert len(set(model.concepts)) == len(model.concepts)
    assert model.metrics["accuracy"] == np.mean([p.label in p.image for p in predictions])
    assert set(model.metrics["controls"]) == {"random_words", "shuffled_names", "random_projection"}
    again = mcbm.Run(grounded).evaluate(pair_photos / "test")
    for name in ("accuracy", "black_box"):
        assert again[name] == model.metrics[name]
    assert again["named_share"] == pytest.approx(model.metrics["named_share"], abs=1e-4)


@pytest.mark.slow
def test_a_peak_is_a_place_in_the_upright_uncropped_photo(pair_photos, by_default, tmp_path):
    cropping = {"preprocess": {"resize": 32}, "controls": False}
    model = mcbm.fit(pair_photos, out=tmp_path / "run", **by_default | cropping)
    photo = Image.open(next((pair_photos / "test").rglob("*.png"))).resize((32, 32))
    exif = Image.Exif()
    exif[0x0112] = 6
    wide = ImageOps.expand(photo, (32, 0), "grey")
    wide.rotate(90, expand=True).save(tmp_path / "wide.png", exif=exif)
    (x, y), moved = reasons(model, photo)[0].peak, reasons(model, tmp_path / "wide.png")[0].peak
    assert moved == pytest.approx(((1 + x) / 3, y), abs=1e-3)


def test_explain_prints_and_draws_peaks(grounded, fitted, pair_photos, cli, tmp_path):
    photo = next((pair_photos / "test").rglob("*.png"))
    for run in (grounded, fitted):
        shown = json.loads(cli("explain", run, photo, "--json", figure=tmp_path / "why.svg")[1])
        top = max(shown["contributions"], key=lambda c: c["value"])
        assert all(0 < at < 1 for at in top["peak"]) and "region" in top
        assert (tmp_path / "why.svg").read_text().count("<image") > 1


@pytest.mark.slow
def test_a_run_keeps_its_grounding_unless_it_is_given(
    run, grounded_run, photos, pair_photos, by_default
):
    stages = set((grounded_run / "stages").iterdir())
    assert mcbm.fit(pair_photos, out=grounded_run, **by_default).metrics["grounded"]
    assert set((grounded_run / "stages").iterdir()) == stages
    assert not mcbm.fit(photos, out=run, **by_default).metrics["grounded"]
    assert mcbm.fit(photos, out=run, **by_default, grounding="auto").metrics["grounded"]


def test_a_vocabulary_that_does_not_fit_is_said_first(photos, by_default, cli, tmp_path):
    (tmp_path / "own.txt").write_text("purple paint\npink patch")
    settings = by_default | {"vocabulary": tmp_path / "own.txt"}
    status, out, _ = cli("fit", photos, out=tmp_path / "run", **settings)
    run = mcbm.Run(tmp_path / "run")
    assert status == 0 and out.startswith("The vocabulary does not fit")
    assert "mcbm workbench" in run.evaluate()["warnings"][0] and run.evaluate()["accuracy"] > 0.9
    for concept in run.concepts():
        assert concept["weak"] and re.fullmatch(r"(pattern|overall look) \d+", concept["name"])


def test_edits_work_and_can_be_undone(grounded_run, grounded, pair_photos, empty_cache):
    run, names = mcbm.Run(grounded_run), mcbm.load(grounded).concepts
    green = [p for p in (pair_photos / "train").rglob("*.png") if "green" in p.name][::4]
    with_red = run.add("red")["after"]
    run.merge(names[0], names[1], name="both")
    run.add("greenish", green)
    run.drop("greenish", erase=True)
    run.undo()
    predictions = mcbm.load(grounded_run).predict(pair_photos / "test")
    assert with_red["concepts"] == len(names) + 1 == len(predictions[0].concepts)
    for name, colour in (("red", "red"), ("greenish", "green")):
        top = sorted(predictions, key=lambda p: -p.concepts[name])[:8]
        assert all(colour in varied.colours_of(p.image) for p in top)
    assert {c["name"]: c["checked"] for c in run.concepts()}["red"] is False
    assert len({concept["id"] for concept in run.concepts()}) == len(predictions[0].concepts)


@pytest.mark.slow
def test_a_large_set_stores_no_cells_beyond_its_sample(
    grounded, pair_photos, by_default, tmp_path, empty_cache, monkeypatch
):
    monkeypatch.setattr(extract, "_ALL_CELLS_BELOW", 0)
    monkeypatch.setattr(report_page, "_ALL_MAPS_BELOW", 0)
    monkeypatch.setattr(report_page, "_MOST_MAPPED", 7)  # Only these pass twice, for their maps.
    passes, encode = Counter(), extract.encode_batch

    def counted(backbone, crops, channels, *rest):
        blurred = channels == ["features"]
        if backbone.spec.architecture == "ResNetModel" and not blurred:
            passes.update(crop.numpy().tobytes() for crop in crops)
        return encode(backbone, crops, channels, *rest)

    monkeypatch.setattr(extract, "encode_batch", counted)
    model = mcbm.fit(pair_photos, out=tmp_path / "run", **by_default, lean=varied.LEAN)
    assert model.metrics["accuracy"] == mcbm.load(grounded).metrics["accuracy"]
    assert Counter(passes.values()) == {1: 203, 2: 7}
    before = set(empty_cache.rglob("cells/*.safetensors"))
    more = varied.draw_pairs(tmp_path / "more", train=0, test=9)
    assert mcbm.Run(tmp_path / "run").evaluate(more / "test")["accuracy"] > 0.8
    assert set(empty_cache.rglob("cells/*.safetensors")) == before


@pytest.mark.slow
def test_a_language_model_names_regions_and_sees_each_latents(photos, by_default, server, tmp_path):
    def script(call):
        if "Which part is lit" in call.text:
            name = call.truthful()[1]["choices"][0]["message"]["content"]
            return completion("Mixed." if "None" in name else f"The {name.split()[0]} side")

    server.script = script
    paid = by_default | {"annotator": "openai:x", "base_url": server.url, "out": tmp_path / "run"}
    paid |= {"judge": "openai:y", "questions": {"samples": 20, "references": 1}}
    plan = mcbm.estimate(photos, **paid)
    assert not server.calls
    model = mcbm.fit(photos, **paid)
    assert len(server.calls) <= plan["calls"] and model.metrics["accuracy"] > 0.9
    assert any(re.search(r'The place may be "\w+ side"', call.text) for call in server.calls)
    top = reasons(model, photos / "test" / "alfa" / "alfa-test0.png")[0]
    assert top.concept == "red paint" and top.region in (None, "red side")
    server.calls.clear()
    shutil.rmtree(tmp_path / "run" / "stages")
    mcbm.fit(photos, **paid)
    assert not server.calls


@pytest.mark.slow
def test_several_names_are_tried_and_a_latent_without_one_stays_a_pattern(
    pair_photos, by_default, server, tmp_path
):
    given = set()

    def script(call):
        if '{"names"' in call.text:
            true_names = json.loads(call.truthful()[1]["choices"][0]["message"]["content"])["names"]
            names = (
                [] if true_names == ["red paint"] else ["alfa paint", "purple paint", *true_names]
            )
            given.update(names)
            return completion(json.dumps({"names": names}))

    server.script = script
    mixed = {"namer": "openai:x", "base_url": server.url, "controls": False, "lean": 0.5}
    model = mcbm.fit(pair_photos, out=tmp_path / "run", **by_default | mixed)
    asked = [call for call in server.calls if '{"names"' in call.text]
    draft = read_fitted(folder := Folder(tmp_path / "run"), read_saved(folder)).draft
    assert len(asked) == len(draft.window_patterns.bias) and not model.metrics["unanswered"]
    assert all(call.naming for call in server.calls)
    for call in asked:
        assert '["alfa", "bravo", "charlie"]' in call.text and "response_format" in call.body
        assert "Items" not in str(call.body["response_format"])
        assert (
            "patches, which are enlarged" in call.text
            and call.images[0].size == call.images[1].size
        )
    named = [c for c in mcbm.Run(tmp_path / "run").concepts() if c["kind"] == "named"]
    assert {c["name"] for c in named} == given - {"alfa paint", "purple paint"} != set()
    assert min(c["auc"] for c in named) > 0.9
    assert model.metrics["patterns_used"] and model.metrics["accuracy"] > 0.85


def test_an_outline_shows_on_a_black_photo_and_on_a_white_one():
    heat = np.zeros((8, 8))
    heat[2:5, 3:6] = 1
    for shade in (0, 255):
        shown = np.asarray(outlined(Image.new("RGB", (64, 64), (shade,) * 3), heat))
        rows, columns = np.nonzero(shown[..., 0] != shade)
        assert [rows.min(), rows.max(), columns.min()] == pytest.approx([56, 140, 84], abs=6)
        assert (shown[70:126, 98:154] == shade).all()


def test_a_patch_is_shown_enlarged_and_framed_in_its_photo():
    photo, box = Image.new("RGB", (400, 400), "grey"), [0.5, 0.25, 0.75, 0.5]
    photo.paste("red", (200, 100, 300, 200))
    view = Preprocess(size=(224, 224), resize=224)
    assert (np.asarray(enlarged(photo, box, view))[8:-8, 8:-8] == (255, 0, 0)).all()
    rows, columns = np.nonzero(np.asarray(framed(photo, box, view)).max(2) == 0)
    assert [columns.min(), rows.min(), columns.max(), rows.max()] == [108, 52, 172, 116]


@pytest.mark.slow
def test_compare_grounds_only_mcbm(pair_photos, by_default, cli, tmp_path):
    methods = "mcbm,mcbm-random,vlg-ca"
    assert cli("compare", pair_photos, methods=methods, seeds=1, out=tmp_path, **by_default)[0] == 0
    result = json.loads((tmp_path / "comparison.json").read_text())["methods"]
    assert [metrics["grounded"] for metrics in result.values()] == [True, True, False]
    assert result["mcbm"]["accuracy"] > 0.8


def test_a_recoloured_shape_moves_only_its_colours_concepts(grounded):
    model, colours = mcbm.load(grounded), tiny.CLASSES.values()
    for pair in (("red", "green"), ("red", "blue"), ("yellow", "blue")):
        photo, random = Image.new("RGB", (48, 48), (215,) * 3), Random(0)
        for side, colour in enumerate(pair):
            shape = drawn.draw(colour, "round", "plain", random)
            photo.paste(shape.resize((24, 48), box=(32, 0, 192, 224)), (24 * side, 0))
        (prediction,) = model.predict(photo)
        assert {colour for colour in colours if prediction.concepts[f"{colour} paint"] > 0} == {
            *pair
        }


def test_a_colour_counts_for_a_thing_by_its_share_beside_the_things_main_colour():
    petals = torch.tensor([1.0, 1.0, 1.0, 1.0, 0.0])[None, :, None].expand(1, 5, 3)
    white_or_yellow = torch.tensor([[[1.0, 0], [1, 0], [1, 0], [0, 1], [0, 1]]])
    shares = _main_colours(petals, white_or_yellow, [0, 1, -1])
    assert shares[0].tolist() == pytest.approx([1, 1 / 3, 1])
