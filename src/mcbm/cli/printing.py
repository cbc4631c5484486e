"""Results, as they appear on stdout."""

import io
import json
import shlex
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.cells import cell_len

from mcbm.data.tables import write_row
from mcbm.errors import ESTIMATED, NO_FIT, counted, some
from mcbm.runtime.explanation import DOUBTS
from mcbm.runtime.names import fold

if TYPE_CHECKING:
    from mcbm.model.explanation import Explanation
    from mcbm.runtime.explanation import Contribution, Prediction

Figures = dict[str, Any]

_CLASSES = 20
_NORMAL = {
    *("good", "normal", "ok", "okay", "fine", "pass", "passed", "healthy", "intact", "clean"),
    *("undamaged", "negative", "none", "no", "false", "no finding", "no defect", "no defects"),
    *("defect free", "defect-free", "non defective", "non-defective", "nondefective", "ok front"),
}
_UNCHECKED = (
    "Nobody has checked how often the names are right on test photos: `concepts check` does."
)


def as_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def table(rows: Iterable[Sequence[str]]) -> None:
    rows = list(rows)
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = (
            cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)
        )
        print("  ".join(cells).rstrip())


def number(value: float | None, form: str = ".2f") -> str:
    return "n/a" if value is None else format(value, form)


def with_interval(value: float | None, interval: Sequence[float] | None, form: str = ".2f") -> str:
    ends = " ({} to {})".format(*(number(end, form) for end in interval)) if interval else ""
    return number(value, form) + ends


def accuracy(figures: Figures | None, name: str) -> str:
    return (
        with_interval(figures[name], figures.get(f"{name}_interval"), ".1%") if figures else "n/a"
    )


def _usage(usage: Figures | None) -> None:
    if usage:
        unpriced = usage.get("unpriced_calls", 0)
        left_out = f" without the {unpriced:,} calls that have no price" * bool(unpriced)
        cost = f", USD {usage['usd']:.4f}{left_out}" * bool(usage["usd"])
        tokens = f"{usage['input_tokens']:,} input and {usage['output_tokens']:,} output tokens"
        print(f"Language model use so far: {usage['calls']:,} calls, {tokens}{cost}.")


def _right(truth: Figures) -> str:
    share = with_interval(truth["share"], truth["interval"], ".0%")
    photos = counted(truth["photos"], "test photo")
    return f"right {share} of the time when cited, by people's labels of {photos}"


def headline(m: Figures, extra: Sequence[tuple[str, Figures]] = ()) -> None:
    models = [
        (f"Concept model, NCC {m['ncc']:.2f}", m),
        *extra,
        (f"Black box ({m['black_box_kind']})", m["black_box"]),
    ]
    rows: list[Sequence[str]] = [
        (name, accuracy(f, "accuracy"), accuracy(f, "balanced_accuracy")) for name, f in models
    ]
    if floor := m["baseline"]:
        scores = (f"{floor[name]:.1%}" for name in ("accuracy", "balanced_accuracy"))
        rows.append((f"Always answering {floor['label']!r}", *scores))
    table([(f"{m['photos']:,} test photos", "Accuracy (95% interval)", "Balanced accuracy"), *rows])
    patterns, unchecked = m["patterns_used"], m.get("unchecked_names_used", 0)
    kinds = {
        "named": m.get("named_used"),
        "patterns": patterns,
        "with weak names": m["weak_names_used"] - patterns,
        "not checked": unchecked,
    }
    counts = ", ".join(f"{count} {kind}" for kind, count in kinds.items() if count)
    print()
    if (share := m["named_share"]) is not None:
        print(f"In words: {share:.0%} of what speaks for a decision comes from named concepts.")
    if (share := m["confirmed_share"]) is not None:
        print(f"Confirmed: {share:.0%} comes from names that a person has confirmed.")
    if m["named_used"] or m["names_right"]:
        print(f"The names are {_right(m['names_right'])}." if m["names_right"] else _UNCHECKED)
    if m["grounded"] and (share := m["located_share"]) is not None:
        print(f"Located: {share:.0%} comes from concepts that show where they are in the photo.")
    elif not m["grounded"]:
        print(ESTIMATED)
    if m["agreement"] is not None:
        mistakes, share = m["black_box_mistakes"], m["mistakes_repeated"] or 0
        repeated = f", and repeats {round(share * (mistakes or 0))} of its {mistakes} mistakes"
        print(f"It agrees with the black box on {m['agreement']:.1%}{repeated * bool(mistakes)}.")
    used = f"{m['concepts_used']} of {m['concepts']} concepts are in use"
    labelled = f" Labelled by {m['labelled_by']}." * (m["patterns_used"] < m["concepts_used"])
    print(f"{used}{f': {counts}' * bool(counts)}.{labelled}")
    if m["controls"] and not m["at_chance"]:
        earned = (
            f"{100 * c['earned']:+.1f} over {n.replace('_', ' ')}"
            + " (may be chance)" * (c["earned"] > 0 and c["significant"] is False)
            for n, c in m["controls"].items()
        )
        print(f"Points of {m['main_measure'].replace('_', ' ')} earned: {', '.join(earned)}.")


def summary(metrics: Figures, out: Path) -> None:
    if metrics["at_chance"]:
        print(f"{metrics['at_chance']}\n")
    if NO_FIT in metrics["warnings"]:
        print(f"{NO_FIT}\n")
    headline(metrics)
    usual = [label for label in metrics["per_class_recall"] if fold(label) in _NORMAL]
    if usual and metrics["normal"] is None:
        print(
            f"If {usual[0]!r} means that nothing was found, fit with --normal "
            f"{shlex.quote(usual[0])}: it is then explained by what is absent."
        )
    if metrics["target"]:
        print()
        target(metrics)
    if refused := metrics["refused_phrases"]:
        print(
            f"Refused, since they name a class, repeat another, or were not clearly seen in what "
            f"matters to the black box: "
            f"{some(map(repr, refused), 40)}.\nTo have such a concept, teach it: `mcbm workbench`."
        )
    if learned := metrics.get("learned_by_black_box"):
        for verb, wanted in (("had learned", True), ("has no latent for", False)):
            if names := [name for name, is_learned in learned.items() if is_learned == wanted]:
                print(f"The black box {verb}: {'; '.join(names)}.")
    _usage(metrics["usage"])
    if lost := metrics["unanswered"]:
        print(f"Left unannotated: {', '.join(f'{n} {fault}' for fault, n in lost.items())}.")
    if changes := metrics.get("changes"):
        _changes(changes)
    print(f"Report: {out / 'report.html'}")


def target(m: Figures) -> None:
    """Print what a run's target gives, and costs, on the test photos."""
    aim, free = m["target"], m["without_target"]
    rows = [
        (
            f"Recall of {label}",
            number(aim["recall"].get(label), ".1%").replace("n/a", ""),
            with_interval(recall, m["per_class_recall_interval"][label], ".1%"),
        )
        for label, recall in m["per_class_recall"].items()
        if label in aim["recall"] or len(m["per_class_recall"]) <= _CLASSES
    ]
    wanted = number(aim["accuracy"], ".1%").replace("n/a", "")
    rows += [("Accuracy", "", accuracy(m, "accuracy"))]
    rows += [("Accuracy without the target", "", accuracy(free, "accuracy"))] * bool(free)
    rows += [("Unsure", "", accuracy(m, "unsure"))]
    rows += [("Accuracy of the others", wanted, accuracy(m, "accuracy_when_sure"))]
    table([(f"{m['photos']:,} test photos", "Target", "Reached (95% interval)"), *rows])
    if aim["problem"]:
        print(f"The target cannot be met, so every photo is unsure. {aim['problem']}")
    else:
        print(f"The point was chosen on {aim['held_out_photos']:,} held-out photos, none of these.")


def _changes(changes: Figures) -> None:
    print("\nSince the last fit:")
    for title, name in (("Concepts kept", "kept"), ("New", "new"), ("Gone", "gone")):
        names = changes[name]
        print(f"  {title}: {len(names)}" + f" ({some(map(repr, names))})" * bool(names))
    print(f"  Edits set aside: {'; '.join(changes['set_aside']) or 'none'}\n")
    scores = changes["accuracy_by_class"]
    moved = sorted(scores, key=lambda c: -abs((scores[c][1] or 0) - (scores[c][0] or 0)))
    rows = [(name, *(number(score, ".1%") for score in scores[name])) for name in moved[:_CLASSES]]
    shared = f" on {changes['photos']:,} test photos of both" * bool(changes["photos"])
    table([(f"Accuracy{shared}", "Before", "Now"), *rows])
    print("The other classes changed less; --json gives them all.\n" * (len(moved) > _CLASSES))


def planted(concept_of: dict[str, str | None]) -> None:
    print(f"\nFound {sum(map(bool, concept_of.values()))} of {len(concept_of)} planted concepts:")
    table((f"  {word}", name or "not found") for word, name in concept_of.items())


def plan(figures: Figures) -> None:
    cost = "unknown, for want of prices" if figures["usd"] is None else f"USD {figures['usd']:.4f}"
    print("Dry run: nothing was sent. Still to be asked, before retries and merging:")
    counts = ("concepts", "calls", "input_tokens", "output_tokens")
    table([*((f"  {n.replace('_', ' ')}", f"{figures[n]:,}") for n in counts), ("  cost", cost)])
    if guessed := figures["guessed_calls"]:
        print(
            f"This is a guess for {guessed:,} of the calls. The model's tokens for a picture, or "
            "for hidden reasoning, are not known,\nand models differ more than twentyfold. Give "
            "--llm.image-tokens if you know it, and cap the run with --budget."
        )
    _usage(figures["spent"] if figures["spent"] and figures["spent"]["calls"] else None)


def predictions(
    form: str, names: Sequence[str], classes: Sequence[str]
) -> Callable[["Prediction"], None]:
    """Print any header, and return the function that prints one prediction."""
    if form == "csv":
        if isinstance(sys.stdout, io.TextIOWrapper):  # Windows has other defaults for both.
            sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace", newline="")
        header = ["image", "label", "probability", *names, "unsure", "unfamiliar"]
        write_row(sys.stdout, [*header, *(f"probability: {label}" for label in classes)])

    def show(prediction: "Prediction") -> None:
        row = {
            "image": prediction.image,
            "label": prediction.label,
            "probability": prediction.probability,
        }
        if form == "json":
            print(json.dumps(prediction.to_dict(bool(names))))
        elif form == "csv":
            flags = (
                "" if flag is None else str(flag).lower()
                for flag in (prediction.unsure, prediction.unfamiliar)
            )
            cells = [*row.values(), *(prediction.concepts[name] for name in names), *flags]
            write_row(sys.stdout, [*cells, *(prediction.probabilities[c] for c in classes)])
        else:
            values = (f"{name}={prediction.concepts[name]:.2f}" for name in names)
            print(
                prediction.image,
                prediction.label,
                f"{prediction.probability:.3f}",
                *values,
                *(f"{label}={prediction.probabilities[label]:.3f}" for label in classes),
                sep="\t",
            )
            if prediction.why_unsure:
                print(
                    f"warning: {prediction.image} {DOUBTS[prediction.why_unsure]}", file=sys.stderr
                )

    return show


def _where(reason: "Contribution") -> str:
    at = reason.peak and "at {:.0%} across, {:.0%} down".format(*reason.peak)
    return " ".join(filter(None, (reason.region, at)))


def explanation(shown: "Explanation") -> None:
    print(f"{shown.label} ({shown.probability:.1%})\n")
    if shown.why_unsure:
        print(f"This photo {DOUBTS[shown.why_unsure]}\n")
    rows = [
        (f"{c.contribution:+.2f}", c.title, f"{c.value:+.2f}", f"{c.probability:.0%}", _where(c))
        for c in shown.contributions
    ]
    bias = "bias" + f", of which {shown.shift:+.2f} is for the target" * bool(shown.shift)
    totals = ((shown.rest, "all other concepts"), (shown.bias, bias), (shown.logit, "= logit"))
    table(
        [
            ("Adds", "Concept", "Value", "Present", "Where"),
            *rows,
            *((f"{x:+.2f}", n, "", "", "") for x, n in totals),
        ]
    )
    print(f"\nIn words: {shown.named_share:.0%} of what speaks for this class.")
    print(f"Confirmed by a person: {shown.confirmed_share:.0%}.")
    if shown._estimated:
        print(ESTIMATED)
    for c in shown.contributions:
        if c.kind == "pattern" and c.value > 0 and c.seen_in:
            print(f"{c.concept} is mostly seen in: {', '.join(c.seen_in)}.")
    if shown.flip:
        changes = ", ".join(f"{name} {state}" for name, state in shown.flip.changes.items())
        print(f"\nIt would be {shown.flip.label} with: {changes}.")


def _standing(concept: Figures) -> str:
    if concept["kind"] == "pattern" or not concept["checked"]:
        unchecked = "too few photos to tell" if concept["too_few"] else "not checked"
        return "pattern" if concept["checked"] else unchecked
    score, interval = concept["name_score"], concept["name_auc_interval"]
    interval = interval and [end + score - concept["name_auc"] for end in interval]
    return with_interval(score, interval, "+.2f") + " weak" * concept["weak"]


def _cited(concept: Figures) -> str:
    if truth := concept["right_when_cited"]:
        return with_interval(truth["share"], truth["interval"], ".0%")
    return "" if concept["kind"] == "pattern" else "nobody has checked"


def concepts(listed: list[Figures]) -> None:
    rows = [
        (
            c["name"],
            _standing(c),
            _cited(c),
            number(c["class_share"], ".0%"),
            number(c["auc"]),
            some((f"{'NOT ' * (weight < 0)}{name}" for name, weight in c["classes"].items()), 3),
        )
        for c in sorted(listed, key=lambda c: -sum(map(abs, c["classes"].values())))
    ]
    kinds = sorted({c["evidence"] for c in listed if c["evidence"]})
    kind = f" ({' or '.join(kinds)})" * bool(kinds)
    table(
        [
            ("Concept", f"Name score{kind}", "Right when cited", "Due to class", "AUC", "Used by"),
            *rows,
        ]
    )
    print("\nA name score of zero or more means better than chance, and not that the name is true.")


def change(figures: Figures) -> None:
    rows = [
        (
            when,
            f"{m['accuracy']:.1%}",
            f"{m['balanced_accuracy']:.1%}",
            f"{m['ncc']:.2f}",
            str(m["concepts"]),
            number(m["named_share"], ".0%"),
            number(m["confirmed_share"], ".0%"),
            number(m["located_share"], ".0%"),
        )
        for when, m in (("before", figures["before"]), ("after", figures["after"]))
    ]
    table(
        [("", "Accuracy", "Balanced", "NCC", "Concepts", "In words", "Confirmed", "Located"), *rows]
    )


def audit(result: Figures) -> None:
    print(
        f"{result['annotator']}: {result['concepts']} concepts, {result['questions']:,} questions\n"
    )
    rows = [
        (
            name.replace("_", " "),
            number(c["accuracy"], ".1%"),
            number(c["auc"]),
            str(c["unanswered"]),
        )
        for name, c in result["conditions"].items()
    ]
    table([("Condition", "Accuracy", "AUC", "Unanswered"), *rows])
    if test := result["poisoning"]:
        print(
            f"\nPoisoned references: false positive rate {number(test['fpr_poisoned'], '.3f')} on "
            f"poisoned negatives, {number(test['fpr_normal'], '.3f')} on others; Cohen's h "
            f"{number(test['cohens_h'], '.3f')}, z-test p = {number(test['p_value'], '.3f')}."
        )
    _usage(result["usage"])


def finetuned(figures: Figures, out: Path) -> None:
    scores, best = figures["validation_balanced_accuracy"], figures["best_epoch"]
    print(
        f"Validation balanced accuracy: {scores[0]:.1%} frozen, {scores[best]:.1%} at epoch {best}."
    )
    print(f"Test balanced accuracy: {figures['test_balanced_accuracy']:.1%}.")
    print(f"Use it with: mcbm fit DATA --backbone {out} --out RUN")
