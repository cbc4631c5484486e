"""The report's figures as PNG, SVG or PDF."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure

from mcbm.backbones.preprocess import Preprocess
from mcbm.data.pictures import fitted_in, with_map
from mcbm.model import drawing
from mcbm.model.concept import find_concept
from mcbm.model.drawing import BLUE, GREY, ORANGE, style, wrap
from mcbm.report.content import ReportContent
from mcbm.report.summary import discovery_data
from mcbm.runtime.errors import McbmError, nearest

_SMALLEST_WEIGHT = 0.1  # as in the paper's figure 3
_MOST_CLASSES = 12
_PHOTOS = 5


@style
def save_figure(
    kind: str, path: str | Path, content: ReportContent, names: Sequence[str], view: Preprocess
) -> None:
    makers = {
        "accuracy": lambda: _accuracy(content.metrics),
        "density": lambda: _density(_discovery(content)),
        "pruning": lambda: _pruning(_discovery(content)),
        "sankey": lambda: _sankey(content, _classes(content, names, 2)),
        "confusion": lambda: _confusion(content, _classes(content, names, _MOST_CLASSES)),
        "concepts": lambda: _concepts(content, names, view),
    }
    if kind not in makers:
        raise McbmError(f"There is no figure {kind!r}. Choose from {', '.join(makers)}.")
    drawing.save(makers[kind](), path)


def _axes(width: float = 5.5, height: float = 3.6) -> tuple[Figure, Any]:
    figure = Figure(figsize=(width, height))
    return figure, figure.subplots()


def _discovery(content: ReportContent) -> dict[str, Any]:
    if content.fitted.discovery is None:
        raise McbmError("This figure is of the SAE, so it needs a run of --method mcbm.")
    return discovery_data(content.fitted.discovery)


def _classes(content: ReportContent, names: Sequence[str], count: int) -> list[int]:
    """Return the named classes, or else the most confused ones."""
    classes = content.parts.classes
    if unknown := [name for name in names if name not in classes]:
        raise McbmError(f"There is no class {unknown[0]!r}.{nearest(unknown[0], classes)}")
    confused = [c for pair, _ in content.confusions if pair[0] != pair[1] for c in pair]
    return [classes.index(name) for name in names] or list(
        dict.fromkeys([*confused, *range(len(classes))])
    )[:count]


def _accuracy(metrics: dict[str, Any]) -> Figure:
    figure, axes = _axes()
    measure, levels = metrics["main_measure"], metrics["by_ncc"].values()
    axes.plot(
        [at["ncc"] for at in levels],
        [100 * at[measure] for at in levels],
        "o-",
        color=BLUE,
        label="Concept model",
    )
    axes.axhline(100 * metrics["black_box"][measure], color=GREY, linestyle="--", label="Black box")
    axes.set(xlabel="NCC", ylabel=f"Test {measure.replace('_', ' ')} (%)")
    axes.legend()
    return figure


def _density(sae: dict[str, Any]) -> Figure:
    figure, axes = _axes()
    edges = np.array(sae["edges"])
    bars = {"x": edges[:-1], "width": np.diff(edges), "align": "edge", "edgecolor": "white"}
    axes.bar(height=sae["pruned"], color=ORANGE, hatch="//", label="Pruned", **bars)
    axes.bar(height=sae["kept"], bottom=sae["pruned"], color=BLUE, label="Kept", **bars)
    axes.set(xlabel="log10 of the share of photos on which a latent fires", ylabel="Latents")
    axes.legend(title=f"{sae['dead']} dead")
    return figure


def _pruning(sae: dict[str, Any]) -> Figure:
    figure, axes = _axes()
    latents = [cut["latents"] for cut in sae["curve"]]
    for name, colour, line in (("loss", BLUE, "-"), ("accuracy", ORANGE, "--")):
        recovered = [100 * cut[f"recovered_{name}"] for cut in sae["curve"]]
        axes.plot(latents, recovered, line, color=colour, label=f"Recovered {name}")
    chosen = next(cut for cut in sae["curve"] if cut["cutoff"] == sae["cutoff"])
    axes.plot(
        chosen["latents"], 100 * chosen["recovered_loss"], "k*", markersize=12, label="Chosen"
    )
    axes.set(xlabel="Latents kept", ylabel="% of the black box")
    axes.legend()
    return figure


def _sankey(content: ReportContent, classes: list[int]) -> Figure:
    parts = content.parts
    weight = parts.head().weight[:, classes]
    floor = min(_SMALLEST_WEIGHT, float(weight.abs().max()) / 10)
    flows = [
        (
            f"{'NOT ' * (w < 0)}{parts.concepts[k].name}{' (weak name)' * parts.concepts[k].weak}",
            parts.classes[c],
            w,
        )
        for c, column in zip(classes, weight.T, strict=True)
        for k, w in sorted(enumerate(column.tolist()), key=lambda pair: -abs(pair[1]))
        if abs(w) > floor
    ]
    figure, axes = _axes(6, 1 + 0.36 * len(flows))
    gap = sum(abs(w) for *_, w in flows) / max(len(flows), 1) * 0.9
    tops: list[dict[str, float]] = [{}, {}]
    for side, align in enumerate(("right", "left")):
        sizes: dict[str, float] = {}
        for *ends, w in flows:
            sizes[str(ends[side])] = sizes.get(str(ends[side]), 0) + abs(w)
        y = -(sum(sizes.values()) + gap * len(sizes)) / 2
        for name, size in sizes.items():
            axes.plot(
                [side, side], [y, y + size], color="black", linewidth=4, solid_capstyle="butt"
            )
            axes.text(
                side + (side - 0.5) * 0.05, y + size / 2, wrap(name, 40), ha=align, va="center"
            )
            tops[side][name], y = y, y + size + gap
    x = np.linspace(0, 1, 50)
    for concept, name, w in flows:
        top = tops[0][concept] + (tops[1][name] - tops[0][concept]) * (3 * x**2 - 2 * x**3)
        axes.fill_between(
            x, top, top + abs(w), color=BLUE if w > 0 else ORANGE, alpha=0.55, linewidth=0
        )
        tops[0][concept] += abs(w)
        tops[1][name] += abs(w)
    axes.invert_yaxis()
    axes.set_axis_off()
    return figure


def _confusion(content: ReportContent, classes: list[int]) -> Figure:
    truth, predicted = (
        torch.tensor(classes)[:, None] == y[content.counted]
        for y in (content.truth, content.predicted)
    )
    counts = (truth.float() @ predicted.float().T).long()
    figure, axes = _axes(*(2 + 0.4 * len(classes),) * 2)
    axes.imshow(counts.numpy(), cmap="Blues")
    for row, column in counts.nonzero().tolist():
        dark = counts[row, column] > counts.max() / 2
        axes.text(
            column,
            row,
            int(counts[row, column]),
            ha="center",
            va="center",
            color="white" if dark else "black",
        )
    names = [content.parts.classes[c] for c in classes]
    axes.set_xticks(range(len(names)), names, rotation=45, ha="right")
    axes.set_yticks(range(len(names)), names)
    axes.set(xlabel="Predicted", ylabel="True")
    return figure


def _concepts(content: ReportContent, names: Sequence[str], view: Preprocess) -> Figure:
    """Appendices E and I, side by side."""
    parts, photos = content.parts, content.dataset.photos
    heaviest = parts.head().weight.abs().sum(1).argsort(descending=True)[:6].tolist()
    chosen = [find_concept(parts.concepts, name) for name in names] or heaviest
    figure = Figure(figsize=(2.2 * _PHOTOS, 1.5 * len(chosen)))
    # A fixed grid: an automatic layout would widen the first column to fit its titles.
    spacing = {"left": 0, "right": 1, "bottom": 0, "top": 1, "wspace": 0.06, "hspace": 0.35}
    grid = figure.subplots(len(chosen), 2 * _PHOTOS, squeeze=False, gridspec_kw=spacing)
    top = content.top_photos(_PHOTOS)
    for k, row in zip(chosen, grid, strict=True):
        shown = content.exemplars(k)
        for axes in row:
            axes.set_axis_off()
        for axes, photo in zip(row, top[k], strict=False):
            axes.imshow(view.crop(photos.open(photo)))
        for i, (axes, photo) in enumerate(zip(row[_PHOTOS:], shown.rows, strict=False)):
            whole, heat = photos.open(photo), None if shown.heat is None else shown.heat[i].numpy()
            axes.imshow(with_map(fitted_in(whole, 448), view.box(whole.size), heat))
        name = parts.concepts[k].name + " (weak name)" * parts.concepts[k].weak
        row[0].set_title(wrap(name, 55), loc="left")
        row[_PHOTOS].set_title(
            ("its map" if parts.regions else "its latents") * bool(shown.rows),
            loc="left",
            color=GREY,
        )
    return figure
