"""Every name, argument, flag and output key of the first release is still there.

The lists are literal on purpose. More may be added to the product, but nothing here may go.
"""

import csv
import inspect
import io
import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import mcbm
from tests.support import tiny

# A flag, with the default that --help shows after "=". Booleans with a "no-" form list both.
READING = """images skip-unreadable=False no-skip-unreadable columns.image columns.label
    columns.split columns.group columns.match-case=False columns.no-match-case"""
DATA = f"{READING} test seed=0 config"
BACKBONE = """backbone=facebook/dinov2-small weights code layer preprocess.size preprocess.resize
    preprocess.mean preprocess.std preprocess.interpolation"""
COMPUTE = "device=auto precision=auto ray"
ANNOTATOR = """domain annotator=siglip base-url budget questions.samples=500 questions.grid=5
    questions.references=25 questions.test-share=0.2 questions.adaptive=False questions.no-adaptive
    llm.key-env llm.input-price llm.output-price llm.image-tokens=765 llm.max-tokens=256
    llm.temperature llm.reasoning-effort llm.concurrency=4 llm.attempts=3 llm.timeout=300
    llm.embedder llm.merge-threshold"""
FIT = f"""{DATA} {BACKBONE} {COMPUTE} {ANNOTATOR} out preset ncc=5 method=mcbm classes probe=False
    no-probe vocabulary namer judge lean max-concepts controls=True no-controls
    random-words=False no-random-words layer-passes=100 sae.width sae.penalty sae.focus
    sae.learning-rate sae.epochs sae.patience=50 sae.normalise=True sae.no-normalise
    sae.tolerance=0.01 head.measure=ncc head.tau=0.95 head.alpha=0.99 head.balance head.no-balance
    baseline.concepts-from baseline.per-class=8 baseline.detector baseline.threshold=0.15
    baseline.crop-share=0.5 baseline.sae-data"""
OPENING = "backbone device=auto"
FLAGS = {
    "demo": "out=mcbm-demo device=auto",
    "fit": f"{FIT} dry-run=False json=False",
    "compare": f"{FIT} methods seeds=3",
    "audit": f"{DATA} {COMPUTE} {ANNOTATOR} labels json=False max-questions=7000",
    "finetune": f"""{DATA} {BACKBONE} out device=auto epochs=20 patience=6 learning-rate train-from
        batch-size=32 flip-vertical=False no-flip-vertical""",
    "predict": f"{OPENING} json=False csv=False concepts=False ncc precision=float32",
    "explain": f"{OPENING} json=False set figure ncc",
    "evaluate": f"{OPENING} {READING} json=False",
    "report": f"{OPENING} figure out names",
    "export": "onnx backbone",
    "concepts list": "json=False",
    "concepts rename": OPENING,
    "concepts drop": f"{OPENING} erase=False",
    "concepts merge": f"{OPENING} name",
    "concepts add": f"{OPENING} examples",
    "concepts undo": OPENING,
    "concepts sheet": f"{OPENING} out samples=50",
}
FIGURES = ("accuracy", "density", "pruning", "sankey", "confusion", "concepts")
CHOICES = {
    ("fit", "method"): "mcbm lf vlg vlg-ca dn",
    ("fit", "precision"): "auto float32 bfloat16",
    ("fit", "head.measure"): "ncc nec",
    ("fit", "preprocess.interpolation"): "nearest bilinear bicubic lanczos",
    ("predict", "precision"): "float32 bfloat16",
    ("report", "figure"): " ".join(FIGURES),
}

FITTING = "data, *, out, backbone=None, config=None, preset=None, **settings"
SIGNATURES = {
    "fit": FITTING,
    "estimate": FITTING,
    "load": "run, *, backbone=None, device='cpu', precision='float32'",
    "Model.predict": "self, images, *, ncc=None",
    "Model.explain": "self, image, *, set=None, ncc=None",
    "Model.preprocess": "self, image",
    "Run": "path, *, backbone=None, device='auto'",
    "Run.concepts": "self",
    "Run.rename": "self, old, new",
    "Run.drop": "self, *names, erase=False",
    "Run.merge": "self, *names, name=None",
    "Run.add": "self, phrase, examples=()",
    "Run.undo": "self",
    "Run.evaluate": "self, data=None, **settings",
    "Run.report": "self",
    "Run.figure": "self, kind, path, *, names=()",
    "Run.sheet": "self, out, *, samples=50",
    "Run.export_onnx": "self, path",
    "sparse.solve": "x, y, lam, alpha=0.99, *, sample_weight=None, tol=0.001, max_rounds=200",
    "sparse.fit_to_ncc": "x, y, target=5, *, tau=0.95, alpha=0.99, sample_weight=None",
    "sparse.fit_to_nec": "x, y, target=5, *, alpha=0.99, sample_weight=None",
    "sparse.ncc": "x, weight, tau=0.95",
    "sparse.nec": "weight",
}

# Keys, with a dot for a key inside another.
ACCURACY = "accuracy accuracy_interval balanced_accuracy balanced_accuracy_interval"
QUALITY = "l2 l0 recovered_loss recovered_accuracy recovered_balanced_accuracy"


def inside(outer, keys):
    return " ".join(f"{name}.{key}" for name in outer.split() for key in keys.split())


MEASURED = f"""{ACCURACY} {inside("black_box", ACCURACY)} photos agreement per_class_recall.alfa
    calibration_error concept_auc.macro concept_auc.worst_10 ncc_avg.accuracy
    ncc_avg.balanced_accuracy ncc ncc_predicted_class nec concepts concepts_used weak_names_used
    parameters.backbone parameters.cbm parameters.total validation_accuracy method black_box_kind
    backbone_parameters main_measure labelled_by usage unanswered edits warnings controls sae
    {inside(inside("by_ncc", "5 10 15 20 25 30"), f"{ACCURACY} ncc nec reached converged")}"""
CONTROLS = inside("controls", "random_words shuffled_names random_projection")
METRICS = f"""{MEASURED} {inside(CONTROLS, f"{ACCURACY} ncc concepts earned")}
    {inside("sae", "width penalty focus dead kept")} {inside("sae sae.pruned", QUALITY)}"""
USAGE = "calls input_tokens output_tokens usd unpriced_calls"
PLAN = "concepts calls input_tokens output_tokens usd spent"
EXPLANATION = "label probability logit bias contributions rest flip.label flip.changes"
CONTRIBUTION = "concept value contribution probability weak"
CONCEPT = "name weak name_score name_auc random_word_auc evidence auc latents edited classes"


def missing(keys, present):
    def has(value, path):
        return not path or (path[0] in (value or {}) and has(value[path[0]], path[1:]))

    return [key for key in keys.split() if not has(present, key.split("."))]


@pytest.fixture
def ok(cli):
    """Run a command that must succeed, and return its stdout."""

    def call(*arguments, **settings):
        status, out, err = cli(*arguments, **settings)
        assert status == 0, err
        return out

    return call


@pytest.fixture
def help_of(ok, monkeypatch):
    """Return the line of a command's --help for each flag."""
    monkeypatch.setenv("COLUMNS", "1000")

    def lines(command):
        rows = re.findall(r"(?m)^\W*?((?:--\S+ +)+)(.*)$", ok(*command.split(), "--help"))
        return {flag[2:]: text for flags, text in rows for flag in flags.split()}

    return lines


@pytest.fixture
def photo(photos):
    return photos / "test" / "alfa" / "alfa-test0.png"


@pytest.mark.parametrize("command", FLAGS)
def test_flags_and_their_defaults(command, help_of):
    lines = help_of(command)
    for flag, _, default in (item.partition("=") for item in FLAGS[command].split()):
        assert flag in lines
        if "no-" not in flag:
            shown = re.findall(r"\[default: (.*?)\]", lines[flag])
            assert shown == ([default] if default else []), flag
    for (owner, flag), choices in CHOICES.items():
        if owner == command:
            shown = re.search(r"\[choices: (.*?)\]", lines[flag])[1]
            assert set(choices.split()) <= set(shown.split(", "))


@pytest.mark.parametrize("name", SIGNATURES)
def test_arguments_and_their_defaults(name):
    function, scope = mcbm, {}
    for part in name.split("."):
        function = getattr(function, part)
    exec(f"def released({SIGNATURES[name]}): pass", scope)
    released, today = (inspect.signature(f).parameters for f in (scope["released"], function))
    for place, old in enumerate(released.values()):
        assert (today[old.name].kind, today[old.name].default) == (old.kind, old.default)
        assert old.kind > old.POSITIONAL_OR_KEYWORD or list(today).index(old.name) == place
    assert all(new.default is not new.empty for key, new in today.items() if key not in released)


def test_the_exported_names(ok, tmp_path):
    assert {"McbmError", "Model", "Run", "estimate", "fit", "load", "sparse"} <= set(mcbm.__all__)
    assert re.match(r"\d+\.\d+", ok("--version"))
    with pytest.raises(mcbm.McbmError, match="not an mcbm run"):
        mcbm.load(tmp_path)


def test_fit_takes_settings_as_flags_as_keywords_and_from_a_file(ok, photos, quick, tmp_path):
    """Settings that need other data or models are checked by name only, against --help."""
    (tmp_path / "classes.txt").write_text("\n".join(tiny.CLASSES))
    settings = quick | {
        "test": str(photos / "test"),
        "classes": tmp_path / "classes.txt",
        "skip_unreadable": True,
        "seed": 1,
        "domain": "toys",
        "probe": True,
        "method": "mcbm",
        "namer": quick["annotator"],
        "judge": quick["annotator"],
        "lean": 0.25,
        "max_concepts": 5,
        "precision": "float32",
        "budget": 1,
        "preprocess": {"size": 32, "resize": 0, "interpolation": "bicubic"},
        "sae": quick["sae"] | {"focus": 0, "learning_rate": 0.01, "patience": 9, "tolerance": 0.02},
        "head": {"measure": "ncc", "tau": 0.9, "alpha": 0.95, "balance": True},
        "questions": {"samples": 9, "grid": 3, "references": 2, "test_share": 0.1},
        "llm": {"input_price": 1, "output_price": 1, "max_tokens": 9, "timeout": 9, "attempts": 1},
        "baseline": {"per_class": 2, "threshold": 0.2, "crop_share": 0},
    }
    data, out = photos / "train", tmp_path / "run"
    metrics = json.loads(ok("fit", data, "--json", out=out, **settings))
    assert not missing(METRICS, metrics)
    assert metrics == json.loads((out / "metrics.json").read_text())
    assert metrics["concepts"] <= 5 and metrics["photos"] == 32
    assert json.loads((out / "run.json").read_text())["made_by"] == "mcbm"
    assert (out / "report.html").exists() and (out / "model.safetensors").exists()
    (tmp_path / "c.toml").write_text("".join(toml(settings)))
    model = mcbm.fit(data, out=out, config=tmp_path / "c.toml")
    assert isinstance(model, mcbm.Model) and model.metrics == metrics
    assert mcbm.fit(data, out=out, **settings).metrics == metrics


def toml(settings, prefix=""):
    for name, value in settings.items():
        if isinstance(value, dict):
            yield from toml(value, f"{name}.")
        else:
            yield f"{prefix}{name} = {json.dumps(value, default=str)}\n"


@pytest.mark.parametrize("preset", ["paper-cub", "paper-isic", "paper-imagenet"])
def test_presets_set_the_autoencoder(preset, photos, quick, tmp_path):
    small = quick | {"sae": {"width": 8, "epochs": 3}, "controls": False}
    metrics = mcbm.fit(photos, out=tmp_path / "run", preset=preset, **small).metrics
    penalty = {"paper-cub": 2e-3, "paper-isic": 5e-4, "paper-imagenet": 1e-3}[preset]
    assert (metrics["sae"]["penalty"], metrics["sae"]["focus"]) == (penalty, 0)


def test_estimates_and_usage(ok, photos, quick, server, tmp_path):
    paid = quick | {"namer": "openai:scripted", "base_url": server.url, "out": tmp_path / "run"}
    paid |= {"llm": {"input_price": 2, "output_price": 8}, "max_concepts": 4, "controls": False}
    plan = mcbm.estimate(photos, **paid)
    assert not missing(PLAN, plan) and plan["calls"] == 4 and plan["usd"] > 0
    assert json.loads(ok("fit", photos, "--dry-run", "--json", **paid)) == plan
    assert "nothing was sent" in ok("fit", photos, "--dry-run", **paid) and not server.calls
    assert not missing(USAGE, mcbm.fit(photos, **paid).metrics["usage"])


def test_predict(ok, fitted, photo):
    concepts = mcbm.load(fitted).concepts
    assert ok("predict", fitted, photo).split("\t")[:2] == [str(photo), "alfa"]
    assert not missing(
        "image label probability", json.loads(ok("predict", fitted, photo, json=True))
    )
    row = json.loads(ok("predict", fitted, photo, "--json", "--concepts", ncc=10, device="cpu"))
    assert (row["image"], row["label"], list(row["concepts"])) == (str(photo), "alfa", concepts)
    for flags, names in (([], []), (["--concepts"], concepts)):
        header, cells = csv.reader(io.StringIO(ok("predict", fitted, photo, "--csv", *flags)))
        assert header[: 3 + len(names)] == ["image", "label", "probability", *names]
        assert cells[:2] == [str(photo), "alfa"] and 0.25 < float(cells[2]) <= 1


def test_explain(ok, fitted, photo, tmp_path):
    why = json.loads(ok("explain", fitted, photo, "--json", ncc=10, figure=tmp_path / "why.pdf"))
    assert not missing(EXPLANATION, why) and not missing(CONTRIBUTION, why["contributions"][0])
    assert (tmp_path / "why.pdf").read_bytes().startswith(b"%PDF")
    changes = [f"--set={name}={value}" for name, value in why["flip"]["changes"].items()]
    assert ok("explain", fitted, photo, *changes, ncc=10).startswith(why["flip"]["label"])


def test_the_model(fitted, photo, tmp_path):
    model = mcbm.load(fitted, device="cpu", precision="float32")
    assert isinstance(model, mcbm.Model) and isinstance(model, torch.nn.Module)
    assert model.classes == list(tiny.CLASSES) and not missing(METRICS, model.metrics)
    by_path, by_image, *others = model.predict([photo, Image.open(photo), photo.parent])
    assert (by_path.image, by_path.label, by_image.image) == (str(photo), "alfa", None)
    assert list(by_path.concepts) == model.concepts and len(others) == 8
    probability = float(model(model.preprocess(photo)[None]).softmax(1)[0, 0])
    assert by_path.probability == pytest.approx(probability, abs=1e-4)
    assert model.predict(photo, ncc=30)[0].label == "alfa"
    why = model.explain(photo)
    top = why.contributions[0]
    assert all(hasattr(top, name) for name in CONTRIBUTION.split())
    assert not missing(EXPLANATION, why.to_dict()) and why.flip.label != why.label == "alfa"
    assert why.logit == pytest.approx(
        why.bias + why.rest + sum(c.contribution for c in why.contributions)
    )
    assert model.explain(photo, set={top.concept: 0}).probability != why.probability
    why.save(tmp_path / "why.svg")
    assert "<svg" in (tmp_path / "why.svg").read_text()


def test_evaluate(ok, fitted, photos, tmp_path):
    stored = json.loads(ok("evaluate", fitted, "--json"))
    assert not missing(METRICS, stored) and mcbm.Run(fitted).evaluate() == stored
    rows = [f"{p.name},{p.parent.name}" for p in (photos / "test").rglob("*.png")]
    (tmp_path / "t.csv").write_text("\n".join(["a,b", *rows]))
    reading = {"images": photos, "columns": {"image": "a", "label": "b"}, "skip_unreadable": True}
    other = json.loads(ok("evaluate", fitted, tmp_path / "t.csv", "--json", **reading))
    assert not missing(MEASURED, other) and other["accuracy"] == stored["accuracy"]
    assert mcbm.Run(fitted, device="cpu").evaluate(tmp_path / "t.csv", **reading) == other


def test_the_concepts_commands(ok, run, photos, tmp_path):
    def names():
        return [concept["name"] for concept in json.loads(ok("concepts", "list", run, "--json"))]

    a, b, c, *rest = names()
    assert a in ok("concepts", "list", run)
    ok("concepts", "sheet", run, out=tmp_path / "sheet", samples=2)
    header = (tmp_path / "sheet" / "sheet.csv").read_text(encoding="utf-8-sig").splitlines()[0]
    assert header.startswith("concept,page,cell,present,image")
    ok("concepts", "rename", run, a, "first", device="cpu")
    ok("concepts", "merge", run, b, c, name="both")
    ok("concepts", "add", run, "mine", "--examples", photos / "train" / "alfa")
    ok("concepts", "drop", run, "first")
    assert set(names()) == {"both", "mine", *rest}
    ok("concepts", "undo", run)
    assert set(names()) == {"first", "both", "mine", *rest}


def test_run(run, tmp_path):
    opened = mcbm.Run(run)
    assert not missing(CONCEPT, opened.concepts()[0])
    a, b, c, *rest = (concept["name"] for concept in opened.concepts())
    assert opened.sheet(tmp_path / "sheet", samples=2) == tmp_path / "sheet" / "sheet.csv"
    changes = [
        opened.rename(a, "first"),
        opened.merge(b, c, name="both"),
        opened.add("something red"),
        opened.drop("first", erase=False),
        opened.undo(),
    ]
    assert not any(missing(inside("before after", METRICS), change) for change in changes)
    assert [c["after"]["concepts"] - c["before"]["concepts"] for c in changes] == [0, -1, 1, -1, 1]
    assert set(mcbm.load(run).concepts) == {"first", "both", "something red", *rest}
    (run / "report.html").unlink()
    assert "something red" in opened.report().read_text()
    opened.figure("sankey", tmp_path / "sankey.svg", names=["alfa"])
    assert "<svg" in (tmp_path / "sankey.svg").read_text()


def test_report(ok, run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (run / "report.html").unlink()
    assert "alfa" in Path(ok("report", run).strip()).read_text()
    for kind in FIGURES:
        ok("report", run, figure=kind)
    assert len({Image.open(f"{kind}.png").tobytes() for kind in FIGURES}) == len(FIGURES)
    ok("report", run, "--names", "alfa", "bravo", figure="confusion", out="two.png")
    assert Image.open("two.png").tobytes() != Image.open("confusion.png").tobytes()


def test_export(ok, fitted, photo, tmp_path, monkeypatch):
    onnxruntime = pytest.importorskip("onnxruntime")
    real, gaps = mcbm.Run.export_onnx, []  # Exporting is slow, so one call serves for both forms.
    monkeypatch.setattr(mcbm.Run, "export_onnx", lambda *a, **k: gaps.append(real(*a, **k)) or 0.0)
    ok("export", fitted, onnx=tmp_path / "model.onnx")
    assert 0 <= gaps[0] < 1e-3
    session, model = onnxruntime.InferenceSession(tmp_path / "model.onnx"), mcbm.load(fitted)
    assert [given.name for given in session.get_inputs()] == ["image"]
    assert [output.name for output in session.get_outputs()] == ["probabilities", "concepts"]
    about = session.get_modelmeta().custom_metadata_map
    keys = ("classes", "concepts", "weak_concepts", "preprocessing")
    classes, concepts, weak, steps = (json.loads(about[key]) for key in keys)
    assert (classes, concepts) == (model.classes, model.concepts) and set(weak) <= set(concepts)
    assert not missing("resize size scale mean std interpolation channels layout", steps)
    probabilities, values = session.run(None, {"image": model.preprocess(photo)[None].numpy()})
    (expected,) = model.predict(photo)
    assert probabilities.max() == pytest.approx(expected.probability, abs=1e-3)
    assert values[0].tolist() == pytest.approx(list(expected.concepts.values()), abs=1e-3)


def test_compare(ok, cli, photos, quick, tmp_path):
    known = ["mcbm", "lf", "dn", "vlg-ca", "vlg", "mcbm-random", "vlg-ca-random", "vlg-random"]
    # Fitting all eight is slow. Names are checked first, so this error shows that each is known.
    assert "--seeds of 1" in cli("compare", photos, "--methods", *known, seeds=0, out=tmp_path)[2]
    assert "Unknown method" in cli("compare", photos, methods="x", seeds=0, out=tmp_path)[2]
    methods = ["mcbm", "vlg-ca-random"]
    assert "M-CBM" in ok("compare", photos, "--methods", *methods, seeds=1, out=tmp_path, **quick)
    result = json.loads((tmp_path / "comparison.json").read_text())
    assert result["seeds"] == 1 and list(result["methods"]) == methods
    for name, figures in result["methods"].items():
        assert not missing(f"{MEASURED} by_nec.5 nec_avg std.accuracy", figures)
        assert mcbm.load(tmp_path / name / "seed-0").classes == list(tiny.CLASSES)
    files = {"comparison.md", "comparison.tex", "accuracy-by-ncc.png", "explanations-1.png"}
    assert files <= {path.name for path in tmp_path.iterdir()}


def test_audit(ok, photos, quick, tmp_path):
    rows = [
        f"{p.name},{p.parent.name == 'alfa':d},{p.parent.name == 'bravo':d}"
        for p in photos.rglob("*.png")
    ]
    (tmp_path / "truth.csv").write_text("\n".join(["image,red paint,green paint", *rows]))
    settings = {"annotator": quick["annotator"], "labels": tmp_path / "truth.csv", "device": "cpu"}
    settings |= {"max_questions": 300, "questions": {"references": 5}}
    result = json.loads(ok("audit", photos, "--json", **settings))
    conditions = inside("conditions", "single_with_references single_without_references")
    keys = f"""annotator concepts questions usage
        {inside(conditions, "accuracy auc questions unanswered")}
        {inside("poisoning", "fpr_poisoned fpr_normal cohens_h z p_value")}"""
    assert not missing(keys, result)
    assert result["conditions"]["single_without_references"]["auc"] > 0.9


def test_finetune(ok, photos, quick, tmp_path):
    settings = {"backbone": quick["backbone"], "epochs": 1, "patience": 1, "batch_size": 64}
    settings |= {"learning_rate": 1e-3, "flip_vertical": True, "seed": 1, "device": "cpu"}
    assert f"--backbone {tmp_path}" in ok("finetune", photos, out=tmp_path, **settings)
    figures = json.loads((tmp_path / "finetune-metrics.json").read_text())
    assert not missing("validation_balanced_accuracy best_epoch test_balanced_accuracy", figures)


def test_sparse():
    x = np.random.default_rng(0).normal(size=(200, 8)).astype("float32")
    y, sparse = x[:, :3].argmax(1), mcbm.sparse
    head = sparse.solve(x, y, 0.05, alpha=0.99)
    assert isinstance(head, sparse.Head) and (head.weight.shape, head.bias.shape) == ((8, 3), (3,))
    assert head.converged and head.residual <= 1e-3 * head.lam and not head.weight[3:].any()
    by_ncc, by_nec = sparse.fit_to_ncc(x, y, target=2), sparse.fit_to_nec(x, y, target=2)
    assert by_ncc.reached and 1.5 < sparse.ncc(x, by_ncc.weight, tau=0.95) <= 2
    assert by_nec.reached and 1.5 < sparse.nec(by_nec.weight) <= 2


def test_bfloat16_changes_only_the_last_digits(ok, fitted, photos, quick, tmp_path):
    def predict(run, **flags):
        rows = list(
            map(json.loads, ok("predict", run, photos / "test", "--json", **flags).split("\n")[:-1])
        )
        return [row["label"] for row in rows], [row["probability"] for row in rows]

    (labels, exact), (same, rough) = predict(fitted), predict(fitted, precision="bfloat16")
    assert np.mean(np.equal(labels, same)) > 0.9
    assert rough != exact and rough == pytest.approx(exact, abs=0.1)
    metrics = json.loads(ok("fit", photos, "--json", out=tmp_path, precision="bfloat16", **quick))
    assert metrics["accuracy"] > 0.9
    assert metrics["sae"]["l2"] != mcbm.load(fitted).metrics["sae"]["l2"]  # The features differ.


@pytest.mark.slow
def test_demo_finds_the_colours_that_the_tiny_models_know(ok, quick, tmp_path, monkeypatch):
    """The demo takes no settings, so the tiny models are patched in where they are resolved."""
    from mcbm import options  # The one internal name here, which builds every fit's settings.

    real = options.resolve
    monkeypatch.setattr(
        options, "resolve", lambda kind, given, *more: real(kind, {**quick, **given}, *more)
    )
    out = ok("demo", out=tmp_path / "demo", device="cpu")
    planted_as = dict(re.findall(r"(?m)^  (\w+) +(.+)$", out.partition("planted concepts:")[2]))
    named = {word: name for word, name in planted_as.items() if name != "not found"}
    assert len(planted_as) == 10 and f"Found {len(named)} of 10" in out
    assert len(named) >= 3 and set(named) <= set(tiny.CLASSES.values())
    assert all(word in name for word, name in named.items())
    assert out.endswith(f" workbench {tmp_path / 'demo'}\n")
    assert set(named.values()) <= set(mcbm.load(tmp_path / "demo").concepts)
