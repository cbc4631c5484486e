"""The review and pointing in Chromium, against a real server."""

import pytest
from playwright.sync_api import expect

import mcbm
from mcbm.editing.edits import Teach
from mcbm.store.run import Folder
from mcbm.workflows.saved import open_log
from tests.support.browser import PHONE, assert_fits, serving, settle, until, visit
from tests.test_review import colour_in, colour_of
from tests.test_workbench_page import done


def showing(page, card):
    expect(page.locator(".reviewed h2")).to_contain_text(f"“{card['name']}”")
    expect(page.locator(".card-patches img")).to_have_count(len(card["patches"]))


@pytest.mark.parametrize("by_keys", [True, False])
def test_a_review_goes_from_the_first_card_to_the_shared_report(by_keys, page, grounded_run):
    def give(key, button):
        page.keyboard.press(key) if by_keys else page.get_by_role("button", name=button).click()

    run = mcbm.Run(grounded_run)
    first, second, third = run.review(3)
    wanted = [colour_in(patch) == colour_of(first) for patch in run.lineup(first["name"])]
    with serving(grounded_run) as client:
        with Folder(grounded_run).writing():  # No refit can end, and the cards come all the same.
            page.goto(client.address)
            showing(page, first)
            give("p", "Whole photos")
            expect(page.locator(".card-patches .box")).to_have_count(len(first["patches"]))
            give("n", "Name it")
            expect(page.get_by_label("What its patches show")).to_be_focused()
            page.keyboard.type("<b>no paint")
            give("Enter", "Check the name")
            page.reload()
            expect(page.locator(".reviewed h2")).to_contain_text("shows “<b>no paint”")
            expect(page.locator(".lineup .patch").first).to_be_focused()
            for number, ticked in enumerate(wanted):
                if ticked:
                    page.keyboard.press("Space") if by_keys else page.locator(".patch").nth(
                        number
                    ).click()
                page.keyboard.press("ArrowRight")
            give("Enter", "Done")
            showing(page, second)
            give("c", "Cannot tell")
            showing(page, third)
            give("x", "Not a real feature")
            until(lambda: len(client.call("status")["jobs"]) == 3)
        done(page, "Reject")
        share = f"{run.evaluate()['confirmed_share']:.0%}"
        expect(page.locator(".answer.confirmed strong")).to_have_text(share)
        assert share != "0%" and third["name"] not in mcbm.load(grounded_run).concepts
        page.set_viewport_size(PHONE)
        assert_fits(page)
        visit(page, "share")
        with page.expect_download() as saved:
            page.get_by_role("link", name="Save it").click()
        saved.value.save_as(shared := grounded_run.parent / "shared.html")
        visit(page, "review")
        expect(page.get_by_text("By your 1 confirmed or taught concept alone")).to_be_visible()
        page.get_by_role("button", name="Drop all others").click()
        done(page, "Keep only")
    assert mcbm.load(grounded_run).concepts == ["<b>no paint"]
    page.goto(shared.as_uri())
    settle(page, "overview")
    expect(page.locator(".trust")).to_contain_text(f"{share} checked words")


def test_a_click_and_the_arrow_keys_give_a_yes_its_place(page, grounded_run):
    def points():
        edits = (step.edit for step in open_log(Folder(grounded_run)).read().steps)
        return [s.point for e in edits if isinstance(e, Teach) for s in e.points.values()]

    with serving(grounded_run) as client:
        page.goto(client.address)
        settle(page, "review")
        visit(page, "teach", name="a corner")
        page.locator(".enlarge").first.click()
        expect(page.locator("dialog .crop")).to_be_visible()
        size = (frame := page.locator("dialog .frame")).bounding_box()
        frame.click(position={"x": 0.25 * size["width"], "y": 0.6 * size["height"]})
        for key in ("p", "ArrowRight", "Shift+ArrowUp", "y", "y", "Escape"):
            page.keyboard.press(key)
        until(lambda: len(points()) == 2)
        page.reload()
        expect(page.locator(".question[data-answer=Yes]")).to_have_count(3)
        expect(page.locator(".question .box")).to_have_count(2)
    assert points() == [pytest.approx(point, abs=0.01) for point in ((0.25, 0.6), (0.52, 0.4))]
