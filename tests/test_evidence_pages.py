"""The evidence that the report and the workbench show, in Chromium."""

import io
import json
import re
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

import mcbm
from mcbm.data.pictures import with_map
from mcbm.editing.taught import lesson_state
from mcbm.report import page as report_page
from tests.support.browser import PHONE, assert_fits, serving, until, visit
from tests.test_report_page import content_of, open_content, open_first_photo, open_report
from tests.test_workbench_page import done, enter, type_into


def yellow(picture):
    red, green, blue = np.asarray(picture.convert("RGB"), int).transpose(2, 0, 1)
    return (red > 200) & (green > 160) & (blue < 80)


def test_a_map_is_outlined_on_a_black_photo_and_can_be_switched_off(page, grounded):
    open_report(page, grounded)
    open_first_photo(page)
    page.locator(".thumb").first.click()
    page.locator(".stage img").evaluate("(own) => { own.style.filter = 'brightness(0)' }")

    def outline():
        return yellow(Image.open(io.BytesIO(page.locator(".stage .frame").screenshot()))).sum()

    assert outline() > 100
    page.get_by_label("Outlines").uncheck()
    assert outline() == 0
    page.reload()
    expect(page.get_by_label("Outlines")).not_to_be_checked()
    expect(page.get_by_role("link", name="Next photo")).to_be_visible()


def test_a_figure_outlines_the_place_and_its_labels_keep_apart(grounded, pair_photos):
    heat = np.zeros((8, 8))
    heat[2:4, 4:6] = 1
    rows, columns = yellow(with_map(Image.new("RGB", (160, 160)), (0, 0, 1, 1), heat)).nonzero()
    assert [rows.min(), rows.max(), columns.min(), columns.max()] == pytest.approx(
        [38, 82, 78, 122], abs=4
    )
    why = mcbm.load(grounded).explain(next(pair_photos.rglob("*.png")))
    long = replace(why.contributions[0], concept="a name that is so long that it needs " * 2)
    figure = replace(why, contributions=[long] * 12, maps=why.maps[:1] * 12)._figure()
    figure.draw_without_rendering()
    boxes = [label.get_window_extent() for label in figure.get_axes()[1].get_yticklabels()]
    assert len(boxes) == 13 and not any(a.overlaps(b) for a, b in pairwise(boxes))


def test_a_large_report_outlines_the_listed_concepts_that_are_present(
    page, grounded, tmp_path, monkeypatch
):
    monkeypatch.setattr(report_page, "_ALL_MAPS_BELOW", 0)
    open_content(page, content_of(grounded), tmp_path)
    data = json.loads(
        re.search(r'id="data">(.*?)</script>', (tmp_path / "report.html").read_text())[1]
    )
    for split in ("train", "test"):
        for photo in [shown for shown in data["photos"] if shown["split"] == split][:3]:
            visit(page, "photo", id=photo["id"])
            expect(page.locator("h1")).to_have_text(photo["name"])
            present, absent = (
                page.locator(".reason", has_text=f"{x} (") for x in ("present", "absent")
            )
            expect(page.locator(".thumb .outline")).to_have_count(present.count())
            expect(absent.get_by_text("Not found")).to_have_count(absent.count())
            listed = page.locator(".contrast tbody tr", has_text="present (").count()
            expect(page.get_by_text("Show where")).to_have_count(listed)
    changed = page.locator(".reason.changed")
    present.first.get_by_role("button", name="Absent").click()
    expect(changed.get_by_text("Not found")).to_be_visible()
    expect(changed.locator(".outline")).to_have_count(0)


def test_a_new_photo_has_every_map_also_after_a_reload(page, grounded, pair_photos):
    model, (first, *rest) = mcbm.load(grounded), sorted(pair_photos.glob("test/*/*"))
    second, other = next(
        (path, name)
        for path, found in zip(rest, model.predict(rest), strict=True)
        for name, value in found.concepts.items()
        if value > 0 and name not in {c.concept for c in model.explain(path).contributions}
    )
    with serving(grounded) as client:
        enter(page, client)
        visit(page, "new")
        for photo in (first, second):
            page.reload()
            page.locator("input[type=file]").set_input_files(photo)
            expect(page.locator("h1")).to_have_text(photo.name)
        type_into(page, "Another concept", other)
        expect(page.locator(".stage .outline")).to_be_visible()


def test_a_missed_concept_of_the_true_class_is_offered_as_the_cure(page, nasty):
    open_report(page, nasty / "run")
    photo = nasty / open_first_photo(page)  # a yellow shape that is labelled as the green class
    offers = page.locator(".contrast .missed")
    expect(offers.first).to_contain_text("Missed? It would speak for bravo")
    name = offers.first.get_by_role("button").get_attribute("aria-label").partition(": ")[2]
    promised = "decide for it" in offers.first.inner_text()
    (
        button := page.get_by_label(f"Set to present: {name}", exact=True)
    ).scroll_into_view_if_needed()
    place = button.bounding_box()
    button.click()
    expected = mcbm.load(nasty / "run").explain(photo, set={name: "present"}).label
    expect(page.locator(".reason.changed")).to_have_attribute("data-concept", name)
    expect(page.locator(".verdict")).to_have_attribute("data-label", expected)
    assert promised == (expected == "bravo")
    until(lambda: button.bounding_box() == pytest.approx(place, abs=1))
    visit(page, "photos", show="correct")
    page.locator(".tile > a").first.click()
    expect(page.locator(".contrast")).not_to_contain_text("Missed")


def test_a_class_has_its_concepts_with_weights_and_its_own_photos(page, grounded):
    weights = {c["name"]: c["classes"].get("bravo", 0) for c in mcbm.Run(grounded).concepts()}
    name = max(weights, key=weights.get)
    open_report(page, grounded)
    assert not re.search("NCC|NEC", page.locator("main").inner_text())
    visit(page, "class", name="bravo")
    first = page.locator(".trait").first
    expect(first).to_contain_text(f"{weights[name]:+.2f}")
    expect(first.locator(".outline")).to_have_count(3)
    titles = first.locator(".tile > a").evaluate_all("(all) => all.map((own) => own.title)")
    assert name in first.inner_text() and all(title.startswith("bravo/") for title in titles)


def test_regions_come_by_use_and_are_skipped_joined_and_cleared(page, grounded_run):
    run = mcbm.Run(grounded_run)
    use = {region["id"]: 0 for region in run.regions()}
    for concept in filter(lambda entry: entry["region"], run.concepts()):
        use[concept["region"]] += sum(map(abs, concept["classes"].values()))
    first, second, third, *_ = sorted(use, key=use.get, reverse=True)
    with serving(grounded_run) as client:
        enter(page, client)
        visit(page, "regions")
        expect(page.locator(".region")).to_have_count(
            sum(bool(r["concepts"]) for r in run.regions())
        )
        visit(page, "regions", show="all")
        page.locator(".region input").first.focus()
        page.keyboard.type("side\n\nside\n")
        both = " and ".join(map(str, sorted([first, third])))
        titles = [f"side (regions {both})", f"Region {second}", f"side (regions {both})"]
        expect(page.locator(".region h2").nth(2)).to_have_text(titles[2])
        assert page.locator(".region h2").all_inner_texts()[:3] == titles
        page.reload()
        expect(page.locator(".region h2", has_text="side")).to_have_count(1)
        taught = run._editor()
        assert sorted(
            lesson_state(taught.concepts, taught.teachable("red side"))[1].held
        ) == sorted([first - 1, third - 1])
        page.get_by_label("Clear the name of").click()
        done(page, "Clear the name of region")
    assert [region["name"] for region in run.regions()].count("side") == 0
    assert not any("side" in c["name"] for c in run.concepts())


def test_the_report_flags_unfamiliar_photos(page, own_photos, quick, tmp_path):
    Image.new("RGB", (48, 48), "black").save(own_photos / "test/alfa/night.png")
    mcbm.fit(own_photos, out=tmp_path / "run", **quick)
    open_report(page, tmp_path / "run")
    visit(page, "photos", q="night")
    expect(page.locator(".tile .badge")).to_have_text("unfamiliar")
    page.set_viewport_size({"width": 1366, "height": 650})
    page.locator(".tile > a").click()
    expect(page.locator(".verdict h2")).to_contain_text("unlike the training photos")
    expect(page.locator(".verdict h2")).to_be_in_viewport(ratio=0.99)


def test_next_photo_goes_past_the_page_and_back_keeps_the_focus(page, grounded):
    open_report(page, grounded)
    visit(page, "photos", page=2)
    following = page.locator(".tile > a").nth(1).get_attribute("title")
    visit(page, "photos")
    last = page.locator(".tile > a").nth(23)
    title = last.get_attribute("title")
    last.press("Enter")
    page.get_by_role("link", name="Next photo").press("Enter")
    expect(page.locator("h1")).not_to_have_text(title)
    expect(page.get_by_role("link", name="Next photo")).to_be_focused()
    page.keyboard.press("Enter")
    expect(page.locator("h1")).to_have_text(following)
    page.evaluate("history.go(-3)")
    expect(page.get_by_title(title, exact=True)).to_be_focused()
    page.get_by_role("link", name="Next", exact=True).press("Enter")
    expect(page.locator(".pager")).to_contain_text("page 2")
    expect(page.get_by_role("link", name="Next", exact=True)).to_be_focused()


def test_search_keeps_the_chosen_order_with_2_before_10(page, fitted, tmp_path):
    content, names = content_of(fitted), ["spot 10", "spot", "a spot 2", "spot 2"]
    concepts = list(content.parts.concepts)
    concepts[:4] = [
        replace(concept, name=name) for concept, name in zip(concepts, names, strict=False)
    ]
    concepts[-1] = replace(concepts[-1], name="like an alfa")
    open_content(page, replace(content, parts=replace(content.parts, concepts=concepts)), tmp_path)
    visit(page, "concepts", q="alfa")
    expect(page.locator(".concept h2 a").first).to_have_text("like an alfa")
    visit(page, "concepts", sort="name", q="spots")
    expect(page.locator(".concept h2 a")).to_have_text(["a spot 2", "spot", "spot 2", "spot 10"])


def test_on_a_phone_the_photo_and_the_verdict_stay_in_sight(page, grounded):
    page.set_viewport_size(PHONE)
    open_report(page, grounded)
    open_first_photo(page)
    page.get_by_role("spinbutton").first.fill("")
    page.keyboard.type("1,5")
    page.get_by_text("Show where").last.click()
    expect(page.get_by_role("spinbutton").first).to_have_value("1.50")
    for part in (".stage .outline", ".verdict h2"):
        expect(page.locator(part)).to_be_in_viewport(ratio=0.99)
    assert page.locator(".stage .picture").bounding_box()["width"] > 0.9 * PHONE["width"]
    page.locator(".contrast tr").last.scroll_into_view_if_needed()
    expect(page.locator(".verdict h2")).to_be_in_viewport(ratio=0.99)
    for view in ("classes", "overview"):
        assert_fits(page)
        visit(page, view)
        assert not page.evaluate(BROKEN_WORDS)


BROKEN_WORDS = """() => {
  const [texts, range, broken] = [document.createTreeWalker(document.body, 4), new Range(), []];
  while (texts.nextNode()) {
    for (const word of texts.currentNode.data.matchAll(/[\\w.%]+/g)) {
      range.setStart(texts.currentNode, word.index);
      range.setEnd(texts.currentNode, word.index + word[0].length);
      if (range.getClientRects().length > 1) broken.push(word[0]);
    }
  }
  return broken;
}"""
