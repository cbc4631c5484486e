"""Nothing that a person does in the workbench is lost, handed out stale, or misreported."""

from playwright.sync_api import expect

import mcbm
from mcbm import runtime
from mcbm.workbench import run as open_run
from tests.support.browser import serving, until, visit
from tests.test_workbench_page import answer_by_keys, done, enter, type_into


def test_share_takes_in_fresh_answers_and_names_its_files(page, grounded_run):
    with serving(grounded_run) as client:
        enter(page, client)
        visit(page, "teach", name="ruddy")
        answer_by_keys(page)
        visit(page, "share")
        page.get_by_role("button", name="Export it").click()
        files = {}
        for link in ("Save it", "Save model.onnx"):
            with page.expect_download() as saved:
                page.get_by_role("link", name=link, exact=True).click()
            files[saved.value.suggested_filename] = saved.value.path()
        assert '"name":"ruddy"' in files["report.html"].read_text()
        assert "ruddy" in runtime.load(files["model.onnx"]).concepts


def answer(client, concept, photo, present):
    digest = client.call(f"photos/{photo}")["digest"]
    client.call("answers", concept=concept, digest=digest, present=present, page="p")


def test_the_server_hands_out_no_report_that_lacks_answers(grounded_run):
    with serving(grounded_run) as client:
        answer(client, "fresh idea", 0, True), answer(client, "fresh idea", 1, False)
        assert "fresh idea" in client.get("/report.html").text


def test_a_page_is_one_edit_across_tabs_and_is_learned_again_after_an_undo(
    grounded_run, monkeypatch
):
    monkeypatch.setattr(open_run, "QUIET", 1.0)
    with serving(grounded_run) as client:
        asked = client.call("questions", name="one")
        for _ in range(2):
            for photo, present in zip(asked, (True, False), strict=False):
                answer(client, "one", photo, present), answer(client, "two", photo, present)
            until(lambda: not client.call("status")["unlearned"])
            assert len(client.call("run")["metrics"]["edits"]) == 2
            assert client.call("questions", name="one") == asked
            for _ in range(2):
                client.order("undo", last=client.call("status")["last"]["key"])


def test_forms_outlast_other_edits_and_refusals_and_an_undo_keeps_the_page(page, run):
    first, second, *_ = (concept["name"] for concept in mcbm.Run(run).concepts())
    with serving(run) as client:
        enter(page, client)
        visit(page, "concept", name=first)
        page.get_by_role("button", name="Rename", exact=True).click()
        type_into(page, "New name", second)
        expect(page.locator(".activity")).to_contain_text("Not done")
        expect(page.get_by_label("New name")).to_have_value(second)
        page.get_by_role("button", name="Merge", exact=True).click()
        page.get_by_label("Merge with").fill("half")
        client.order("rename", names=[first], new="mine")
        expect(page.locator("h1")).to_contain_text("mine")
        expect(page.get_by_label("Merge with")).to_have_value("half")
        page.get_by_role("button", name="Undo", exact=True).click()
        done(page, "Undo")
        expect(page.locator("h1")).to_contain_text(first)


def test_edits_of_one_refit_share_a_row_and_an_excluded_photo_comes_back(page, run):
    opened = mcbm.Run(run)
    with opened.batch():
        opened.rule(opened.concepts()[0]["name"], "bravo", "never")
        opened.exclude(next(row["image"] for row in opened.table() if row["split"] == "train"))
    with serving(run) as client:
        enter(page, client, "history")
        expect(page.locator("tbody tr")).to_have_count(1)
        for text in ("exclude 1 photo", "never counts for or against", "these 2 edits together"):
            expect(page.locator("tbody tr")).to_contain_text(text)
        visit(page, "photos")
        page.get_by_label("Show").select_option("excluded")
        page.locator(".tile").get_by_role("button", name="Include").click()
        done(page, "Include")
        expect(page.locator(".pager")).to_contain_text("0 photos")


DOUBLE_CLICK = """() => [1, 2].map((detail) => document.querySelector("dialog .actions button")
  .dispatchEvent(new MouseEvent("click", { detail, bubbles: true, cancelable: true })))"""


def test_quick_answers_in_the_enlarged_view_count_and_a_double_click_once(page, grounded_run):
    with serving(grounded_run) as client:
        enter(page, client)
        visit(page, "teach", name="ruddy")
        page.locator(".enlarge").first.click()
        page.locator("dialog").get_by_role("button", name="Yes").hover()
        for count in (1, 2, 3):
            page.wait_for_timeout(250)
            page.mouse.down(click_count=count), page.mouse.up(click_count=count)
        expect(page.locator(".question[data-answer]")).to_have_count(3)
        page.evaluate(DOUBLE_CLICK)
        expect(page.locator(".question[data-answer]")).to_have_count(4)


def test_each_of_several_new_photos_is_explained(page, grounded, pair_photos):
    files = [min(pair_photos.glob("test/alfa/*")), max(pair_photos.glob("test/bravo/*"))]
    with serving(grounded) as client:
        enter(page, client, "new")
        page.locator("input[type=file]").set_input_files(files)
        for file, prediction in zip(files, mcbm.load(grounded).predict(files), strict=True):
            page.get_by_role("link", name=file.name, exact=True).click()
            expect(page.locator(".verdict")).to_have_attribute("data-label", prediction.label)
