"""The one path of every edit: into the log, onto the concepts, and out as a new model."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from mcbm import progress
from mcbm.data.given import kept_in
from mcbm.editing.edits import NO_CHANGE, Edit, Teach
from mcbm.editing.log import Entry, History, Log, Reversal, Task
from mcbm.report.content import ReportContent
from mcbm.runtime.errors import McbmError, brief
from mcbm.store.records import key
from mcbm.store.stages import Stages
from mcbm.workflows.edit import Editor
from mcbm.workflows.finish import finish, report_content
from mcbm.workflows.inspect import repeat_experiments
from mcbm.workflows.saved import Saved, publish

Change = dict[str, Any]
"""The metrics "before" and "after" an edit."""


class Batch:
    """Edits that share one refit of the heads. Its maker holds the run's lock."""

    def __init__(self, editor: Editor, log: Log, before: Saved) -> None:
        self._editor, self._log, self._before = editor, log, before
        log.append()  # A run of an older format gets its log before anything is replayed.
        self._cut_short = [entry for entry in log.read().open if entry.call]
        self._submitted: list[Entry] = []

    @property
    def editor(self) -> Editor:
        """The editor, brought up to date with the log."""
        self._editor.settle(self._log)
        return self._editor

    def submit(self, call: object, make: Callable[[], Edit | Reversal]) -> Edit | Reversal:
        """Make an edit, unless the same `call` made it before and was cut short."""
        entry = next((waiting for waiting in self._cut_short if waiting.call == key(call)), None)
        if entry is None:
            self._log.append(entry := Entry(make(), key(call)))
        else:
            self._cut_short.remove(entry)
        try:
            outcome = self._editor.settle(self._log).outcomes.get(entry.id)
        except BaseException as error:
            self._give_up([entry], error)
            raise
        if outcome and outcome.error == NO_CHANGE:
            progress.say(f"`{entry.work}`: {NO_CHANGE}")
        elif outcome and outcome.error:
            raise McbmError(outcome.error)
        self._submitted.append(entry)
        assert not isinstance(entry.work, Task)
        return entry.work

    @property
    def has_edits(self) -> bool:
        return bool(self._submitted)

    def publish(self, page: Callable[[Saved, ReportContent], str]) -> Change:
        """Fit the heads, and replace the run's model."""
        try:
            editor, before, run = self._editor, self._before, self._editor.run
            history, cached = editor.settle(self._log), Stages(run.path)
            for entry in self._cut_short:
                progress.say(f"Finishing an edit that was cut short: {entry.work}.")
            kept = kept_in(run.path, editor.fitted.dataset)
            if kept.photos != editor.fitted.dataset.photos:
                editor.fitted = replace(editor.fitted, dataset=kept)
            after = finish(editor, cached, every_level=False).following(before)
            effects = repeat_experiments(run, before, after, editor.features)
            content = report_content(after, editor.fitted, editor.features, cached, run)
            publish(run, after, editor.fitted, page(after, content), after.fitted == before.fitted)
            close_edits(self._log, history, _result(before, after) | {"shortcuts": effects})
        except BaseException as error:
            self._give_up(self._submitted, error)
            raise
        change: Change = {"before": before.metrics.plain(), "after": after.metrics.plain()}
        return change | ({"shortcuts": effects} if effects else {})

    def _give_up(self, entries: list[Entry], error: BaseException) -> None:
        """Close a failed command's entries, so that they never take effect. Answers stay open."""
        with suppress(McbmError):  # They stay open then, as after a kill.
            self._log.close((e for e in entries if not isinstance(e.work, Teach)), brief(error))


def close_edits(log: Log, history: History, result: dict[str, Any] | None = None) -> None:
    """Note that the model has taken in the open entries of this history."""
    done = (e for e in history.open if not isinstance(e.work, Task) or e.work.action == "learn")
    log.close(done, result=result)


def _result(before: Saved, after: Saved) -> dict[str, Any]:
    known = {before.warning_kinds.get(text, text) for text in before.metrics.warnings}
    kinds = {text: after.warning_kinds.get(text, text) for text in after.metrics.warnings}
    return {
        "before": replace(before.metrics, main_measure=after.metrics.main_measure).main,
        "after": after.metrics.main,
        "warnings": [text for text, kind in kinds.items() if kind not in known],
    }
