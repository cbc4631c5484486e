"""Tables in which a run and a review show themselves in Jupyter."""

from collections.abc import Callable, Iterable
from typing import Any

from PIL import Image

from mcbm.data.pictures import data_url
from mcbm.report.scripts import template

Plain = dict[str, Any]
_MOST_CONCEPTS, _PIXELS = 20, 128


def _standing(concept: Plain) -> str:
    if concept["kind"] == "pattern":
        return "none yet"
    return "checked by a person" if concept["confirmed"] else "not checked by a person"


def run_table(metrics: Plain, concepts: list[Plain]) -> str:
    used = sorted((c for c in concepts if c["classes"]), key=lambda c: -(c["support"] or 0))
    measure = metrics["main_measure"]
    caption = (
        f"Test {measure.replace('_', ' ')} {metrics[measure]:.1%}; the black box has "
        f"{metrics['black_box'][measure]:.1%}. {len(used)} concepts are in use."
    )

    def cells(concept: Plain) -> list[str]:
        classes = ", ".join(label for label, weight in concept["classes"].items() if weight > 0)
        share = "" if concept["support"] is None else f"{concept['support']:.0%}"
        return [concept["name"], _standing(concept), share, classes]

    header = "Concept", "Name", "Share of the reasons", "Speaks for"
    rows = [(cells(concept), ()) for concept in used[:_MOST_CONCEPTS]]
    return template("table.html").render(caption=caption, header=header, rows=rows)


class Cards(list[Plain]):
    """A review's cards: a plain list, which a notebook shows with its patches."""

    def __init__(self, cards: Iterable[Plain], cut_out: Callable[[Plain], Image.Image]) -> None:
        super().__init__(cards)
        self._cut_out = cut_out

    def _repr_html_(self) -> str:
        rows = [
            (
                [card["name"], _standing(card), f"{card['share']:.0%}"],
                [data_url(self._cut_out(patch), _PIXELS) for patch in card["patches"]],
            )
            for card in self
        ]
        header = "Concept", "Name", "Share of the reasons", "Patches, from weak to strong"
        return template("table.html").render(caption="", header=header, rows=rows)
