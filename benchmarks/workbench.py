"""The workbench's replies, over its socket, for a grounded run enlarged to 10,000 photos."""

import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import httpx2 as httpx

from benchmarks.birds import grounded_run
from benchmarks.enlarged import enlarged_run
from benchmarks.timing import timed

PHOTOS, ROUNDS = 10_000, 5
PACE = 0.5  # seconds between answers, as a quick person gives them
SETTLING = 20  # seconds, in which the server loads SigLIP
CONNECTIONS = 6  # as a browser has


def connect(server):
    """Return a client, once the server's process has opened its run."""
    address = server.stdout.readline().strip()
    client = httpx.Client(trust_env=False, timeout=600)
    client.base_url = client.get(address, follow_redirects=True).url
    while client.get("/api/status").json()["version"] == "opening":
        time.sleep(0.5)
    return client


def session(client, taught, refitting):
    """Browse and teach as the page does. Return each step's median and longest milliseconds."""
    seconds = defaultdict(list)

    def call(step, path, **body):
        took, response = timed(client.post, f"/api/{path}", json=body)
        seconds[step].append(took)
        return response.raise_for_status().json()

    def pictures(ids):
        with ThreadPoolExecutor(CONNECTIONS) as pool:
            return list(pool.map(lambda row: client.get(f"/photos/{row}").raise_for_status(), ids))

    concepts = client.get("/api/run").json()["concepts"]
    asked = call("first page of questions", "questions", name=taught)
    if not refitting:
        time.sleep(SETTLING)
        call("a later page, not chosen ahead", "questions", name=f"{taught} again")
        asked = client.post("/api/questions", json={"name": taught}).json()
    for number in range(ROUNDS):
        if refitting:
            client.post("/api/jobs", json={"action": "learn"})
        name = concepts[number]["name"]
        page = call("page", "photos", concept=name, split="train", start=240 * number)
        ids = [photo["id"] for photo in page["photos"]]
        seconds["its 24 pictures"].append(timed(pictures, ids)[0])
        call("their 24 maps", "maps", ids=ids, concepts=[name])
        for photo in client.post("/api/photos", json={"ids": asked}).json()["photos"]:
            given = {"digest": photo["digest"], "present": photo["label"] % 2 == 0}
            call("answer", "answers", concept=taught, page=str(number), **given)
            time.sleep(PACE)
        asked = call("next page of questions", "questions", name=taught)
        call("quality and maps", "lesson", name=taught)
    return {
        step: [round(1000 * f(times)) for f in (median, max)] for step, times in seconds.items()
    }


def measure(run):
    with tempfile.TemporaryDirectory() as folder:
        large = enlarged_run(run, Path(folder, "run"), PHOTOS)
        command = [sys.executable, "-m", "mcbm", "workbench", large, "--no-browser", "--port", "0"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
            try:
                client = connect(server)
                return {
                    "idle": session(client, "first idea", refitting=False),
                    "with a refit after each page": session(client, "second idea", refitting=True),
                }
            finally:
                server.kill()


def run(cub, work):
    return measure(grounded_run(cub, work))
