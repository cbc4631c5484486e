"""The workbench's server, through its socket."""

import io
import shutil
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path

import httpx2 as httpx
import pytest
from PIL import Image

import mcbm
from mcbm.data.photos import Photos
from mcbm.store.run import Folder
from mcbm.workbench import run as open_run
from mcbm.workbench.pictures import picture
from mcbm.workflows.saved import open_log
from tests.support import varied
from tests.support.browser import Client, serving, until


@pytest.fixture(scope="module")
def reader(grounded, tmp_path_factory):
    """A server for the tests that change nothing."""
    with serving(shutil.copytree(grounded, tmp_path_factory.mktemp("read") / "run")) as client:
        yield client


@pytest.fixture
def client(run):
    with serving(run) as served:
        yield served


def status_of(url, method="GET", **options):
    return httpx.request(method, url, trust_env=False, **options).status_code


def training_photos(client, count):
    return client.call("photos", split="train", count=count)["photos"]


def answer(client, photo, present, concept="warm", page="1", **more):
    body = {"concept": concept, "digest": photo["digest"], "present": present, "page": page}
    client.call("answers", **body, **more)


def taught(run):
    lessons = (
        step.edit for step in open_log(Folder(run)).read().steps if step.edit.action == "teach"
    )
    return {digest: answer for lesson in lessons for digest, answer in lesson.answers.items()}


def test_only_the_token_or_its_cookie_gets_in(reader):
    base, cookies = str(reader.base_url).rstrip("/"), {"cookie": "=".join(*reader.cookies.items())}
    for path in ("/", "/api/run", "/photos/0", "/scripts/preact", "/docs", "/nothing"):
        assert status_of(base + path) == status_of(f"{base}{path}?token=wröng") == 403
    assert status_of(f"{base}/api/jobs", "POST", json={"action": "undo"}) == 403
    assert status_of(f"{base}/api/run", headers=cookies) == 200
    cookie = reader.get(reader.address).headers["set-cookie"]
    assert "HttpOnly" in cookie and "SameSite=Strict" in cookie
    assert f"Path={reader.base_url.path}" in cookie and len(reader.base_url.path) > 16
    assert status_of(reader.base_url.join("/api/run"), headers=cookies) == 403
    assert [status_of(reader.launch) for _ in range(2)] == [303, 403]


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"host": "photos.example"}, 403),
        ({"host": "[::1"}, 403),
        ({"origin": "http://photos.example"}, 403),
        ({"origin": "http://127.0.0.1:1"}, 403),
        ({"origin": "null"}, 403),
        ({"sec-fetch-site": "same-site"}, 403),
        ({"host": "localhost:9000", "origin": "http://localhost:9000"}, 200),
    ],
)
def test_a_request_for_another_host_or_from_another_page_is_refused(headers, status, reader):
    assert reader.get("/api/status", headers=headers).status_code == status


def test_photos_and_scripts_are_served_by_id_and_name_only(reader):
    assert Image.open(io.BytesIO(reader.get("/photos/3?large=true").content)).size == (48, 48)
    for path in (
        "/photos/-1",
        "/photos/9999",
        "/photos/run.json",
        "/scripts/report/%2E%2E/page.py",
    ):
        response = reader.get(path)
        assert response.status_code in (400, 404, 422) and response.json()["error"]


def test_a_large_jpeg_is_served_at_its_full_size(tmp_path):
    Image.new("RGB", (3000, 2200)).save(tmp_path / "large.jpg")
    photos = Photos.of([tmp_path / "large.jpg"])
    sizes = [Image.open(io.BytesIO(picture(photos, 0, large))).size for large in (True, False)]
    assert sizes == [(3000, 2200), (400, 293)]


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        ("photos", {"count": 10**6}, "count"),
        ("photos", {"concept": "no such thing"}, "There is no concept"),
        ("photos", {"region": 0}, "There is no region"),
        ("jobs", {"action": "report"}, "action"),
        ("lesson", {"name": "alfa"}, "is a class name"),
        ("questions", {"name": "x" * 201}, "200 characters"),
        ("answers", {"concept": "x", "digest": "0", "present": True, "page": "1"}, "training"),
        ("lesson", {"name": "x" * 2**20}, "limit of 1 MB"),
    ],
)
def test_a_bad_request_gets_its_reason(path, body, words, reader):
    response = reader.post(f"/api/{path}", json=body)
    assert 400 <= response.status_code < 500 and words in response.json()["error"]


def test_an_upload_is_explained_as_by_the_model_unless_it_is_bad(reader, grounded, pair_photos):
    def upload(content):
        kind = {"content-type": "application/octet-stream"}
        return reader.post("/api/explain", content=content, headers=kind)

    photo = next((pair_photos / "test" / "bravo").iterdir())
    answer, (expected,) = upload(photo.read_bytes()).json(), mcbm.load(grounded).predict(photo)
    assert dict(answer["values"]) == pytest.approx(expected.concepts, abs=1e-4) and answer["maps"]
    assert upload(b"words").json()["error"].endswith("not an image in a known format.")
    assert "empty" in upload(b"").json()["error"]
    assert upload(bytes(32 * 2**20 + 1)).status_code == 413
    assert upload(iter([b"in chunks"])).status_code == 411


def test_pages_hold_every_photo_once_in_the_concepts_order(reader, grounded, pair_photos):
    model = mcbm.load(grounded)
    name, predictions = model.concepts[0], model.predict(pair_photos / "test")
    pages = [
        reader.call("photos", concept=name, split="test", start=start, count=25)
        for start in (0, 25, 50)
    ]
    values = {
        "/".join(Path(prediction.image).parts[-2:]): prediction.concepts[name]
        for prediction in predictions
    }
    shown = [photo["name"] for page in pages for photo in page["photos"]]
    assert sorted(shown) == sorted(values) and pages[0]["total"] == len(values)
    assert [values[path] for path in shown] == pytest.approx(
        sorted(values.values())[::-1], abs=1e-3
    )
    wrong = sum(
        prediction.label != Path(prediction.image).parent.name for prediction in predictions
    )
    assert reader.call("photos", split="test", show="mistakes")["total"] == wrong
    named = reader.call("photos", split="test", text="ALFA/1-", count=1)["photos"]
    assert named[0]["name"].startswith("alfa/1-")


def test_answers_teach_at_once_and_reach_the_model_after_a_pause(grounded_run, monkeypatch):
    with serving(grounded_run) as client:
        for page in ("1", "2"):
            ids = client.call("questions", name="ruddy")
            for photo in client.call("photos", ids=ids)["photos"]:
                answer(client, photo, "red" in varied.colours_of(photo["name"]), "ruddy", page)
        lesson = client.call("lesson", name="ruddy", ids=ids)
        assert len(lesson["answers"]) == 30 and lesson["quality"]["auc"] > 0.8
        assert all("red" in varied.colours_of(photo["name"]) for photo in lesson["highest"])
        shown = [
            (lesson["maps"][str(p["id"])], "red" in p["name"])
            for p in client.call("photos", ids=ids)["photos"]
        ]
        assert sum(bool(outline) == red for outline, red in shown) >= 14
        assert client.call("status")["unlearned"] == 30

        monkeypatch.setattr(open_run, "QUIET", 0)
        until(lambda: not client.call("status")["unlearned"])
        assert client.call("run")["metrics"]["edits"] == ["teach 'ruddy' with 15 answers"] * 2
        assert "ruddy" in mcbm.load(grounded_run).concepts

        test = client.call("photos", split="test", count=1)["photos"][0]
        body = {"concept": "ruddy", "digest": test["digest"], "present": True, "page": "3"}
        assert client.post("/api/answers", json=body).status_code == 400


def test_an_edit_elsewhere_at_the_same_time_loses_nothing(client, run):
    first, second, *_ = mcbm.load(run).concepts
    photos, other = training_photos(client, 4), mcbm.Run(run)
    with other.batch():
        other.rename(first, "from the shell")
        job = client.call("jobs", action="rename", names=[second], new="from the page")["id"]
        for number, photo in enumerate(photos):
            answer(client, photo, number % 2 == 0)
        until(lambda: "Waiting" in (client.call("status")["step"] or {}).get("text", ""))
    assert "error" not in client.result(job)
    assert {"from the shell", "from the page", "warm"} <= set(mcbm.load(run).concepts)
    assert len(taught(run)) == 4


def test_an_undo_takes_back_only_the_edit_that_the_page_showed(client, run):
    name = mcbm.Run(run).concepts()[0]["name"]
    result = client.order("drop", names=[name])
    assert result["after"] == mcbm.Run(run).evaluate()["accuracy"]
    shown = client.call("status")["last"]
    mcbm.Run(run).rename(mcbm.load(run).concepts[0], "since then")
    assert "has changed" in client.order("undo", last=shown["key"])["error"]
    client.order("undo", last=client.call("status")["last"]["key"])
    summary = client.call("run")
    assert summary["metrics"]["edits"] == [shown["text"]]
    assert summary["accuracies"] == [result["before"], result["after"]]


def test_a_refused_edit_does_not_hold_up_those_beside_it(client, run):
    first, second, *_ = mcbm.load(run).concepts
    with Folder(run).writing():
        names = ((first, "one"), ("no such thing", "two"), (second, "three"))
        jobs = [client.call("jobs", action="rename", names=[a], new=b)["id"] for a, b in names]
    assert ["error" in client.result(job) for job in jobs] == [False, True, False]
    assert mcbm.load(run).concepts[:2] == ["one", "three"]


@pytest.mark.slow
def test_a_killed_server_loses_no_answer_and_no_queued_edit(run):
    command = [sys.executable, "-m", "mcbm", "workbench", run, "--no-browser", "--port", "0"]
    name = mcbm.load(run).concepts[0]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with Folder(run).writing(), subprocess.Popen(command, **pipes) as process:
        try:
            client = Client(process.stdout.readline().strip())
            assert client.base_url.host == "127.0.0.1"
            photos = training_photos(client, 3)
            for photo, present in zip(photos, (True, False, None), strict=True):
                answer(client, photo, present)
            client.call("jobs", action="rename", names=[name], new="queued")
        finally:
            process.send_signal(signal.SIGKILL)
        token = client.address.split("=")[1]
        assert token not in process.stderr.read()
    with serving(run) as again:
        again.result(1)
    assert {"warm", "queued"} <= set(mcbm.load(run).concepts)
    assert list(taught(run).values()) == [True, False, None]
    assert not any(token.encode() in f.read_bytes() for f in run.rglob("*") if f.is_file())


def test_a_busy_port_and_a_folder_that_is_no_run_get_one_message(run, cli, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        status, out, error = cli("workbench", run, port=taken.getsockname()[1], no_browser=True)
    assert (status, out) == (1, "") and "Give another" in error
    assert "is not an mcbm run" in cli("workbench", tmp_path, port=0, no_browser=True)[2]


def test_the_first_page_of_questions_does_not_wait_for_siglip(run, monkeypatch):
    loaded, asked = threading.Event(), []

    def scores(_editor, phrase, _rows):
        asked.append(phrase)
        assert loaded.wait(60)

    monkeypatch.setattr("mcbm.workflows.edit.Editor.phrase_scores", scores)
    with serving(run) as client:
        until(lambda: asked)
        assert len(client.call("questions", name="spots")) == 15 and "spots" not in asked
        loaded.set()
        until(lambda: client.call("questions", name="spots") and "spots" in asked)
