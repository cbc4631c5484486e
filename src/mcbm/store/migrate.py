"""All that is known of older run formats. Each function gives what this version would have stored.

Format 1 has no regions, taught answers or stored vocabulary. Format 2 has no concept ids, and its
grounded concepts are variants. Neither has a log: edits go by name and lie in the model, answers in
taught.sqlite and queued edits in jobs.sqlite. Up to format 3, a probe's place is a number, and a
grounded model estimates maps too. Before format 5, a mark is called a pattern, a taught concept's
name says which region it reads, and test photos may have another precision than the others. Before
format 6, an edit knows a class only by its name, and a check lies outside the log. Format 7
only adds fields. Records are migrated as they are read, and rewritten by an edit or a fit.
"""

import itertools
import json
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from mcbm.runtime.names import fold, names_within, spelled_as
from mcbm.store.database import Database
from mcbm.store.files import atomic
from mcbm.store.records import DamagedError, key, load_plain

FORMAT = 7
Plain = dict[str, Any]

_NO_WORDS = "The vocabulary does not fit these photos"
_LESSONS, _JOBS, _PEOPLE = "taught.sqlite", "jobs.sqlite", "people.safetensors"
_ADVICE = "It holds your answers or edits, so it is left as it is. Restore the file."


def kept_settings(marker: Plain, run: Path) -> Plain:
    """Older markers have at most the grounding, and the fit has the rest."""
    kept = {"grounding": "off"} if marker["format"] == 1 else marker.get("settings", {})
    if marker["format"] < 3:
        with suppress(DamagedError):
            name = load_plain(run / "model.safetensors")["fitted"]
            return fit(load_plain(run / name))["settings"]
    return kept


def model(record: Plain, run: Path) -> Plain:
    """Migrate the record of `model.safetensors`."""
    if (found := record.get("format") or 1) == FORMAT:
        return record
    if found == 6:
        return record | {"format": FORMAT}
    record = _model_3(record, run) if found < 3 else record
    record = _model_4(layers(record)) if found < 4 else record
    _edits([step["edit"] for step in record["edits"]], lambda: run / record["fitted"])
    # An erasure by these formats may be one that today's rule refuses.
    erasing = [step["id"] for step in record["edits"] if step["edit"].get("erase")]
    return record | {"unerased": erasing, "format": FORMAT}


def entries(run: Path, records: list[Plain]) -> list[Plain]:
    """Migrate records of the log."""
    edits = [record["work"] for record in records if "work" in record]
    _edits(edits, lambda: run / load_plain(run / "model.safetensors")["fitted"])
    return records


def _edits(edits: list[Plain], fit_file: Callable[[], Path]) -> None:
    for edit in edits:
        _with_mark(edit)
    naming = (edit for edit in edits if edit["action"] in ("rule", "relabel", "confirm"))
    if unanchored := [edit for edit in naming if "classes" not in edit]:
        samples = _class_samples(fit_file)
        for edit in unanchored:
            labels = [p["label"] for p in edit.get("photos") or ()] or [edit["label"]]
            edit["classes"] = {x: samples.get(spelled_as(x, list(samples)), []) for x in labels}
    lessons = [edit for edit in edits if edit["action"] == "teach"]
    if unsettled := [edit for edit in lessons if "regions" not in edit["concept"]]:
        names = [edit["new"] for edit in edits if edit["action"] == "name-region"]
        with suppress(DamagedError):
            names += load_plain(fit_file())["draft"].get("region_names", [])
        for edit in unsettled:
            edit["concept"]["regions"] = names_within(edit["concept"]["name"], names)


def _class_samples(fit_file: Callable[[], Path]) -> dict[str, list[str]]:
    samples = defaultdict[str, list[str]](list)
    with suppress(DamagedError):
        data = load_plain(fit_file())["dataset"]
        for digest, label in sorted(zip(data["photos"]["digests"], data["labels"], strict=True)):
            samples[data["classes"][label]].append(digest)
    return {name: digests[:16] for name, digests in samples.items()}


def check_outside_log(run: Path) -> str | None:
    """Return the file of a check that was made before checks were edits, if there is one."""
    return _PEOPLE if (run / _PEOPLE).exists() else None


def _with_mark(record: Plain) -> None:
    if "pattern" in record:
        record["mark"] = record.pop("pattern")


def findings(record: Plain) -> Plain:
    for shortcut in record["shortcuts"]:
        _with_mark(shortcut["candidate"])
    return record


def keyed(arguments: Plain) -> Plain:
    """Return a stage's arguments under the names that the keys in `learned/` were made from."""
    return {"pattern" if name == "mark" else name: value for name, value in arguments.items()}


def _model_4(record: Plain) -> Plain:
    parts = record["parts"]
    saliency, directions = parts.pop("saliency"), parts.pop("directions")
    if saliency and not parts.get("regions"):
        lifted = directions @ saliency["lift"]
        parts["estimates"] = {"directions": lifted, "centre": saliency["centre"]}
    probed = {k for group in parts["layer"].get("probes", []) for k in group["concept"].tolist()}
    for k, concept in enumerate(parts["concepts"]):
        concept["located"] = k in probed
    if record["metrics"].get("named_share") is not None:
        supports = (concept["support"] for concept in parts["concepts"] if concept["located"])
        record["metrics"]["located_share"] = min(sum(supports, 0.0), 1.0)
    return record


def layers(record: Any) -> Any:
    """Group the probes of every concept layer in a record by their places."""
    if isinstance(record, list):
        return list(map(layers, record))
    if not isinstance(record, dict):
        return record
    if "sharpness" in record and not isinstance(record.get("probes", []), list):
        return record | {"probes": list(_by_place(record["probes"])) if record["probes"] else []}
    return {name: layers(value) for name, value in record.items()}


def _by_place(probes: Plain) -> Iterator[Plain]:
    """A number is a region's, or below zero it stands for the windows."""
    numbers = probes.pop("region")
    for number in sorted(set(numbers.tolist())):
        place = {"kind": "windows"} if number < 0 else {"kind": "region", "region": number}
        yield {"place": place} | {name: rows[numbers == number] for name, rows in probes.items()}


def _model_3(record: Plain, run: Path) -> Plain:
    parts, metrics = record["parts"], record["metrics"]
    parts["saliency"], parts["directions"] = parts.pop("lens"), parts.pop("patterns")
    parts.setdefault("region_names", [])
    _concepts(parts["concepts"], bool(parts.get("regions")), metrics["labelled_by"])
    head = next(head for head in parts["heads"] if head["level"] == parts["level"])
    used = [
        c for c, weights in zip(parts["concepts"], head["weight"], strict=True) if weights.any()
    ]
    metrics["patterns_used"] = sum(concept["kind"] == "pattern" for concept in used)
    metrics["vocabulary_fits"] = _has_words(metrics["warnings"])
    record["earlier_scores"] = record.get("earlier_scores") or [None] * len(record["edits"])
    return record | (_history(record, run) if record["edits"] else {})


def fit(record: Plain) -> Plain:
    """Migrate the record of `fitted-HASH.safetensors`."""
    if (found := record.get("format") or 1) == FORMAT:
        return record
    record = _fit_5(layers(_fit_3(record) if found < 3 else record)) if found < 5 else record
    data = record["dataset"]
    seen = data["photos"]["digests"][: data["n_train"] + data["n_val"]]
    record["asked"] |= {"photos": key(seen), "classes": data["classes"]}
    return record | {"format": FORMAT}


def _fit_5(record: Plain) -> Plain:
    ids, corrections = record["features"], record.pop("relabelled", [])
    ids["encoder"], rest, border = (ids.pop(name) for name in ("first", "rest", "border"))
    if ids["encoder"] != rest:
        ids["then"] = rest, border
    asked = {"corrections": corrections, "features": ids}
    return record | {"corrections": corrections, "asked": asked}


def _fit_3(record: Plain) -> Plain:
    draft, warnings, settings = record["draft"], record["warnings"], record["settings"]
    draft["saliency"], draft["vocabulary_fits"] = draft.pop("lens", None), _has_words(warnings)
    _concepts(draft["concepts"], bool(draft.get("regions")), draft["labelled_by"])
    record["warnings"] = [warning for warning in warnings if _has_words([warning])]
    settings.setdefault("grounding", "off")
    if draft.get("regions") or settings["lean"] == 0.5:  # It meant something else, or nothing.
        settings["lean"] = None
    for role in ("annotator", "namer", "judge"):
        if (settings.get(role) or "").startswith("clip:"):
            settings[role] = settings[role].replace("clip:", "siglip:", 1)
    return record


def _has_words(warnings: Iterable[str]) -> bool:
    return not any(warning.startswith(_NO_WORDS) for warning in warnings)


def _concepts(concepts: list[Plain], grounded: bool, labelled_by: str) -> None:
    """Give old concepts their kinds. Those that SigLIP labelled were blended with latents."""
    for concept in concepts:
        mixed = grounded and labelled_by.startswith("siglip") and bool(concept["latents"])
        evidence = concept.get("evidence") or {}
        unnamed = concept.pop("unnamed", False)
        concept["kind"] = "pattern" if unnamed else "variant" if mixed else "named"
        concept["admitted"] = evidence.get("auc") is not None and (
            not mixed or evidence.get("by_people", False)
        )
        column = concept.get("column")
        origin = ("own", concept["name"]) if column is None else (column, concept["latents"][:1])
        concept["id"] = key("column", *origin)


class _Names:
    """Follows the names of concepts through edits that have no ids, and gives them those."""

    def __init__(self, concepts: list[Plain]) -> None:
        self.live = {fold(concept["name"]): dict(concept) for concept in concepts}

    def ref(self, name: str) -> Plain:
        """Refer to a concept by its id, or by its name if a shortcut's removal has relearned it."""
        unknown = "" if name.startswith("relearned pattern") else key("gone", name)
        return {"id": self.live.get(fold(name), {"id": unknown})["id"], "name": name}

    def edit(self, old: Plain, number: object) -> Plain:
        action, new = old["action"], old.get("new")
        refs = [self.ref(name) for name in old.get("names", [])]
        if action in ("add", "teach"):
            target = self.live.get(fold(new or ""), {"id": key("own", number)})
            refs = [{"id": target["id"], "name": new}]
        label, rule = old.get("rule") or (None, None)
        patterns = {
            concept["id"] for concept in self.live.values() if concept.get("kind") == "pattern"
        }
        every = bool(patterns) and patterns <= {ref["id"] for ref in refs}
        concepts = {"concept": refs[0], "concepts": refs} if refs else {}
        return old | concepts | {"label": label, "rule": rule, "every_pattern": every}

    def follow(self, edit: Plain) -> None:
        action, new = edit["action"], edit.get("new") or ""
        if action in ("rename", "drop", "merge"):
            for ref in edit["concepts"]:
                self.live.pop(fold(ref["name"]), None)
        if action in ("rename", "merge", "add", "teach"):
            self.live.setdefault(fold(new or edit["concept"]["name"]), edit["concept"])
        if action == "name-region":
            looks = [(n, c) for n, c in self.live.items() if c.get("region") == edit["region"]]
            for concept in [self.live.pop(name) for name, concept in looks if concept.get("look")]:
                names = (f"{concept['look']} {new}{f', {n}' * (n > 1)}" for n in itertools.count(1))
                self.live[next(n for n in map(fold, names) if n not in self.live)] = concept


def _history(record: Plain, run: Path) -> Plain:
    names, metrics, steps, aside = _Names([]), record["metrics"], list[Plain](), list[str]()
    with suppress(DamagedError):
        names = _Names(fit(load_plain(run / record["fitted"]))["draft"]["concepts"])
    for number, (old, text) in enumerate(zip(record["edits"], metrics["edits"], strict=True)):
        edit = names.edit(old, number)
        steps.append({"id": old.get("lesson") or f"edit-{number}", "edit": edit})
        if any(f"`{text}` is not applied" in warning for warning in metrics["warnings"]):
            aside.append(steps[-1]["id"])
        else:
            names.follow(edit)
    for concept in record["parts"]["concepts"]:
        concept["id"] = names.live.get(fold(concept["name"]), concept)["id"] or concept["id"]
    applied = (step["edit"] for step in steps if step["id"] not in aside)
    removed = [edit["pattern"] for edit in applied if edit.get("pattern")]
    return {"edits": steps, "set_aside": aside, "removed": removed}


def log(run: Path) -> list[Plain]:
    """Return the records of the log that a run without one would have."""
    saved: Plain = {"edits": [], "parts": {"concepts": []}}
    with suppress(DamagedError):
        saved = model(load_plain(run / "model.safetensors"), run)
    lessons = {
        json.loads(id): (*map(json.loads, (name, answers, paths)), undone)
        for id, name, answers, paths, undone in _rows(run / _LESSONS, "lessons")
    }
    names, done, waiting = _Names(saved["parts"]["concepts"]), list[Plain](), list[Plain]()
    steps = {step["id"]: step["edit"] for step in saved["edits"]}
    for id, (name, answers, paths, undone) in lessons.items():
        edit = names.edit({"action": "teach", "new": name, "answers": answers}, id)
        entry = {"id": id, "work": edit | {"paths": paths}}
        undo = {"id": f"{id}-undo", "work": {"action": "undo", "step": id, "text": f"teach {name}"}}
        if id in steps:
            steps[id] = steps[id] | {"paths": paths}
            waiting[:0] = [undo] * undone
        elif undone:
            done += [entry, undo]
        else:
            waiting.append(entry)
            names.follow(edit)
    done += [{"id": id, "work": edit} for id, edit in steps.items()]
    closed = [{"id": "migrated", "of": [entry["id"] for entry in done]}] * bool(done)
    return [*done, *closed, *waiting, *_queued(run, saved, names)]


def _queued(run: Path, saved: Plain, names: _Names) -> Iterator[Plain]:
    for number, text, result in _rows(run / _JOBS, "jobs"):
        order = {"action": "", "names": [""], "new": None, "label": None} | json.loads(text)
        for k, old in enumerate(_ordered(run, saved, order) if result is None else []):
            names.follow(edit := names.edit(old, f"job-{number}"))
            yield {"id": f"job-{number}-{k}", "work": edit}


def _ordered(run: Path, saved: Plain, order: Plain) -> list[Plain]:
    """Return a job's edits. Other jobs are asked for again at no cost."""
    action = order["action"]
    if action in ("rename", "drop", "merge", "rule"):
        return [order | {"rule": (order["label"], order.get("rule"))}]
    if action == "name_region":
        place = {"region": order["region"] - 1, "numbering": key(saved["parts"].get("regions"))}
        return [{"action": "name-region", "new": order["new"], **place}]
    if action in ("relabel", "exclude"):
        photo = {"digest": order["digest"], "name": order["digest"][:8], "label": order["label"]}
        return [{"action": action, "photos": [photo]}]
    with suppress(DamagedError):
        shortcuts = findings(load_plain(run / "findings.safetensors"))["shortcuts"]
        chosen = [
            shortcut
            for shortcut in shortcuts
            if action == "remove_shortcuts" and shortcut["id"] in order["names"]
        ]
        return [{"action": "remove", "mark": shortcut["candidate"]["mark"]} for shortcut in chosen]
    return []


def _rows(file: Path, table: str) -> list[tuple]:
    database = Database(file, f"{table} (id)", _ADVICE)
    return database.run(f"SELECT * FROM {table} ORDER BY rowid") if file.exists() else []


def after_log(run: Path, learned: Path) -> None:
    """Clear away what the log has replaced, and save the data of removals from `stages/`."""
    for name in (_LESSONS, _JOBS):
        (run / name).unlink(missing_ok=True)
    for file in list(run.glob("stages/pairs-*.safetensors")):
        learned.mkdir(exist_ok=True)
        file.replace(learned / file.name)


def audit_answers(cache: Path, folder: Path) -> None:
    """Audits kept their paid answers in the cache."""
    for old in cache.glob("audits/*"):
        if not (folder / old.name).exists():
            with atomic(folder / old.name) as partial:
                shutil.copytree(old, partial)


def backbone_names(backbone: Any) -> list[str]:
    """Return the names that a backbone's folder may have in a run of any format."""
    made_from = itertools.product(
        (backbone.identity, backbone.fingerprint), ((backbone.spec.reading,), ())
    )
    return [f"backbone-{key(id, backbone.new_head, *end)}" for id, end in made_from]


def thumbnail(name: str, text: str) -> tuple[str, bool]:
    """Return a stored thumbnail's URL, and whether it shows only the model's crop."""
    form = name.partition("-")[2]
    return json.loads(text)[0] if form == "whole" else text, not form


def is_server_fault(fault: str, text: str, input_tokens: int) -> bool:
    """Format 1 stored an error with status 200, and a filter's, as an empty reply."""
    return fault in ("malformed", "refused") and not (text or input_tokens)


def state_dict(module: Any, state: Plain, prefix: str, *_: Any) -> None:
    """A hook for `Model`: a state dict of format 1 has only the backbone, the layer and a head.

    A grounded one of format 2 or 3 also has its probes' places, and what it estimated maps with.
    """
    if f"{prefix}_regions.mean" in state:
        for name in ("_layer.probes.region", "_directions", "_centre"):
            state.pop(prefix + name, None)
    if f"{prefix}_head.weight" in state and f"{prefix}_head.temperature" not in state:
        if f"{prefix}_floor" in state:
            state[f"{prefix}_layer.floor"] = state.pop(f"{prefix}_floor")
        for name, value in module.state_dict(prefix=prefix).items():
            if not name.startswith(f"{prefix}_backbone."):
                state.setdefault(name, value)
