"""Named concepts and patterns, the share in words, and what "present" means."""

import json
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import mcbm
from mcbm import maths
from mcbm.evaluation.reasons import check_reasons, class_rates
from mcbm.grounding import lean
from mcbm.model.layer import ConceptLayer, Layer
from mcbm.model.presence import centred_on_presence
from mcbm.runtime.explanation import Contribution
from mcbm.store.run import Folder
from mcbm.workflows.saved import read_saved
from tests.support import varied
from tests.test_teaching import answer


@pytest.fixture(scope="module")
def explained(grounded, pair_photos):
    model = mcbm.load(grounded)
    return {path: model.explain(path) for path in sorted(pair_photos.glob("test/*/*"))}


def patterns_of(run):
    return [concept for concept in mcbm.Run(run).concepts() if concept["kind"] == "pattern"]


@pytest.mark.parametrize("seed", range(5))
def test_centring_keeps_the_order_and_the_probability_of_the_means(seed):
    random, one = maths.generator(seed), torch.ones(5)
    x, border = torch.randn(2000, 5, generator=random), 0.7 * torch.randn(5, generator=random)
    softness = torch.tensor([0, 0.25, 3, 3, torch.nan])
    plain = Layer(torch.eye(5), 0 * one, border + 0.6, border - 0.6, 2 * one, softness=softness)
    bent = centred_on_presence(plain, x)
    values, before, after = bent(x), ConceptLayer(plain), ConceptLayer(bent)
    torch.testing.assert_close(values[:, :4], maths.standardise(values[:, :4]), atol=1e-4, rtol=0)
    assert (values.gather(0, x.argsort(0)).diff(dim=0) > -1e-6).all()
    assert torch.equal(values[:, :4] > 0, (x > border)[:, :4]) and torch.equal(
        values[:, 4], x[:, 4]
    )
    assert torch.equal(after.probability(values) > 0.5, before.probability(x) > 0.5)
    for name in ("present", "absent"):
        chances = (model.probability(getattr(model, name)) for model in (before, after))
        torch.testing.assert_close(*chances)


def test_a_whole_photo_pattern_is_present_exactly_where_its_latent_fires(with_overall_looks):
    saved = read_saved(Folder(with_overall_looks))
    fitted, features = mcbm.Run(with_overall_looks)._features(saved)
    codes, values = (
        fitted.draft.discovery.sae.encode(features.pooled),
        saved.parts.layer(features.vectors),
    )
    pairs = [(k, *c.latents) for k, c in enumerate(saved.parts.concepts) if not c.located]
    assert pairs and all(torch.equal(values[:, k] > 0, codes[:, j] > 0) for k, j in pairs)


def test_present_means_present(explained):
    cited = [item for why in explained.values() for item in why.contributions]
    assert {item.value > 0 for item in cited} == {True, False}
    for item in cited:
        assert (item.value > 0) == (item.probability > 0.5) != item.title.startswith("NOT ")


@pytest.mark.parametrize(
    ("value", "chance", "title"),
    [(-1, 0.2, "NOT x"), (-1, 0.8, "x (below average)"), (1, 0.2, "x (probably absent)")],
)
def test_a_title_goes_by_presence_where_the_sign_does_not(value, chance, title):
    assert Contribution("x", value, 1, chance, False).title == title


def test_a_weight_needs_evidence_whichever_way_it_counts(grounded):
    for head in read_saved(Folder(grounded)).parts.heads:
        for concept, weights in zip(mcbm.Run(grounded).concepts(), head.weight, strict=True):
            colour = concept["name"].split()[0]
            for pairs, weight in zip(varied.PAIRS.values(), weights, strict=True):
                has = any(colour in pair for pair in pairs)
                assert weight >= 0 if concept["kind"] == "pattern" or has else weight <= 0


def test_the_share_in_words_is_that_of_present_named_concepts(grounded, explained, cli):
    concepts, model, shares = mcbm.Run(grounded).concepts(), mcbm.load(grounded), []
    for prediction in model.predict(list(explained)):
        values = [prediction.concepts[c["name"]] for c in concepts]
        parts = [
            max(x * c["classes"].get(prediction.label, 0), 0)
            for x, c in zip(values, concepts, strict=True)
        ]
        named = (p for p, x, c in zip(parts, values, concepts, strict=True) if c["named"] and x > 0)
        shares.append(sum(named) / (sum(parts) or 1))
    assert [why.named_share for why in explained.values()] == pytest.approx(shares, abs=1e-3)
    assert 0 < model.metrics["named_share"] == pytest.approx(np.mean(shares), abs=1e-3)
    photo, share = next((p, s) for p, s in zip(explained, shares, strict=True) if 0.1 < s < 0.9)
    shown = json.loads(cli("explain", grounded, photo, "--json")[1])
    assert shown["named_share"] == explained[photo].named_share < 1
    assert {c["named"] for c in shown["contributions"]} == {True, False}
    assert f"In words: {share:.0%}" in cli("explain", grounded, photo)[1]
    assert f"In words: {np.mean(shares):.0%}" in cli("evaluate", grounded)[1]


@pytest.mark.slow
def test_lean_trades_words_against_accuracy(grounded_run, pair_photos, by_default):
    settings = by_default | {"out": grounded_run, "controls": False}
    words = mcbm.fit(pair_photos, lean=0, **settings).metrics
    assert not patterns_of(grounded_run)
    leaning, chosen = (mcbm.fit(pair_photos, lean=lean, **settings).metrics for lean in (1, None))
    assert words["lean"] == 0 <= chosen["lean"] < leaning["lean"] == 1
    assert min(words["named_share"], chosen["named_share"]) > leaning["named_share"] + 0.2


@pytest.mark.slow
def test_patterns_take_over_where_words_run_out(pair_photos, by_default, tmp_path):
    (tmp_path / "one.txt").write_text("blue paint")
    settings = by_default | {"vocabulary": tmp_path / "one.txt", "controls": False}
    words, chosen = (
        mcbm.fit(pair_photos, out=tmp_path / "run", lean=lean, **settings).metrics
        for lean in (0, None)
    )
    assert chosen["lean"] > 0 and chosen["accuracy"] > words["accuracy"] + 0.1


@pytest.mark.parametrize(
    ("accuracies", "expected"),
    [
        ([0.9, 0.9, 0.89, 0.885], 0),  # Words alone add 15% to the mistakes.
        ([0.9, 0.9, 0.89, 0.5], 0.4),
        ([0.98, 0.975, 0.965], 0.5),  # 0.97 adds half.
        ([0.5, 0.495, 0.485], 0.5),  # 0.49 loses 2%.
    ],
)
def test_the_chosen_lean_is_the_least_that_is_good_enough(accuracies, expected):
    curve = list(zip([1, 0.6, 0.4, 0], accuracies, strict=False))
    assert lean.least_lean(curve, lean.good_enough(accuracies[0], 100_000)) == pytest.approx(
        expected
    )


def test_words_may_cost_more_where_they_replace_whole_photo_patterns():
    assert lean.good_enough(0.8, 100_000, overall=True) == pytest.approx(0.764)
    assert lean.good_enough(0.98, 100_000, overall=True) == pytest.approx(0.97)


def test_words_get_a_standard_error_even_if_places_have_lost_more():
    assert lean.good_enough(0.98, 115, reachable=1.0) < 0.97
    assert lean.good_enough(0.89, 100_000, reachable=0.9) == pytest.approx(0.882)


def test_a_few_lost_photos_are_no_reason_to_give_up_words():
    assert 109 / 115 < lean.good_enough(113 / 115, 115) < 110 / 115


def test_a_pattern_is_drawn_beside_patches_but_not_of_excluded_photos(grounded_run, explained):
    path, why = min(explained.items(), key=lambda pair: pair[1].named_share)
    at, item = next((k, c) for k, c in enumerate(why.contributions) if c.kind == "pattern")
    mass = Counter()
    for prediction in mcbm.load(grounded_run).predict(Path(path).parents[2] / "train"):
        mass[Path(prediction.image).parent.name] += max(prediction.concepts[item.concept], 0)
    assert len(why._patches[at]) == 4 and item.seen_in[0] == max(mass, key=mass.get)
    shown, plain = why._patches[at], [[]] * len(why.contributions)
    drawn = [
        sum(len(axes.images) for axes in explanation._figure().axes)
        for explanation in (why, replace(why, _patches=plain))
    ]
    assert drawn[0] > drawn[1]
    run = mcbm.Run(grounded_run)
    fitted = run._features(read_saved(Folder(grounded_run)))[0]
    concept = next(c for c in fitted.draft.concepts if c.name == item.concept)
    run.exclude(fitted.dataset.photos.paths[fitted.draft.exemplars[concept.column].rows[0]])
    after = mcbm.load(grounded_run).explain(path)
    at = [c.concept for c in after.contributions].index(item.concept)
    assert after._patches[at][:3] == shown[1:] and shown[0] not in after._patches[at]


def test_a_renamed_pattern_counts_only_once_answers_bear_the_name_out(grounded_run):
    run, pattern = (
        mcbm.Run(grounded_run),
        max(patterns_of(grounded_run), key=lambda c: c["support"]),
    )

    def standing():
        (named,) = (concept for concept in run.concepts() if concept["id"] == pattern["id"])
        return named["name"], named["named"], named["checked"]

    change = run.rename(pattern["name"], "some red")
    assert standing() == ("some red", False, False)
    assert change["after"]["named_share"] == change["before"]["named_share"]
    with run.batch():
        assert answer(run, "some red", "red", pages=4)[1]["named"]
    assert standing() == ("some red", True, True)
    share = sum(c["support"] for c in run.concepts() if c["named"])
    (named,) = (concept for concept in run.concepts() if concept["id"] == pattern["id"])
    assert named["support"] > 0 and run.evaluate()["named_share"] == pytest.approx(share)


@pytest.mark.slow
def test_a_refit_keeps_a_renamed_pattern_and_drops_all_others_again(
    grounded_run, pair_photos, by_default
):
    run, (first, *others) = mcbm.Run(grounded_run), patterns_of(grounded_run)
    run.rename(first["name"], "mine")
    run.drop(*(concept["name"] for concept in others))
    before = [p.concepts["mine"] for p in mcbm.load(grounded_run).predict(pair_photos / "test")]
    model = mcbm.fit(pair_photos, out=grounded_run, **by_default, seed=1, lean=0.5, controls=False)
    after = [p.concepts["mine"] for p in model.predict(pair_photos / "test")]
    # Another seed has other training photos, which rescale each side of zero.
    assert np.array_equal(np.sign(after), np.sign(before))
    assert np.array_equal(np.argsort(after), np.argsort(before)) and not patterns_of(grounded_run)
    assert not any("not applied" in warning for warning in model.metrics["warnings"])


def test_a_check_scores_the_reasons_and_the_corrections(
    grounded_run, pair_photos, explained, cli, tmp_path
):
    """The table knows two of the names, and is wrong about yellow on every photo of bravo."""

    def says(path):
        yellow = "yellow" in path.name and path.parent.name != "bravo"
        return {"blue paint": "blue" in path.name, "yellow paint": yellow}

    lines = [f"{p},{','.join(map(str, says(p).values()))}" for p in pair_photos.rglob("*.png")]
    (tmp_path / "people.csv").write_text("\n".join(["image,blue paint,yellow paint", *lines]))
    result = json.loads(
        cli("concepts", "check", grounded_run, tmp_path / "people.csv", "--json")[1]
    )
    model, total = mcbm.load(grounded_run), dict.fromkeys(["scored", "true", "false", "right"], 0)
    weights = {c["name"]: c["classes"] for c in mcbm.Run(grounded_run).concepts()}
    for path, prediction in zip(explained, model.predict(list(explained)), strict=True):
        parts = {
            n: max(x, 0) * max(weights[n].get(prediction.label, 0), 0)
            for n, x in prediction.concepts.items()
        }
        for name, present in says(path).items():
            share, pairs = parts[name] / (sum(parts.values()) or 1), varied.PAIRS[path.parent.name]
            never = not any(says(path.with_stem("-".join(pair)))[name] for pair in pairs)
            for figure, counts in (("scored", 1), ("true", present), ("false", never)):
                total[figure] += share * counts
        truth = {name: "present" if has else "absent" for name, has in says(path).items()}
        total["right"] += model.explain(path, set=truth).label == path.parent.name
    reasons = result["reasons"]
    assert reasons["scored"] == pytest.approx(total["scored"] / len(explained), abs=1e-3)
    for name in ("true", "false"):
        assert 0 < reasons[name] == pytest.approx(total[name] / total["scored"], abs=1e-3)
    assert result["corrected_accuracy"] == pytest.approx(total["right"] / len(explained))
    assert "True of the photo" in cli("concepts", "check", grounded_run, tmp_path / "people.csv")[1]


@pytest.mark.parametrize("elsewhere", [0.0, 0.25, 1.0])
def test_carried_is_what_another_class_with_the_attribute_gets(elsewhere, grounded):
    parts, classes = read_saved(Folder(grounded)).parts, torch.arange(3).repeat_interleave(20)
    weight = torch.zeros_like(parts.head().weight).index_put_(
        (torch.tensor(0),) * 2, torch.tensor(1.0)
    )
    head = replace(parts.head(), weight=weight, bias=torch.tensor([-1.9, 0, 0]))
    values = torch.full((60, len(weight)), -1.0)
    values[:, 0] = torch.tensor([2, 2.8 * elsewhere - 1, -1])[classes]
    labels = torch.full_like(values, -1).index_copy_(
        1, torch.tensor([0]), (classes < 2).float()[:, None]
    )
    rates = class_rates(labels, classes, 3)
    checked = check_reasons(replace(parts, heads=[head]), values, labels, classes, rates)
    assert checked["reasons"]["carried"] == pytest.approx(2.8 * elsewhere / 3)
