import numpy as np
import pytest
import torch
from scipy.linalg import eigh
from scipy.optimize import minimize
from scipy.special import log_softmax, softmax
from sklearn.linear_model import LogisticRegression

import mcbm
from mcbm.sparse import problem, solver
from mcbm.sparse.search import fit_near, fit_path
from mcbm.sparse.solver import solve_from


def sample(seed, n=240, k=14, classes=4, rank=5):
    random = np.random.default_rng(seed)
    y = np.arange(n) % classes
    hidden = random.normal(size=(classes, rank))[y] + random.normal(size=(n, rank))
    x = hidden @ random.normal(size=(rank, k)) + 0.5 * random.normal(size=(n, k))
    return (x - x.mean(0)) / x.std(0), y


def objective(x, y, weight, bias, lam, alpha, share=None):
    loss = np.average(-log_softmax(x @ weight + bias, 1)[np.arange(len(y)), y], weights=share)
    return loss + lam * (alpha * abs(weight).sum() + (1 - alpha) / 2 * (weight**2).sum())


@pytest.mark.parametrize("seed", range(6))
def test_the_solution_is_scikit_learns(seed):
    x, y = sample(seed, classes=3 + seed % 3)
    lam, alpha = (0.05, 0.01)[seed % 2], (0.99, 0.5, 0.9)[seed % 3]
    share = np.random.default_rng(seed).uniform(0.5, 2, len(y)) if seed > 3 else np.ones(len(y))
    oracle = LogisticRegression(
        solver="saga", l1_ratio=alpha, C=1 / (lam * share.sum()), tol=1e-9, max_iter=20_000
    ).fit(x, y, sample_weight=share)
    head = mcbm.sparse.solve(x, y, lam, alpha, sample_weight=share, tol=1e-6)
    assert head.converged
    np.testing.assert_allclose(head.weight, oracle.coef_.T, atol=2e-3)
    ours = objective(x, y, head.weight.numpy(), head.bias.numpy(), lam, alpha, share)
    assert ours <= objective(x, y, oracle.coef_.T, oracle.intercept_, lam, alpha, share) + 1e-9


@pytest.mark.parametrize("seed", range(24))
def test_converged_means_optimal_on_awkward_inputs(seed):
    random = np.random.default_rng(seed)
    x, y = sample(seed, int(random.integers(20, 300)), int(random.integers(3, 60)), 2 + seed % 7)
    if seed % 3 == 0:
        x = x * random.uniform(0.2, 5, x.shape[1]) + random.normal(size=x.shape[1])
    if seed % 4 == 0:
        x[:, 1], x[:, 2] = x[:, 0], 0
    lam = 10 ** random.uniform(-3, -0.5)
    head = mcbm.sparse.solve(torch.tensor(x, dtype=torch.float32), torch.tensor(y), lam)
    weight = head.weight.double().numpy()
    error = (softmax(x @ weight + head.bias.numpy(), 1) - np.eye(y.max() + 1)[y]) / len(y)
    slope = x.T @ error + lam * 0.01 * weight
    broken = np.where(
        weight != 0, abs(slope + lam * 0.99 * np.sign(weight)), abs(slope) - lam * 0.99
    )
    assert head.converged
    assert max(broken.max(), abs(error.sum(0)).max()) < 2e-3 * lam + 5e-6


def test_an_early_stop_is_reported():
    assert not mcbm.sparse.solve(*sample(0, k=60), 1e-3, max_rounds=1).converged


def test_streaming_gives_the_same_head(monkeypatch):
    x, y = sample(1, n=9000)
    resident = mcbm.sparse.solve(x, y, 0.01)
    monkeypatch.setattr(problem, "_RESIDENT_BELOW", 0)
    torch.testing.assert_close(mcbm.sparse.solve(x, y, 0.01).weight, resident.weight)


def test_a_large_input_is_kept_in_the_given_room_and_gives_the_same_gradient(monkeypatch):
    def allocate(*shape, dtype):
        rooms.append(torch.zeros(shape, dtype=dtype))
        return rooms[-1]

    (x, y), rooms = sample(1, n=9000), []
    small = problem.Problem(x, y, allocate=allocate)
    monkeypatch.setattr(problem, "_ALLOCATED_ABOVE", 0)
    large = problem.Problem(x, y, allocate=allocate)
    point, (room,) = torch.rand_like(small.start()), rooms
    assert torch.equal(large.evaluate(point).gradient, small.evaluate(point).gradient)
    room.zero_()
    assert not large.evaluate(point).gradient.any()


@pytest.mark.parametrize("seed", range(8))
def test_ncc_follows_its_definition_and_is_nec_at_full_coverage(seed):
    random = np.random.default_rng(seed)
    x, tau = random.normal(size=(15, 9)), random.uniform(0.3, 0.99)
    weight = (
        random.normal(size=(9, 5))
        * (random.random((9, 5)) < 0.5)
        * 10.0 ** random.integers(-9, 1, (9, 5))
    )
    weight[:, 0] = 0
    sizes = [sorted(abs(row * column), reverse=True) for row in x for column in weight.T]
    needed = [next(n for n in range(10) if sum(u[:n]) >= tau * sum(u)) for u in sizes]
    assert mcbm.sparse.ncc(x, weight, tau) == pytest.approx(np.mean(needed))
    assert mcbm.sparse.ncc(x, weight, 1) == mcbm.sparse.nec(weight) == np.count_nonzero(weight) / 5


@pytest.mark.parametrize("target", [1.5, 3, 5, 8])
def test_the_search_ends_just_under_its_target(target):
    x, y = sample(2, n=600, k=40, classes=12, rank=10)
    head = mcbm.sparse.fit_to_ncc(x, y, target=target)
    assert head.reached
    assert 0.95 * target <= mcbm.sparse.ncc(x, head.weight) <= target
    assert 0.9 * target <= mcbm.sparse.nec(mcbm.sparse.fit_to_nec(x, y, target).weight) <= target


def test_an_impossible_target_is_said_to_be():
    assert not mcbm.sparse.fit_to_ncc(*sample(0, k=4), target=10).reached


@pytest.mark.parametrize(
    ("x", "y", "cause"),
    [
        ([[1.0], [np.nan]], [0, 1], "NaN"),
        ([[1.0], [2.0]], [0, 0], "two classes"),
        ([[1.0], [2.0]], [0], "shape"),
    ],
)
def test_bad_input_is_refused(x, y, cause):
    with pytest.raises(mcbm.McbmError, match=cause):
        mcbm.sparse.solve(x, y, 0.1)


@pytest.mark.parametrize("seed", range(12))
def test_signed_costs_and_constraints_match_a_bounded_solver(seed):
    """The oracle splits each weight into its positive and negative part, under L-BFGS-B."""
    random, classes = np.random.default_rng(seed), 2 + seed % 4
    (x, y), lam = sample(seed, classes=classes), 10 ** random.uniform(-2.3, -1)
    costs = random.choice([1, 1, 3, np.inf], size=(2, x.shape[1], classes))
    finite, ridge = np.where(np.isinf(costs), 0, costs), 0.03 * (seed % 3)
    ridges = ridge * costs.min(0).clip(max=3)

    def penalised(flat):
        parts, bias = flat[:-classes].reshape(costs.shape), flat[-classes:]
        weight = parts[0] - parts[1]
        error = (softmax(x @ weight + bias, 1) - np.eye(classes)[y]) / len(y)
        slope = x.T @ error + (lam * 0.1 + ridges) * weight
        value = objective(x, y, weight, bias, lam * 0.1, 0) + lam * 0.9 * (finite * parts).sum()
        value += (ridges * weight**2).sum() / 2
        return value, np.r_[(np.stack([slope, -slope]) + lam * 0.9 * finite).ravel(), error.sum(0)]

    bounds = [(0, 0 if np.isinf(c) else None) for c in costs.ravel()] + [(None, None)] * classes
    tight = {"ftol": 1e-15, "gtol": 1e-10, "maxiter": 9999}
    oracle = minimize(penalised, np.zeros(len(bounds)), jac=True, bounds=bounds, options=tight)
    priced = problem.Problem(x, y, costs=torch.tensor(costs), ridge=ridge)
    head = solve_from(priced, None, lam, 0.9, 1e-6, 200)
    weight, parts = head.weight.numpy(), oracle.x[:-classes].reshape(costs.shape)
    assert head.converged
    assert (weight[np.isinf(costs[0])] <= 0).all() and (weight[np.isinf(costs[1])] >= 0).all()
    np.testing.assert_allclose(weight, parts[0] - parts[1], atol=2e-3)


@pytest.mark.parametrize("few", [0, 10_000], ids=["blocks", "newton"])
def test_both_kinds_of_round_reach_the_optimum_on_nearly_separable_classes(few, monkeypatch):
    monkeypatch.setattr(solver, "_FEW", few)
    monkeypatch.setattr(solver, "_AFFORDABLE", few)
    (x, y), lam = sample(3, n=300, k=30, classes=20, rank=16), 2e-3
    oracle = LogisticRegression(
        solver="saga", l1_ratio=0.99, C=1 / (lam * len(y)), tol=1e-5, max_iter=5000
    ).fit(x, y)
    head = mcbm.sparse.solve(x, y, lam)
    ours = objective(x, y, head.weight.numpy(), head.bias.numpy(), lam, 0.99)
    assert head.converged
    assert ours <= objective(x, y, oracle.coef_.T, oracle.intercept_, lam, 0.99) + 1e-6


@pytest.mark.parametrize(("sure", "tolerance"), [(2, 1e-6), (problem._SURE, 1e-3)])
@pytest.mark.parametrize("at_once", [2**20, 100])
def test_the_hessian_is_autograds(sure, tolerance, at_once, monkeypatch):
    monkeypatch.setattr(problem, "_GATHERED", at_once)
    monkeypatch.setattr(problem, "_SURE", sure)  # At 2, no row is approximated.
    x, y = map(torch.tensor, sample(0, n=50, k=5))
    point = torch.randn(4, 6, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    chosen = (point > -0.5).index_fill(1, torch.tensor(5), True)

    def loss(values):
        coefficients = point.masked_scatter(chosen, values)
        return torch.nn.functional.cross_entropy(
            x @ coefficients[:, :-1].T + coefficients[:, -1], y
        )

    expected = torch.autograd.functional.hessian(loss, point[chosen])
    hessian = problem.Problem(x, y).hessian(point, chosen)
    torch.testing.assert_close(hessian, expected, atol=tolerance, rtol=1e-5)


@pytest.mark.parametrize("seed", range(4))
def test_a_search_from_another_problems_heads_meets_targets_and_constraints(seed):
    (x, y), targets = sample(seed, n=600, k=40, classes=12, rank=10), [3, 6]
    heads = [fit_path(problem.Problem(x, y), targets[0], 0.95, 0.99)]
    heads.append(fit_path(problem.Problem(x, y), targets[1], 0.95, 0.99, sparser=heads[0]))
    costs = torch.ones(2, 40, 12)
    costs[0, (used := heads[0].weight.sum(1).topk(5).indices)] = torch.inf
    changed = problem.Problem(x, y, costs=costs)
    for target, start in zip(targets, heads, strict=True):
        head = fit_near(changed, target, start, 0.95, 0.99)
        assert 0.95 * target <= mcbm.sparse.ncc(x, head.weight) <= target
        assert (head.weight[used] <= 0).all()
        cold = solve_from(changed, None, head.lam, 0.99, 1e-3, 200)
        torch.testing.assert_close(head.weight, cold.weight, atol=0.02, rtol=0)


def test_a_search_that_starts_on_a_sample_ends_at_the_optimum_of_all_rows(monkeypatch):
    x, y = sample(4, n=3000, k=30, classes=6, rank=10)
    monkeypatch.setattr("mcbm.sparse.search._SAMPLE", 0)
    head = mcbm.sparse.fit_to_ncc(x, y, 4)
    assert 0.95 * 4 <= mcbm.sparse.ncc(x, head.weight) <= 4
    whole = mcbm.sparse.solve(x, y, head.lam)
    torch.testing.assert_close(head.weight, whole.weight, atol=5e-3, rtol=0)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.slow
def test_sampled_curvature_is_near_each_classes_block_of_the_hessian(seed):
    x, y = sample(seed, n=4000, k=20, classes=100, rank=12)
    whole = problem.Problem(x, y)
    head = solve_from(whole, None, 1e-4, 0.99, 1e-2, 20)
    point = torch.cat([head.weight.T, head.bias[:, None]], dim=1)
    estimates = whole.curvature(torch.arange(21).expand(100, -1), point).numpy()
    rows = np.c_[x, np.ones(len(x))]
    chances = softmax(rows @ point.numpy().T, 1)
    for estimate, chance in zip(estimates, chances.T, strict=True):
        exact = (rows.T * chance * (1 - chance)) @ rows / len(x)
        ratios = eigh(estimate, exact, eigvals_only=True)
        assert ratios.min() > 0.5 and ratios.max() < 2


def test_the_search_takes_no_penalty_that_float32_cannot_tell_from_none():
    x, y = sample(0, n=2000)
    scaled = torch.tensor(x / 100).float()  # Fourteen halvings of its penalty are far below that.
    head = mcbm.sparse.fit_to_ncc(scaled, y, 30)
    assert head.converged and not head.reached and head.lam >= 2e-6


def test_the_search_waits_for_weights_that_are_much_dearer_than_others():
    """Each column tells one class, and only the first is cheap."""
    y = torch.arange(200) % 4
    x = torch.eye(4)[y] + 0.1 * torch.randn(200, 4, generator=torch.Generator().manual_seed(0))
    costs = torch.full((2, 4, 4), torch.inf)
    costs[0].diagonal().copy_(torch.tensor([1, 1000, 1000, 1000]))
    head = fit_path(problem.Problem(x, y, None, torch.device("cpu"), costs), 3, 0.95, 0.99)
    assert ((x @ head.weight + head.bias).argmax(1) == y).all()
