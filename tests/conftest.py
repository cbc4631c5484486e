import gc
import os
import shutil
from pathlib import Path

import pytest
import torch

import mcbm
from mcbm.backbones.backbone import Backbone
from mcbm.cli import keep_freed_memory, main
from mcbm.grounding import lean
from mcbm.store.stages import stage
from tests.support import tiny, varied
from tests.support.browser import chromium, watched_page
from tests.support.server import Server

gc.set_threshold(200_000)  # as the command does


def pytest_sessionfinish():
    gc.freeze()  # or pytest's last collections walk all of torch's objects, several times


@pytest.fixture(scope="session", autouse=True)
def surroundings(tmp_path_factory):
    torch.set_num_threads(1)  # Tiny tensors gain nothing from more.
    keep_freed_memory()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MCBM_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setattr(os, "fsync", lambda _: None)  # No test cuts the power.
        patch.setenv("MCBM_DATA", str(tmp_path_factory.mktemp("data")))
        for name in ("OPENAI_API_KEY", "OPENAI_BASE_URL"):
            patch.delenv(name, raising=False)
        yield


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MCBM_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    return tiny.draw_photos(tmp_path_factory.mktemp("photos"))


@pytest.fixture
def own_photos(photos, tmp_path):
    return shutil.copytree(photos, tmp_path / "photos")


@pytest.fixture(scope="session")
def quick(tmp_path_factory):
    """The settings of a whole fit by the paper's method, which takes a second or two."""
    folder = tmp_path_factory.mktemp("models")
    (folder / "phrases.txt").write_text("\n".join(tiny.PHRASES))
    return {
        "backbone": str(tiny.save_backbone(folder / "backbone")),
        "annotator": f"siglip:{tiny.save_clip(folder / 'clip')}",
        "vocabulary": folder / "phrases.txt",
        "sae": {"width": 12, "penalty": 0.15, "epochs": 80},
        "ncc": 2,
        "grounding": "off",
        "layer_passes": 25,
        "device": "cpu",
    }


@pytest.fixture(scope="session")
def fitted(photos, quick, tmp_path_factory):
    out = tmp_path_factory.mktemp("runs") / "run"
    mcbm.fit(photos, out=out, **quick)
    return out


@pytest.fixture
def run(fitted, tmp_path):
    return shutil.copytree(fitted, tmp_path / "run")


@pytest.fixture
def server():
    with Server() as running:
        yield running
        running.shutdown()


@pytest.fixture
def cli(capsys):
    """Run the command, and return its status, stdout and stderr. Keywords become flags."""

    def flags(settings, prefix="--"):
        for name, value in settings.items():
            if isinstance(value, dict):
                yield from flags(value, f"{prefix}{name}.")
            else:
                yield prefix + name.replace("_", "-") + ("" if value is True else f"={value}")

    def call(*arguments, **settings):
        capsys.readouterr()
        status = main([*map(str, arguments), *flags(settings)])
        return status, *capsys.readouterr()

    return call


@pytest.fixture
def embedded(monkeypatch):
    """The photos in every batch that goes through any model from now on, less its filler."""
    sizes, real = [], Backbone.encode_crops

    def counted(backbone, crops):
        sizes.append(len(crops.unique(dim=0)))
        return real(backbone, crops)

    monkeypatch.setattr(Backbone, "encode_crops", counted)
    return sizes


@pytest.fixture(scope="session")
def real_photos():
    folder = os.environ.get("MCBM_TEST_DATA")
    if not folder:
        pytest.skip("MCBM_TEST_DATA does not name a folder with blood, cub50, flowers and isic2018")
    return Path(folder)


@pytest.fixture(scope="session")
def pair_photos(tmp_path_factory):
    return varied.draw_pairs(tmp_path_factory.mktemp("pairs"))


@pytest.fixture(scope="session")
def by_default(quick):
    """Like `quick`, but with the default grounding and NCC."""
    return {name: value for name, value in quick.items() if name not in ("grounding", "ncc")}


@pytest.fixture(scope="session")
def grounded(pair_photos, by_default, tmp_path_factory):
    """It has both kinds of concept. Left to choose its lean, it could do with words alone."""
    out = tmp_path_factory.mktemp("runs") / "grounded"
    mcbm.fit(pair_photos, out=out, **by_default, lean=varied.LEAN)
    return out


@pytest.fixture(scope="session")
def with_overall_looks(pair_photos, by_default, tmp_path_factory):
    """It has all three kinds. Cross-validation would find no need of whole-photo patterns."""

    @stage("lean")
    def told(*_) -> lean.Leaning:
        return lean.Leaning(varied.LEAN, 3)

    out = tmp_path_factory.mktemp("runs") / "overall"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lean, "choose_leaning", told)
        mcbm.fit(pair_photos, out=out, **by_default, controls=False)
    return out


@pytest.fixture
def grounded_run(grounded, tmp_path):
    return shutil.copytree(grounded, tmp_path / "grounded")


@pytest.fixture(scope="session")
def nasty(photos, quick, tmp_path_factory):
    """Photos and their edited run, with markup in the names of files, a class and a concept."""
    folder = tmp_path_factory.mktemp("nasty")
    rows = ["image,label,split"]
    for path in sorted(photos.rglob("*.png")):
        shutil.copy(path, folder / f"<b>{path.name}")
        label = "bravo" if path.stem == "delta-test0" else path.parent.name  # for a mistake
        rows.append(f"<b>{path.name},{label.replace('alfa', tiny.NASTY)},{path.parent.parent.name}")
    (folder / "labels.csv").write_text("\n".join(rows))
    model = mcbm.fit(folder / "labels.csv", out=folder / "run", **quick, domain="<b>toys")
    mcbm.Run(folder / "run").rename(model.concepts[0], f"{tiny.NASTY} too")
    return folder


@pytest.fixture(scope="module")
def browser():
    with chromium() as running:
        yield running


@pytest.fixture
def page(browser):
    with watched_page(browser) as watched:
        yield watched
