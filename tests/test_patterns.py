"""Patterns that read windows: their mathematics, and that what is shown is what is computed."""

import json
import re
import shutil
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image
from scipy.special import expit
from scipy.stats import zscore
from sklearn.metrics import roc_auc_score
from torch import nn

import mcbm
from mcbm import maths, runtime
from mcbm.annotators.siglip import SiglipAnnotator
from mcbm.concepts.names import Candidate, Scored
from mcbm.data.dataset import Dataset
from mcbm.data.pictures import from_data_url
from mcbm.discovery.windows import find_patterns, top_k_autoencoder
from mcbm.errors import ESTIMATED
from mcbm.features.cells import COLOURS
from mcbm.features.place import WINDOWS, Place
from mcbm.features.regions import window_centres
from mcbm.grounding import lean, sifting, twins
from mcbm.grounding.costs import word_costs
from mcbm.grounding.gate import learn_gate
from mcbm.grounding.survey import Survey
from mcbm.model.layer import Layer
from mcbm.model.maps import peaks
from mcbm.runtime.maps import peak
from mcbm.store.run import Folder
from mcbm.words.vocabulary import Phrase
from mcbm.workflows.saved import read_saved
from tests.support import tiny, varied


@pytest.mark.parametrize("seed", range(3))
def test_a_gated_detector_is_the_mean_of_its_three_best_windows(seed):
    random = np.random.default_rng(seed)
    windows, weight, gate = (random.normal(size=size) for size in ((5, 49, 6), (4, 6), 6))
    matters = expit(3 * (zscore(windows @ gate, axis=1) - 0.7))
    expected = np.sort(matters[..., None] * expit(windows @ weight.T), axis=1)[:, -3:].mean(1)
    place = Place("windows", gate=tuple(gate.tolist()))
    outputs = place.outputs(torch.tensor(windows), torch.tensor(weight))
    np.testing.assert_allclose(outputs, expected, atol=1e-9)


@pytest.mark.parametrize("seed", range(3))
def test_many_peaks_at_once_are_those_of_the_runtime(seed):
    maps = torch.rand(2, 3, 7, 9, generator=maths.generator(seed)) ** 8
    expected = [[peak(one.numpy()) for one in photo] for photo in maps]
    np.testing.assert_allclose(peaks(maps), expected, atol=1e-5)


def test_the_autoencoder_finds_a_planted_dictionary():
    random = maths.generator(0)
    atoms = nn.functional.normalize(torch.randn(8, 40, generator=random))
    pairs = atoms[torch.randint(8, (4000, 2), generator=random)]
    x = (torch.rand(4000, 2, 1, generator=random) * pairs).sum(1)
    assert (atoms @ top_k_autoencoder(x, 24, random).T).amax(1).min() > 0.97


def test_patterns_find_a_small_look_and_not_a_background_that_knows_the_class():
    """Feature 1 says what matters; 2 to 4 are the classes' looks, and 5 to 7 their backgrounds."""
    random, labels = maths.generator(0), torch.arange(300) % 3
    windows = 0.1 * torch.randn(300, 49, 12 + len(COLOURS), generator=random)
    windows[..., 0], windows[torch.arange(300), :, 5 + labels] = 1, 1
    spots = torch.rand(300, 49, generator=random).topk(3).indices
    for photo, label, spot in zip(windows, labels, spots, strict=True):
        photo[spot, 1], photo[spot, 2 + label], photo[spot, 5 + label] = 1, 1, 0
    place = Place("windows", gate=tuple(torch.eye(windows.shape[2])[1].tolist()))
    weight = find_patterns(windows[:200], place, labels[:200], 8, 0, torch.device("cpu"))
    chances, values = place.chances(windows[200:], weight), place.outputs(windows[200:], weight)
    for label in range(3):
        own = labels[200:] == label
        k = int((values[own].mean(0) - values[~own].mean(0)).argmax())
        assert roc_auc_score(own, values[:, k]) == 1
        assert (chances[own, :, k].argmax(1, keepdim=True) == spots[200:][own]).any(1).all()


@pytest.mark.parametrize("seed", range(3))
def test_beside_a_normal_class_two_kinds_of_defect_get_patterns_of_their_own(seed):
    random, kinds = maths.generator(seed), torch.arange(240) % 3
    windows = 0.2 * torch.randn(240, 49, 12 + len(COLOURS), generator=random)
    windows[..., 0] = 1
    for photo, kind in zip(windows, kinds, strict=True):
        photo[torch.randperm(49, generator=random)[:3], 1 + kind] += 1.5 * bool(kind)
    place, labels = Place("windows"), kinds.clamp_max(1)
    weight = find_patterns(windows, place, labels, 4, seed, torch.device("cpu"), normal=0)
    values = place.outputs(windows, weight)
    first, second = (values[kinds == kind].mean(0) for kind in (1, 2))
    for own, other in ((first, second), (second, first)):
        assert own.max() > 0.8 and other[own.argmax()] < 0.25


def survey_of(present, points):
    count = present.shape[1]
    at = torch.tensor(points).expand(len(present), count, 2)
    return Survey(present, at, torch.ones(count), torch.zeros(count, 1), torch.ones(1))


def test_only_what_fires_together_in_one_place_is_one_look():
    one, other = torch.randn(2, 200, generator=maths.generator(0))
    values, nowhere = torch.stack([one, one + other / 9, one, other, other], 1), [torch.nan] * 2
    survey = survey_of(values > 0, [[0.2, 0.2], [0.25, 0.2], [0.8, 0.2], [0.2, 0.2], nowhere])
    assert twins.distinct(values, survey) == [0, 2, 3]
    assert twins.distinct(values, survey, settled=2) == [0, 1, 2, 3]


def test_a_class_cites_only_the_truer_of_two_names_for_one_spot():
    """Fur is on classes 0 and 1. On class 1 wool is on the same spot, and hooves are elsewhere."""
    rates = torch.tensor([[0.9, 0.5, 0], [0, 0.9, 0], [0, 0.4, 0]])
    costs, one = torch.stack([rates**-2, torch.full((3, 3), torch.inf)], 1), torch.ones(3)
    survey = survey_of((rates.T > 0).repeat(9, 1), [[0.5, 0.5], [0.5, 0.55], [0.5, 0.9]])
    names = [
        Scored(Candidate(Phrase(text), [WINDOWS]), [WINDOWS], one, one, 1, True)
        for text in ("fur", "wool", "hooves")
    ]
    sifted = sifting.one_name_a_spot(Layer(one, one, one, one, one, costs=costs), names, survey)
    assert sifted.costs[:, 0].isfinite().int().tolist() == [[1, 0, 0], [0, 1, 0], [0, 1, 0]]


def test_no_class_cites_a_name_that_all_have_alike():
    rates, rows = (
        torch.tensor([[0.6, 0.5, 0.55], [0.9, 0.3, 0.35], [0.3, 0.3, 0.2]]),
        torch.arange(3),
    )
    seen = SimpleNamespace(dataset=Dataset(None, rows, list("abc"), 3, 0))
    assert word_costs(rates.T, seen, rows).isfinite().flatten(1).any(1).all()
    allowed = word_costs(rates.T, seen, rows, telling=True).isfinite()
    assert allowed.flatten(1).any(1).tolist() == [False, True, False]


@pytest.mark.parametrize(
    ("accuracies", "black_box", "expected"),
    [
        ([0.90, 0.90, 0.90, 0.898], 0.95, 0),
        ([0.99, 0.98, 0.97, 0.96], 0.95, 0),  # Places alone are as good as the black box.
        ([0.90, 0.90, 0.85, 0.80], 0.95, 0.8),
        ([0.90, 0.88, 0.85, 0.80], 0.95, 1.5),
    ],
)
def test_whole_photo_patterns_are_as_dear_as_accuracy_allows(accuracies, black_box, expected):
    by_price = dict(zip((1.5, 0.8, 0.4, 0), accuracies, strict=True))
    assert lean.least_overall(by_price, black_box, 2000) == expected


@pytest.mark.parametrize("lost", [0, 0.02, 0.04])
def test_ending_the_folds_early_seldom_changes_whether_places_suffice(lost):
    """The black box alone gets 4% of 800 photos wrong, and places alone that and `lost`."""
    draws = torch.rand(500, 5, 160, generator=torch.Generator().manual_seed(0))
    gaps = ((draws < 0.04 + lost).float() - (draws > 0.96).float()).mean(2)
    early = torch.tensor(
        [
            any(lean.places_suffice(0.9 - float(g[:k].mean()), 0.9, 800, k) for k in range(1, 5))
            for g in gaps
        ]
    )
    by_all_folds = gaps.mean(1) <= 2 * (0.9 * 0.1 / 800) ** 0.5
    assert (early & ~by_all_folds).float().mean() < 0.1
    assert lost or early.float().mean() > 0.9


@pytest.fixture(scope="module")
def specks(by_default, tmp_path_factory):
    """A run without words, on photos whose class is the colour of some specks."""
    folder = tmp_path_factory.mktemp("specks")
    (folder / "none.txt").write_text("purple paint")
    settings = by_default | {"vocabulary": folder / "none.txt", "controls": False}
    photos = varied.draw_specks(folder / "photos")
    mcbm.fit(photos, out=folder / "run", **settings, preprocess={"size": 96})
    return folder / "run", sorted(photos.glob("test/*/*"))


def test_the_gate_opens_where_a_blur_changes_the_black_box(specks):
    fitted, features = mcbm.Run(specks[0])._features(read_saved(Folder(specks[0])))
    rows = torch.arange(len(features.vectors))[features.dataset.test]
    matters = learn_gate(features.seen, fitted.black_box).matters(features.read(rows, WINDOWS))
    centres = torch.tensor([varied.centre_of(features.dataset.photos.paths[r]) for r in rows])
    distances = torch.cdist(centres, window_centres())
    assert matters[distances < 0.1].mean() > 0.8 and matters[distances > 0.4].mean() < 0.2


def test_a_pattern_points_at_what_decides(specks):
    model, hits = mcbm.load(specks[0]), []
    for path in specks[1]:
        top = max(model.explain(path).contributions, key=lambda c: c.contribution)
        hits.append(np.abs(np.subtract(top.peak, varied.centre_of(path))).max() < 0.15)
    assert np.mean(hits) > 0.9 and model.metrics["accuracy"] > 0.95
    assert model.metrics["located_share"] > 0.95 and model.metrics["named_share"] == 0
    assert all(re.fullmatch(r"pattern \d+", name) for name in model.concepts)


def test_a_patterns_value_is_its_map_and_the_runtime_shows_the_same(specks, tmp_path):
    model, paths = mcbm.load(specks[0]), specks[1][::6]
    mcbm.Run(specks[0]).export_onnx(tmp_path / "model.onnx", maps=True)
    pixels = {"image": torch.stack([model.preprocess(path) for path in paths]).numpy()}
    _, values, maps = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, pixels)
    assert np.ptp(values - maps.sum((2, 3)), axis=0).max() < 1e-2 < np.ptp(values, axis=0).max()
    assert ((maps > 0).mean((2, 3)) < 0.25).all()  # Three small windows hold all of it.
    shipped = runtime.load(tmp_path / "model.onnx")
    for path, exported in zip(paths, maps, strict=True):
        for why in (model.explain(path), shipped.explain(path)):
            for reason, shown in zip(why.contributions, why.maps, strict=True):
                if reason.value > 0:
                    own = exported[model.concepts.index(reason.concept)]
                    np.testing.assert_allclose(shown, own / own.max(), atol=1e-2)
                    assert reason.peak == pytest.approx(peak(own), abs=1e-2)
                else:
                    assert shown is reason.peak is None
    opposites = np.where(values[0] > 0, "absent", "present").tolist()
    swapped = dict(zip(model.concepts, opposites, strict=True))
    for either in (model, shipped):
        changed = either.explain(paths[0], set=swapped).contributions
        assert {c.peak for c in changed} == {None}


def test_a_patterns_patches_show_its_look(specks):
    parts = read_saved(Folder(specks[0])).parts
    for label, weights in zip(parts.classes, parts.head().weight.T, strict=True):
        patches = parts.patches[parts.concepts[int(weights.argmax())].id]
        for pixels in (np.asarray(from_data_url(url)).astype(float) for url in patches):
            middle = pixels[24:72, 24:72].mean((0, 1))
            assert ("red", "green", "blue")[middle.argmax()] == varied.MARKED[label]
            assert np.ptp(middle) > 20
        assert len(patches) == 4


def report_data(run):
    page = (run / "report.html").read_text()
    return json.loads(re.search(r'id="data"[^>]*>(.*?)</script>', page, re.DOTALL)[1])


@pytest.mark.parametrize("kind", ["fitted", "grounded"])
def test_the_report_outlines_a_concept_exactly_where_it_is_present(kind, request):
    run = request.getfixturevalue(kind)
    data, features = report_data(run), mcbm.Run(run)._features(saved := read_saved(Folder(run)))[1]
    values, concepts = saved.parts.layer(features.vectors), data["run"]["concepts"]
    for photo in data["photos"]:
        pairs = enumerate(zip(values[photo["id"]], concepts, strict=True))
        present = {k for k, (value, c) in pairs if value > c["border"] and c["mapped"]}
        assert set(map(int, photo["maps"])) == present


def test_only_a_model_that_is_not_grounded_estimates_and_it_says_so(fitted, grounded, photos, cli):
    photo = next(photos.rglob("*.png"))
    for run, estimates in ((fitted, True), (grounded, False)):
        assert (ESTIMATED in cli("explain", run, photo)[1]) == estimates
        assert (ESTIMATED in cli("evaluate", run)[1]) == estimates
        assert (report_data(run)["run"]["estimated"] == ESTIMATED) == estimates
        assert (mcbm.load(run).metrics["located_share"] == 0) == estimates


def test_a_whole_photo_pattern_has_no_place_and_is_not_located(
    with_overall_looks, pair_photos, cli
):
    model, shares, cited = mcbm.load(with_overall_looks), [], 0
    weights = {c["name"]: c["classes"] for c in mcbm.Run(with_overall_looks).concepts()}
    for found in model.predict(pair_photos / "test"):
        adds = {n: max(x * weights[n].get(found.label, 0), 0) for n, x in found.concepts.items()}
        located = (x for n, x in adds.items() if found.concepts[n] > 0 and "overall" not in n)
        shares.append(sum(located) / (sum(adds.values()) or 1))
    assert 0 < model.metrics["located_share"] == pytest.approx(np.mean(shares), abs=1e-3)
    assert f"Located: {np.mean(shares):.0%}" in cli("evaluate", with_overall_looks)[1]
    for path in sorted(pair_photos.glob("test/*/*"))[::6]:
        why = model.explain(path)
        for reason, shown, like in zip(why.contributions, why.maps, why._patches, strict=True):
            if reason.concept.startswith("overall look"):
                assert (reason.kind, reason.peak, shown, reason.region) == ("pattern", *[None] * 3)
                assert from_data_url(like[0]).size == Image.open(path).size
                cited += reason.value > 0
    assert cited


def test_a_merge_has_a_place_only_if_its_parts_have(with_overall_looks, tmp_path):
    run = mcbm.Run(shutil.copytree(with_overall_looks, tmp_path / "run"))
    names = [concept["name"] for concept in run.concepts()]
    (one, two, three, *_), whole = [n for n in names if n.startswith("pattern")], names[-1]
    with run.batch():
        run.merge(one, two), run.merge(three, whole)
    located = {concept["name"]: concept["located"] for concept in run.concepts()}
    assert located[one] and not located[three]


def test_without_a_map_or_words_whole_photo_patterns_decide(photos, by_default, tmp_path):
    torch.manual_seed(0)
    flat = {"backbone": nn.Sequential(nn.Flatten(), nn.Linear(192, 16), nn.Tanh())}
    settings = by_default | flat | {"preprocess": {"size": 8}, "out": tmp_path / "run"}
    with pytest.raises(mcbm.McbmError, match="spatial feature map"):
        mcbm.fit(photos, **settings, grounding="on")
    worded = mcbm.fit(photos, **settings)
    assert set(worded.concepts) & set(tiny.PHRASES) and not worded.metrics["grounded"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(SiglipAnnotator, "has_words_for", lambda *_: False)
        model = mcbm.fit(photos, **settings | {"out": tmp_path / "other"})
    assert all(name.startswith("overall look") for name in model.concepts)
    assert model.metrics["accuracy"] > 0.9 and not model.metrics["vocabulary_fits"]
    for either in (worded, model):
        assert {c.peak for c in either.explain(next(photos.rglob("*.png"))).contributions} == {None}
        assert either.metrics["located_share"] == 0
