"""The one path of every edit: into the log, onto the concepts, and out as a new model."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from mcbm import progress
from mcbm.concepts.corrections import corrected
from mcbm.data.given import kept_in
from mcbm.editing.edits import NO_CHANGE, Aim, Edit, Teach
from mcbm.editing.log import Entry, History, Log, Reversal, Task
from mcbm.errors import some
from mcbm.report.content import ReportContent
from mcbm.runtime.errors import McbmError, brief
from mcbm.store.files import stamp
from mcbm.store.records import key
from mcbm.store.stages import Stages
from mcbm.workflows.edit import Editor
from mcbm.workflows.finish import finish, on_test_photos
from mcbm.workflows.inspect import repeat_experiments
from mcbm.workflows.pictures import forget_excluded
from mcbm.workflows.reporting import report_content
from mcbm.workflows.saved import Saved, publish

Change = dict[str, Any]
"""The metrics "before" and "after" an edit."""


class Batch:
    """Edits that share one refit of the heads. Its maker holds the run's lock.

    An error that leaves it has a note, which says whether they were made.
    """

    def __init__(self, editor: Editor, log: Log, before: Saved) -> None:
        self._editor, self._log, self._before = editor, log, before
        log.catch_up()
        history = log.read()
        self._cut_short = [entry for entry in (*history.open, *history.untold) if entry.call]
        ids = [entry.id for entry in history.entries]
        self._made = set(
            ids[: ids.index(before.last_entry) + 1] if before.last_entry in ids else ()
        )
        self.submitted: list[Entry] = []
        self.keeps_answers = False
        """Whether answers outlast a failure, since the caller may have no other copy of them."""

    @property
    def editor(self) -> Editor:
        """The editor, brought up to date with the log."""
        self._editor.settle(self._log)
        return self._editor

    def submit(self, call: object, make: Callable[[], Edit | Reversal]) -> Edit | Reversal:
        """Make an edit, unless the same `call` made it before and was cut short."""
        entry = next((waiting for waiting in self._cut_short if waiting.call == key(call)), None)
        if is_new := entry is None:
            entry = Entry(make().anchored(self._editor.fitted.dataset), key(call))
        else:
            self._cut_short.remove(entry)
            progress.say(
                f"This is the command that was cut short, so it counts once: {entry.work}."
            )
        try:
            self._log.append(*[entry] * is_new)
            outcome = self._editor.settle(self._log).outcomes.get(entry.id)
        except BaseException as error:
            self._give_up([entry], error)
            raise
        if outcome and outcome.error == NO_CHANGE:
            progress.say(f"`{entry.work}`: {NO_CHANGE}")
        elif outcome and outcome.error:
            raise McbmError(outcome.error)
        self.submitted.append(entry)
        assert not isinstance(entry.work, Task)
        return entry.work

    def publish(self, page: Callable[[Saved, ReportContent], str]) -> Change:
        """Fit the heads, and replace the run's model."""
        editor, run = self._editor, self._editor.run
        last_written = stamp(run.model_file())
        try:
            history, cached = editor.settle(self._log), Stages(run.path)
            for entry in (entry for entry in self._cut_short if entry.id not in self._made):
                progress.say(f"Finishing an edit that was cut short: {entry.work}.")
            kept = kept_in(run.path, editor.fitted.dataset)
            if kept.photos != editor.fitted.dataset.photos:
                editor.fitted = replace(editor.fitted, dataset=kept)
            editor.fitted = forget_excluded(run, editor.fitted, editor.concepts.corrections)
            before = _as_scored_now(self._before, editor)
            history, refusal = self._without_impossible_target(history, cached)
            after = finish(editor, cached, every_level=False).following(before)
            effects = repeat_experiments(run, before, after, editor.features)
            content = report_content(after, editor.fitted, editor.features, cached, run)
            publish(run, after, editor.fitted, page(after, content), after.fitted == before.fitted)
            close_edits(self._log, history, _result(before, after) | {"shortcuts": effects})
        except BaseException as error:
            if stamp(run.model_file()) == last_written:
                self._give_up(self.submitted, error)
            elif self.submitted:  # They stay open, so that the same command again counts once.
                error.add_note(made(self.submitted))
            raise
        if refusal:
            also = f" Made all the same: {_listed(self.submitted)}." * bool(self.submitted)
            raise McbmError(f"The target is not set. {refusal}{also}")
        change: Change = {"before": before.metrics.plain(), "after": after.metrics.plain()}
        return change | ({"shortcuts": effects} if effects else {})

    def _without_impossible_target(self, history: History, cached: Stages) -> tuple[History, str]:
        """Refuse a new target that the data cannot support. Say why, if this batch has made it."""
        refusal = ""
        while entry := _new_target(history):
            with progress.muted():
                target = finish(self._editor, cached, every_level=False).metrics.target
            if not (target and target.problem):
                break
            self._log.close([entry], target.problem)
            if entry in self.submitted:
                self.submitted.remove(entry)
                refusal = target.problem
            history = self._editor.settle(self._log)
        return history, refusal

    def _give_up(self, entries: list[Entry], error: BaseException) -> None:
        """Close a failed command's entries, so that they never take effect."""
        waiting = [entry for entry in entries if entry.id not in self._made]
        failed = [e for e in waiting if not (self.keeps_answers and isinstance(e.work, Teach))]
        outcome = "Not made: {}."
        try:
            self._log.close(failed, brief(error))
        except McbmError:  # They stay open, as after a kill.
            outcome = "Not made yet: {}. If the log has it, the next edit or fit makes it."
        if failed:
            error.add_note(outcome.format(_listed(failed)))
        if len(failed) < len(waiting):
            error.add_note("Your answers are stored, and the next edit or fit takes them in.")
        if earlier := [entry for entry in entries if entry not in waiting]:
            error.add_note(made(earlier))


def _new_target(history: History) -> Entry | None:
    """Return the entry of the target in effect, if the model has never had it."""
    steps = [step.id for step in history.steps if isinstance(step.edit, Aim)]
    return next((entry for entry in history.open if entry.id in steps[-1:]), None)


def made(entries: list[Entry]) -> str:
    return f"Made: {_listed(entries)}. The same command again only prints its result."


def _listed(entries: list[Entry]) -> str:
    return some((entry.work for entry in entries), 3)


def close_edits(log: Log, history: History, result: dict[str, Any] | None = None) -> None:
    """Note that the model has taken in the open entries of this history."""
    done = (e for e in history.open if not isinstance(e.work, Task) or e.work.action == "learn")
    log.close([*done, *history.untold], result=result)


def _as_scored_now(before: Saved, editor: Editor) -> Saved:
    """Score the earlier model on today's test photos, so that correcting those is never a gain."""
    fitted = editor.fitted
    old, new = (corrected(fitted.dataset, x.corrections) for x in (before, editor.concepts))
    test = new.test
    if old.labels[test].equal(new.labels[test]) and old.used[test].equal(new.used[test]):
        return before
    now = on_test_photos(before.parts, before.aucs, fitted, replace(editor.features, dataset=new))
    metrics = replace(before.metrics, **vars(now), controls={})
    return replace(before, metrics=metrics, earlier_scores=[])


def _result(before: Saved, after: Saved) -> dict[str, Any]:
    known = {before.warning_kinds.get(text, text) for text in before.metrics.warnings}
    kinds = {text: after.warning_kinds.get(text, text) for text in after.metrics.warnings}
    return {
        "before": replace(before.metrics, main_measure=after.metrics.main_measure).main,
        "after": after.metrics.main,
        "words": [before.metrics.named_share, after.metrics.named_share],
        "confirmed": [before.metrics.confirmed_share, after.metrics.confirmed_share],
        "located": [before.metrics.located_share, after.metrics.located_share],
        "warnings": [text for text, kind in kinds.items() if kind not in known],
    }
