"""From the page's orders to entries of the log."""

from dataclasses import replace
from uuid import uuid4

from mcbm.concepts.corrections import Correction
from mcbm.data.known import short_name
from mcbm.editing.edits import (
    Aim,
    Correct,
    Drop,
    Edit,
    Keep,
    Merge,
    NameRegion,
    Remove,
    Rename,
    Rule,
    Skip,
)
from mcbm.editing.log import Entry, History, Reversal, Task
from mcbm.model.concept import Ref
from mcbm.model.target import Target
from mcbm.runtime.errors import McbmError
from mcbm.runtime.names import fold, spelled_as, tidy
from mcbm.store.run import Folder
from mcbm.workbench import review
from mcbm.workbench.requests import Order
from mcbm.workbench.snapshot import Snapshot
from mcbm.workflows.findings import read_findings
from mcbm.workflows.inspect import chosen

_TASKS = {
    "learn": "Update the model with your answers",
    "inspect": "Inspect the model",
    "locate": "Find the photos",
    "export": "Export the model",
}


def entry_for(order: Order, now: Snapshot, history: History, run: Folder) -> Entry:
    """Turn an order into a log entry. Its concepts are fixed now, however long it waits."""
    work = _work(order, now, history, run)
    work = work if isinstance(work, Task) else work.anchored(now.fitted.dataset)
    return Entry(work, order=order.model_dump(), id=order.id or uuid4().hex)


def title(entry: Entry) -> str:
    """Say what an order does, and to what."""
    work = entry.work
    if isinstance(work, Task):
        return _TASKS[work.action]
    if isinstance(work, Remove) and entry.order:
        return f"Remove the shortcut {entry.order['names'][0]} of {work.mark.label!r}"
    text = in_short(work) if not isinstance(work, Reversal) else f"{work.action} “{work.text}”"
    return text[0].upper() + text[1:]


def in_short(edit: Edit) -> str:
    if isinstance(edit, Drop | Keep) and len(edit.concepts) > 3:
        return f"{edit.action} {len(edit.concepts)} concepts"
    if isinstance(edit, NameRegion):
        region = f"region {edit.region + 1}"
        return f"name {region} {edit.new!r}" if edit.new else f"clear the name of {region}"
    return str(edit)


def _work(order: Order, now: Snapshot, history: History, run: Folder) -> Edit | Reversal | Task:
    parts, new, refs = now.saved.parts, tidy(order.new), _refs(order, now, history)
    match order.action:
        case "rename":
            return Rename(refs[0], new)
        case "drop":
            return Drop.of(parts.concepts, refs)
        case "keep":
            return Keep(refs)
        case "confirm_name":
            return review.confirmation(now, refs[0], order)
        case "reject":
            return review.rejection(now, refs[0])
        case "skip":
            return Skip(refs[0])
        case "merge":
            return Merge(refs, new or None)
        case "rule":
            return Rule(refs[0], order.label, order.rule)
        case "target":
            return Aim(Target(order.recall, order.accuracy))
        case "name_region":
            return replace(NameRegion.of(parts.regions, order.region, new), whole=True)
        case "relabel" | "exclude" | "include" | "confirm":
            return Correct([_correction(order, now)], order.action)
        case "remove_shortcuts":
            findings = read_findings(run, now.fitted.dataset)
            return Remove(chosen(findings, order.names)[0].candidate.mark)
        case "undo" | "redo":
            steps = {step.id: step.edit for step in (*history.steps, *history.undone)}
            text = in_short(steps[order.last]) if order.last in steps else "an earlier edit"
            return Reversal(order.action, order.last, text)
        case _:
            return Task(order.action, order.folder)


def _refs(order: Order, now: Snapshot, history: History) -> list[Ref]:
    """Return the order's concepts: by id, or else by their names after the waiting renames."""
    names = {concept.id: concept.name for concept in now.saved.parts.concepts}
    for entry in history.open:
        if isinstance(entry.work, Rename):
            names[entry.work.concept.id] = entry.work.new
    known = {fold(name): id for id, name in names.items()}
    ids = order.ids or [known.get(fold(name), "unknown") for name in order.names]
    return list(map(Ref, ids, order.names))


def _correction(order: Order, now: Snapshot) -> Correction:
    photos, classes = now.dataset.photos, now.dataset.classes
    if not (now.has(order.photo) and photos.digests[order.photo] == order.digest):
        raise McbmError("The run does not have that photo, or has been fitted again since.")
    current = classes[now.dataset.labels[order.photo]]
    label = {"relabel": spelled_as(order.label, classes), "confirm": current}.get(order.action)
    return Correction(order.digest, short_name(photos.paths[order.photo]), label)
