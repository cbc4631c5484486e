"""`mcbm demo` against the first release's, which is taken from git. Both start without a cache."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from huggingface_hub import snapshot_download

from benchmarks.timing import timed
from mcbm.config import SIGLIP, Settings

RELEASE = "3058130"
# That release ignores ATEN_CPU_CAPABILITY, and would run bfloat16 on kernels that lack it.
PROGRAM = """
import sys, torch
if torch.backends.cpu.get_cpu_capability() != "AVX512":
    torch.cpu._is_avx512_bf16_supported = lambda: False
from mcbm.cli import main
sys.exit(main())
"""


def seconds(folder, **environment):
    command = [sys.executable, "-c", PROGRAM, "demo", "--out", folder / "run", "--device", "cpu"]
    environment = os.environ | environment | {"MCBM_CACHE": str(folder / "cache")}
    return timed(subprocess.run, command, env=environment, check=True, stdout=2)[0]


def run(_cub, _work):
    for model in (SIGLIP, Settings.backbone):
        snapshot_download(model, allow_patterns=["*.json", "*.safetensors", "*.model"])
    with tempfile.TemporaryDirectory() as folder:
        source = subprocess.run(["git", "archive", RELEASE, "src"], check=True, capture_output=True)
        subprocess.run(["tar", "-x", "-C", folder], input=source.stdout, check=True)
        then = seconds(Path(folder, "then"), PYTHONPATH=str(Path(folder, "src")))
        now = seconds(Path(folder, "now"))
    return {"first_release_s": then, "now_s": now, "ratio": now / then}
