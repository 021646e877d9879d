"""The approximations' error bounds, seen through a cell that only applies its activation."""

import numpy as np
import pytest

from tests import factories

SMALL = np.logspace(-30, 0, 20_000)
GRID = np.concatenate([np.linspace(-80, 80, 400_001), SMALL, -SMALL]).astype(np.float32)
EXACT = {"tanh": np.tanh, "sigmoid": lambda x: 1 / (1 + np.exp(-x))}


def apply(activation, x):
    descriptor = factories.descriptor("rnn", 1, 1, activation=activation)
    cell = factories.cell(descriptor, {"w": np.ones((1, 1)), "r": np.zeros((1, 1)), "b": [0.0]})
    return cell.forward(np.reshape(x, (-1, 1, 1))).y.ravel()


@pytest.mark.parametrize("activation", EXACT)
def test_the_error_is_a_few_units_in_the_last_place(activation):
    exact = EXACT[activation](GRID.astype(np.float64))
    error = np.abs(apply(activation, GRID) - exact)
    assert error.max() < 2e-7
    assert (error <= 7e-7 * np.abs(exact))[np.abs(GRID) < 5].all()
    assert (error <= 1e-5 * np.abs(exact)).all()  # the tail: x's own rounding is magnified


def test_a_gate_near_one_is_off_by_less_than_one_unit():
    x = np.linspace(4, 15, 100_000, dtype=np.float32)
    error = apply("sigmoid", x) - EXACT["sigmoid"](x.astype(np.float64))
    assert np.abs(error).max() < 2**-24 * 1.5
    assert abs(error.mean()) < 2e-9


@pytest.mark.parametrize(("activation", "lowest"), [("tanh", -1), ("sigmoid", 0)])
def test_results_stay_in_range_and_reach_its_ends(activation, lowest):
    results = apply(activation, GRID)
    assert results.min() >= lowest
    assert results.max() <= 1
    ends = apply(activation, [-np.inf, -3e38, -100, 100, 3e38, np.inf])
    np.testing.assert_allclose(ends, [lowest] * 3 + [1] * 3, rtol=0, atol=1e-37)
    assert np.isnan(apply(activation, [np.nan])).all()
