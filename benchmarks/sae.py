"""The SAE against overcomplete's, to the same validation error at no larger L0."""

import math

import torch
from matplotlib import cm, pyplot

from benchmarks.birds import default_run
from benchmarks.timing import fastest, timed
from mcbm import maths
from mcbm.discovery import sae as ours

SLACK = 1.03  # on both the error and L0
PATIENCE = 12  # A setting of the peer is stopped after this many times mcbm's time.


def scores(x, codes, rebuilt):
    return float((rebuilt - x).square().sum(1).mean()), int(codes.count_nonzero()) / len(x)


def peer_time(train, held, width, penalty, rate, goal, limit):
    """Return the training seconds until it meets the goal, or the limit, and its scores then."""
    cm.get_cmap = pyplot.get_cmap  # Importing overcomplete calls it; Matplotlib has removed it.
    from overcomplete.sae import SAE, train_sae

    torch.manual_seed(0)
    model, random, total = SAE(train.shape[1], width), maths.generator(0), 0.0
    optimiser = torch.optim.Adam(model.parameters(), rate, fused=True)

    def loss(x, rebuilt, _before, codes, _dictionary):
        return ((rebuilt - x).square().sum() + penalty * codes.sum()) / len(x)

    while True:
        order = torch.randperm(len(train), generator=random)
        batches = train[order].tensor_split(math.ceil(len(train) / 256))
        total += timed(train_sae, model, batches, loss, optimiser, nb_epochs=1, monitoring=0)[0]
        with torch.no_grad():
            found = scores(held, *model.eval()(held)[1:])
        met = all(a <= SLACK * b for a, b in zip(found, goal, strict=True))
        if met or total > limit:
            return {"rate": rate, "seconds": total, "met": met, "error_and_l0": found}


def run(cub, work):
    _, fitted, features = default_run(cub, work)
    chosen, dataset = fitted.draft.discovery.chosen, fitted.dataset
    # Both get centred features of unit mean square norm, and the same objective.
    features = features - features[dataset.train].mean(0)
    features /= features[dataset.train].square().sum(1).mean().sqrt()
    train, held = features[dataset.train], features[dataset.val]
    recipe, cpu = ours.Recipe(chosen.width, chosen.penalty), torch.device("cpu")
    sae = ours.train_sae(train, held, recipe, cpu)
    seconds = fastest(lambda: ours.train_sae(train, held, recipe, cpu), 2)
    goal = scores(held, sae.encode(held), sae.decode(sae.encode(held)))
    tries, limit = [], PATIENCE * seconds
    for rate in (3e-3, 1e-3, 1e-2):
        tries.append(peer_time(train, held, chosen.width, chosen.penalty, rate, goal, limit))
        limit = min(limit, tries[-1]["seconds"])
    ratio = min(found["seconds"] for found in tries) / seconds
    return {"mcbm_s": seconds, "error_and_l0": goal, "overcomplete": tries, "ratio": ratio}
