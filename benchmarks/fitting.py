"""A first default `fit` against its image encoders' bare float32 passes, and a cached one."""

import json
import os
import subprocess
import sys
from statistics import mean

import torch
import transformers

from benchmarks.timing import timed
from mcbm.config import SIGLIP, Settings
from mcbm.data.dataset import load_dataset

BATCH = 16


def run(cub, work):
    """`work` must not hold a cache yet. It is left with one, which other benchmarks reuse."""
    cache = work / "cache"
    if cache.exists():
        raise SystemExit(f"A first fit needs an empty cache, but {cache} exists.")
    dino = transformers.AutoModel.from_pretrained(Settings.backbone)
    siglip = transformers.AutoModel.from_pretrained(SIGLIP)
    transformers.AutoTokenizer.from_pretrained(SIGLIP)  # No download is timed.
    pixels = torch.randn(BATCH, 3, 224, 224)

    @torch.inference_mode()
    def seconds_a_photo():
        return timed(lambda: (dino(pixels), siglip.vision_model(pixels)))[0] / BATCH

    def fit(out):
        command = ["fit", cub, "--out", work / out, "--device", "cpu", "--domain", "bird species"]
        environment = os.environ | {"MCBM_CACHE": str(cache)}
        call = [sys.executable, "-m", "mcbm", *command]
        return timed(lambda: subprocess.run(call, env=environment, check=True, stdout=2))[0]

    samples = [seconds_a_photo() for _ in range(2)][1:]
    first = fit("grounded")
    samples.append(seconds_a_photo())
    cached = fit("cached")
    samples.append(seconds_a_photo())
    bare = len(load_dataset(cub, Settings(), 0).photos) * mean(samples)
    return {
        "precision": json.loads((work / "grounded" / "metrics.json").read_text())["precision"],
        "bare_s": bare,
        "first_fit_s": first,
        "cached_fit_s": cached,
        "first_over_bare": first / bare,
        "cached_over_first": cached / first,
    }
