"""The concept layer, the probe, the SAE and the metrics, against independent oracles."""

import numpy as np
import pytest
import torch
from scipy.stats import chi2_contingency
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score, roc_auc_score
from torch.nn import functional

from mcbm import maths
from mcbm.backbones.black_box import BlackBox
from mcbm.concepts.detectors import fit_logits
from mcbm.config import SaeSettings
from mcbm.discovery import sae as saes
from mcbm.discovery.codes import Codes
from mcbm.discovery.quality import ReconstructionScorer
from mcbm.discovery.saliency import Saliency
from mcbm.discovery.tuning import discover
from mcbm.evaluation.audit import two_proportions
from mcbm.evaluation.metrics import accuracies, calibration_error
from mcbm.model.heads import fit_temperature
from mcbm.model.layer import ConceptLayer, calibrated

CPU = torch.device("cpu")


@pytest.mark.parametrize("seed", range(4))
def test_auc_with_ties(seed):
    torch.manual_seed(seed)
    scores, flags = torch.randint(6, (50, 3)).float(), torch.rand(50, 3) < 0.4
    expected = [roc_auc_score(flags[:, k], scores[:, k]) for k in range(3)]
    assert maths.auc(scores, flags).tolist() == pytest.approx(expected)


def test_streamed_statistics_equal_whole_ones():
    x = torch.randn(9000, 3, generator=maths.generator(0)) * 3 + 100
    mean, std = maths.moments(lambda rows: x[rows], len(x))
    torch.testing.assert_close((mean, std), (x.mean(0), x.std(0, correction=0)))
    assert torch.equal(maths.top_rows(lambda rows: x[rows], len(x), 4), x.topk(4, 0).indices.T)


@pytest.mark.parametrize("seed", range(3))
def test_the_concept_layer_is_masked_balanced_logistic_regression(seed):
    torch.manual_seed(seed)
    x = torch.randn(400, 6) @ torch.randn(6, 6) + 2
    labels = (x @ torch.randn(6, 3) + torch.randn(400, 3) * 3).argsort(0).argsort(0).gt(320).float()
    labels[torch.rand(400, 3) < torch.tensor([0.0, 0.3, 0.6])] = torch.nan
    weight, bias = fit_logits(x, lambda rows: labels[rows], maths.Whitener(x, CPU), 0.5, 300)
    scale = (x - x.mean(0)).square().sum(1).mean().sqrt()
    for k, known in enumerate(labels.isfinite().T):
        oracle = LogisticRegression(C=2, class_weight="balanced", tol=1e-8)
        oracle.fit((x / scale)[known].double(), labels[known, k])
        np.testing.assert_allclose(
            x @ weight[k] + bias[k], oracle.decision_function(x / scale), atol=0.05
        )
    layer = calibrated(weight, bias, x, lambda rows: labels[rows])
    torch.testing.assert_close(layer(x), maths.standardise(x @ weight.T), atol=1e-4, rtol=0)
    assert (ConceptLayer(layer).probability(layer.present) > 0.5).all()
    assert (layer.present > layer.absent).all()


def test_the_temperature_undoes_a_known_scale():
    torch.manual_seed(0)
    logits = torch.randn(8000, 5) * 2
    labels = torch.multinomial(logits.softmax(1), 1)[:, 0]
    assert fit_temperature(logits * 0.4, labels) == pytest.approx(0.4, rel=0.05)


@pytest.mark.parametrize(("block", "sparse_below"), [(100, 0), (12, 0), (12, 1.1)])
def test_the_saes_written_out_gradients_are_autograds(block, sparse_below, monkeypatch):
    monkeypatch.setattr(saes, "_BLOCK", block)
    monkeypatch.setattr(saes, "_SPARSE_BELOW", sparse_below)
    torch.manual_seed(0)
    parameters = [torch.randn(shape, dtype=torch.float64) for shape in ((7, 4), (7,), (7, 4), (4,))]
    x = torch.randn(20, 4, dtype=torch.float64)
    parameters[1][3] = -100  # a latent that never fires
    (bias, centre), *blocks = saes._Trainer(saes.Sae(*parameters)).gradients(x, 0.3)
    encoder, decoder = map(torch.cat, zip(*blocks, strict=True))
    ours = [encoder, bias, decoder, centre]
    encoder, bias, decoder, centre = (p.requires_grad_() for p in parameters)
    codes = ((x - centre) @ encoder.T + bias).relu()
    loss = ((x - codes @ decoder - centre).square().sum(1) + 0.3 * codes.sum(1)).mean()
    torch.testing.assert_close(ours, list(torch.autograd.grad(loss, parameters)))


@pytest.fixture(scope="module")
def planted():
    torch.manual_seed(0)
    atoms = functional.normalize(torch.randn(12, 32))
    codes = (torch.rand(1500, 12) < 0.12) * (1 + torch.rand(1500, 12))
    features = 40 * (codes @ atoms + 0.02 * torch.randn(1500, 32)) + 5
    box = BlackBox(atoms[:4] / 10, -atoms[:4].sum(1) / 2, True)
    labels = box.predict(features)
    return (
        atoms,
        features,
        labels,
        box,
        discover(features, labels, 1300, box, SaeSettings(), 0, CPU),
    )


def test_discovery_finds_planted_directions_by_itself(planted):
    atoms, *_, discovery = planted
    assert (atoms @ functional.normalize(discovery.sae.decoder).T).amax(1).median() > 0.95
    assert discovery.chosen.width <= 4 * 32
    assert discovery.pruned.recovered_loss >= discovery.chosen.quality.recovered_loss - 0.01 - 1e-4


def test_discovery_turns_to_what_the_head_reads_when_that_has_little_variance():
    torch.manual_seed(0)
    features = torch.randn(900, 40) * torch.tensor([0.05] * 2 + [1.0] * 38) + 3
    weight = 100 * torch.eye(40)[:2]
    box = BlackBox(weight, -3 * weight.sum(1), True)
    stretch = saes.Stretch.of_head(weight, features, 0.6)
    variances = stretch(features).var(0)
    along = stretch(features)[:, :2] @ torch.tensor([1.0, -1.0]) / 2**0.5
    assert float(along.var() / variances.sum()) == pytest.approx(0.6, abs=1e-3)
    settings = SaeSettings(width=16, penalty=0.1, epochs=60)
    discovery = discover(features, box.predict(features), 800, box, settings, 0, CPU)
    plain, focused = (trial.quality.recovered_loss for trial in discovery.trials)
    assert discovery.chosen.focus == 0.7 and plain < 0.5 and focused > 0.9


def test_recovered_loss_and_the_pruning_curve_follow_the_paper(planted):
    _, features, labels, box, discovery = planted
    sae, scorer = discovery.sae, ReconstructionScorer(features, labels, box, False)
    inputs = (sae.decode(sae.encode(features)), features, 0 * features)
    rebuilt, original, zero = (
        float(functional.cross_entropy(box.logits(a), labels)) for a in inputs
    )
    expected = 1 - (rebuilt - original) / (min(zero, np.log(4)) - original)
    assert scorer.quality(sae).recovered_loss == pytest.approx(expected, abs=1e-4)
    counts = (sae.encode(features) > 0).sum(0)
    for cut in scorer.pruning_curve(sae, counts)[::7]:
        direct = scorer.quality(sae.take(counts >= cut.cutoff))
        assert cut.recovered_loss == pytest.approx(direct.recovered_loss, abs=1e-3)


def test_merged_latents_are_normalised_and_then_one_unit(planted):
    _, features, *_, discovery = planted
    dense = discovery.sae.encode(features)
    units = Codes.of(discovery.sae, features, CPU).grouped([[0, 2], [], [1]], slice(0, 1300))
    scaled = dense / dense[:1300].amax(0)
    expected = torch.stack([scaled[:, [0, 2]].amax(1), 0 * scaled[:, 0], scaled[:, 1]], 1)
    torch.testing.assert_close(units.dense(slice(0, 1500)), expected)


@pytest.mark.parametrize("mixing", [torch.eye(8), torch.randn(8, 8, generator=maths.generator(0))])
def test_saliency_points_at_the_cell_that_holds_the_direction(mixing):
    torch.manual_seed(0)
    maps = torch.randn(300, 4, 4, 8)
    saliency = Saliency.fit(maps.mean((1, 2)) @ mixing, maps.mean((1, 2)))
    maps[0, 1, 3, 5] = 30
    assert saliency.heat(maps[:1], mixing[5]).argmax() == 1 * 4 + 3


def test_accuracies_and_calibration():
    torch.manual_seed(0)
    truth, predicted = torch.randint(10, (400,)).clamp(max=3), torch.randint(4, (400,))
    figures = vars(accuracies(predicted, truth))
    assert figures["balanced_accuracy"] == pytest.approx(balanced_accuracy_score(truth, predicted))
    low, high = figures["accuracy_interval"]
    assert high - low == pytest.approx(2 * 1.96 * (0.25 * 0.75 / 400) ** 0.5, rel=0.1)
    confidence, right = torch.tensor([0.95, 0.95, 0.55, 0.55]), torch.tensor([1, 0, 1, 1]).bool()
    assert calibration_error(confidence, right) == pytest.approx(0.45)


def test_the_poisoning_test_reproduces_table_6():
    poisoned, normal = torch.arange(293) < 68, torch.arange(3369) < 667
    result = two_proportions(poisoned, normal)
    oracle = chi2_contingency([[68, 293 - 68], [667, 3369 - 667]], correction=False)
    assert result["p_value"] == pytest.approx(oracle.pvalue)
    assert result["cohens_h"] == pytest.approx(0.084, abs=0.002)


def test_saliency_keeps_channels_that_features_share_and_else_learns_them():
    """The object's cells have the features. The background's say the same in other channels."""
    torch.manual_seed(0)
    features, turn = torch.randn(400, 32), torch.linalg.qr(torch.randn(32, 32))[0]
    maps = (features @ turn)[:, None, None].repeat(1, 4, 4, 1) / 2
    maps[:, 1:3, 1:3] = features[:, None, None]
    shared = Saliency.of(features, maps.mean((1, 2)))
    for row in range(20):
        heat = shared.heat(maps[row, None], features[row])[0]
        assert heat[1:3, 1:3].min() == 1 and heat.sum() == 4
    learned = Saliency.of(features, features @ turn)
    torch.testing.assert_close(learned.lift, turn, atol=0.01, rtol=0)
