"""A whole fit, `inspect`, the report and the workbench, from files of drawn photos.

MCBM_SIZES, such as "3000 30000 300000", chooses the numbers of photos.
"""

import json
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil

from benchmarks import dots
from benchmarks.workbench import connect, session


def watched(process, done):
    """Return the seconds until `done()`, and the peaks of private and of all resident memory.

    The difference is mapped files, which the system gives up when memory is short.
    """
    start, private, resident = time.perf_counter(), 0, 0
    while not done():
        with suppress(psutil.Error):
            memory = process.memory_info()
            private = max(private, memory.rss - getattr(memory, "shared", 0))
            resident = max(resident, memory.rss)
        time.sleep(0.05)
    seconds = time.perf_counter() - start
    return {"seconds": seconds, "private_gb": private / 1e9, "resident_gb": resident / 1e9}


def measure(count, work):
    photos, folder = dots.draw_set(work / f"dots-{count}", count), work / f"scale-{count}"
    shutil.rmtree(folder, ignore_errors=True)
    flags = [f"--{name}={value}" for name, value in dots.settings(work / "dots-models").items()]
    run, figures = folder / "run", {"photos": count}

    def start(*arguments, **options):
        environment = os.environ | {"MCBM_CACHE": str(folder / "cache")}
        return psutil.Popen([sys.executable, "-m", "mcbm", *arguments], env=environment, **options)

    for step in (["fit", photos, "--out", run, *flags], ["inspect", run], ["report", run]):
        process = start(*step, stdout=sys.stderr)
        figures[step[0]] = watched(process, lambda process=process: process.poll() is not None)
        if process.returncode:
            raise SystemExit(f"{step[0]} failed at {count:,} photos.")
        print(json.dumps(figures), file=sys.stderr, flush=True)
    server = start("workbench", run, "--no-browser", "--port=0", stdout=subprocess.PIPE, text=True)
    try:
        with ThreadPoolExecutor(1) as pool:
            opening = pool.submit(connect, server)
            figures["workbench_opens"] = watched(server, opening.done)
            using = pool.submit(session, opening.result(), "an idea", refitting=False)
            figures["workbench"] = watched(server, using.done) | {"ms": using.result()}
    finally:
        server.kill()
    metrics = json.loads((run / "metrics.json").read_text())
    figures["accuracy"] = metrics["accuracy"], metrics["black_box"]["accuracy"]
    figures["disk_gb"] = sum(file.stat().st_size for file in folder.rglob("*")) / 1e9
    return figures


def run(_cub, work):
    sizes = map(int, os.environ.get("MCBM_SIZES", "3000 30000").split())
    return [measure(count, work.absolute()) for count in sizes]
