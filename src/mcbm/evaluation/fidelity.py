"""How far the concepts describe the black box's own decisions."""

from dataclasses import replace

import torch
from torch import Tensor

from mcbm import maths
from mcbm.backbones.black_box import BlackBox, select_outputs
from mcbm.data.sampling import training_sample
from mcbm.evaluation.record import Reliance
from mcbm.features.feature_set import FeatureSet
from mcbm.model.bottleneck import Bottleneck
from mcbm.model.heads import Followed

_RELIED_ON = 5  # concepts a class
_FOLLOWED = 3  # classes a photo
_PHOTOS_PER_CLASS = 8
_TRACE = 1e-3  # of the true class, which keeps a class that is never predicted in the head


def black_box_logits(black_box: BlackBox, features: FeatureSet, rows: Tensor) -> Tensor:
    """Return them centred on each photo, since only their differences decide."""
    if black_box.outputs is None:
        logits = black_box.logits(features.pooled[rows])
    else:
        outputs = features.extractor()(features.dataset.photos.take(rows.tolist()), "outputs")
        if ((outputs >= 0) & (outputs <= 1)).all():  # They are probabilities.
            outputs = (
                outputs.logit(1e-7) if outputs.shape[1] == 1 else outputs.clamp_min(1e-12).log()
            )
        logits = select_outputs(outputs, black_box.outputs)
    return logits - logits.mean(1, keepdim=True)


def followed(black_box: BlackBox, seen: FeatureSet) -> Followed:
    """Return the black box's likeliest classes for each photo, with their probabilities."""
    labels, count = seen.dataset.labels, min(_FOLLOWED, len(seen.dataset.classes))
    blocks = torch.arange(len(labels)).split(maths.CHUNK)
    tops = [black_box_logits(black_box, seen, rows).softmax(1).topk(count) for rows in blocks]
    shares, classes = (torch.cat(column) for column in zip(*tops, strict=True))
    traces = torch.full((len(labels), 1), _TRACE)
    return Followed(torch.cat([classes, labels[:, None]], 1), torch.cat([shares, traces], 1))


def as_followed(black_box: BlackBox, seen: FeatureSet) -> FeatureSet:
    """Label the photos as the black box does. A class that it never gives keeps its photos."""
    data, predicted = seen.dataset, followed(black_box, seen).classes[:, 0]
    given = torch.isin(data.labels, predicted[data.train][data.used[data.train]])
    labels = predicted.where(given, data.labels)
    whole = len(labels[data.train][data.used[data.train]].unique()) == len(data.classes)
    return replace(seen, dataset=replace(data, labels=labels)) if whole else seen


def forward_selection(x: Tensor, y: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """For each column of y, pick the columns of x that most lower its squared error, one by one.

    Both are centred. Return the picks (Y, count), and their least-squares weights.
    """
    gram, cross = (x.T @ x).double(), (y.T @ x).double()
    gram.diagonal().add_(1e-6 * gram.diagonal().mean() + 1e-12)
    left, spread = cross, gram.diagonal().repeat(len(cross), 1)
    picks, axes = list[Tensor](), list[Tensor]()
    for _ in range(count):
        gains = left**2 / spread.clamp_min(1e-12)
        for earlier in picks:
            gains.scatter_(1, earlier, -1)
        picks.append(best := gains.argmax(1, keepdim=True))
        size = spread.gather(1, best).clamp_min(1e-12).sqrt()
        axis = (gram[best[:, 0]] - sum(axis * axis.gather(1, best) for axis in axes)) / size
        left, spread = left - axis * left.gather(1, best) / size, spread - axis**2
        axes.append(axis)
    chosen = torch.cat(picks, 1)
    weights = torch.linalg.solve(gram[chosen[:, :, None], chosen[:, None]], cross.gather(1, chosen))
    return chosen, weights.float()


def reliance(parts: Bottleneck, black_box: BlackBox, features: FeatureSet) -> dict[str, Reliance]:
    """Regress the black box's logits on the concepts, and score that on test photos."""
    data = features.dataset
    count, test = max(maths.CHUNK, _PHOTOS_PER_CLASS * len(data.classes)), data.test
    held = test.start + data.used[test].nonzero()[:, 0]
    held = held[maths.sample_rows(len(held), count)]
    (x, y), (x_held, y_held) = (
        (parts.layer(features.vectors[rows]), black_box_logits(black_box, features, rows))
        for rows in (training_sample(data, count), held)
    )
    chosen, weights = forward_selection(x - x.mean(0), y - y.mean(0), min(_RELIED_ON, x.shape[1]))
    dense = torch.zeros(y.shape[1], x.shape[1]).scatter_(1, chosen, weights)
    error = (y_held - y.mean(0) - (x_held - x.mean(0)) @ dense.T).square().sum(0)
    unexplained = (error / (y_held - y.mean(0)).square().sum(0).clamp_min(1e-12)).clamp(max=1)
    by_class = zip(
        data.classes, chosen.tolist(), weights.tolist(), unexplained.tolist(), strict=True
    )
    return {
        name: Reliance([parts.concepts[k].name for k in indices], sizes, left)
        for name, indices, sizes, left in by_class
    }
