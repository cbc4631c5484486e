"""Drawn sequences of edits, undos, fits, renamed folders, new tags and kills, and a plain model."""

from functools import partial
from pathlib import Path
from random import Random

import pytest

import mcbm
from tests.support import tiny
from tests.test_lapses import rename_classes, retag
from tests.test_log import Killed, killed_at, state


class Person:
    """Each edit leaves a state, and undo and redo move among those.

    A state is by (what, of which). Classes go by their first names, and photos by their files'.
    """

    def __init__(self, seed, data, out, settings):
        self.random, self.data, self.out, self.settings = Random(seed), data, out, settings
        self.states, self.undone, self.kills = [{}], [], 0
        self.folders = {name: name for name in tiny.CLASSES}
        self.do(self.fit)
        self.splits = {Path(row["image"]).name: row["split"] for row in mcbm.Run(out).table()}
        self.watched = self.random.sample(sorted(self.splits), 3)

    def fit(self, seed=0):
        mcbm.fit(self.data, out=self.out, **self.settings, seed=seed, controls=False)

    def do(self, command, *arguments):
        """Run a command. If it is killed, run it again."""

        def call():
            chosen = getattr(mcbm.Run(self.out), command) if isinstance(command, str) else command
            chosen(*arguments)

        try:
            with killed_at(self.random.randrange(16)):
                call()
        except Killed:
            self.kills += 1
            call()

    def edit(self, what, which, value, command, *arguments):
        self.do(command, *arguments)
        self.states.append(self.states[-1] | {(what, which): value})
        self.undone = []

    def path(self, name):
        return next(self.data.rglob(name))

    def step(self, number):
        random, now, concepts = self.random, self.states[-1], state(self.out)[0]
        id, (name, _) = random.choice(sorted(concepts.items()))
        photo, label = random.choice(self.watched), random.choice(list(tiny.CLASSES))
        path, new = self.path(photo), f"name {number}"
        rule = random.choice([r for r in ("for", "never") if r != now.get(("rule", id))])
        yes, no = (
            [self.path(f"{c}-train{n}.png") for n in range(number, number + 4)]
            for c in ("alfa", "bravo")
        )
        yes, no = ([p for p in side if p.name not in self.watched] for side in (yes, no))
        edits = [
            ("name", id, new, "rename", name, new),
            ("rule", id, rule, "rule", name, self.folders["alfa"], rule),
            ("taught", id, True, "teach", name, yes, no),
            *[("dropped", id, True, "drop", name)] * (len(concepts) > 4),
            ("out", photo, False, "include", path)
            if now.get(("out", photo))
            else ("out", photo, True, "exclude", path),
            *[("label", photo, label, "relabel", {path: self.folders[label]})]
            * (label != now.get(("label", photo), photo.split("-")[0])),
        ]
        options = [partial(self.edit, *edit) for edit in edits]
        options += [partial(self.refit, number)] * 2
        options += [partial(self.reverse, "undo", self.states, self.undone)] * 2 * bool(now)
        options += [partial(self.reverse, "redo", self.undone, self.states)] * 3 * bool(self.undone)
        random.choice(options)()

    def reverse(self, command, source, target):
        self.do(command)
        target.append(source.pop())

    def refit(self, number):
        """Tag a file, swap two folders' names or rename one, and fit again."""
        retag(self.path(self.random.choice(self.watched)), f"tag {number}")
        one, other = self.random.sample(sorted(self.folders.values()), 2)
        names = self.random.choice([{one: other, other: one}, {one: f"class {number}"}])
        rename_classes(self.data, names)
        self.folders = {first: names.get(name, name) for first, name in self.folders.items()}
        self.do(self.fit, number)

    def check(self):
        now, (concepts, edits) = self.states[-1], state(self.out)
        assert len(edits) == len(self.states) - 1
        for id in {id for what, id in now if what not in ("out", "label")}:
            assert (id not in concepts) == (("dropped", id) in now)
            if id in concepts:
                name, rules = concepts[id]
                rule = {self.folders["alfa"]: now["rule", id]} if ("rule", id) in now else {}
                assert (name, rules) == (now.get(("name", id), name), rule)
        rows = mcbm.Run(self.out).table()
        assert {Path(row["image"]).name: (row["label"], row["split"]) for row in rows} == {
            photo: (self.folders[now.get(("label", photo), photo.split("-")[0])], split)
            for photo, split in self.splits.items()
            if not now.get(("out", photo))
        }


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8))
def test_the_run_follows_a_plain_model_of_what_a_person_did(seed, own_photos, quick, tmp_path):
    person = Person(seed, own_photos, tmp_path / "run", quick)
    for number in range(20):
        person.step(number)
        person.check()
    assert person.kills > 2
