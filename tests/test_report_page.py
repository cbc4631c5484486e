"""report.html in Chromium."""

import json
import re
from collections import Counter
from dataclasses import replace

import pytest
from PIL import Image
from playwright.sync_api import expect

import mcbm
from mcbm.backbones.preprocess import Preprocess
from mcbm.data.photos import Photos
from mcbm.model.concept import Evidence
from mcbm.report.maps import as_text
from mcbm.report.page import render_page
from mcbm.store.run import Folder
from mcbm.workflows.saved import read_saved
from tests.support.browser import PHONE, assert_fits, settle, tour, visit
from tests.support.tiny import NASTY


def open_report(page, run):
    page.goto((run / "report.html").as_uri())
    settle(page, "overview")


def content_of(run):
    return mcbm.Run(run)._content(read_saved(Folder(run)))


def open_content(page, content, folder, view=None):
    (folder / "report.html").write_text(render_page(content, view or Preprocess(), folder))
    open_report(page, folder)


def open_first_photo(page):
    visit(page, "photos")
    page.locator(".tile > a").first.click()
    settle(page, "photo")
    return page.locator("h1").inner_text().split("/")[-1]


def test_every_view_fits_a_phone_and_shows_names_as_text(page, nasty):
    page.set_viewport_size(PHONE)
    open_report(page, nasty / "run")
    for view in tour(page, f"{NASTY} too", NASTY):
        assert_fits(page)
        assert not page.locator("b, img[src=x]").count()
        if view in ("overview", "concepts", "concept", "classes", "class", "photos"):
            assert NASTY in page.locator("main").text_content()
    assert str(nasty) not in (nasty / "run" / "report.html").read_text()


def test_the_first_screen_names_the_data_and_answers_three_questions(page, grounded, pair_photos):
    open_report(page, grounded)
    metrics = mcbm.Run(grounded).evaluate()
    assert page.locator("h1").inner_text() == pair_photos.name
    accuracy, names, first = page.locator(".answer").all()
    assert f"{metrics['accuracy']:.1%}" in accuracy.inner_text()
    shares = Counter()
    for concept in mcbm.Run(grounded).concepts():
        kind = "patterns with a place" if concept["located"] else "whole-photo patterns"
        shares[kind if concept["kind"] == "pattern" else "unchecked words"] += concept["support"]
    for kind in (
        "checked words",
        "unchecked words",
        "patterns with a place",
        "whole-photo patterns",
    ):
        assert f"{shares[kind]:.0%} {kind}" in names.inner_text()
    bar, words = (
        names.locator(part).bounding_box()["width"] for part in (".shares", ".shares .weak")
    )
    assert words / bar == pytest.approx(shares["unchecked words"], abs=0.03)
    assert "Not yet" in names.inner_text() and "Next: Check the names" in names.inner_text()
    assert first.bounding_box()["y"] + first.bounding_box()["height"] < 800
    visit(page, "concepts", show="pattern", use="used")
    expect(page.locator(".pager")).to_contain_text(f"{metrics['patterns_used']} concept")


def test_a_cited_pattern_stands_beside_like_patches_and_its_classes(page, grounded, pair_photos):
    photo = min(pair_photos.glob("test/bravo/*"))
    why = mcbm.load(grounded).explain(photo)
    pattern = next(c for c in why.contributions if c.kind == "pattern")
    open_report(page, grounded)
    visit(page, "photos", q=f"bravo/{photo.name}")
    page.locator(".tile > a").first.click()
    expect(page.locator(".in-words")).to_contain_text(f"{why.named_share:.0%}")
    shown = page.locator(f".reason[data-concept='{pattern.concept}'] .patches")
    expect(shown.locator("img")).to_have_count(4)
    expect(shown).to_contain_text(f"Mostly seen in {pattern.seen_in[0]}")


def test_keys_alone_lead_from_a_class_to_a_concept_to_a_photo_and_back(page, grounded):
    open_report(page, grounded)
    steps = {
        "classes": "header a[href='#classes']",
        "class": "td a",
        "concept": ".sankey a:has-text('pattern')",
    }
    places = []
    for view, link in steps.items():
        page.locator(link).first.press("Enter")
        settle(page, view)
        places.append((view, page.locator("h1").inner_text()))
        assert page.evaluate("document.activeElement.tagName") == "MAIN"
    tiles = page.locator(".tile > a")
    tiles.first.press("ArrowRight")
    second = tiles.nth(1).get_attribute("title")
    page.keyboard.press("Enter")
    page.reload()
    expect(page.locator("h1")).to_have_text(second)
    expect(page.locator(".stage canvas")).to_be_visible()
    assert page.locator(".stage img").bounding_box()["width"] > 400
    for view, title in reversed(places):
        page.go_back()
        settle(page, view)
        assert page.locator("h1").inner_text() == title


def test_search_puts_the_exact_name_first_and_survives_a_reload(page, grounded_run):
    run = mcbm.Run(grounded_run)
    by_use = sorted(run.concepts(), key=lambda c: sum(map(abs, c["classes"].values())))
    name = by_use[0]["name"]
    run.rename(by_use[-1]["name"], f"{name}, too")
    open_report(page, grounded_run)
    visit(page, "concepts")
    page.get_by_label("Find a concept").fill(name.upper())
    page.reload()
    expect(page.locator(".concept h2 a").first).to_have_text(name)
    assert page.locator(".concept").count() > 1


def test_classes_are_compared_by_typing_their_names(page, grounded):
    open_report(page, grounded)
    visit(page, "class", name="alfa")
    ribbons, chooser = page.locator(".ribbon").count(), page.get_by_label("Compare with")
    chooser.fill("zulu"), chooser.press("Enter")
    expect(page.get_by_role("alert")).to_have_text("No name matches.")
    chooser.fill("brav"), chooser.press("Enter")
    expect(page.locator(".sankey .ends").last).to_have_text("alfabravo")
    assert page.locator(".ribbon").count() > ribbons > 0 and not chooser.input_value()
    page.get_by_label("Stop comparing with bravo").click()
    expect(page.locator(".ribbon")).to_have_count(ribbons)


def test_the_name_score_is_the_difference_shown_and_every_loser_is_marked(page, fitted, tmp_path):
    content = content_of(fitted)
    evidence = {
        "beats a word": (Evidence(0.81, 0.62, False, True), "+0.19", False),
        "beats a word but not the floor": (Evidence(0.53, 0.51, False, True), "−0.02", True),
        "loses across classes": (Evidence(0.85, 0.99, False), "−0.14", True),
    }
    concepts = list(content.parts.concepts)
    for k, (name, (value, _, _)) in enumerate(evidence.items()):
        concepts[k] = replace(concepts[k], name=name, evidence=value)
    open_content(page, replace(content, parts=replace(content.parts, concepts=concepts)), tmp_path)
    for name, (_, score, marked) in evidence.items():
        visit(page, "concept", name=name)
        text = page.get_by_text("Name score").inner_text()
        value, baseline = map(float, re.findall(r"\d\.\d+", text)[1:])
        assert score in text and f"{value - baseline:+.2f}".replace("-", "−") == score
        assert page.locator("h1 .badge.weak").count() == marked


def test_a_change_equals_explain_is_marked_and_outlasts_the_visit(page, nasty, cli):
    open_report(page, nasty / "run")
    photo = nasty / open_first_photo(page)
    row, verdict = page.locator(".reason").first, page.locator(".verdict")
    actions = {
        "present": lambda: row.get_by_role("button", name="Present").click(),
        "absent": lambda: row.get_by_role("button", name="Absent").click(),
        "0": lambda: row.get_by_role("button", name="Ignore").click(),
        "-2.5": lambda: (row.get_by_role("spinbutton").fill(text) for text in ("-2.5", "")),
    }
    for value, act in actions.items():
        list(act() or ())
        change = f"{row.get_attribute('data-concept')}={value}"
        expected = json.loads(cli("explain", nasty / "run", photo, "--json", "--set", change)[1])
        assert verdict.get_attribute("data-label") == expected["label"]
        for name in ("logit", "probability"):
            shown = float(verdict.get_attribute(f"data-{name}"))
            assert shown == pytest.approx(expected[name], abs=1e-3)
    assert_fits(page)
    open_first_photo(page)
    expect(page.locator(".reason.changed")).to_contain_text("changed from")
    page.reload()
    expect(page.locator(".reason.changed input")).to_have_value("-2.50")
    page.get_by_role("button", name="Reset").click()
    expect(page.locator(".reason.changed")).to_have_count(0)


def test_setting_a_strong_concept_to_present_does_not_lower_it(page, fitted):
    open_report(page, fitted)
    parts = read_saved(Folder(fitted)).parts
    visit(page, "concept", name=parts.concepts[0].name)
    page.locator(".tile > a").first.click()
    row = page.locator(f".reason[data-concept='{parts.concepts[0].name}']")
    before = row.get_by_role("spinbutton").input_value()
    assert float(before) > parts.layer.present[0] + 0.01
    row.get_by_role("button", name="Present").click()
    expect(row.get_by_role("button", name="Present")).to_have_attribute("aria-pressed", "true")
    assert row.get_by_role("spinbutton").input_value() == before


def test_a_mistake_shows_the_true_classes_score_and_reasons(page, nasty):
    open_report(page, nasty / "run")
    photo, model = nasty / open_first_photo(page), mcbm.load(nasty / "run")
    expect(page.locator(".contrast h2")).to_have_text("Why delta and not bravo, its true class")
    rows = [row.locator("td").all_inner_texts() for row in page.locator(".contrast tbody tr").all()]
    *terms, score, chance = (float(row[2].replace("−", "-").strip("%")) for row in rows)
    expected = model(model.preprocess(photo)[None]).softmax(1)[0, model.classes.index("bravo")]
    assert chance == pytest.approx(100 * float(expected), abs=0.06)
    assert len(terms) > 2 and sum(terms) == pytest.approx(score, abs=0.05)


def test_a_test_photos_maps_are_those_of_explain(grounded, pair_photos):
    text = (grounded / "report.html").read_text()
    data = json.loads(re.search(r'id="data">(.*?)</script>', text)[1])
    model, compared = mcbm.load(grounded), set()
    for photo in data["photos"][:12]:
        why = model.explain(pair_photos / "test" / photo["name"])
        for reason, heat in list(zip(why.contributions, why.maps, strict=True))[:5]:
            shown = photo["maps"].get(str(model.concepts.index(reason.concept)))
            assert (shown is None) == (heat is None) == (reason.value < 0)
            if shown:
                pairs = zip(*(x.replace("/", "") for x in (shown, as_text(heat))), strict=True)
                assert max(abs(int(a, 16) - int(b, 16)) for a, b in pairs) <= 1
            compared.add(reason.value > 0)
    assert compared == {True, False}


@pytest.mark.parametrize("view", [Preprocess(), Preprocess(resize=0)])
def test_the_outline_is_the_models_crop(view, page, fitted, tmp_path):
    content, wide = content_of(fitted), tmp_path / "wide.png"
    Image.new("RGB", (300, 200)).save(wide)
    photos = Photos.of([wide]).take([0] * len(content.dataset.photos))
    content = replace(content, dataset=replace(content.dataset, photos=photos), features=None)
    open_content(page, content, tmp_path, view)
    open_first_photo(page)
    crop, whole = (page.locator(f".stage {part}").bounding_box() for part in (".crop", "img"))
    sizes = crop["width"] / whole["width"], crop["height"] / whole["height"]
    left, top, right, bottom = view.box((300, 200))
    assert sizes == pytest.approx((right - left, bottom - top), abs=0.005)


def test_findings_lead_with_what_is_pressing_and_link_to_their_photos(page, fitted, tmp_path):
    content = content_of(fitted)
    paths, name = content.dataset.photos.paths, content.parts.concepts[0].name
    figures = {"count": 12, "accuracy": 0.5, "interval": [0.25, 0.75], "rest_accuracy": 0.95}
    twins = {"labels": ["alfa", "delta"], "splits": ["train", "test"], "similarity": 0.99}
    findings = {
        "shortcuts": [],
        "slices": [
            {"description": NASTY, "concepts": [name], "p_value": 0.01, "photos": paths[-8:]}
            | figures
        ],
        "doubtful_labels": [],
        "duplicates": [{"images": [paths[0], paths[-1]], **twins}],
        "warnings": ["The site predicts the class."],
        "outdated": False,
    }
    page.set_viewport_size(PHONE)
    open_content(page, replace(content, findings=findings), tmp_path)
    expect(page.locator(".answer li").first).to_have_text(f"Photos with {NASTY} score only 50%.")
    visit(page, "findings")
    expect(page.locator(".slice .tile")).to_have_count(6)
    assert_fits(page)
    assert "The site predicts" in page.locator(".warning").inner_text()
    assert page.locator(".slice .figures a").inner_text() == name
    page.get_by_role("link", name="Near duplicates").click()
    expect(page.locator(".pair figcaption")).to_have_text(["alfaTraining photo", "deltaTest photo"])
    assert_fits(page)
    page.locator(".tile > a").first.click()
    expect(page.locator(".verdict")).to_have_attribute("data-label", "alfa")
