"""The workbench says what happened, keeps still, and works by keys."""

import shutil

import pytest
from PIL import Image
from playwright.sync_api import expect

import mcbm
from mcbm import runtime as mcbm_runtime
from tests.support import tiny
from tests.support.browser import assert_fits, serving, settle, until, visit
from tests.test_report_page import open_report
from tests.test_workbench import taught
from tests.test_workbench_page import done, enter, type_into


@pytest.fixture(scope="module")
def inspected(tmp_path_factory, quick):
    """Some labels are swapped, a photo is in two splits, and one site's test labels are wrong."""
    root = tiny.draw_photos(tmp_path_factory.mktemp("flawed") / "photos", test=16)
    for number in range(4):
        (root / f"train/bravo/bravo-train{number}.png").rename(root / f"train/alfa/{number}.png")
    for number in range(10):
        (root / f"test/delta/delta-test{number}.png").rename(root / f"test/charlie/far{number}.png")
    Image.open(root / "train/delta/delta-train9.png").resize((60, 60)).save(
        root / "test/delta/c.png"
    )
    rows = (f"{p.name},{'Oslo' if 'far' in p.name else 'Rome'}" for p in root.rglob("*.png"))
    (table := root.parent / "sites.csv").write_text("\n".join(["image,site", *rows]))
    mcbm.fit(root, out=root.parent / "run", **quick)
    mcbm.Run(root.parent / "run").inspect(table)
    return root.parent


@pytest.fixture
def flawed(inspected, tmp_path):
    return shutil.copytree(inspected / "run", tmp_path / "run")


def edits(run):
    return mcbm.Run(run).evaluate()["edits"]


def test_the_report_shows_what_inspect_found_also_without_the_photos(page, inspected, flawed):
    findings = mcbm.Run(flawed).findings()
    chances = [doubt["probability"] for doubt in findings["doubtful_labels"]]
    assert len(chances) >= 4 and chances == sorted(chances, reverse=True)
    away = (inspected / "photos").rename(inspected / "away")
    try:
        mcbm.Run(flawed).report()
    finally:
        away.rename(inspected / "photos")
    open_report(page, flawed)
    visit(page, "findings", kind="slices")
    expect(page.locator(".slice", has_text="site is Oslo").locator("img")).to_have_count(6)
    visit(page, "findings", kind="duplicates")
    expect(page.locator(".pair:has([title='delta/c.png']) img")).to_have_count(2)
    assert_fits(page)


def test_a_rename_reaches_the_slices(flawed):
    run = mcbm.Run(flawed)
    run.inspect()
    (name, *_), words = (run.findings()["slices"][0][key] for key in ("concepts", "description"))
    run.rename(name, "sunny")
    assert run.findings()["slices"][0]["concepts"][0] == "sunny"
    assert "sunny" in run.findings()["slices"][0]["description"] and name in words
    run.drop("sunny")
    assert "(dropped)" in run.findings()["slices"][0]["description"]


@pytest.mark.slow
def test_doubtful_labels_keep_still_and_a_double_click_counts_once(page, flawed):
    with serving(flawed) as client:
        enter(page, client)
        visit(page, "findings", kind="labels")
        tiles = page.locator(".tile")
        names = [tiles.nth(n).locator("a").first.get_attribute("title") for n in range(4)]
        places, count = [tiles.nth(n).bounding_box() for n in range(4)], tiles.count()
        page.get_by_label(f"Exclude {names[0]}").dblclick()
        done(page, "Exclude 1 photo")
        page.get_by_label(f"The label of {names[1]} is right").press("Enter")
        done(page, f"Confirm train/{names[1]}")
        expect(page.locator(".settled .gone")).to_have_text(["Excluded", "Marked as right"])
        assert [tiles.nth(n).bounding_box() for n in range(4)] == places and len(edits(flawed)) == 2
        assert page.evaluate("document.activeElement.closest('.tile') !== null")

        bar = page.locator(".activity")
        bar.get_by_role("button", name="Undo").dblclick()
        done(page, f"Undo “confirm train/{names[1]}")
        assert len(edits(flawed)) == 1 and "Not done" not in bar.inner_text()
        bar.get_by_role("button", name="Redo").click()
        done(page, "Redo “confirm")
        page.reload()
        expect(tiles).to_have_count(count - 2)


@pytest.mark.slow
def test_undo_is_offered_only_for_what_the_message_reports(page, run, cli):
    first, second, *_ = mcbm.load(run).concepts
    with serving(run) as client:
        enter(page, client)
        visit(page, "concept", name=first)
        for said in ("Done: Rule", "Nothing to change: Rule"):
            page.get_by_role("button", name="Set a rule").click()
            type_into(page, "For the class", "bravo")
            expect(page.locator(".activity")).to_contain_text(said)
            expect(page.get_by_role("button", name="Undo")).to_have_count(int("Done" in said))
        assert len(edits(run)) == 1
        client.order("rename", names=[first], new="mine")
        expect(page.get_by_role("button", name="Undo")).to_have_count(1)
        assert cli("concepts", "drop", run, second)[0] == 0
        expect(page.get_by_role("button", name="Undo")).to_have_count(0)
        visit(page, "history")
        expect(page.locator("tbody tr").first).to_contain_text(f"drop {second!r}")


def test_an_edit_that_changes_nothing_is_not_recorded(grounded_run, pair_photos):
    run, photos = mcbm.Run(grounded_run), sorted(pair_photos.glob("train/alfa/*"))
    with run.batch():
        for _ in range(2):
            run.rename("red paint", "red paint"), run.rule("red paint", "alfa", "free")
            run.name_region(1, ""), run.relabel({photos[0]: "alfa"})
            run.exclude(photos[1]), run.confirm(photos[2]), run.teach("mine", photos[3])
    assert [text.split()[0] for text in edits(grounded_run)] == ["exclude", "confirm", "teach"]
    assert edits(grounded_run)[-1].endswith("with 1 answer")


def ids_on(page):
    expect(page.locator(".question")).to_have_count(15)
    return page.locator(".question").evaluate_all("(all) => all.map((own) => own.dataset.id)")


def next_page(page):
    address = page.url
    page.keyboard.press("Enter")
    page.wait_for_url(lambda url: url != address)
    expect(page.locator(".question:not([data-answer])")).to_have_count(15)


@pytest.mark.slow
def test_keys_never_overwrite_and_always_lead_on(page, grounded_run):
    with serving(grounded_run) as client:
        enter(page, client)
        visit(page, "teach", name="ruddy")
        seen = ids_on(page)
        expect(page.get_by_role("button", name="Next page")).to_be_in_viewport(ratio=1)
        next_page(page)
        until(lambda: not set(ids_on(page)) & set(seen))
        for key in ["Space", *"y" * 15, "n"]:
            page.keyboard.press(key)
        expect(page.locator(".question[data-answer=Yes]")).to_have_count(15)
        next_page(page)
        expect(page.locator("dialog[open]")).to_contain_text("Photo 1 of 15")
        page.keyboard.press("Escape")
        page.get_by_role("button", name="No to the rest").click()
        next_page(page)
        until(lambda: len(taught(grounded_run)) == 30)

        reviews = page.locator(".quality .chip")
        before = [link.get_attribute("href") for link in reviews.all()]
        reviews.first.click()
        expect(page.locator(".question[data-answer=Yes]")).to_have_count(15)
        with page.context.new_page() as other:
            other.goto(page.url)
            other.locator(".question").first.get_by_role("button", name="No").first.click()
            expect(page.locator(".question").first).to_have_attribute("data-answer", "No")
        page.reload()
        expect(reviews).to_have_count(2)
        assert [link.get_attribute("href") for link in reviews.all()] == before


def test_a_dropped_concept_stays_dropped_until_it_is_taught_again(page, grounded_run):
    with serving(grounded_run) as client:
        enter(page, client)
        visit(page, "teach", name="red paint")
        page.locator(".question").first.press("y")
        (digest,) = until(lambda: taught(grounded_run))
        client.order("drop", names=["red paint"])
        expect(page.locator("h1 .badge")).to_have_text("dropped")
        late = {"concept": "red paint", "digest": digest, "present": False, "page": "p"}
        assert "has been dropped" in client.post("/api/answers", json=late).json()["error"]
        page.get_by_role("button", name="Teach it again").click()
        page.locator(".question").nth(1).press("n")
        until(lambda: not client.call("status")["dropped"])
        client.order("learn")
        assert "red paint" in mcbm.load(grounded_run).concepts
        client.order("drop", names=["red paint"])
        visit(page, "teach")
        expect(page.locator("td .badge.weak")).to_have_text("dropped")


def test_a_server_that_is_away_is_named_with_its_port_until_it_is_back(page, run):
    with serving(run) as client:
        enter(page, client)
        page.route("**/api/**", lambda route: route.abort())
        page.evaluate("location.assign('#photos')")
        for place in (".activity", "main"):
            expect(page.locator(place)).to_contain_text(f"--port {client.base_url.port}")
        page.unroute("**/api/**")
        expect(page.locator(".tile")).to_have_count(24)
        expect(page.locator("body")).not_to_contain_text("does not answer")


def test_the_workbench_hands_out_the_report_and_the_export(page, run, photos, tmp_path):
    with serving(run) as client:
        enter(page, client)
        visit(page, "share")
        with page.expect_popup() as report:
            page.get_by_role("link", name="Open the report").click()
        settle(report.value, "overview")
        page.get_by_role("button", name="Export it").click()
        with page.expect_download() as download:
            page.get_by_role("link", name="Save model.onnx").click()
        download.value.save_as(tmp_path / "m.onnx")
    assert mcbm_runtime.load(tmp_path / "m.onnx").predict(photos / "test/alfa")[0].label == "alfa"
