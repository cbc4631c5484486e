"""The mathematics of targets and of the monitor, in seeded simulations."""

import pytest
import torch
from scipy.stats import beta, norm

import mcbm
from mcbm.config import HeadSettings
from mcbm.evaluation import drift
from mcbm.model.heads import HeadFitter, only_for
from mcbm.model.target import allowed_misses, least_lead_for, shift_for


@pytest.mark.parametrize(("photos", "recall"), [(58, 0.95), (59, 0.95), (227, 0.95), (1000, 0.8)])
def test_the_allowed_misses_are_clopper_and_pearsons(photos, recall):
    holds = [beta.ppf(0.05, photos - k, k + 1) >= recall for k in range(photos)]
    assert allowed_misses(photos, recall) == sum(holds) - 1


@pytest.mark.parametrize("photos", [60, 230])
def test_a_recall_holds_in_nine_of_ten_draws(photos):
    torch.manual_seed(0)
    labels, recalls = torch.arange(2 * photos) % 2, []
    for _ in range(300):
        leads = torch.randn(2 * photos) + 3 * labels - 3
        shift = shift_for(torch.stack([0 * leads, leads], 1), labels, {"bad": 0.95}, ["ok", "bad"])
        recalls.append(norm.sf(-float(shift[1])))
    assert 0.9 <= sum(recall >= 0.95 for recall in recalls) / len(recalls) < 0.99


def test_several_recalls_hold_together_or_are_refused():
    torch.manual_seed(0)
    labels, classes = torch.arange(900) % 3, ["a", "b", "c"]
    logits = torch.randn(900, 3) + 2 * torch.eye(3)[labels]
    said = (logits + shift_for(logits, labels, {"a": 0.88, "b": 0.88}, classes)).argmax(1)
    assert [int((said[labels == c] != c).sum()) for c in (0, 1)] == [allowed_misses(300, 0.88)] * 2
    assert not shift_for(logits, labels, {"a": 0.5}, classes).any()
    with pytest.raises(mcbm.McbmError, match="cannot all hold"):
        shift_for(logits, labels, dict.fromkeys(classes, 0.9), classes)


@pytest.mark.parametrize("seed", range(5))
def test_the_fewest_photos_become_unsure(seed):
    torch.manual_seed(seed)
    leads = (4 * torch.rand(200)).round(decimals=1)
    right = torch.rand(200) < (2 * leads).sigmoid()
    kept = (leads >= cut for cut in leads)
    most = max(
        int(sure.sum()) for sure in kept if int(right[sure].sum()) / (int(sure.sum()) + 1) >= 0.95
    )
    assert int((leads >= least_lead_for(leads, right, 0.95)).sum()) == most


@pytest.mark.parametrize("classes", [2, 4])
def test_a_normal_class_has_the_negative_of_all_weights_within_the_level(classes):
    torch.manual_seed(0)
    labels = torch.arange(600) % classes
    values = torch.randn(600, 24) + (torch.arange(24) % classes == labels[:, None]) * 1.0
    fitter = HeadFitter(
        values, labels, 500, HeadSettings(), "cpu", None, only_for(24, classes, 1), normal=0
    )
    head = fitter.fit(5)
    assert (head.weight[:, 1:] >= 0).all() and (head.weight[:, 1:].sum(0) > 0).all()
    assert head.weight.sum(1).abs().max() < 1e-5 and 3.5 < head.ncc <= 5.05
    assert head.validation_accuracy > 0.6 and fitter.refit(head).ncc == pytest.approx(
        head.ncc, abs=0.2
    )


def test_the_monitor_keeps_its_false_alarms_and_finds_a_rare_concepts_rise(monkeypatch):
    monkeypatch.setattr(drift, "_SHUFFLES", 199)
    torch.manual_seed(0)
    rates = torch.tensor([0.02, 0.1, 0.3, 0.5, 0.0])

    def alarm(new):
        return drift.moves(torch.rand(80, 5) < new, [torch.rand(200, 5) < rates]).beyond(0.05)

    assert sum(bool(alarm(rates).any()) for _ in range(200)) <= 15
    assert alarm(rates + torch.tensor([0.25, 0, 0, 0, 0])).tolist() == [1, 0, 0, 0, 0]
