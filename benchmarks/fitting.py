"""First fits with empty caches, against bare float32 passes of their image encoders.

With MCBM_OTHER, the `src` folder of another checkout, that version's fit is timed too.
"""

import json
import os
import subprocess
import sys
import tempfile
from statistics import mean

import torch
import transformers

from benchmarks.timing import timed
from mcbm.config import SIGLIP, Settings
from mcbm.data.layouts import cub_root, read_layout

BATCH = 16


def run(data, work):
    """`work` must not hold a cache yet. It is left with one, which other benchmarks reuse."""
    if (cache := work / "cache").exists():
        raise SystemExit(f"A first fit needs an empty cache, but {cache} exists.")
    dino = transformers.AutoModel.from_pretrained(Settings.backbone)
    siglip = transformers.AutoModel.from_pretrained(SIGLIP).vision_model
    transformers.AutoTokenizer.from_pretrained(SIGLIP)  # No download is timed.
    pixels, passes, seconds = torch.randn(BATCH, 3, 224, 224), [], {}

    def fit(name, cache, *flags, **variables):
        with torch.inference_mode():
            passes.append([timed(net, pixels)[0] / BATCH for net in (dino, siglip)])
        flags += ("--domain", "bird species") * bool(cub_root(data))
        call = [sys.executable, "-m", "mcbm", "fit", data, "--out", work / name, "--device=cpu"]
        environment = os.environ | {"MCBM_CACHE": str(cache)} | variables
        seconds[name] = timed(
            subprocess.run, [*call, *flags], env=environment, check=True, stdout=2
        )[0]

    with torch.inference_mode():
        dino(pixels), siglip(pixels)  # The first pass is slow.
    fit("grounded", cache)
    fit("cached", cache)
    with tempfile.TemporaryDirectory() as empty:
        if not cub_root(data):
            fit("no words", f"{empty}/1", "--no-words")
        if other := os.environ.get("MCBM_OTHER"):
            fit("other", f"{empty}/2", PYTHONPATH=other)
    photos = len(read_layout(data, Settings.columns).examples)
    backbone, annotator = (photos * mean(times) for times in zip(*passes, strict=True))
    seconds |= {"bare backbone": backbone, "bare encoders": backbone + annotator}
    pairs = [
        ("grounded", "bare encoders"),
        ("cached", "grounded"),
        ("no words", "bare backbone"),
        ("grounded", "other"),
    ]
    return {
        "precision": json.loads((work / "grounded" / "metrics.json").read_text())["precision"],
        "torch_uses": torch.backends.cpu.get_cpu_capability(),
        "seconds": seconds,
        "ratios": {f"{a} / {b}": seconds[a] / seconds[b] for a, b in pairs if {a, b} <= {*seconds}},
    }
