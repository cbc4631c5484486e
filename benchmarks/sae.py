"""The SAE against overcomplete's, both to the validation error and L0 of mcbm's default."""

import math
from dataclasses import replace

import torch
from matplotlib import cm, pyplot
from torch.nn import functional

from benchmarks.birds import default_run
from benchmarks.timing import timed
from mcbm import maths
from mcbm.discovery import sae as ours

SLACK = 1.03  # on both the error and L0
PEER_ROWS = 5120  # between two looks at its scores
CPU = torch.device("cpu")


def scores(x, codes, rebuilt):
    return float((rebuilt - x).square().sum(1).mean()), int(codes.count_nonzero()) / len(x)


def meets(reached, goal):
    return all(a <= SLACK * b for a, b in zip(reached, goal, strict=True))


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
        for part in order.split(PEER_ROWS):
            batches = train[part].tensor_split(math.ceil(len(part) / 256))
            total += timed(train_sae, model, batches, loss, optimiser, nb_epochs=1, monitoring=0)[0]
            with torch.no_grad():
                reached = scores(held, *model.eval()(held)[1:])
            met = meets(reached, goal)
            if met or total > limit:
                return {"rate": rate, "seconds": total, "met": met, "error_and_l0": reached}


def race(train, held, training, shorter, rates, patience):
    """Both get centred features of unit mean square norm, and the same objective."""
    mean = train.mean(0)
    scale = (train - mean).square().sum(1).mean().sqrt()
    train, held = (train - mean) / scale, (held - mean) / scale

    def own(epochs):
        seconds, sae = timed(ours.train_sae, train, held, replace(training, epochs=epochs), CPU)
        reached = scores(held, sae.encode(held), sae.decode(sae.encode(held)))
        return {"epochs": epochs, "seconds": seconds, "error_and_l0": reached}

    torch.optim.Adam([torch.zeros(1)])  # Its first call imports much.
    default = own(training.epochs)
    goal = default["error_and_l0"]
    # The rate decays over the whole schedule, so mcbm starts over for each length.
    first = next((x for x in map(own, shorter) if meets(x["error_and_l0"], goal)), default)
    tries, limit = [], patience * default["seconds"]
    for rate in rates:
        tries.append(peer_time(train, held, training.width, training.penalty, rate, goal, limit))
        limit = min(limit, tries[-1]["seconds"])
    peer = min(attempt["seconds"] for attempt in tries)
    ratios = {"to_goal": peer / first["seconds"], "default": peer / default["seconds"]}
    return {"default": default, "to_goal": first, "overcomplete": tries, "ratios": ratios}


def birds(cub, work):
    _, fitted, features = default_run(cub, work)
    chosen, dataset = fitted.draft.discovery.chosen, fitted.dataset
    training, rates = ours.Training(chosen.width, chosen.penalty), (3e-3, 2e-3, 5e-3, 1e-3, 1e-2)
    return race(
        features[dataset.train], features[dataset.val], training, range(10, 100, 5), rates, 12
    )


def wide():
    """ImageNet's width. A row is a class's direction, 5 of 1,000 parts, and noise."""
    torch.manual_seed(0)
    atoms, rows = functional.normalize(torch.randn(2000, 2048)), 21_000
    picks = torch.cat([torch.randint(1000, (rows, 1)), torch.randint(1000, 2000, (rows, 5))], 1)
    weights = (0.5 + torch.rand(rows, 6)) * torch.tensor([2.0, 1, 1, 1, 1, 1])
    x = functional.embedding_bag(picks, atoms, mode="sum", per_sample_weights=weights)
    x += 0.02 * torch.randn_like(x)
    return race(x[1000:], x[:1000], ours.Training(8192, 0.1, epochs=2), [], (1e-3, 3e-3), 5)


def run(cub, work):
    return {"birds": birds(cub, work), "wide": wide()}
