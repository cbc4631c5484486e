"""Wrong words are admitted under 5% of the time, whoever scores them, and right ones are."""

import pytest
import torch

import mcbm
from mcbm import maths
from mcbm.concepts.learner import Learner
from mcbm.grounding import admit
from mcbm.store.run import Folder
from mcbm.words.vocabulary import decoys
from mcbm.workflows.saved import read_saved
from tests.support import varied

TRIALS = 400


def predictor(x):
    return lambda labels: maths.ridge(x, labels - labels.mean(0), 5.0).left_out


@pytest.mark.parametrize("photos", [30, 300])
@pytest.mark.parametrize("graded", [False, True])
def test_labels_that_no_feature_explains_are_refused(photos, graded):
    random = maths.generator(photos)
    x, noise = (torch.randn(photos, width, generator=random) for width in (6, TRIALS))
    wrong, right = (
        (3 * score).sigmoid() if graded else (score > 0).float() for score in (noise, x)
    )
    assert admit.beats_shuffled(predictor(x), wrong).float().mean() < 0.05
    assert admit.beats_shuffled(predictor(x), right).all()


def test_a_name_that_hardly_any_photo_has_is_refused():
    x = torch.randn(300, 6, generator=maths.generator(0))
    assert not admit.beats_shuffled(predictor(x), 0.3 * x.sigmoid()).any()


def test_a_word_that_scores_like_its_decoys_is_refused():
    """Every phrase follows the photos' content, and one that reads well scores higher on all."""
    random, count = maths.generator(0), 1 + len(decoys("forked tail"))
    content, wrong, right = torch.randn(500, 8, generator=random), [], []
    for _ in range(TRIALS):
        scores = content @ torch.randn(8, count, generator=random) + 5 * content[:, :1]
        scores[:, 0] += 3
        wrong.append(admit.beats_decoys(scores))
        scores[content[:, 0].topk(25).indices, 0] += 20
        right.append(admit.beats_decoys(scores))
    assert sum(wrong) < 0.05 * TRIALS and sum(right) > 0.95 * TRIALS


def test_a_decoy_has_the_form_of_its_phrase():
    assert {decoy.split()[1] for decoy in decoys("a long neck")} == {"neck"}
    assert not decoys("a crest")
    assert "knitted hat" not in decoys("knitted hat")


def test_answers_by_coin_do_not_bear_a_name_out(grounded):
    features = mcbm.Run(grounded)._features(read_saved(Folder(grounded)))[1]
    learner, photos, random = Learner(features), features.dataset.photos, maths.generator(0)

    def passes(answer):
        rows = torch.randperm(features.dataset.n_train, generator=random)[:45].tolist()
        answers = {photos.digests[row]: answer(row) for row in rows}
        return learner.check(answers, {}, None, None).evidence.confirmed

    assert (
        sum(passes(lambda _: bool(torch.rand(1, generator=random) < 0.5)) for _ in range(100)) < 5
    )
    assert passes(lambda row: "blue" in varied.colours_of(photos.paths[row]))


def test_a_tables_columns_are_all_concepts_but_only_true_ones_are_named(
    pair_photos, by_default, tmp_path
):
    paths, coins = sorted(pair_photos.rglob("*.png")), [f"coin {k}" for k in range(60)]
    flips = torch.randint(2, (len(paths), len(coins)), generator=maths.generator(0)).tolist()
    rows = [
        [path, int("blue" in path.name), *coins] for path, coins in zip(paths, flips, strict=True)
    ]
    lines = (",".join(map(str, row)) for row in [["image", "blue", *coins], *rows])
    (tmp_path / "people.csv").write_text("\n".join(lines))
    settings = by_default | {"annotator": f"table:{tmp_path / 'people.csv'}", "controls": False}
    assert mcbm.fit(pair_photos, out=tmp_path / "run", **settings).concepts == ["blue", *coins]
    blue, *others = (concept["named"] for concept in mcbm.Run(tmp_path / "run").concepts())
    assert blue and sum(others) < 0.05 * len(coins)
