"""The stages after extraction, at ImageNet's width and two numbers of synthetic rows (Linux)."""

import multiprocessing
import re
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from torch.nn import functional

from benchmarks.timing import timed
from mcbm import maths
from mcbm.annotators.embedding.annotator import Scorer
from mcbm.backbones.black_box import BlackBox
from mcbm.concepts import labels
from mcbm.concepts.examples import naming_examples
from mcbm.discovery.codes import Codes
from mcbm.discovery.quality import ReconstructionScorer
from mcbm.discovery.sae import Recipe, train_sae
from mcbm.model.heads import concept_values
from mcbm.model.layer import calibrated, fit_logits
from mcbm.sparse import ncc
from mcbm.sparse.problem import Problem
from mcbm.sparse.solver import solve_from
from mcbm.store.cache import scratch

FEATURES, LATENTS, CONCEPTS, CLASSES, EMBEDDING = 2048, 8192, 2648, 1000, 768
ROWS = (12_800, 128_000)
PASSES = 2
CPU = torch.device("cpu")


def synthetic(n):
    """Return memory-mapped features and annotator embeddings, the labels and the class means."""
    torch.manual_seed(0)
    means, y = torch.randn(CLASSES, FEATURES), torch.arange(n) % CLASSES
    features, embeddings = scratch(n, FEATURES), scratch(n, EMBEDDING)
    for rows in maths.chunks(n):
        features[rows] = (means[y[rows]] + torch.randn(len(y[rows]), FEATURES)).relu()
        embeddings[rows] = functional.normalize(features[rows, :EMBEDDING] - 0.56)
    return features, embeddings, y, means


def stages(n):
    """Run each stage, and yield its name."""
    features, embeddings, y, means = synthetic(n)
    everything, held = slice(0, n), slice(0, 1024)
    yield "drawing the data"
    sae = train_sae(features, features[held], Recipe(LATENTS, 0.4, epochs=1), CPU)
    yield "SAE, 1 epoch"
    codes = Codes.of(sae, features, CPU)
    box = BlackBox(means / 50, torch.zeros(CLASSES), True)
    counts = codes.totals(everything)[0]
    ReconstructionScorer(features[held], y[held], box, False).pruning_curve(sae, counts)
    yield "codes and pruning"
    units = codes.grouped([[j] for j in counts.topk(CONCEPTS).indices.tolist()], everything)
    naming_examples(units, features, everything, 0, lambda *_: None)
    yield "naming examples"
    scorer = Scorer(torch.randn(CONCEPTS, EMBEDDING), *torch.zeros(2, CONCEPTS))
    targets = labels.graded_targets(scorer, embeddings, n, units, 0.5)
    whitener = maths.Whitener(features, CPU)
    linear = fit_logits(features, targets, whitener, labels.GRADED_RIDGE, PASSES)
    layer = calibrated(*linear, features, labels.ternary_targets(scorer, embeddings))
    values = concept_values(layer, features)
    yield f"labels and concept layer, {PASSES} passes"
    problem = Problem(values, y)
    head = solve_from(problem, None, 1e-3, 0.99, 1e-3, PASSES)
    ncc(values, head.weight)
    yield f"head, {PASSES} rounds"


def measure(n):
    peak = 0

    def watch():
        nonlocal peak
        while True:
            status = Path("/proc/self/status").read_text()
            peak = max(peak, int(re.search(r"RssAnon:\s*(\d+)", status)[1]) * 1024)
            time.sleep(0.02)

    threading.Thread(target=watch, daemon=True).start()
    steps, seconds = stages(n), {}
    next(steps)
    while (step := timed(next, steps, None))[1]:
        seconds[step[1]] = step[0]
        print(f"{n:,} rows, {step[1]}: {step[0]:.0f} s, {peak / 1e9:.1f} GB", file=sys.stderr)
    return {"seconds": seconds, "total_s": sum(seconds.values()), "peak_private_gb": peak / 1e9}


def run(_cub, _work):
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool:
        small, large = pool.map(measure, ROWS)
    ratio = large["total_s"] / small["total_s"]
    return {ROWS[0]: small, ROWS[1]: large, "time_ratio": ratio, "row_ratio": ROWS[1] / ROWS[0]}
