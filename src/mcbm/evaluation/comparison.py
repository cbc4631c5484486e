"""Means over seeds, and tables in the form of the paper's 1, 2, 5 and 7."""

import re
from collections.abc import Callable, Iterator
from statistics import fmean, stdev
from typing import Any

_TITLES = {
    "mcbm": "M-CBM",
    "lf": "LF-CBM",
    "dn": "DN-CBM",
    "vlg": "VLG-CBM",
    "vlg-ca": "VLG-CBM-CA",
}
_LATEX = {"\\": r"\textbackslash{}", "~": r"\~{}", "^": r"\^{}", "±": r"$\pm$"}


def title(method: str) -> str:
    plain = method.removesuffix("-random")
    return _TITLES[plain] + ", random words" * (plain != method)


def summarise(runs: list[dict[str, Any]]) -> dict[str, Any]:
    """Return the mean of every number, with the deviations under "std"."""
    deviation = _combine(runs, lambda values: stdev(values) if len(values) > 1 else 0.0)
    return _combine(runs, fmean) | {"std": deviation}


def _combine(values: list[Any], statistic: Callable[[list[float]], float]) -> Any:
    first = values[0]
    if all(isinstance(value, dict) for value in values):
        shared = (name for name in first if all(name in value for value in values))
        return {name: _combine([value[name] for value in values], statistic) for name in shared}
    if isinstance(first, bool):
        return all(values)
    if all(isinstance(value, int | float) for value in values):
        return statistic(values)
    if isinstance(first, list) and first and isinstance(first[0], float):
        return [statistic(list(column)) for column in zip(*values, strict=True)]
    return first


def _tables(result: dict[str, Any]) -> Iterator[tuple[str, list[list[str]]]]:
    methods = result["methods"]

    def percent(figures: dict[str, Any], *path: str) -> str:
        mean: Any = figures
        spread = figures["std"]
        for step in path:
            mean, spread = mean[step], spread[step]
        return "n/a" if mean is None or spread is None else f"{100 * mean:.1f} ± {100 * spread:.1f}"

    def table(header: list[str], cells: Callable[[dict[str, Any]], list[str]]) -> list[list[str]]:
        return [["Method", *header], *([title(name), *cells(m)] for name, m in methods.items())]

    def accuracy(measure: str) -> list[list[str]]:
        kinds, unit = ("accuracy", "balanced_accuracy"), measure.upper()
        paths = [path for k in kinds for path in ((f"by_{measure}", "5", k), (f"{measure}_avg", k))]
        header = [f"{kind}, {unit}={at}" for kind in ("Accuracy", "Balanced") for at in (5, "avg")]
        rows = table(header, lambda figures: [percent(figures, *path) for path in paths])
        box = next(iter(methods.values()))["black_box"]
        return [
            rows[0],
            ["Black box", *(f"{100 * box[path[-1]]:.1f}" for path in paths)],
            *rows[1:],
        ]

    yield "Accuracy (%) at equal NCC", accuracy("ncc")
    yield (
        "Concept ROC-AUC (%), each method on its own labels",
        table(
            ["Macro", "Worst 10%", "Labelled by"],
            lambda m: [
                *(percent(m, "concept_auc", k) for k in ("macro", "worst_10")),
                m["labelled_by"],
            ],
        ),
    )
    yield (
        "Parameters (millions)",
        table(
            ["Concepts", "Backbone", "CBM", "Total"],
            lambda m: [
                f"{m['concepts']:.0f}",
                *(f"{n / 1e6:.2f}" for n in m["parameters"].values()),
            ],
        ),
    )
    yield "Accuracy (%) at equal NEC", accuracy("nec")


def _note(result: dict[str, Any]) -> str:
    leak = " VLG-CBM's labels leak the class." if "vlg" in result["methods"] else ""
    return f"Test split; mean and deviation over {result['seeds']} seeds.{leak}"


def markdown(result: dict[str, Any]) -> str:
    lines = [_note(result)]
    for caption, (header, *rows) in _tables(result):
        lines += ["", f"## {caption}", ""]
        for row in (header, ["---"] * len(header), *rows):
            cells = (re.sub(r"([\\|<>\[\]*_`])", r"\\\1", cell) for cell in row)
            lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines) + "\n"


def latex(result: dict[str, Any]) -> str:
    def escape(text: str) -> str:
        return re.sub(r"[\\~^±&%$#_{}]", lambda m: _LATEX.get(m[0], "\\" + m[0]), text)

    lines = [r"% Needs \usepackage{booktabs}"]
    for caption, table in _tables(result):
        header, *rows = (" & ".join(map(escape, row)) + r" \\" for row in table)
        lines += [
            r"\begin{table}",
            r"\centering",
            rf"\caption{{{escape(f'{caption}. {_note(result)}')}}}",
        ]
        lines += [rf"\begin{{tabular}}{{l{'r' * (len(table[0]) - 1)}}}", r"\toprule", header]
        lines += [r"\midrule", *rows, r"\bottomrule", r"\end{tabular}", r"\end{table}", ""]
    return "\n".join(lines)
