"""The main path in Debian's Firefox, which Playwright cannot drive."""

import shutil

import pytest
from marionette_driver.keys import Keys
from marionette_driver.marionette import Marionette

import mcbm
from tests.support import varied
from tests.support.browser import serving, until

pytestmark = pytest.mark.slow


@pytest.fixture
def firefox(server, tmp_path):
    if not (program := shutil.which("firefox-esr") or shutil.which("firefox")):
        pytest.skip("Firefox is not on PATH")
    # All that Firefox would ask of other hosts goes to the test's own server.
    prefs = {"network.proxy.type": 1, "network.proxy.failover_direct": False}
    for kind in ("http", "ssl"):
        prefs[f"network.proxy.{kind}"] = "127.0.0.1"
        prefs[f"network.proxy.{kind}_port"] = server.server_address[1]
    log = str(tmp_path / "firefox.log")
    browser = Marionette(bin=program, headless=True, gecko_log=log, prefs=prefs)
    browser.start_session()
    browser.timeout.implicit = 60
    yield browser
    browser.cleanup()


def test_a_person_looks_teaches_and_shares(firefox, grounded_run):
    def find(selector):
        return firefox.find_element("css selector", selector)

    def follow(text):
        firefox.find_element("link text", text).click()

    with serving(grounded_run) as client:
        firefox.navigate(client.address)
        find(".card-patches img")
        follow("Teach")
        find("main[data-view=teach] input").send_keys("ruddy")
        find("main[data-view=teach] input").send_keys(Keys.ENTER)
        find(".question:nth-child(15) img")
        for question in firefox.find_elements("css selector", ".question"):
            name = question.find_element("css selector", "img").get_attribute("alt")
            question.send_keys("y" if "red" in varied.colours_of(name) else "n")
        find(".quality canvas")
        follow("Share")
        find("a[download='report.html']")
    assert "ruddy" in mcbm.load(grounded_run).concepts

    firefox.navigate((grounded_run / "report.html").as_uri())
    assert "checked words" in find(".trust").text
    follow("Photos")
    find("main[data-view=photos] .pager a:last-child").send_keys(Keys.ENTER)
    until(lambda: "page 2" in find(".pager").text)
    until(lambda: firefox.get_active_element().text == "Next")
    find(".tile > a").click()
    find(".thumb:enabled").click()
    assert find(".stage .outline").is_displayed()
    before = find(".verdict").get_attribute("data-logit")
    find(".controls button:nth-of-type(2)").click()
    until(lambda: find(".verdict").get_attribute("data-logit") != before)
