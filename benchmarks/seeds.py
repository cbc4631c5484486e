"""Whether other seeds give the same reasons, on the birds and on `blood/photos` beside them."""

from itertools import permutations
from statistics import fmean

import torch

import mcbm
from benchmarks.birds import grounded_run
from mcbm import maths
from mcbm.store.run import Folder
from mcbm.workflows.saved import read_saved

SEEDS, ALIKE = (0, 1, 2), 0.8


def reasons(out):
    """Return the concepts in use, and their standardised values on the test photos."""
    saved = read_saved(Folder(out))
    features = mcbm.Run(out, device="cpu")._features(saved)[1]
    digests = features.dataset.photos.digests[features.dataset.test]
    used = saved.parts.head().weight.any(1).nonzero()[:, 0].tolist()
    values = saved.parts.layer(features.test)[sorted(range(len(digests)), key=digests.__getitem__)]
    return [saved.parts.concepts[k] for k in used], maths.standardise(values[:, used])


def recurring(runs):
    """Return the share of a fit's support whose concept has a counterpart in another fit."""
    fits, shares = list(map(reasons, runs)), {"all": [], "words": [], "patterns": []}
    for (concepts, ours), (_, theirs) in permutations(fits, 2):
        again = (ours.T @ theirs / len(ours)).amax(1) > ALIKE
        support = torch.tensor([concept.support for concept in concepts])
        pattern = torch.tensor([concept.is_pattern for concept in concepts])
        for kind, weights in zip(
            shares, (support, support * ~pattern, support * pattern), strict=True
        ):
            if weights.any():
                shares[kind].append(float(weights[again].sum() / weights.sum()))
    return {kind: fmean(found) for kind, found in shares.items() if found}


def run(cub, work):
    def fitted(data, name, seed, **settings):
        if not (out := work / f"{name}-seed-{seed}").joinpath("model.safetensors").exists():
            mcbm.fit(data, out=out, seed=seed, controls=False, device="cpu", **settings)
        return out

    blood = [fitted(cub.parent / "blood" / "photos", "blood", seed) for seed in SEEDS]
    birds = [fitted(cub, "birds", seed, domain="bird species") for seed in SEEDS[1:]]
    return {"blood": recurring(blood), "birds": recurring([grounded_run(cub, work), *birds])}
