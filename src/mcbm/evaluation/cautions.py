"""What a user should be told about a finished model, in plain words."""

from collections.abc import Iterator

from mcbm.errors import some
from mcbm.evaluation.record import Metrics
from mcbm.model.bottleneck import Bottleneck
from mcbm.store.answers import MAX_REPLY_BYTES, TOO_LONG

_NIL = 0.01  # accuracy earned over a control
_CONTROLS = {
    "random_words": "the same pipeline with random words",
    "shuffled_names": "the same concepts under shuffled names",
    "random_projection": "a random projection of the features",
}


def target_cautions(metrics: Metrics) -> Iterator[tuple[str, str]]:
    if (target := metrics.target) is None:
        return
    if target.problem:
        yield "no point", f"The target cannot be met, so every photo is unsure. {target.problem}"
    found = [
        (f"the recall of {label!r}", share, metrics.per_class_recall_interval.get(label))
        for label, share in target.recall.items()
    ]
    found += [("the accuracy when sure", target.accuracy or 0, metrics.accuracy_when_sure_interval)]
    for name, wanted, interval in found:
        if interval and interval[1] < wanted and not target.problem:
            yield (
                f"missed {name}",
                f"The test photos contradict the target: {name} is at most {interval[1]:.1%} "
                f"there, not {wanted:.1%}. They may differ from the training photos, or the "
                "backbone has learned from those. Do not rely on the target.",
            )


def cautions(parts: Bottleneck, metrics: Metrics) -> Iterator[tuple[str, str]]:
    """Yield the kind and the text of each. The kind stays when an edit changes the figures."""
    head = parts.head()
    yield from target_cautions(metrics)
    if not head.reached:
        yield (
            "unreached",
            f"Decisions rest on about {head.ncc:.1f} concepts. The target of {head.level:g} cannot "
            "be reached, since further concepts would not change them.",
        )
    if not head.converged:
        yield "unconverged", "The head's solver stopped before it converged."
    if bare := [name for name, w in zip(parts.classes, head.weight.T, strict=True) if not w.any()]:
        yield (
            f"bare {bare}",
            f"No concept speaks for or against {some(bare)}, which flatters the count."
            f" The class that is chosen rests on about {head.ncc_predicted:.1f} concepts.",
        )
    for name, control in metrics.controls.items():
        # Grounded concepts are the same detectors under any names, so that control can be as good.
        if control.earned < _NIL and not (metrics.grounded and name == "shuffled_names"):
            yield (
                name,
                f"The concepts earn no accuracy over {_CONTROLS[name]} "
                f"({100 * control.earned:+.1f} points), so accuracy is no evidence for "
                "their names.",
            )
    if lost := metrics.unanswered:
        kinds = ", ".join(f"{count} {fault}" for fault, count in lost.items())
        count = sum(lost.values())
        yield "lost", f"{count} questions got no usable answer and are unannotated: {kinds}."
        if TOO_LONG in lost:
            yield TOO_LONG, f"Some replies were over the limit of {MAX_REPLY_BYTES >> 20} MB."
    weak, all_ = (
        n - metrics.patterns_used for n in (metrics.weak_names_used, metrics.concepts_used)
    )
    if weak * 4 > all_:
        yield (
            "weak",
            f"{weak} of the {all_} names in use are weak names: their concepts follow them no "
            "better than a random word. Go by the pictures, and try --domain, your own "
            "--vocabulary or another --annotator.",
        )
