"""A first `fit` against its encoders' bare forward passes, and a `fit` with cached embeddings."""

import os
import subprocess
import sys
from statistics import mean

import torch
import transformers

from benchmarks.timing import timed
from mcbm.backbones.devices import has_fast_bfloat16
from mcbm.config import SIGLIP, Settings
from mcbm.data.dataset import load_dataset
from mcbm.store import records

BATCH = 16


def run(cub, work):
    """`work` must not hold a cache yet. It is left with one, which other benchmarks reuse."""
    cache = work / "cache"
    if cache.exists():
        raise SystemExit(f"A first fit needs an empty cache, but {cache} exists.")
    dino = transformers.AutoModel.from_pretrained(Settings.backbone)
    siglip = transformers.AutoModel.from_pretrained(SIGLIP)
    transformers.AutoTokenizer.from_pretrained(SIGLIP)  # No download is timed.
    pixels, tokens = torch.randn(BATCH, 3, 224, 224), torch.randint(1000, (BATCH, 64))

    @torch.inference_mode()
    def seconds_each():
        photo = timed(lambda: (dino(pixels), siglip.vision_model(pixels)))[0]
        return photo / BATCH, timed(lambda: siglip.text_model(tokens))[0] / BATCH

    def fit(out):
        command = ["fit", cub, "--out", work / out, "--device", "cpu", "--grounding", "off"]
        environment = os.environ | {"MCBM_CACHE": str(cache)}
        call = [sys.executable, "-m", "mcbm", *command]
        return timed(lambda: subprocess.run(call, env=environment, check=True, stdout=2))[0]

    seconds_each()
    samples = [seconds_each() for _ in range(3)]
    first = fit("first")
    samples += [seconds_each() for _ in range(3)]
    cached = fit("cached")
    photos = len(load_dataset(cub, Settings(), 0).photos)
    prompts = sum(len(records.peek(f, "ids")) for f in cache.glob("vectors/*/text/*.safetensors"))
    per_photo, per_prompt = map(mean, zip(*samples, strict=True))
    bare = photos * per_photo + prompts * per_prompt
    return {
        "bfloat16": has_fast_bfloat16(torch.device("cpu")),
        "photos": photos,
        "prompts": prompts,
        "bare_image_encoders_s": photos * per_photo,
        "bare_text_encoder_s": prompts * per_prompt,
        "first_fit_s": first,
        "cached_fit_s": cached,
        "first_over_bare": first / bare,
        "cached_over_first": cached / first,
    }
