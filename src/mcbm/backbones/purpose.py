"""Suiting a network's spec to a fit: to its classes, and to the run's earlier fit."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from PIL import Image
from torch import nn

from mcbm import progress
from mcbm.backbones.backbone import MOST_FEATURES, Backbone, Spec, trial_batch
from mcbm.backbones.cell_order import arranged
from mcbm.backbones.preprocess import Preprocess
from mcbm.backbones.taps import ForwardError, find_taps
from mcbm.runtime.errors import McbmError
from mcbm.runtime.reading import UNMANAGED, Reading
from mcbm.store.records import key


@dataclass(frozen=True)
class Earlier:
    """The backbone that a run was last fitted with."""

    spec: Spec
    is_network: Callable[[nn.Module], bool]
    """Whether it has this network's weights and code."""
    paid: bool
    """Whether the run has paid answers."""


@dataclass(frozen=True)
class Purpose:
    """What a fit knows that bears on its backbone."""

    photos: Sequence[Image.Image] = ()
    """A few of the data set, to check the backbone on."""
    classes: int | None = None
    bit_depth: int | None = None
    earlier: Earlier | None = None
    sizes: Sequence[tuple[int, int]] = ()
    """Of a sample of its photos."""
    reading: Reading = UNMANAGED
    needs_head: bool = False
    """Whether the network's own head, if it fits, is to be explained."""
    best_steps: Callable[[Backbone], Preprocess] | None = None
    """Tries other ways of preparing the photos, on labelled ones."""


def is_cut(steps: Preprocess, purpose: Purpose) -> bool:
    """Say whether the crop loses over half of the long side in a quarter of the photos."""
    boxes = map(steps.box, purpose.sizes)
    cut = [min(right - left, bottom - top) < 0.5 for left, top, right, bottom in boxes]
    return any(cut) and 4 * sum(cut) >= len(cut)


def whole_if_long(spec: Spec, purpose: Purpose) -> Spec:
    if not is_cut(steps := spec.preprocess, purpose):
        return spec
    progress.say(
        "The photos are long, so the backbone sees each whole, squeezed to its size. For its own "
        f"centre crop, pass --preprocess.resize {max(steps.resize, *steps.size)}."
    )
    return replace(spec, preprocess=steps.whole())


def tapped(
    net: nn.Module, spec: Spec, layer: str | None, classes: int | None, device: torch.device
) -> Spec:
    """Find the taps, with grey pixels if the network does not take colour."""

    def attempt(steps: Preprocess) -> Spec:
        pixels = steps.for_network(trial_batch(steps)).to(device)
        found = replace(spec, preprocess=steps, taps=find_taps(net, pixels, layer, classes))
        if (width := Backbone(net, found).shapes["features"][0]) > MOST_FEATURES:
            if layer or not found.taps.spatial:
                raise McbmError(
                    f"The backbone has {width:,} features, and at most {MOST_FEATURES:,} fit in "
                    "memory. Name a narrower layer, or a feature map, with --layer."
                )
            progress.say(f"The head reads {width:,} values, so the pooled map stands in for them.")
            found = replace(found, taps=find_taps(net, pixels, found.taps.spatial, classes))
        # Only a black box has classes. An annotator is a plain transformer.
        return replace(found, taps=arranged(net, found)) if classes else found

    try:
        return attempt(spec.preprocess)
    except ForwardError as in_colour:
        try:
            return attempt(replace(spec.preprocess, network_takes="grey"))
        except ForwardError:
            first = next((m for m in net.modules() if isinstance(m, nn.Conv2d)), None)
            if first and first.in_channels == 1:
                raise
            raise in_colour from in_colour.__cause__


def as_earlier(net: Any, spec: Spec, purpose: Purpose) -> Spec:
    """Go on seeing whole photos; and with paid answers, keep all that the features depend on."""
    if (earlier := purpose.earlier) is None:
        return spec
    then = earlier.spec
    kept = replace(spec, preprocess=replace(then.preprocess, bit_depth=purpose.bit_depth))
    if not earlier.paid and kept.preprocess != spec.preprocess.whole():
        return spec
    whole = replace(kept, taps=then.taps, arguments=then.arguments) if earlier.paid else kept
    if key(whole) == key(spec) or not earlier.is_network(net):
        return spec
    if earlier.paid:
        progress.warn(
            "This run keeps reading the backbone as it first did, so that no answer is paid for "
            "again. A fit to a new --out would follow your model more closely."
        )
    if "transform_input" in whole.arguments:
        net.transform_input = whole.arguments["transform_input"]
    return whole
