"""Extraction on a real local Ray, in a network namespace that has loopback alone."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from mcbm.backbones.loading import load_backbone
from mcbm.config import BackboneSettings, Compute, DataSettings
from mcbm.data.dataset import load_dataset
from mcbm.discovery.regions import find_clusters
from mcbm.features.extract import Extractor
from tests.support import loopback, tiny

ray = pytest.importorskip("ray")


class DiesOnce(nn.Module):
    """Kills the first worker that reaches its fourth batch."""

    def __init__(self, note):
        super().__init__()
        self.note, self.driver, self.batches = str(note), os.getpid(), 0

    def forward(self, pixels):
        if os.getpid() != self.driver:
            self.batches += 1
            if self.batches == 4 and not Path(self.note).exists():
                Path(self.note).touch()
                os.kill(os.getpid(), signal.SIGKILL)
        return pixels


@pytest.mark.slow
def test_ray_writes_the_same_cache_even_if_a_worker_is_killed(
    photos, tmp_path, monkeypatch, embedded, request
):
    if not loopback.is_inside():
        if not loopback.is_available():
            pytest.skip(loopback.MISSING)
        inner = loopback.run("-m", "pytest", request.node.nodeid, f"--basetemp={tmp_path}/inner")
        assert inner.returncode == 0 and "1 passed" in inner.stdout, inner.stdout + inner.stderr
        return
    ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])
    module = nn.Sequential(DiesOnce(tmp_path / "killed"), tiny.network())
    backbone = load_backbone(BackboneSettings(), torch.device("cpu"), module)
    listed = load_dataset(photos, DataSettings(), 0).photos
    plain = Extractor(backbone, Compute(), "it")(listed)
    few, local = listed.take(range(20)), Extractor(backbone, Compute(), "it")
    regions, _ = find_clusters(local(few, "cells"), 24, 0)
    pooled = local(few, regions)
    monkeypatch.setenv("MCBM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("RAY_worker_niceness", "0")  # or other tests starve the workers
    embedded.clear()
    started, popen = [], subprocess.Popen.__init__
    monkeypatch.setattr(
        subprocess.Popen,
        "__init__",
        lambda s, args, *a, **k: started.append(str(args)) or popen(s, args, *a, **k),
    )
    remote = Extractor(backbone, Compute(ray="local"), "it")
    torch.testing.assert_close(remote(listed), plain)
    torch.testing.assert_close(local(listed), plain)
    torch.testing.assert_close(remote(few, regions), pooled, atol=1e-3, rtol=1e-3)
    assert (tmp_path / "killed").exists() and not embedded
    assert any("--node_ip_address=127.0.0.1" in command for command in started)
    assert not any("dashboard.py" in command for command in started)
