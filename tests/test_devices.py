"""What differs between devices, as far as a CPU can stand in for them."""

import pytest
import torch

from mcbm import maths, sparse
from mcbm.sparse.problem import Problem
from mcbm.sparse.solver import solve_from

CPU = torch.device("cpu")


def classes_in_noise(rows=200):
    x = torch.randn(rows, 6, generator=maths.generator(0))
    return x, x[:, :3].argmax(1)


def test_a_head_for_mps_is_solved_on_the_cpu():
    x, y = classes_in_noise()
    head = solve_from(Problem(x, y, device=torch.device("mps")), None, 0.02, 0.99, 1e-3, 200)
    assert torch.equal(head.weight, sparse.solve(x, y, 0.02).weight)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_measures_and_the_search_take_half_precision(dtype):
    x, y = classes_in_noise()
    x, weight = x.to(dtype), x[:6, :3].to(dtype)
    assert sparse.ncc(x, weight) == sparse.ncc(x.double(), weight.double())
    assert torch.equal(sparse.fit_to_ncc(x, y, 2).weight, sparse.fit_to_ncc(x.float(), y, 2).weight)


def test_features_go_to_the_device_once_as_far_as_they_fit(monkeypatch):
    x, _ = classes_in_noise(maths.CHUNK + 10)

    def fit():
        starts = []

        class Stored:
            def __len__(self):
                return len(x)

            def __getitem__(self, rows):
                return starts.append(rows.start) or x[rows]

        def loss(rows, output):
            return (output - x[rows, :1]).square().sum() / 2, output - x[rows, :1]

        return maths.Whitener(x, CPU).fit(Stored(), 1, loss, 1e-6, 20)[0], starts

    weight, starts = fit()
    assert starts == [0, maths.CHUNK] and weight[0] == pytest.approx(torch.eye(6)[0], abs=1e-3)
    monkeypatch.setitem(maths._RESIDENT_BELOW, "cpu", 4 * 6 * maths.CHUNK)
    again, starts = fit()
    assert starts.count(0) == 1 < starts.count(maths.CHUNK) and torch.equal(again, weight)
