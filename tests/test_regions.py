"""The mathematics of regions, on made-up cells whose parts are known."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.stats import kendalltau
from sklearn.linear_model import Ridge
from sklearn.metrics import roc_auc_score

from mcbm import maths
from mcbm.concepts import evidence
from mcbm.concepts.detectors import regress
from mcbm.discovery.regions import find_clusters, layout, united
from mcbm.discovery.saliency import heat
from mcbm.features.cells import COLOURS, colour_shares
from mcbm.features.place import WINDOWS, Place
from mcbm.features.regions import WINDOW_COUNT, PooledCells, RegionPool, box_weights, colours_in
from mcbm.model.layer import ConceptLayer, Layer, Probes
from mcbm.model.maps import cell_maps
from mcbm.model.presence import centred_on_presence
from mcbm.recipe import RECIPE
from mcbm.runtime.maps import peak
from mcbm.words.parts import name_parts
from mcbm.words.vocabulary import load_vocabulary

BIRDS = load_vocabulary("birds")


def sketched(seed, photos=60, side=24, places=None):
    """Return masks (N, parts, H, W) of the bird's sketch, moved, scaled and mirrored at random."""
    random = maths.generator(seed)
    places = torch.tensor(list(BIRDS.parts.values())) if places is None else places
    size = 0.5 + 0.3 * torch.rand(photos, 1, 1, generator=random)
    points = 0.1 + size * places + 0.02 * torch.randn(photos, *places.shape, generator=random)
    points[::2, :, 0] = 1 - points[::2, :, 0]
    steps = (torch.arange(side) + 0.5) / side
    grid = torch.stack(torch.meshgrid(steps, steps, indexing="xy"), dim=2)
    return ((grid - points[:, :, None, None]).norm(dim=4) < 0.06).float()


@pytest.mark.parametrize("seed", range(3))
def test_places_name_the_parts_that_the_model_cannot_tell_apart(seed):
    names, order = list(BIRDS.parts), torch.randperm(11, generator=maths.generator(seed))
    likeness = torch.eye(11)
    alike = torch.tensor([name in ("crown", "nape", "throat", "back", "belly") for name in names])
    likeness[alike] = alike / 5
    named = name_parts(likeness[order], layout(sketched(seed)[:, order]), BIRDS)
    assert [int(order[named[name][0]]) for name in names] == list(range(11))
    assert named["upperparts"] == named["back"] + named["wings"]
    assert len(named["plumage"]) == 8  # without the bill, the eyes and the legs


def test_clusters_that_do_not_lie_as_the_parts_get_only_the_wider_name():
    heaps = torch.tensor([[0.0, 0.0]] * 6 + [[1.0, 1.0]] * 5)
    named = name_parts(torch.eye(11), layout(sketched(0, places=heaps)), BIRDS)
    assert named == {"plumage": list(range(11))}


@pytest.fixture(scope="module")
def parts():
    """Cells (N, 8, 8, channels) with three kinds of token in bands, and regions of each kind."""
    random = maths.generator(0)
    kind = torch.tensor([0, 0, 0, 1, 1, 1, 2, 2])[:, None].expand(8, 8)
    tokens = 6 * torch.eye(12)[kind] + torch.randn(40, 8, 8, 12, generator=random) / 2
    cells = torch.cat([tokens, colour_shares(torch.rand(40, 8, 8, 3, generator=random))], dim=3)
    clusters, _ = find_clusters(cells, 12, 0)
    inside = [RegionPool(clusters).masks_of(cells)[..., kind == k].sum((0, 2)) for k in range(3)]
    owner = torch.stack(inside).argmax(0)
    groups = [(owner == k).nonzero()[:, 0].tolist() for k in range(3)]
    return cells, kind, united(clusters, groups, cells)


def test_regions_are_the_planted_parts_and_pool_their_cells(parts):
    cells, kind, regions = parts
    masks, features = RegionPool(regions).masks_of(cells), RegionPool(regions)(cells)
    for k in range(3):
        assert (masks[:, k] - (kind == k).float()).abs().max() < 0.01
        plain = cells[:, kind == k].mean(1)
        torch.testing.assert_close(colours_in(features)[:, k], plain[:, 12:], atol=2e-3, rtol=0)
        moved = plain[:, :12] - plain[:, :12].mean(0)
        assert torch.cosine_similarity(features[:, k, 1:13], moved).min() > 0.999


def random_layer(regions, seed):
    random, one = maths.generator(seed), torch.ones(3)
    weight = torch.randn(4, regions.shape[1], generator=random)
    rows = torch.tensor([0, 0, 1, 2]), weight, torch.arange(4) % 2 == 1, torch.rand(4) + 0.5
    probes = [Probes(Place.of(r), *(x[rows[0] == r] for x in rows)) for r in range(3)]
    return Layer(torch.zeros(3, 5), -one, one, -one, one, probes=probes)


@pytest.mark.parametrize("seed", range(4))
def test_a_map_sums_to_the_value_and_other_regions_change_nothing(seed, parts):
    cells, kind, regions = parts
    pool, layer = RegionPool(regions), ConceptLayer(random_layer(regions, seed))

    def values(of):
        return layer(torch.zeros(len(of), 5), pool(of))

    maps = cell_maps(layer, PooledCells(pool, cells))
    torch.testing.assert_close(maps.sum((2, 3)) + layer.bias, values(cells), atol=1e-4, rtol=1e-4)
    assert maps[:, 0][:, kind != 0].abs().max() < 1e-3 * maps[:, 0].abs().max()
    swapped = torch.where((kind == 1)[..., None], cells.roll(1, 0), cells)
    change = (values(swapped) - values(cells)).abs().amax(0)
    assert change[0] < 1e-3 and change[1] > 0.5
    hidden = torch.where((kind == 0)[..., None], cells[:, 4:5], cells)
    assert (values(hidden)[:, 0] - layer.bias[0]).abs().max() < 1e-2


@pytest.mark.parametrize("seed", range(4))
def test_a_box_weighs_cells_as_counting_its_pixels_does(seed):
    left, top = torch.randint(40, (2,), generator=maths.generator(seed)).tolist()
    pixels = np.zeros((70, 70))
    pixels[top : top + 23, left : left + 30] = 1 / (23 * 30)
    box = torch.tensor([[left, top, left + 30, top + 23]]) / 70
    weights = box_weights(box, torch.zeros(1, 5, 7, 1)).view(5, 7)
    np.testing.assert_allclose(weights, pixels.reshape(5, 14, 7, 10).sum((1, 3)), atol=1e-6)


def test_a_detector_of_windows_finds_a_patch_anywhere_and_maps_it_there(parts):
    cells, _, regions = parts
    pool, one = RegionPool(replace(regions, windows=WINDOW_COUNT)), torch.ones(1)
    weight = torch.zeros(1, regions.shape[1])
    weight[0, 0], weight[0, 1 + 5] = -20, 30
    probes = [Probes.of(WINDOWS, weight)]
    layer = ConceptLayer(Layer(torch.zeros(1, 5), 0 * one, one, -one, one, probes=probes))
    marked, corners = cells[:4].clone(), [(0, 0), (5, 1), (2, 5)]
    for photo, (y, x) in zip(marked, corners, strict=False):
        photo[y : y + 3, x : x + 3, 5] = 100
    values, maps = (
        layer(torch.zeros(4, 5), pool(marked))[:, 0],
        cell_maps(layer, PooledCells(pool, marked)),
    )
    assert values[:3].min() > 0.99 and values[3] < 0.01
    torch.testing.assert_close(maps.sum((1, 2, 3)), values)
    for concept_map, (y, x) in zip(maps[:, 0], corners, strict=False):
        assert peak(concept_map.numpy()) == pytest.approx(
            ((x + 1.5) / 8, (y + 1.5) / 8), abs=1.5 / 8
        )


def test_the_map_of_a_bent_concept_sums_to_its_value(parts):
    cells, _, regions = parts
    pool = RegionPool(regions)
    x = torch.cat([torch.zeros(40, 5), pool(cells).flatten(1)], dim=1)
    plain = random_layer(regions, 0).standardised(x).with_softness(3)
    layer = ConceptLayer(centred_on_presence(plain, x))
    total = cell_maps(layer, PooledCells(pool, cells)).sum((2, 3)) + layer.bent(layer.bias)
    torch.testing.assert_close(total, layer(x), atol=1e-3, rtol=1e-3)


def test_taking_joining_averaging_and_subtracting_act_on_the_values(parts):
    cells, _, regions = parts
    x = torch.cat([torch.zeros(40, 5), RegionPool(regions)(cells).flatten(1)], dim=1)
    layer, other, factors = random_layer(regions, 0), random_layer(regions, 1), torch.randn(3, 3)
    a, b = layer(x), other(x)
    for changed, expected in (
        (layer.take([2, 0, 0]), a[:, [2, 0, 0]]),
        (Layer.joined([layer, other]), torch.cat([a, b], dim=1)),
        (layer.averaged(), a.mean(1, keepdim=True)),
        (layer.minus(other, factors), a - b @ factors.T),
        (layer.standardised(x), maths.standardise(a)),
    ):
        torch.testing.assert_close(changed(x), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("rows", [4, 6, 30])
def test_ridge_and_its_leave_one_out_predictions_are_scikit_learns(rows):
    x, y = torch.randn(2, rows, 6, generator=maths.generator(rows), dtype=torch.float64)
    weight, left_out = regress(x, y, 2.0)
    scaled = (x * torch.tensor([10, 1, 1, 1, 1, 1])).numpy()  # The first has 1% of the penalty.
    oracle = Ridge(2.0 * RECIPE.detectors.ridge, fit_intercept=False)
    np.testing.assert_allclose(x @ weight, oracle.fit(scaled, y).predict(scaled), atol=1e-8)
    np.testing.assert_allclose(
        left_out[0], oracle.fit(scaled[1:], y[1:]).predict(scaled[:1])[0], atol=1e-8
    )


def test_colours_get_their_plain_names():
    pixels = {"red": (255, 0, 0), "black": (0, 0, 0), "white": (255,) * 3, "brown": (101, 67, 33)}
    pixels |= {"yellow": (255, 255, 0), "grey": (128,) * 3, "blue": (30, 144, 255)}
    shares = colour_shares(torch.tensor(list(pixels.values())) / 255)
    assert [list(COLOURS)[k] for k in shares.argmax(1)] == list(pixels)


def test_the_peak_is_the_larger_patch_and_never_between_two():
    cells = torch.zeros(10, 20)
    cells[1:3, 15:18], cells[8, 2] = 1, 1.5
    assert peak(cells.numpy()) == pytest.approx((16.5 / 20, 0.2), abs=0.02)
    assert peak(-cells.numpy()) is None


def test_saliency_lights_a_quarter_at_most():
    maps = torch.rand(5, 8, 8, 3, generator=maths.generator(0))
    lit = heat(maps, torch.zeros(3), torch.ones(3))
    assert (lit > 0).sum((1, 2)).tolist() == [16] * 5


def test_a_class_detector_gets_no_evidence_and_is_all_class():
    random, labels = maths.generator(0), torch.arange(3000) % 3
    signal, noise, other = torch.randn(3, 3000, generator=random)
    score, values = (
        5 * labels + signal,
        torch.stack([5 * labels + noise / 9, signal + other], dim=1),
    )
    detector, concept = evidence.concordance(values, score[:, None], labels)[:, 0]
    oracle = np.mean([kendalltau(values[labels == c, 1], signal[labels == c])[0] for c in range(3)])
    assert abs(detector - 0.5) < 0.02 and concept == pytest.approx((1 + oracle) / 2, abs=0.01)
    assert evidence.class_shares(values, labels).tolist() == pytest.approx([1, 0], abs=0.01)
    present = (signal > 0).float()
    aucs = [roc_auc_score(present[labels == c], values[labels == c, 1]) for c in range(3)]
    assert maths.auc_within(values[:, 1], present, labels) == pytest.approx(np.mean(aucs), abs=1e-3)
