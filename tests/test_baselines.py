import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import mcbm
from mcbm import maths
from mcbm.config import LEVELS
from mcbm.evaluation.metrics import measure
from mcbm.methods import lf
from mcbm.methods.detector import Detector, crop_to_a_box
from mcbm.methods.dn import numbered
from mcbm.model.bottleneck import Bottleneck
from mcbm.model.concept import Concept
from mcbm.model.heads import LevelHead
from mcbm.model.layer import Layer
from tests.support import tiny


@pytest.fixture(autouse=True)
def no_sentence_model(monkeypatch):
    monkeypatch.setattr(lf, "embed_locally", lambda texts: torch.eye(len(texts)))


@pytest.mark.parametrize("method", ["lf", "vlg", "vlg-ca", "dn"])
def test_every_method_gives_the_same_kind_of_model(method, photos, quick, tmp_path):
    out = tmp_path / "run"
    metrics = mcbm.fit(photos, out=out, method=method, **quick, baseline={"per_class": 2}).metrics
    assert (
        metrics["accuracy"] > 0.7
        and metrics["ncc"] <= 2
        and metrics["labelled_by"] == quick["annotator"]
    )
    assert any("leak" in warning for warning in metrics["warnings"]) == (method == "vlg")
    model = mcbm.load(out)
    predictions = model.predict(photos / "test")
    assert np.mean([p.label in p.image for p in predictions]) == metrics["accuracy"]
    values = np.array([list(p.concepts.values()) for p in model.predict(photos / "train")])
    assert abs(values.mean(0)).max() < 0.3  # centred, or NCC would not compare
    shown = model.explain(predictions[0].image)
    assert shown.bias + shown.rest + sum(
        c.contribution for c in shown.contributions
    ) == pytest.approx(shown.logit)
    assert shown._repr_png_().startswith(b"\x89PNG") and (out / "report.html").exists()
    assert mcbm.Run(out).drop(model.concepts[0])["after"]["concepts"] == len(model.concepts) - 1


def test_an_llm_writes_the_concept_set_and_stands_in_for_the_detector(
    photos, quick, server, tmp_path
):
    settings = quick | {
        "method": "vlg-ca",
        "annotator": "openai:x",
        "base_url": server.url,
        "out": tmp_path / "run",
    }
    settings |= {"baseline": {"concepts_from": "openai:x"}}
    assert mcbm.estimate(photos, **settings)["calls"] > 12 and not server.calls
    model = mcbm.fit(photos, **settings)
    assert len(model.concepts) == 4 and model.metrics["accuracy"] > 0.9
    assert sum(not call.images for call in server.calls) == 12


@pytest.fixture(scope="module")
def detector(tmp_path_factory):
    folder = tmp_path_factory.mktemp("detector")
    torch.manual_seed(0)
    words = [
        "[PAD]",
        "[UNK]",
        "[CLS]",
        "[SEP]",
        ".",
        "paint",
        "patch",
        *tiny.CLASSES,
        *tiny.CLASSES.values(),
    ]
    swin = transformers.SwinConfig(
        embed_dim=8, depths=[1, 1, 1], num_heads=[1, 1, 1], window_size=2, out_indices=[2, 3]
    )
    text = {
        "model_type": "bert",
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "vocab_size": 20,
    }
    sizes = {
        f"{side}_{name}": n
        for side in ("encoder", "decoder")
        for name, n in (("layers", 2), ("ffn_dim", 16), ("attention_heads", 2))
    }
    config = transformers.GroundingDinoConfig(
        backbone_config=swin,
        text_config=text,
        d_model=32,
        num_queries=6,
        num_feature_levels=2,
        max_text_len=16,
        **sizes,
    )
    transformers.GroundingDinoForObjectDetection(config).save_pretrained(folder)
    transformers.GroundingDinoProcessor(
        transformers.GroundingDinoImageProcessor(size={"shortest_edge": 32, "longest_edge": 64}),
        transformers.BertTokenizer(vocab={word: i for i, word in enumerate(words)}),
    ).save_pretrained(folder)
    return str(folder)


def test_prompts_fit_the_token_limit_and_keep_every_concept(detector):
    boxer = Detector(detector, torch.device("cpu"))
    prompts = list(boxer.prompts(tiny.PHRASES, "alfa"))
    assert len(prompts) == 2 and all(len(prompt.tokens) <= 16 for prompt in prompts)
    assert [
        boxer.tokenizer.decode(p.tokens[span]) for p in prompts for span in p.spans
    ] == tiny.PHRASES


def test_vlg_with_a_tiny_grounding_dino(detector, quick, tmp_path):
    photos = tiny.draw_photos(tmp_path / "photos", train=6, test=2)
    (tmp_path / "lists.json").write_text(
        json.dumps({c: [f"{v} paint"] for c, v in tiny.CLASSES.items()})
    )
    baseline = {"detector": detector, "concepts_from": str(tmp_path / "lists.json"), "threshold": 0}
    metrics = mcbm.fit(
        photos, out=tmp_path / "run", method="vlg", baseline=baseline, **quick
    ).metrics
    # Random weights see nothing, and yet the model is right: that is the leak.
    assert metrics["labelled_by"] == f"detector:{detector}" and metrics["accuracy"] > 0.7


def test_a_crop_keeps_only_the_concepts_with_much_the_same_box():
    boxes = torch.tensor(
        [
            [[0.9, 0, 0, 0.5, 0.5]],
            [[0.9, 0, 0, 0.5, 0.45]],
            [[0.9, 0.6, 0.6, 1, 1]],
            [[0.1, 0, 0, 0.5, 0.5]],
        ]
    )
    crops = (
        crop_to_a_box(Image.new("RGB", (200, 100)), boxes, 0.15, maths.generator(s))
        for s in range(20)
    )
    assert {(crop.width, *present.tolist()) for crop, present in crops} == {
        (100, True, True, False, False),
        (80, False, False, True, False),
    }


def test_lf_filters_and_cubed_cosine():
    a, b = np.random.default_rng(0).normal(size=(2, 30))
    x, y = (a - a.mean()) ** 3, (b - b.mean()) ** 3
    ours = lf.cubed_cosine(torch.tensor(a)[:, None], torch.tensor(b)[:, None])
    assert float(ours) == pytest.approx(x @ y / np.linalg.norm(x) / np.linalg.norm(y))
    similarity = torch.tensor(
        [[1, 0.95, 0.1, 0], [0.95, 1, 0.3, 0], [0.1, 0.3, 1, 0.9], [0, 0, 0.9, 1]]
    )
    unlike, distinct = lf.filter_texts(similarity, 3)
    assert (unlike.tolist(), distinct.tolist()) == ([True, True, False], [False, True, False])


def test_dn_names_are_made_unique():
    assert numbered(["a", "a (2)", "a", "a"]) == ["a", "a (2)", "a (3)", "a (4)"]


def test_the_parameter_count_is_table_5s():
    one = torch.ones(278)
    heads = [
        LevelHead(n, torch.zeros(278, 200), torch.zeros(200), 1, 0, 5, 5, 5, True, True, 1)
        for n in LEVELS
    ]
    layer = Layer(torch.zeros(278, 512), one, one, one, one)
    parts = Bottleneck(
        list(map(str, range(200))), [Concept("")] * 278, layer, heads, 5, None, layer.weight
    )
    figures = measure(parts, None, torch.zeros(2, 278), torch.arange(2), None, [], 0)
    assert round(figures.parameters.cbm / 1e6, 2) == 0.20


@pytest.mark.slow
def test_compare_writes_its_tables_and_resumes(photos, quick, cli, tmp_path, embedded):
    out = tmp_path / "compared"
    status, tables, _ = cli(
        "compare", photos, "--methods", "mcbm", "lf,vlg-random", seeds=2, out=out, **quick
    )
    result = json.loads((out / "comparison.json").read_text())
    assert status == 0 and list(result["methods"]) == ["mcbm", "lf", "vlg-random"]
    seeds = [json.loads((out / "mcbm" / f"seed-{n}" / "metrics.json").read_text()) for n in (0, 1)]
    errors, ours = [seed["calibration_error"] for seed in seeds], result["methods"]["mcbm"]
    assert ours["calibration_error"] == pytest.approx(np.mean(errors))
    assert ours["std"]["calibration_error"] == pytest.approx(np.std(errors, ddof=1)) != 0
    assert "VLG-CBM, random words" in tables and r"$\pm$" in (out / "comparison.tex").read_text()
    assert {"accuracy-by-ncc.png", "explanations-1.png"} <= {path.name for path in out.iterdir()}
    stages = set((out / "stages").iterdir())
    shutil.rmtree(out / "lf")
    embedded.clear()
    assert (
        cli("compare", photos, "--methods", "mcbm,lf,vlg-random", seeds=2, out=out, **quick)[1]
        == tables
    )
    assert set((out / "stages").iterdir()) == stages and not embedded


@pytest.mark.slow
def test_seeds_share_paid_annotations(photos, quick, server, cli, tmp_path):
    paid = quick | {"annotator": "openai:x", "base_url": server.url, "methods": "mcbm"}
    assert cli("compare", photos, seeds=1, out=tmp_path / "a", **paid)[0] == 0
    once = len(server.calls)
    assert cli("compare", photos, seeds=3, out=tmp_path / "b", **paid)[0] == 0
    assert len(server.calls) == 2 * once
