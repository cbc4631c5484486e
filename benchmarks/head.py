"""The head's solver, from zero to convergence, against its peers' time to come within 1%."""

import sys
import warnings

import torch
from glm_saga.elasticnet import train_saga
from sklearn.linear_model import LogisticRegression
from torch.nn import functional

from benchmarks.birds import default_run
from benchmarks.timing import fastest, timed
from mcbm import maths, sparse

ALPHA = 0.99
PATIENCE = 1000  # A peer is stopped after this many times mcbm's time.


def synthetic(rows, concepts, classes, rank=48):
    """Standardised logits that mix a few hidden factors, which overlap between classes."""
    random, y = maths.generator(0), torch.arange(rows) % classes
    hidden = torch.randn(classes, rank, generator=random)[y]
    hidden += 1.2 * torch.randn(rows, rank, generator=random)
    x = hidden @ torch.randn(rank, concepts, generator=random) / rank**0.5
    return maths.standardise(x + 0.3 * torch.randn(rows, concepts, generator=random)), y


def objective(x, y, weight, bias, lam):
    penalty = ALPHA * weight.abs().sum() + (1 - ALPHA) / 2 * weight.square().sum()
    return float(functional.cross_entropy(x @ weight + bias, y) + lam * penalty)


def glm_saga_epochs(x, y, lam):
    """Yield each epoch's seconds and result. Batches are cut outside the timing."""
    classes, state, random = int(y.max()) + 1, None, maths.generator(0)
    linear = torch.nn.Linear(x.shape[1], classes).requires_grad_(False)
    linear.weight.zero_(), linear.bias.zero_()
    fixed = {"group": False, "n_ex": len(x), "n_classes": classes, "tol": 0, "logger": len}
    while True:
        batches = [(x[i], y[i], i) for i in torch.randperm(len(x), generator=random).split(256)]
        seconds, state = timed(
            train_saga, linear, batches, 0.1, 1, lam, ALPHA, state=state, **fixed
        )
        yield seconds, linear.weight.T, linear.bias


def scikit_learn_epochs(x, y, lam):
    """Its gradient table is lost between calls, so each try starts over with twice the epochs."""
    spent, epochs = 0.0, 4
    while True:
        model = LogisticRegression(
            C=1 / (lam * len(x)), l1_ratio=ALPHA, solver="saga", max_iter=epochs, tol=0
        )
        with warnings.catch_warnings(action="ignore"):
            seconds = timed(model.fit, x.numpy(), y.numpy())[0]
        yield seconds - spent, torch.tensor(model.coef_).T, torch.tensor(model.intercept_)
        spent, epochs = seconds, 2 * epochs


def race(x, y, ncc, peers=True):
    lam = sparse.fit_to_ncc(x, y, ncc).lam
    head, ours = sparse.solve(x, y, lam), fastest(lambda: sparse.solve(x, y, lam))
    best = objective(x, y, head.weight, head.bias, lam)
    figures = {"shape": [len(x), *head.weight.shape], "ncc": ncc, "converged": head.converged}
    figures["mcbm_s"] = ours
    both = (("glm_saga", glm_saga_epochs), ("scikit_learn", scikit_learn_epochs))
    for name, peer in both if peers else ():
        total = 0.0
        for seconds, weight, bias in peer(x, y, lam):
            total += seconds
            gap = objective(x, y, weight.float(), bias.float(), lam) / best - 1
            if gap <= 0.01 or total > PATIENCE * ours:
                break
        figures[name] = {"seconds": total, "ratio": total / ours, "gap_left": gap}
    print(figures, file=sys.stderr)
    return figures


def run(cub, work):
    _, fitted, features = default_run(cub, work)
    train = fitted.dataset.train
    real = fitted.draft.layer(features[train]), fitted.dataset.labels[train]
    return [
        race(*real, 5),
        race(*real, 10, peers=False),
        race(*synthetic(3000, 278, 100), 10),
    ]
