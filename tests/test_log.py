"""The log: an edit counts once, whatever fails or is repeated, and undo takes back just one."""

import errno
import itertools
import json
import os
import shutil
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

import mcbm
from mcbm.editing.log import Log
from mcbm.store.database import Database, StorageError
from mcbm.store.run import Folder
from mcbm.workflows.saved import open_log
from tests.support import tiny
from tests.support.browser import serving, until
from tests.test_workbench import answer, taught, training_photos


class Killed(BaseException):
    pass


@contextmanager
def killed_at(step):
    """From the n-th write on, to the log or of a file, nothing more reaches the disk."""
    steps = itertools.count()

    def dying(real):
        def call(*arguments):
            if next(steps) >= step:
                raise Killed
            return real(*arguments)

        return call

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Path, "replace", dying(Path.replace))
        patch.setattr(Log, "append", dying(Log.append))
        yield


def state(run):
    """Each concept's name and rules, and the edits. metrics.json must be the model's."""
    metrics = mcbm.Run(run).evaluate()
    assert json.loads((run / "metrics.json").read_text()) == metrics
    return {c["id"]: (c["name"], c["rules"]) for c in mcbm.Run(run).concepts()}, metrics["edits"]


@pytest.mark.parametrize("command", ["undo", "teach"])
def test_a_command_killed_at_any_write_counts_once_when_repeated(command, run, photos, tmp_path):
    first, second, *_ = mcbm.load(run).concepts
    with (opened := mcbm.Run(run)).batch():
        opened.rename(first, "one"), opened.rename(second, "two")
    lesson = ["warm", *(sorted(photos.glob(f"train/{name}/*"))[:3] for name in ("alfa", "bravo"))]
    arguments, expected = ([], 1) if command == "undo" else (lesson, 3)
    for step in itertools.count():
        copy = shutil.copytree(run, tmp_path / str(step))
        with suppress(Killed), killed_at(step):
            getattr(mcbm.Run(copy), command)(*arguments)
            break
        getattr(mcbm.Run(copy), command)(*arguments)
        assert len(state(copy)[1]) == expected
    assert step > 5


def test_an_edit_that_fails_on_a_full_disk_has_no_effect_later(run, cli, monkeypatch):
    first, second, third, *_ = mcbm.load(run).concepts
    mcbm.Run(run).rename(first, "one"), mcbm.Run(run).rename(second, "two")

    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        assert cli("concepts", "undo", run)[0] == cli("concepts", "drop", run, third)[0] == 1
    assert f"Undone: rename {second!r} as 'two'" in cli("concepts", "undo", run)[1]
    assert mcbm.load(run).concepts[:3] == ["one", second, third]
    assert "Redone: rename" in cli("concepts", "redo", run)[1]
    assert "no edit to redo" in cli("concepts", "redo", run)[2]


@pytest.mark.parametrize("lost", ["model.safetensors", "fitted-*", "behaviour.*", "log.sqlite"])
def test_no_single_file_holds_the_only_copy_of_the_edits(lost, run, photos, quick):
    first, second, *_ = mcbm.load(run).concepts
    mcbm.Run(run).rename(first, "one"), mcbm.Run(run).drop(second)
    before, file = state(run), next(run.glob(lost))
    file.unlink() if lost == "log.sqlite" else file.write_bytes(b"junk")
    mcbm.fit(photos, out=run, **quick)
    assert state(run) == before


def test_a_damaged_log_is_left_as_it_is(run, cli):
    mcbm.Run(run).rename(mcbm.load(run).concepts[0], "one")
    (run / "log.sqlite").write_bytes(b"junk" * 999)
    status, _, err = cli("concepts", "undo", run)
    assert status == 1 and "log.sqlite" in err and "one" in mcbm.load(run).concepts
    assert (run / "log.sqlite").read_bytes() == b"junk" * 999


def test_a_merge_obeys_all_rules_and_leaves_a_concept_that_classes_may_use(grounded_run):
    run = mcbm.Run(grounded_run)
    with run.batch():
        run.rule("red paint", "alfa", "for"), run.rule("yellow paint", "alfa", "against")
        run.merge("red paint", "yellow paint"), run.merge("green paint", "blue paint", name="cool")
        run.keep("red paint", "cool")
    red, cool = run.concepts()
    assert red["rules"] == {"alfa": "never"} and "alfa" not in red["classes"]
    assert max(cool["classes"].values()) > 0


def test_a_merge_is_present_wherever_one_of_its_parts_was(grounded_run, pair_photos):
    def present(name):
        return [result.concepts[name] > 0 for result in mcbm.load(grounded_run).predict(paths)]

    paths = sorted(pair_photos.glob("test/*/*.png"))
    parts = list(zip(present("red paint"), present("green paint"), strict=True))
    assert {sum(flags) for flags in parts} == {0, 1, 2}
    mcbm.Run(grounded_run).merge("red paint", "green paint", name="either paint")
    assert present("either paint") == [any(flags) for flags in parts]


def test_a_swap_of_names_is_made_once_if_the_server_dies_before_noting_it(run, monkeypatch):
    first, second, *_ = mcbm.load(run).concepts
    with serving(run) as client, monkeypatch.context() as patch:
        patch.setattr("mcbm.workbench.worker.Worker._work", lambda self, _: self._stopped.wait(1))
        for id, old, new in (("a", first, "spare"), ("b", second, first), ("c", "spare", second)):
            job = client.call("jobs", action="rename", names=[old], new=new, id=id)["id"]
        assert client.call("jobs", action="rename", names=["spare"], new="x", id="c")["id"] == job
    with monkeypatch.context() as patch, mcbm.Run(run).batch():
        patch.setattr("mcbm.workflows.batch.close_edits", lambda *_: None)
    assert len(open_log(Folder(run)).read().open) == 3
    with serving(run) as client:
        assert "error" not in client.result(job)
    assert mcbm.load(run).concepts[:2] == [second, first] and len(state(run)[1]) == 3


def test_a_page_of_answers_is_one_edit_through_a_refit_and_a_rename(run):
    with serving(run) as client:
        photos, concept = training_photos(client, 15), client.call("lesson", name="warm")["id"]
        for number, photo in enumerate(photos):
            if number == 8:
                client.order("learn")
            answer(client, photo, number % 2 == 0, concept_id=concept)
        client.order("learn")
        assert state(run)[1] == ["teach 'warm' with 15 answers"]
        client.order("undo", last=client.call("status")["last"]["key"])
        assert not taught(run) and "warm" not in mcbm.load(run).concepts
        client.order("redo", last=client.call("status")["undone"]["key"])

        mcbm.Run(run).rename("warm", "hot")
        answer(client, photos[0], False, concept_id=concept)
        client.order("learn")
        assert until(lambda: client.call("status")["taught"]) == [["hot", 15]]
    assert "warm" not in mcbm.load(run).concepts


def test_an_answer_that_cannot_be_stored_is_not_refused_and_counts_once(run, monkeypatch):
    def broken(_):
        raise StorageError("The disk is full.")

    with serving(run) as client:
        body = {"concept": "warm", "digest": training_photos(client, 1)[0]["digest"], "page": "1"}
        with monkeypatch.context() as patch:
            patch.setattr(Database, "transaction", broken)
            assert client.post("/api/answers", json=body | {"present": True}).status_code == 503
        for id, present in (("a", True), ("b", False), ("a", True)):
            client.call("answers", **body, present=present, id=id)
    assert list(taught(run).values()) == [False]


@pytest.mark.slow
def test_a_queued_name_of_a_region_does_not_land_on_another_fit(
    grounded_run, pair_photos, by_default
):
    with Folder(grounded_run).writing(), serving(grounded_run) as client:
        client.call("jobs", action="name_region", region=1, new="the core")
    other = {"backbone": tiny.network(), "preprocess": {"size": 48}, "controls": False}
    mcbm.fit(pair_photos, out=grounded_run, **by_default | other)
    assert "the core" not in [region["name"] for region in mcbm.Run(grounded_run).regions()]
    with serving(grounded_run) as client:
        assert "another fit's regions" in client.result(1)["error"]
