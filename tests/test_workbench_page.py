"""The workbench in Chromium, against a real server."""

import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect

import mcbm
from benchmarks.enlarged import enlarged_run
from mcbm.store.run import Folder
from mcbm.workflows import saved as stored
from tests.support import varied
from tests.support.browser import PHONE, assert_fits, serving, settle, tour, until, visit
from tests.support.tiny import NASTY
from tests.test_workbench import taught

FORMAT_1 = Path(__file__).parent / "fixtures" / "format-1-paid"


def enter(page, client, view="overview"):
    page.goto(client.address)
    page.wait_for_url(lambda url: "#" in url)
    visit(page, view)


def done(page, words):
    expect(page.locator(".activity")).to_contain_text(f"Done: {words}")


def type_into(page, label, text):
    field = page.get_by_label(label, exact=True)
    field.fill(text)
    field.press("Enter")


def answer_by_keys(page):
    expect(page.locator(".question:not([data-answer])")).to_have_count(15)
    for name in page.locator(".question img").evaluate_all("(all) => all.map((own) => own.alt)"):
        page.keyboard.press("y" if "red" in varied.colours_of(name) else "n")


def stored_answers(run):
    return len(taught(run))


def test_every_view_of_an_edited_run_fits_a_phone_and_keeps_text_as_text(page, nasty):
    page.set_viewport_size(PHONE)
    with serving(nasty / "run") as client:
        enter(page, client)
        assert "token" not in page.url

        def own_views():
            for view, params in (("teach", {}), ("history", {}), ("new", {}), ("share", {})):
                yield visit(page, view, **params)
            visit(page, "teach", name=f"{NASTY} too")
            yield expect(page.locator(".question")).to_have_count(15)

        for views in (tour(page, f"{NASTY} too", NASTY), own_views()):
            for _ in views:
                assert_fits(page)
                assert not page.locator("b, img[src=x]").count()
        assert NASTY in page.locator("h1").inner_text()


@pytest.mark.slow
def test_a_concept_is_taught_by_keys_through_a_reload_a_second_tab_and_a_restart(
    page, grounded_run
):
    with serving(grounded_run) as client:
        enter(page, client)
        visit(page, "teach")
        type_into(page, "The concept's name", "ruddy")
        answer_by_keys(page)
        page.reload()
        expect(page.locator(".question[data-answer]")).to_have_count(15)
        expect(page.locator(".quality canvas")).to_have_count(6)
        page.locator(".question").first.focus()
        for key in ("ArrowRight", "Space", "c", "Escape"):
            page.keyboard.press(key)
        expect(page.locator(".question").nth(1)).to_have_attribute("data-answer", "Cannot tell")
        expect(page.locator(".question").nth(2)).to_be_focused()
        page.keyboard.press("Enter")
        expect(page.locator(".question:not([data-answer])")).to_have_count(15)

        with page.context.new_page() as other:
            other.goto(page.url)
            other.locator(".question").last.get_by_role("button", name="Yes").click()
            expect(page.locator(".question").last).to_have_attribute("data-answer", "Yes")
    page.keyboard.press("r")
    expect(page.locator(".activity")).to_contain_text("keeps your last 14 answers")
    assert stored_answers(grounded_run) == 16

    with serving(grounded_run, client.base_url.port) as client:
        enter(page, client)
        visit(page, "teach", name="ruddy")
        expect(page.locator(".quality strong").first).to_have_text("30")
        client.order("learn")
        visit(page, "history")
        expect(page.locator("main")).not_to_contain_text("not yet in the model")
    answers = stored.read_saved(Folder(grounded_run)).answers["ruddy"]
    assert len(answers) == 30 and list(answers.values()).count(None) == 1


@pytest.mark.slow
def test_edits_show_their_effect_and_are_undone_from_the_history(page, run):
    opened = mcbm.Run(run)
    first, second, third, *_ = (concept["name"] for concept in opened.concepts())
    with serving(run) as client:
        enter(page, client)
        visit(page, "concept", name=first)
        steps = (
            ("Rename", "New name", NASTY, "Rename"),
            ("Merge", "Merge with", second, "Merge"),
            ("Set a rule", "For the class", "bravo", "Rule"),
        )
        for button, label, text, title in steps:
            page.get_by_role("button", name=button, exact=True).click()
            type_into(page, label, text)
            done(page, title)
            expect(page.locator("h1")).to_contain_text(NASTY)
        expect(page.locator("main")).to_contain_text("it may only count for bravo")

        visit(page, "concept", name=third)
        page.get_by_role("button", name="Drop").click()
        done(page, "Drop")
        settle(page, "concepts")
        assert f"{opened.evaluate()['accuracy']:.1%}" in page.locator(".activity").inner_text()
        visit(page, "history")
        expect(page.locator("tbody tr", has_text="points")).to_have_count(4)
        page.get_by_role("button", name="Undo the last edit").click()
        expect(page.locator("tbody tr")).to_have_count(3)
    concepts = {concept["name"]: concept for concept in opened.concepts()}
    assert third in concepts and second not in concepts
    assert concepts[NASTY]["rules"] == {"bravo": "for"}


def test_regions_are_named_one_after_the_other_by_keys(page, grounded_run):
    with serving(grounded_run) as client:
        enter(page, client)
        visit(page, "regions", show="all")
        page.locator(".region input").first.focus()
        for name in ("left side", "right side"):
            page.keyboard.type(f"{name}\n")
        expect(page.locator(".region h2", has_text="side")).to_have_count(2)
    names = {region["name"] for region in mcbm.Run(grounded_run).regions()}
    assert {"left side", "right side"} <= names


def test_a_patterns_page_leads_to_its_review(page, grounded):
    *_, pattern = (c for c in mcbm.Run(grounded).concepts() if c["kind"] == "pattern")
    with serving(grounded) as client:
        enter(page, client)
        visit(page, "concept", name=pattern["name"])
        expect(page.locator(".patches img")).to_have_count(4)
        page.get_by_role("link", name="Name it").click()
        expect(page.locator(".reviewed h2")).to_have_text(f"What does “{pattern['name']}” show?")


def test_a_dropped_photo_is_explained_with_maps(page, grounded, pair_photos):
    photo = next((pair_photos / "test" / "bravo").iterdir())
    drop = """([name, bytes]) => {
      const dataTransfer = new DataTransfer();
      dataTransfer.items.add(new File([new Uint8Array(bytes)], name));
      dispatchEvent(new DragEvent("drop", { dataTransfer }));
    }"""
    with serving(grounded) as client:
        enter(page, client)
        page.evaluate(drop, ["<b>new.png", list(photo.read_bytes())])
        why = mcbm.load(grounded).explain(photo)
        expect(page.locator(".verdict")).to_have_attribute("data-label", why.label)
        assert (
            page.locator(".reason").first.get_attribute("data-concept")
            == why.contributions[0].concept
        )
        page.locator(".thumb").first.click()
        expect(page.locator(".stage canvas")).to_be_visible()
        page.locator("input[type=file]").set_input_files(grounded / "run.json")
        expect(page.get_by_role("alert")).to_contain_text("not an image")


@pytest.mark.slow
def test_answers_after_a_rename_go_to_the_same_concept(page, grounded_run):
    with serving(grounded_run) as client:
        enter(page, client)
        visit(page, "teach", name="red paint")
        page.locator(".question").first.press("y")
        until(lambda: taught(grounded_run))
        client.order("rename", names=["red paint"], new="ruddy")
        expect(page.locator("h1")).to_contain_text("ruddy")
        page.locator(".question").nth(1).press("n")
        until(lambda: len(taught(grounded_run)) == 2)
        client.order("learn")
        assert client.call("status")["taught"] == [["ruddy", 2]]
        page.wait_for_url(lambda url: "name=ruddy" in url)
        visit(page, "history")
        expect(page.locator(".actions .note")).to_contain_text("teach")
        page.get_by_role("button", name="Undo the last edit").click()
        done(page, "Undo")
        page.get_by_role("button", name="Redo", exact=True).click()
        done(page, "Redo")
        # A browser sends a host's cookies to all of its ports, unless the path differs.
        assert page.context.cookies(page.url) and not page.context.cookies("http://127.0.0.1:1/")
    assert "red paint" not in mcbm.load(grounded_run).concepts and len(taught(grounded_run)) == 2


@pytest.mark.slow
def test_findings_are_reviewed_and_settled(page, by_default, tmp_path):
    photos, run = varied.draw_stamped(tmp_path / "photos", train=30), tmp_path / "run"
    (photos / "train/bravo/0.png").rename(swapped := photos / "train/charlie/swapped.png")
    mcbm.fit(photos, out=run, **by_default, preprocess={"size": 96}, controls=False)
    with serving(run) as client:
        enter(page, client, "regions")  # No word fits these photos.
        visit(page, "findings")
        page.get_by_role("button", name="Inspect it now").click()
        stamp = page.locator(".shortcut", has_text="speaks for alfa looks foreign").first
        stamp.get_by_role("button", name="Remove").click()
        done(page, "Remove the shortcut")
        assert "The effect of" in page.locator(".activity").inner_text()
        expect(page.locator(".shortcut", has_text="before its removal")).to_have_count(1)

        page.get_by_role("link", name="Doubtful labels").click()
        page.get_by_label("Relabel charlie/swapped.png as bravo").click()
        done(page, "Relabel")
        expect(page.locator("img[alt='charlie/swapped.png']")).to_have_count(0)
        visit(page, "photo", id=0)
        page.get_by_text("Is its label wrong?").click()
        page.get_by_role("button", name="Exclude this photo").click()
        expect(page.locator(".heading .badge")).to_have_text("excluded")
    assert swapped.exists() and len(mcbm.Run(run).evaluate()["edits"]) == 3

    page.set_viewport_size(PHONE)
    page.goto((run / "report.html").as_uri())
    for kind in ("slices", "labels", "duplicates", "shortcuts"):
        visit(page, "findings", kind=kind)
        assert_fits(page)
    removed = page.locator(".shortcut", has_text="removed")
    expect(removed.locator(".strip .box")).to_have_count(6)
    assert removed.locator(".pair img").count() >= 4 and not page.locator("main button").count()
    assert str(photos) not in (run / "report.html").read_text()


def test_a_format_1_run_whose_photos_have_moved_finds_them_again(page, tmp_path, empty_cache):
    moved = shutil.copytree(FORMAT_1, tmp_path / "moved")
    with serving(moved / "run") as client:
        enter(page, client)
        expect(page.locator(".notice")).to_contain_text("The photos have moved")
        for _ in tour(page, "sunny", "alfa"):
            assert_fits(page)
        type_into(page, "The folder that holds them now", str(moved / "backbone"))
        expect(page.locator(".activity")).to_contain_text("None of the 56 missing photos")
        next((moved / "photos/test/alfa").iterdir()).rename(moved / "photos/another name.png")
        type_into(page, "The folder that holds them now", str(moved / "photos"))
        expect(page.locator(".notice")).to_have_count(0)
        visit(page, "concept", name="sunny")
        expect(page.locator(".tile img")).to_have_count(8)
        expect(page.locator(".tile canvas")).to_have_count(3)  # the photos that have the concept
    assert "sunny" not in mcbm.Run(moved / "run").drop("sunny")["after"]["edits"][:-1]
    page.goto((moved / "run" / "report.html").as_uri())
    for _ in tour(page, mcbm.load(moved / "run").concepts[0], "alfa"):
        assert_fits(page)


@pytest.mark.parametrize("kind", ["baseline", "a thousand classes"])
def test_other_kinds_of_run_show_in_every_view(kind, page, photos, quick, fitted, tmp_path):
    if kind == "baseline":
        mcbm.fit(photos, out=tmp_path / "run", method="dn", **quick)
    else:
        mcbm.Run(enlarged_run(fitted, tmp_path / "run", 1000, classes=1000, concepts=60)).report()
    model = mcbm.load(tmp_path / "run")
    with serving(tmp_path / "run") as client:
        for address in (client.address, (tmp_path / "run" / "report.html").as_uri()):
            page.goto(address)
            for _ in tour(page, model.concepts[0], model.classes[-1]):
                assert_fits(page)
                assert page.locator("main *").count() < 2000
            visit(page, "classes", q=model.classes[len(model.classes) // 20])
            expect(page.locator("td").first).to_have_text(model.classes[len(model.classes) // 20])
