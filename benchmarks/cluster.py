"""A grounded fit on two Ray nodes, with a worker killed midway, against a local fit."""

import json
import os
import shutil
import threading
import time
from contextlib import suppress

import psutil
import ray
import torch
from ray.cluster_utils import Cluster

import mcbm
from benchmarks import dots
from benchmarks.timing import timed
from mcbm.features.ray_data import on_this_machine
from tests.support import loopback

PHOTOS = 3000


def workers():
    """Return the embedding actors that this process's own cluster has started."""
    workers = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            workers += [process] * any("MapWorker" in word for word in process.cmdline()[:1])
    return workers


def kill_one(cache, killed):
    """Wait until the first results are in the cache."""
    while not (list(cache.glob("vectors/*/features/[!.]*.safetensors")) and workers()):
        time.sleep(0.02)
    (victim := workers()[0]).kill()
    killed.append(victim.pid)


def run(cub, work):
    if loopback.is_inside():
        return compare(work)
    if not loopback.is_available():
        return {"skipped": loopback.MISSING}
    options = "--only", "cluster", "--work", work.absolute()
    inner = loopback.run("-m", "benchmarks", cub.absolute(), *options)
    if inner.returncode:
        raise SystemExit(inner.stderr)
    return json.loads(inner.stdout.splitlines()[-1])["cluster"]


def compare(work):
    photos, folder = dots.draw_set(work / f"dots-{PHOTOS}", PHOTOS), work.absolute() / "cluster"
    settings, killed = dots.settings(work.absolute() / "dots-models") | {"controls": False}, []
    shutil.rmtree(folder, ignore_errors=True)

    def fit(name, **more):
        os.environ["MCBM_CACHE"] = str(folder / name / "cache")
        return timed(mcbm.fit, photos.absolute(), out=folder / name / "run", **settings, **more)

    earlier, local = os.environ["MCBM_CACHE"], fit("local")
    node = {"num_cpus": 2, "object_store_memory": 2**29}
    with on_this_machine():
        cluster = Cluster(initialize_head=True, head_node_args=node | {"num_cpus": 1})
        try:
            cluster.add_node(**node)
            ray.init(cluster.address, log_to_driver=False)
            threading.Thread(
                target=kill_one, args=(folder / "ray/cache", killed), daemon=True
            ).start()
            remote, nodes = fit("ray", ray=cluster.address), len(ray.nodes())
        finally:
            ray.shutdown()
            cluster.shutdown()
            os.environ["MCBM_CACHE"] = earlier
    same = [a.state_dict().values() for a in (local[1], remote[1])]
    return {
        "nodes": nodes,
        "killed": len(killed),
        "seconds": {"local": local[0], "ray": remote[0]},
        "same_concepts": local[1].concepts == remote[1].concepts,
        "same_weights": all(torch.equal(a, b) for a, b in zip(*same, strict=True)),
    }
