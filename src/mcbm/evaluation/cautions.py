"""What a user should be told about a finished model, in plain words."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from mcbm.errors import some

if TYPE_CHECKING:
    from mcbm.model.bottleneck import Bottleneck

_NIL = 0.01  # accuracy earned over a control
_CONTROLS = {
    "random_words": "the same pipeline with random words",
    "shuffled_names": "the same latents under shuffled names",
    "random_projection": "a random projection of the features",
}


def cautions(parts: "Bottleneck", metrics: dict[str, Any]) -> Iterator[str]:
    head = parts.head()
    if not head.reached:
        yield (
            f"The target of {head.level:g} concepts cannot be reached: the closest head has NCC "
            f"{head.ncc:.2f} and NEC {head.nec:.2f}."
        )
    if not head.converged:
        yield "The head's solver stopped before it converged."
    if bare := [name for name, w in zip(parts.classes, head.weight.T, strict=True) if not w.any()]:
        yield (
            f"No concept speaks for or against these classes, which flatters NCC: {some(bare)}. "
            f"NCC of the predicted class is {head.ncc_predicted:.1f}."
        )
    for name, control in metrics["controls"].items():
        if control["earned"] < _NIL:
            yield (
                f"The concepts earn no accuracy over {_CONTROLS[name]} "
                f"({100 * control['earned']:+.1f} points), so accuracy is no evidence for "
                "their names."
            )
    if lost := metrics["unanswered"]:
        kinds = ", ".join(f"{count} {fault}" for fault, count in lost.items())
        yield f"{sum(lost.values())} questions got no usable answer and are unannotated: {kinds}."
    yield from name_cautions(metrics)


def name_cautions(metrics: dict[str, Any]) -> Iterator[str]:
    """Those that a new name can change. They come last among a run's warnings."""
    if metrics["weak_names_used"] * 4 > metrics["concepts_used"]:
        yield (
            f"{metrics['weak_names_used']} of the {metrics['concepts_used']} concepts in use have "
            "weak names: they have no true name, or follow theirs no better than a random word. Go "
            "by the pictures, and try --domain, your own --vocabulary or another --annotator."
        )
