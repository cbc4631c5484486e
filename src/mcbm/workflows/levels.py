"""The heads of the levels that are not in use. An edit of a large run leaves them for later."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

from torch import Tensor

from mcbm import progress
from mcbm.config import LEVELS
from mcbm.evaluation import metrics
from mcbm.model.heads import FITTING_HEADS, HeadFitter, LevelHead
from mcbm.store import records
from mcbm.store.run import Folder
from mcbm.workflows.saved import Saved


@dataclass(frozen=True)
class OtherLevels:
    """All that it takes to fit and score those heads, without photos or features."""

    fitter: HeadFitter
    test_values: Tensor
    truth: Tensor

    @cached_property
    def file_name(self) -> str:
        return f"levels-{records.key(self)}.safetensors"


def with_every_level(folder: Folder, saved: Saved) -> Saved:
    """Add the heads that the last edit left for later. They are fitted once, and kept."""
    if saved.other_levels is None:
        return saved
    waiting = records.load(folder.path / saved.other_levels, OtherLevels)
    kept = folder.path / "stages" / saved.other_levels
    try:
        heads = records.load(kept, list[LevelHead])
    except records.DamagedError:
        levels = progress.track(LEVELS, FITTING_HEADS, len(LEVELS))
        heads = replace(waiting.fitter, device="cpu").fit_each(levels)
        with suppress(OSError):  # The run may be read-only.
            records.save(kept, heads)
    by_level = {head.level: head for head in [*heads, *saved.parts.heads]}
    heads = [by_level[level] for level in sorted(by_level)]
    scores = metrics.by_level(heads, waiting.test_values, waiting.truth)
    figures = replace(saved.metrics, by_ncc=scores, ncc_avg=metrics.over_levels(scores))
    parts = replace(saved.parts, heads=heads)
    return replace(saved, parts=parts, metrics=figures, other_levels=None)
