"""Kills, full disks, second writers, changed photos and damage."""

import errno
import itertools
import json
import os
import shutil
import signal
from pathlib import Path
from random import Random

import pytest
import torch

import mcbm
from mcbm.store import records
from mcbm.store.cache import VectorCache
from mcbm.store.files import caching_in, sweep_cache
from mcbm.store.run import Folder
from mcbm.workflows.saved import read_fitted
from tests.support import tiny
from tests.support.child import start_fit

FIXTURE = Path(__file__).parent / "fixtures"


def same_model(a, b):
    return all(
        (a / name).read_bytes() == (b / name).read_bytes()
        for name in ("metrics.json", "report.html")
    )


@pytest.mark.slow
def test_a_fit_killed_at_every_write_ends_as_an_undisturbed_one(
    fitted, photos, quick, tmp_path, empty_cache
):
    settings, signals = (
        quick | {"out": tmp_path / "run"},
        itertools.cycle([signal.SIGKILL, signal.SIGINT]),
    )
    kills, at_write, files = 0, 1, set()
    while kills < 80:
        process = start_fit(photos, settings, next(signals), at_write)
        process.join()
        if process.exitcode == 0:
            break
        # Let one more write through each time that the last kill left nothing new behind.
        now = {path for path in tmp_path.rglob("*.*") if ".partial" not in str(path)}
        now -= {*tmp_path.rglob("*.lock")}  # Each fit marks the cache with a lock of its own.
        kills, at_write, files = kills + 1, 3 if now != files else at_write + 2, now
    assert 8 < kills < 80 and same_model(tmp_path / "run", fitted)
    assert not [*tmp_path.rglob(".partial*"), *empty_cache.glob("in-use/*")]


def test_only_a_dead_writers_files_are_swept_from_the_cache(empty_cache):
    dead, alive = (VectorCache(name, "features").folder / ".partial-1" for name in "ab")
    with caching_in(alive.parent):
        dead.touch(), alive.touch()
        sweep_cache()
    assert not dead.exists() and alive.exists()


@pytest.mark.parametrize("call", ["os.fsync", "tempfile.TemporaryFile"])
def test_a_full_cache_is_named_with_the_cure(
    call, photos, quick, cli, empty_cache, tmp_path, monkeypatch
):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(call, full)
    status, _, err = cli("fit", photos, out=tmp_path / "run", **quick)
    assert status == 1 and f"The cache {empty_cache} is full" in err and "MCBM_CACHE" in err


@pytest.mark.slow
def test_a_full_disk_leaves_the_last_good_model(run, fitted, photos, quick, cli, monkeypatch):
    expected, real = mcbm.load(run).predict(photos / "test"), os.fsync
    for writes_left in range(1, 40):
        writes = itertools.count()

        def fsync(file, writes=writes, left=writes_left):
            if next(writes) >= left:
                raise OSError(errno.ENOSPC, "No space left on device")
            real(file)

        monkeypatch.setattr(os, "fsync", fsync)
        status, _, err = cli("fit", photos, out=run, **quick | {"lean": 0.9})
        if status == 0:
            break
        assert "No space left" in err and same_model(run, fitted)
        assert mcbm.load(run).predict(photos / "test") == expected
    assert status == 0 and writes_left > 3


def test_a_second_writer_is_refused(run, photos, quick, cli):
    with Folder(run).writing():
        assert "Another mcbm process" in cli("fit", photos, out=run, **quick)[2]
        assert "Another mcbm process" in cli("concepts", "drop", run, "red paint")[2]
        assert cli("predict", run, photos / "test")[0] == 0


@pytest.mark.parametrize("name", ["notes.txt", "run.json"])
def test_another_folder_is_never_overwritten(name, photos, quick, cli, tmp_path):
    (tmp_path / name).write_text('{"format": 1}')
    assert (
        cli("fit", photos, out=tmp_path, **quick)[0]
        == cli("fit", photos, out=tmp_path / name, **quick)[0]
        == 1
    )
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_changes_to_photos_redo_exactly_what_depends_on_them(run, own_photos, quick, embedded):
    def refit():
        before = set((run / "stages").iterdir())
        embedded.clear()
        mcbm.fit(own_photos, out=run, **quick)
        return sum(embedded), {
            p.name.split("-")[0] for p in set((run / "stages").iterdir()) - before
        }

    assert refit() == (0, set())
    tiny.picture("red", Random(71)).save(own_photos / "test" / "alfa" / "new.png")
    # Once for the backbone, once for the annotator. `monitor` compares with test photos too.
    assert refit() == (2, {"light"})
    changed = own_photos / "train" / "alfa" / "alfa-train0.png"
    times = changed.stat()
    tiny.picture("red", Random(72)).save(changed)
    os.utime(changed, ns=(times.st_atime_ns, times.st_mtime_ns))
    photos, stages = refit()
    assert photos == 2 and {"probe", "discovery", "head"} <= stages
    changed.rename(own_photos / "train" / "bravo" / changed.name)
    photos, stages = refit()
    assert photos == 0 and {"probe", "head"} <= stages


def damage(path):
    content = bytearray(path.read_bytes())
    content[-9] ^= 0x55
    path.write_bytes(content)


@pytest.mark.slow
def test_damaged_caches_and_stages_are_rebuilt(fitted, photos, quick, tmp_path, empty_cache):
    mcbm.fit(photos, out=tmp_path / "run", **quick)
    for harm in (damage, lambda path: path.write_bytes(b"junk" * 999)):
        for path in [*tmp_path.rglob("*.safetensors"), empty_cache / "photos.sqlite"]:
            harm(path)
        (tmp_path / "run" / "model.safetensors").unlink()
        mcbm.fit(photos, out=tmp_path / "run", **quick)
        assert same_model(tmp_path / "run", fitted)
        assert mcbm.load(tmp_path / "run").classes == list(tiny.CLASSES)


@pytest.mark.parametrize(
    ("pattern", "harm", "cause"),
    [
        ("model.safetensors", damage, "is damaged"),
        ("model.safetensors", Path.unlink, "has not finished"),
        ("backbone-*/model.safetensors", damage, "is damaged"),
        ("backbone-*", shutil.rmtree, "is damaged"),
        ("run.json", lambda path: path.write_text("{"), "is damaged"),
        ("run.json", Path.unlink, "not an mcbm run"),
        (
            "run.json",
            lambda path: path.write_text(path.read_text().replace('"format": ', '"format": 9')),
            "Upgrade",
        ),
    ],
)
def test_a_damaged_or_newer_run_gets_a_clear_message(pattern, harm, cause, run):
    harm(next(run.glob(pattern)))
    with pytest.raises(mcbm.McbmError, match=cause):
        mcbm.load(run)


def test_a_run_holds_no_pickles(fitted):
    kinds = {path.suffix for path in fitted.rglob("*") if path.is_file() and path.name != ".lock"}
    assert kinds == {".safetensors", ".json", ".html"}


def test_a_format_1_run_still_opens_whole_and_predicts_the_same(tmp_path):
    """Never make this fixture again: it stands for the runs that users have stored."""
    from mcbm.workflows.saved import read_saved

    run = shutil.copytree(FIXTURE / "format-1", tmp_path / "run")
    model = mcbm.load(run)
    for expected in json.loads((FIXTURE / "format-1.json").read_text()):
        (prediction,) = model.predict(FIXTURE / expected["image"])
        assert (prediction.label, prediction.probability) == (
            expected["label"],
            pytest.approx(expected["probability"], abs=1e-4),
        )
        assert prediction.concepts == pytest.approx(expected["concepts"], abs=1e-3)
    assert mcbm.Run(run).evaluate()["edits"] and mcbm.Run(run).concepts()[0]["classes"]
    assert read_fitted(Folder(run), read_saved(Folder(run))).draft.discovery.curve


@pytest.mark.parametrize("tensors", [[], [torch.arange(3)]])
def test_a_record_may_be_longer_than_a_safetensors_header(tensors, tmp_path):
    record = ["é" * 2**20] * 17, tensors  # Its JSON has 107 MB, as a million paths do.
    records.save(tmp_path / "long", record)
    assert records.key(
        records.load(tmp_path / "long", tuple[list[str], list[torch.Tensor]])
    ) == records.key(record)
