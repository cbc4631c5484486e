"""Run benchmarks, and print one line of JSON for each."""

import argparse
import importlib
import json
import os
import tempfile
from pathlib import Path

NAMES = (
    "fitting",
    "runtimes",
    "edits",
    "classes",
    "head",
    "sae",
    "predict",
    "scale",
    "cluster",
    "report",
    "workbench",
    "adaptive",
    "teaching",
    "review",
    "shortcuts",
    "inspection",
    "pointing",
    "seeds",
    "shipping",
    "pass_or_fail",
    "copies",
)

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("data", type=Path, help="a data set; most benchmarks need CUB's layout")
parser.add_argument("--only", nargs="+", choices=NAMES, default=NAMES)
parser.add_argument("--work", type=Path, help="where to keep features and runs between calls")
options = parser.parse_args()

with tempfile.TemporaryDirectory() as temporary:
    work = options.work or Path(temporary)
    os.environ["MCBM_CACHE"] = str(work / "cache")
    for name in options.only:
        figures = importlib.import_module(f"benchmarks.{name}").run(options.data, work)
        print(json.dumps({name: figures}), flush=True)
