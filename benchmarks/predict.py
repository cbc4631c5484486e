"""`predict` from JPEG files against the bare backbone on ready tensors, both in float32."""

from statistics import median

import torch
import transformers

import mcbm
from benchmarks.birds import default_run
from benchmarks.timing import timed

PHOTOS, BATCH = 64, 16


def run(cub, work):
    folder, fitted, _ = default_run(cub, work)
    model, paths = mcbm.load(folder), fitted.dataset.photos.paths[-PHOTOS:]
    net = transformers.AutoModel.from_pretrained(fitted.settings["backbone"])
    batches = torch.stack([model.preprocess(path) for path in paths]).split(BATCH)

    @torch.inference_mode()
    def bare():
        for batch in batches:
            net(batch)

    net(batches[0][:2])
    pairs = [(timed(model.predict, paths)[0], timed(bare)[0]) for _ in range(3)]
    return {
        "predict_ms_per_photo": 1000 * median(a for a, _ in pairs) / PHOTOS,
        "bare_ms_per_photo": 1000 * median(b for _, b in pairs) / PHOTOS,
        "ratio": median(a / b for a, b in pairs),
    }
