"""The SAE against overcomplete's, both to the validation error and L0 of mcbm's default."""

import math
from dataclasses import replace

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


def meets(found, goal):
    return all(a <= SLACK * b for a, b in zip(found, goal, strict=True))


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
        met = meets(found, goal)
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

    def own(epochs):
        def work():
            return ours.train_sae(train, held, replace(recipe, epochs=epochs), cpu)

        sae = work()
        found = scores(held, sae.encode(held), sae.decode(sae.encode(held)))
        return {"epochs": epochs, "seconds": fastest(work), "error_and_l0": found}

    default = own(None)
    goal = default["error_and_l0"]
    # The rate decays over the whole schedule, so mcbm starts over for each length.
    shorter = (own(epochs) for epochs in range(10, 100, 5))
    first = next((found for found in shorter if meets(found["error_and_l0"], goal)), default)
    tries, limit = [], PATIENCE * default["seconds"]
    for rate in (3e-3, 2e-3, 5e-3, 1e-3, 1e-2):
        tries.append(peer_time(train, held, chosen.width, chosen.penalty, rate, goal, limit))
        limit = min(limit, tries[-1]["seconds"])
    peer = min(found["seconds"] for found in tries)
    ratios = {"to_goal": peer / first["seconds"], "default": peer / default["seconds"]}
    return {"default": default, "to_goal": first, "overcomplete": tries, "ratios": ratios}
