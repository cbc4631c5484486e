"""One explanation by the runtime, from a cold start, against `import torch`."""

from statistics import median

import mcbm
from benchmarks.birds import grounded_run
from benchmarks.edits import ROUNDS, python


def run(cub, work):
    mcbm.Run(grounded_run(cub, work)).export_onnx(file := work / "birds.onnx")
    command = "-m", "mcbm.runtime", "explain", file, next(cub.rglob("*.jpg"))
    pairs = [(python(*command), python("-c", "import torch")) for _ in range(ROUNDS)]
    seconds, ratio = (
        median(ours for ours, _ in pairs),
        median(ours / torch for ours, torch in pairs),
    )
    return {"seconds": seconds, "over_import_torch": ratio, "file_mb": file.stat().st_size / 1e6}
