"""The figures and the ONNX export."""

import json

import matplotlib.text
import numpy as np
import onnxruntime
import pytest
from PIL import Image

import mcbm
from mcbm.model import drawing


@pytest.mark.parametrize(
    ("kind", "words"),
    [
        ("accuracy", ["Concept model", "Black box", "Test accuracy (%)"]),
        ("density", ["Kept", "Pruned", "Latents"]),
        ("pruning", ["Recovered loss", "Chosen"]),
        ("sankey", ["green pa", "bravo"]),
        ("confusion", ["Predicted", "charlie", "8"]),
        ("concepts", ["its latents", "blue pa"]),
    ],
)
def test_a_figure_shows_its_own_subject(kind, words, nasty, cli, tmp_path, monkeypatch):
    saved = []
    monkeypatch.setattr(drawing, "save", lambda figure, _: saved.append(figure))
    names = {"sankey": ["--names", "bravo"]}.get(kind, [])
    assert cli("report", nasty / "run", *names, figure=kind, out=tmp_path / "f.png")[0] == 0
    drawing.render(saved[0], "png")
    texts = [text.get_text() for text in saved[0].findobj(matplotlib.text.Text)]
    assert all(any(word in text for text in texts) for word in words), texts


@pytest.mark.parametrize(
    ("name", "start"), [("e.svg", b"<?xml"), ("e.pdf", b"%PDF"), ("e.PNG", b"\x89PNG")]
)
def test_an_explanations_figure(name, start, nasty, cli, tmp_path):
    assert (
        cli("explain", nasty / "run", nasty / "<b>alfa-test0.png", figure=tmp_path / name)[0] == 0
    )
    assert (tmp_path / name).read_bytes().startswith(start)


@pytest.mark.parametrize("method", ["mcbm", "dn"])
def test_onnx_predicts_as_mcbm_does_from_its_metadata_alone(method, photos, quick, cli, tmp_path):
    expected = mcbm.fit(photos, out=tmp_path / "run", method=method, **quick).predict(
        photos / "test"
    )[::6]
    assert cli("export", tmp_path / "run", onnx=tmp_path / "m.onnx")[0] == 0
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    about = {k: json.loads(v) for k, v in session.get_modelmeta().custom_metadata_map.items()}
    steps = about["preprocessing"]
    method = Image.Resampling[steps["interpolation"].upper()]
    pixels = (
        np.stack([Image.open(p.image).resize(steps["size"], method) for p in expected])
        * steps["scale"]
    )
    pixels = ((pixels - steps["mean"]) / steps["std"]).transpose(0, 3, 1, 2).astype(np.float32)
    probabilities, concepts = session.run(["probabilities", "concepts"], {"image": pixels})
    assert [about["classes"][c] for c in probabilities.argmax(1)] == [p.label for p in expected]
    np.testing.assert_allclose(probabilities.max(1), [p.probability for p in expected], atol=1e-3)
    np.testing.assert_allclose(
        concepts, [[p.concepts[n] for n in about["concepts"]] for p in expected], atol=1e-3
    )
