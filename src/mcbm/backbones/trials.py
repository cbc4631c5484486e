"""Trying other ways of preparing photos on training photos: the usual scalings, and no crop."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from scipy.stats import binom
from torch import Tensor
from torch.nn import functional

from mcbm import maths, progress
from mcbm.backbones.backbone import Backbone
from mcbm.backbones.batches import within_memory
from mcbm.backbones.black_box import decide
from mcbm.backbones.own_head import own_black_box
from mcbm.backbones.preprocess import SCALINGS, Preprocess
from mcbm.config import PreprocessOverrides
from mcbm.data.dataset import Dataset
from mcbm.store.cache import VectorCache
from mcbm.store.records import key

_PHOTOS, _FIRST_LOOK = 256, 64
_CLASSES = 8  # in a trial with a probe, which needs several photos of each
_CHANCE = 0.005  # that a way which is no better is taken


@dataclass
class StepsTrial:
    backbone: Backbone
    dataset: Dataset
    order: list[int] | None
    """Of the classes among the network's outputs, if its own head is to be explained."""

    def best_steps(self, given: PreprocessOverrides) -> Preprocess:
        """Keep the backbone's steps, unless others are clearly better. What was `given` stands."""
        steps = self.backbone.spec.preprocess
        whole = steps.whole() if given.resize is None else steps
        if self.order is None:
            return whole if whole != steps and self._probe_prefers(whole, steps) else steps
        scalings = {} if given.mean or given.std else SCALINGS
        if steps.network_takes == "grey":
            scalings = {name: how for name, how in scalings.items() if "network_takes" not in how}
        rows = maths.sample_rows(self.dataset.n_train, _PHOTOS)
        best, right = steps, self._right(steps, rows)
        before, said = right, []
        for framing in dict.fromkeys([steps, whole]):
            ways = {"": framing} | {name: replace(framing, **how) for name, how in scalings.items()}
            scores = {name: self._if_promising(way, rows, right) for name, way in ways.items()}
            name = max(scores, key=lambda name: int(scores[name].sum()))
            name = name if _clearly_better(scores[name], scores[""]) else ""
            if _clearly_better(scores[name], right):
                best, right = ways[name], scores[name]
                said = [f"pixels scaled to {name}"] * bool(name)
                said += ["the whole photo in place of its centre"] * (framing != steps)
        if said:
            _announce(" and ".join(said), right, before)
        return best

    def _if_promising(self, steps: Preprocess, rows: Tensor, rival: Tensor) -> Tensor:
        """Return where the head is right; nowhere, if it mends too few of the rival's mistakes."""
        hopeful = rival.clone()
        if _clearly_better(torch.ones_like(rival), rival):
            hopeful[~rival] = self._right(steps, rows[~rival])
        mends = _clearly_better(hopeful, rival) and 4 * hopeful[~rival].sum() >= (~rival).sum()
        return self._right(steps, rows) if mends else torch.zeros_like(rival)

    def _right(self, steps: Preprocess, rows: Tensor) -> Tensor:
        head = self.backbone.head
        values = self._encoded(steps, rows, "features" if head else "outputs")
        order = self.order or []
        decided = own_black_box(head, order).predict(values) if head else decide(values, order)
        return decided == self.dataset.labels[rows]

    def _probe_prefers(self, whole: Preprocess, cropped: Preprocess) -> bool:
        labels = self.dataset.labels[: self.dataset.n_train]
        shuffled = torch.randperm(len(labels), generator=maths.generator(0))
        common = labels.bincount().argsort(descending=True, stable=True)[:_CLASSES]
        members = [shuffled[labels[shuffled] == label] for label in common]
        for count in (_FIRST_LOOK, _PHOTOS):
            rows = torch.cat([each[: count // len(members)] for each in members])
            ours, theirs = (
                _left_out_right(self._encoded(steps, rows, "features"), labels[rows])
                for steps in (whole, cropped)
            )
            if _clearly_better(ours, theirs):
                _announce("the whole photo in place of its centre", ours, theirs)
                return True
            by_luck = binom.sf(int(theirs.sum()) - 1, len(rows), 1 / len(members))
            if by_luck < 0.05 and ours.sum() < theirs.sum() + len(rows) / 16:
                break
        return False

    @cached_property
    def _quick(self) -> Backbone:
        return self.backbone.at_precision("auto")

    def _encoded(self, steps: Preprocess, rows: Tensor, name: str) -> Tensor:
        photos = self.dataset.photos.take(rows.tolist())
        backbone = Backbone(self._quick.net, replace(self.backbone.spec, preprocess=steps))

        def encode(part: list[int]) -> Tensor:
            crops = steps.stack([photos.open(row) for row in part])
            encoded = within_memory(backbone, backbone.encode_crops, crops)
            return encoded[name].float().cpu().nan_to_num()

        cache = VectorCache(self.backbone.identity, f"trial-{key(steps, name)}")
        out = torch.empty(len(rows), *self.backbone.shapes[name])
        return cache.fill(photos.ids, out, encode, 16)


def _left_out_right(features: Tensor, labels: Tensor) -> Tensor:
    """Say for each row whether ridge regression on the other rows finds its label."""
    x = maths.standardise(features).double()
    inverse = torch.linalg.inv(x @ x.T / x.shape[1] + 0.1 * torch.eye(len(x)))
    y = functional.one_hot(labels).double()
    y -= y.mean(0)
    return (y - inverse @ y / inverse.diag()[:, None]).argmax(1) == labels


def _clearly_better(right: Tensor, rival: Tensor) -> bool:
    """A sign test on the photos that only one of the two gets right."""
    gained, lost = int((right & ~rival).sum()), int((rival & ~right).sum())
    return bool(binom.sf(gained - 1, gained + lost, 0.5) < _CHANCE)


def _announce(change: str, right: Tensor, before: Tensor) -> None:
    progress.warn(
        f"The backbone gets {change}. That is right on {right.float().mean():.0%} of {len(right)} "
        f"training photos, and the usual way on {before.float().mean():.0%}. To choose for "
        "yourself, pass --preprocess."
    )
