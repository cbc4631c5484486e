"""The look of all figures, and the figure of one explanation."""

import io
import textwrap
import warnings
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib import font_manager
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.ft2font import FT2Font
from matplotlib.text import Text
from PIL import Image

from mcbm import progress
from mcbm.data.pictures import fitted_in, from_data_url, mosaic, with_map
from mcbm.errors import ESTIMATED, some
from mcbm.runtime.errors import McbmError
from mcbm.runtime.explanation import Explanation
from mcbm.store.files import atomic

# From Okabe and Ito's palette, which colour-blind readers can tell apart.
BLUE, ORANGE, GREEN, PINK, RED = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00")
GREY = "#8a8f98"

style = matplotlib.rc_context(
    {
        "text.parse_math": False,  # A name with two dollar signs is still a name.
        "axes.spines.top": False,
        "axes.spines.right": False,
        "font.size": 10,
        "legend.frameon": False,
    }
)
_FORMATS = ("png", "svg", "pdf")
_MOST_BARS, _BAR_LETTERS = 12, 32
_MOST_MAPS = 5


def render(figure: Figure, kind: str) -> bytes:
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|.* does not support .* natively")
        _add_fonts(figure)
        figure.savefig(buffer, format=kind, dpi=150, bbox_inches="tight")
    return buffer.getvalue()


def _add_fonts(figure: Figure) -> None:
    """Fall back on installed fonts for the characters that the usual one lacks."""
    labels = (label for axes in figure.get_axes() for label in _tick_labels(axes))
    texts = [*labels, *figure.findobj(Text)]
    lacking = {ord(c) for text in texts for c in text.get_text() if c.isprintable()}
    lacking -= set(font_manager.get_font(font_manager.findfont(FontProperties())).get_charmap())
    families = list(matplotlib.rcParams["font.family"])
    for file in sorted(font_manager.findSystemFonts()) if lacking else ():
        with suppress(OSError, RuntimeError):  # Not every font file can be drawn with.
            font = FT2Font(file)
            if font.scalable and (covered := lacking & font.get_charmap().keys()):
                font_manager.fontManager.addfont(file)
                families, lacking = [*families, font.family_name], lacking - covered
    for text in texts:
        text.set_fontfamily(families)
    if lacking:
        progress.warn(
            f"No installed font has {some(map(chr, sorted(lacking)))}, so the figure shows boxes. "
            "Install one, such as Noto Sans CJK."
        )


def _tick_labels(axes: Any) -> list[Any]:
    return [*axes.get_xticklabels(), *axes.get_yticklabels()] if axes.axison else []


def save(figure: Figure, path: str | Path) -> None:
    path = Path(path)
    kind = path.suffix.lower().removeprefix(".")
    if kind not in _FORMATS:
        raise McbmError(f"A figure cannot be saved as {path.name}. End it in .png, .svg or .pdf.")
    with atomic(path) as partial:
        partial.write_bytes(render(figure, kind))


def wrap(text: str, width: int) -> str:
    return textwrap.fill(text, width, max_lines=3)


def draw_bars(axes: Any, title: str, bars: Sequence[tuple[str, float]], rest: float) -> None:
    """Draw contributions as bars, as in the paper's figure 4."""
    rest += sum(size for _, size in bars[_MOST_BARS:])
    names, sizes = zip(*bars[:_MOST_BARS], ("Sum of all other concepts", rest), strict=True)
    colours = [*(BLUE if size >= 0 else ORANGE for size in sizes[:-1]), GREY]
    drawn = axes.barh(range(len(sizes)), sizes, color=colours)
    axes.set_yticks(range(len(sizes)), [wrap(name, _BAR_LETTERS) for name in names])
    axes.bar_label(drawn, fmt="%+.2f", padding=3)
    axes.invert_yaxis()
    axes.axvline(0, color="black", linewidth=0.8)
    axes.use_sticky_edges = False
    axes.margins(x=0.2)
    axes.set(title=title, xlabel="Contribution to the logit")


@style
def explanation(
    why: Explanation, photo: Image.Image, like: list[list[str]], estimated: bool
) -> Figure:
    """Draw the bars; below them each reason's map; and below a pattern's map, patches `like` it."""
    title = f"{why.label} ({why.probability:.0%}), {why.named_share:.0%} in words"
    title += ", unfamiliar" if why.unfamiliar else ", unsure" * why.unsure
    bars = [(item.title, item.contribution) for item in why.contributions]
    mapped, by_example = any(heat is not None for heat in why.maps), any(like[:_MOST_MAPS])
    labels = [wrap(name, _BAR_LETTERS).count("\n") + 1 for name, _ in bars[:_MOST_BARS]]
    tall = 1 + (len(labels) + 1) * (0.1 + 0.18 * max(labels, default=1))  # inches
    heights = [max(3.4, tall), *[2.2] * mapped, *[2.4] * by_example]
    figure = Figure(figsize=(9, sum(heights)), layout="constrained")
    rows: Any = figure.subfigures(len(heights), 1, height_ratios=heights, squeeze=False)[:, 0]
    left, right = rows[0].subplots(1, 2, width_ratios=(2, 3))
    left.set_axis_off()
    draw_bars(right, title, bars, why.rest)
    photo = fitted_in(photo, 640)
    left.imshow(with_map(photo, why.box, None))
    if mapped:
        for axes, (name, _), heat in zip(_panels(rows[1]), bars, why.maps, strict=False):
            axes.imshow(with_map(photo, why.box, heat))
            axes.set_title(wrap(name, 22), fontsize=9)
        if estimated:
            rows[1].supxlabel(ESTIMATED, fontsize=9)
    if by_example:
        panels = zip(_panels(rows[-1]), why.contributions, like, strict=False)
        for axes, item, patches in panels:
            if patches:
                axes.imshow(mosaic([from_data_url(patch) for patch in patches]))
                where = f", mostly in {', '.join(item.seen_in)}" * bool(item.seen_in)
                axes.set_title(textwrap.fill(f"Like these{where}", 28, max_lines=4), fontsize=8)
    return figure


def _panels(row: Any) -> Any:
    panels = row.subplots(1, _MOST_MAPS)
    for axes in panels:
        axes.set_axis_off()
    return panels
