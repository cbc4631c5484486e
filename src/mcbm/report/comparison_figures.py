"""The paper's figure 2, and appendix J's explanations side by side."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from PIL import Image

from mcbm.evaluation.comparison import title
from mcbm.model import drawing
from mcbm.runtime.explanation import Explanation

_LOOKS = {
    "mcbm": (drawing.BLUE, "o"),
    "lf": (drawing.GREEN, "s"),
    "dn": (drawing.PINK, "D"),
    "vlg-ca": (drawing.ORANGE, "^"),
    "vlg": (drawing.RED, "v"),
}
_BARS = 5


@drawing.style
def save_curves(result: dict[str, Any], path: Path) -> None:
    figure = Figure(figsize=(7, 4.5))
    axes = figure.subplots()
    for name, metrics in result["methods"].items():
        measure, levels = metrics["main_measure"], metrics["by_ncc"]
        colour, marker = _LOOKS[name.removesuffix("-random")]
        axes.errorbar(
            [at["ncc"] for at in levels.values()],
            [100 * at[measure] for at in levels.values()],
            [100 * metrics["std"]["by_ncc"][level][measure] for level in levels],
            color=colour,
            marker=marker,
            linestyle=":" if name.endswith("-random") else "-",
            label=title(name),
        )
    axes.axhline(
        100 * metrics["black_box"][measure], color=drawing.GREY, linestyle="--", label="Black box"
    )
    axes.set(xscale="log", xlabel="NCC", ylabel=f"Test {measure.replace('_', ' ')} (%)")
    axes.set_xticks([1.5, 2, 3, 5, 10, 20, 30], ["1.5", "2", "3", "5", "10", "20", "30"])
    axes.minorticks_off()
    axes.legend()
    drawing.save(figure, path)


@drawing.style
def save_side_by_side(
    photo: Image.Image, truth: str, explanations: dict[str, Explanation], path: Path
) -> None:
    rows = len(explanations) // 3 + 1
    figure = Figure(figsize=(16, 2.9 * rows), layout="constrained")
    first, *others = figure.subplots(rows, 3).flat
    first.imshow(photo)
    first.set_title(f"True class: {truth}")
    for axes in [first, *others[len(explanations) :]]:
        axes.set_axis_off()
    for axes, (name, shown) in zip(others, explanations.items(), strict=False):
        bars = [(item.title, item.contribution) for item in shown.contributions]
        rest = shown.rest + sum(size for _, size in bars[_BARS:])
        heading = f"{title(name)}\n{shown.label} ({shown.probability:.0%})"
        drawing.draw_bars(axes, heading, bars[:_BARS], rest)
    drawing.save(figure, path)
