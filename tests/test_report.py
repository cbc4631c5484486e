"""The report in a real browser, the figures and the ONNX export."""

import json
import shutil

import matplotlib.text
import numpy as np
import onnxruntime
import pytest
from PIL import Image
from playwright.sync_api import sync_playwright

import mcbm
from mcbm.model import drawing

NASTY = "</script><b>$x$ & <img src=x onerror=alert(1)>"
VIEWS = ("overview", "concepts", "classes", "predictions", "discovery")


@pytest.fixture(scope="module")
def nasty(photos, quick, tmp_path_factory):
    folder = tmp_path_factory.mktemp("nasty")
    rows = ["image,label,split"]
    for path in sorted(photos.rglob("*.png")):
        shutil.copy(path, folder / f"<b>{path.name}")
        rows.append(
            f"<b>{path.name},{path.parent.name.replace('alfa', NASTY)},{path.parent.parent.name}"
        )
    (folder / "labels.csv").write_text("\n".join(rows))
    model = mcbm.fit(folder / "labels.csv", out=folder / "run", **quick, domain="<b>toys")
    mcbm.Run(folder / "run").rename(model.concepts[0], f"{NASTY} too")
    return folder


@pytest.fixture
def page(nasty):
    program = (
        shutil.which("chromium")
        or shutil.which("chromium-browser")
        or shutil.which("google-chrome")
    )
    if not program:
        pytest.skip("Chromium is not on PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program)
        page, trouble = browser.new_page(), []
        page.on("console", lambda message: trouble.append(message.text))
        page.on("pageerror", trouble.append)
        page.on(
            "request",
            lambda r: r.url.startswith("data:") or "report.html" in r.url or trouble.append(r.url),
        )
        page.goto((nasty / "run" / "report.html").as_uri())
        yield page
        browser.close()
    assert not trouble


def visit(page, view):
    page.get_by_role("link", name=view).press("Enter")
    page.wait_for_selector(f"nav a[href='#{view}'][aria-current]")


def test_every_view_fits_a_phone_and_shows_names_as_text(page):
    page.set_viewport_size({"width": 375, "height": 700})
    for view in VIEWS:
        visit(page, view)
        assert page.locator("main .card").count() and not page.locator("b, img[src=x]").count()
        assert page.evaluate("document.documentElement.scrollWidth") <= 375
        if view in ("concepts", "classes", "predictions"):
            assert NASTY in page.locator("main").text_content()


def test_concepts_can_be_searched_and_sorted(page):
    visit(page, "concepts")
    page.select_option("#concept-order", "Name")
    assert page.locator(".concept h2").first.inner_text().startswith(NASTY)
    everything = page.locator(".concept").count()
    page.fill("#concept-search", "onerror=alert(1)> too")
    assert page.locator(".concept").count() == 1 < everything


def test_classes_can_be_added_to_the_sankey(page):
    visit(page, "classes")
    ribbons = page.locator(".ribbon").count()
    for name in ("charlie", "delta", "bravo"):
        page.select_option("#class-picker", label=name)
        page.get_by_role("button", name="Add").click()
    assert page.locator(".ribbon").count() > ribbons > 0


def test_an_intervention_in_the_page_equals_explain(page, nasty, cli):
    visit(page, "predictions")
    card = page.locator(".prediction").first
    row, photo = card.locator(".row").first, nasty / card.get_attribute("data-image").split("/")[-1]
    actions = {
        "0": lambda: row.get_by_role("checkbox").uncheck(),
        "-2.5": lambda: row.get_by_role("spinbutton").fill("-2.5"),
        "present": lambda: row.get_by_role("button", name=": present").click(),
    }
    for value, act in actions.items():
        act()
        change = f"{row.get_attribute('data-concept')}={value}"
        expected = json.loads(cli("explain", nasty / "run", photo, "--json", "--set", change)[1])
        assert card.get_attribute("data-label") == expected["label"]
        for name in ("logit", "probability"):
            assert float(card.get_attribute(f"data-{name}")) == pytest.approx(
                expected[name], abs=1e-3
            )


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
