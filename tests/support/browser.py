"""Chromium, and a real workbench server in a thread."""

import shutil
import threading
import time
from contextlib import contextmanager
from urllib.parse import urlencode

import httpx2 as httpx
import pytest
from playwright.sync_api import expect, sync_playwright

from mcbm.workbench.server import Server

PHONE, DESKTOP = {"width": 360, "height": 700}, {"width": 1280, "height": 800}
PATIENCE = 60  # seconds

# What sticks out of the window, or out of a box that hides it.
CLIPPED = """() => [...document.querySelectorAll("header nav *, main *")].filter((own) => {
  if (own.closest("svg, .picture, datalist, thead, details:not([open])")) return false;
  const { left, right } = own.getBoundingClientRect();
  const card = own.parentElement.closest(".card")?.getBoundingClientRect();
  return own.checkVisibility() && (left < 0 || right > (card?.right ?? innerWidth) + 1);
}).map((own) => own.outerHTML.slice(0, 120))"""


@contextmanager
def chromium():
    program = next(
        filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
    )
    if not program:
        pytest.skip("Chromium is not on PATH")
    expect.set_options(timeout=1000 * PATIENCE)
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=program) as launched,
    ):
        yield launched


@contextmanager
def watched_page(browser):
    """Yield a page that must log no error, and must ask for nothing but the file or the server."""
    trouble = []

    def logged(message):
        if not message.text.startswith("Failed to load resource"):  # Refusals have their tests.
            trouble.append(message.text)

    def requested(request):
        if not request.url.startswith(("data:", "file:", "http://127.0.0.1:")):
            trouble.append(request.url)

    with browser.new_context(viewport=DESKTOP) as context:
        context.set_default_timeout(1000 * PATIENCE)
        context.on("console", logged)
        context.on("weberror", lambda error: trouble.append(error.error))
        context.on("request", requested)
        yield context.new_page()
    assert not trouble


def place(view, **params):
    return f"#{view}?{urlencode(params, doseq=True)}"


def visit(page, view, /, **params):
    page.evaluate("(place) => location.assign(place)", place(view, **params))
    settle(page, view)


def settle(page, view):
    page.wait_for_selector(f"main[data-view={view}]:not(:has(.loading)) h1")


def tour(page, concept, label):
    """Open every view that both the report and the workbench have, and yield its name."""
    for view in ("overview", "findings", "concepts", "classes", "target", "discovery", "photos"):
        visit(page, view)
        yield view
    page.locator(".tile > a").first.press("Enter")
    settle(page, "photo")
    yield "photo"
    named = [("concept", {"name": concept}), ("class", {"name": label})]
    if page.get_by_role("link", name="Regions", exact=True).count():
        named += [("regions", {}), ("region", {"id": 1})]
    for view, params in named:
        visit(page, view, **params)
        yield view


def assert_fits(page):
    assert page.locator("main h1").inner_text() != "Not found"
    assert not (clipped := page.evaluate(CLIPPED)), clipped
    text = page.locator("main").inner_text()
    assert not any(word in text for word in ("NaN", "undefined", "[object")), text


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, "It did not happen."
        time.sleep(0.03)
    return result


class Client(httpx.Client):
    """Talks to a workbench as its page does."""

    def __init__(self, address):
        self.address = address
        super().__init__(trust_env=False, timeout=PATIENCE)
        self.base_url = self.get(address, follow_redirects=True).raise_for_status().url

    def call(self, path, **body):
        response = self.post(f"/api/{path}", json=body) if body else self.get(f"/api/{path}")
        assert response.status_code == 200, response.text
        return response.json()

    def result(self, job):
        def finished():
            jobs = self.call("status")["jobs"]
            return [
                entry["result"]
                for entry in jobs
                if entry["id"] == job and entry["result"] is not None
            ]

        return until(finished)[0]

    def order(self, action, **fields):
        return self.result(self.call("jobs", action=action, **fields)["id"])


@contextmanager
def serving(run, port=0):
    with Server(run, port, device="cpu") as server:
        thread = threading.Thread(target=server.serve)
        thread.start()
        try:
            client = Client(server.address)
            client.launch = server.launch
            yield client
            client.close()
        finally:
            server.stop()
            thread.join()
