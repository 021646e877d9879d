"""int16's codes and sums against numpy, with each instruction that this CPU has for them."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from rnncell.cpu.emit.host import CPU, LANES, TARGET
from rnncell.cpu.kernels.product.arithmetic.int16 import DotInt16, WidenedInt16
from tests.kernels.products import converted, multiply

DOTS = [dot for dot in CPU.dots if dot.dtype == "int16" and TARGET.has(dot.feature)]
ARITHMETICS = [*map(DotInt16, DOTS), WidenedInt16()]  # the last is NEON's, and runs anywhere

pytestmark = pytest.mark.parametrize("arithmetic", ARITHMETICS, ids=lambda each: each.name)


def pieces(rows, arithmetic):
    return np.split(rows, range(arithmetic.piece, rows.shape[1], arithmetic.piece), axis=1)


def expected_scales(rows, arithmetic):
    rows = rows.astype(np.float64)
    longest = np.max([np.linalg.norm(piece, axis=1) for piece in pieces(rows, arithmetic)], axis=0)
    return np.maximum(np.abs(rows).max(axis=1) / 32_767, longest / 46_300)


def coded_rows(rows, arithmetic):
    """The kernel's codes and scales."""
    memory = converted(arithmetic, rows)
    codes = memory[:, 64:].view(np.int16)[:, :: 2 // arithmetic.group]
    return codes[:, : rows.shape[1]].astype(np.int64), memory[:, 56:60].view(np.float32)[:, 0]


def coded_columns(rows, arithmetic):
    codes, [scales] = arithmetic.encode(rows.T)
    return codes.T.astype(np.int64), scales


def hard_rows(depth):
    """A row's product with itself is the largest that its length allows."""
    rng = np.random.default_rng(depth)
    places = np.arange(depth)
    rows = [
        np.ones(depth),
        rng.choice([-1, 1], depth),
        rng.normal(size=depth),
        rng.standard_cauchy(depth),
        places == depth - 1,
        places < 2,  # two of the largest codes would just fit
        places < 3,
        places >= depth // 2,
    ]
    # Equal values all round the same way, and some of these counts make them round up.
    rows += [places % 1024 < count for count in range(1000, 1024, 3)]
    return np.concatenate([rows, np.negative(rows)]).astype(np.float32)


DEPTHS = [1, 3, 37, 512, 1023, 1024, 1025, 2500, 65_536]


@pytest.mark.parametrize("coded", [coded_rows, coded_columns])
@pytest.mark.parametrize("depth", DEPTHS)
def test_codes_are_the_nearest_and_no_piece_is_too_long(arithmetic, depth, coded):
    rows = hard_rows(depth) * np.logspace(-25, 30, 32, dtype=np.float32)[:, None]
    rows = rows[rows.any(axis=1)]
    codes, scales = coded(rows, arithmetic)
    assert_allclose(scales, expected_scales(rows, arithmetic), rtol=2 / 46_300)
    assert np.abs(codes - rows / scales.astype(np.float64)[:, None]).max() < 0.51
    assert max((piece**2).sum(axis=1).max() for piece in pieces(codes, arithmetic)) < 2**31


@pytest.mark.parametrize("peak", [0.99e-15, 1.01e-15, 0.99e15, 1.01e15])
def test_the_length_is_right_on_both_sides_of_where_squares_need_scaling(arithmetic, peak):
    rows = np.float32(peak) * np.float32([np.ones(2500), np.logspace(0, -6, 2500)])
    _, scales = coded_rows(rows, arithmetic)
    assert_allclose(scales, expected_scales(rows, arithmetic), rtol=2 / 46_300)


@pytest.mark.parametrize("depth", DEPTHS)
def test_the_largest_sums_are_those_of_64_bit_integers(arithmetic, depth):
    rows = hard_rows(depth)
    assert len(rows) % LANES == 0
    a, a_scales = coded_rows(rows, arithmetic)
    w, w_scales = coded_columns(rows, arithmetic)
    sums = [x @ y.T for x, y in zip(pieces(a, arithmetic), pieces(w, arithmetic), strict=True)]
    if depth > 1:
        assert np.max(sums) > 0.995 * 2**31
        assert np.min(sums) < -0.995 * 2**31

    found = multiply(arithmetic, rows, rows.T, np.zeros((len(rows), len(rows)), np.float32))
    scales = np.outer(a_scales.astype(np.float64), w_scales)
    rounding = 2**-23 * (len(sums) + 2) * np.abs(sums).sum(axis=0) * scales
    assert (np.abs(found - np.sum(sums, axis=0) * scales) <= rounding).all()


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("place", [0, 1030, 2499])
def test_a_value_that_is_not_finite_makes_its_own_row_nan(arithmetic, place, value):
    rows = np.ones((3, 2500), np.float32)
    weights, start = np.ones((2500, LANES), np.float32), np.zeros((3, LANES), np.float32)
    expected = multiply(arithmetic, rows, weights, start)
    rows[1, place], expected[1] = value, np.nan
    assert_array_equal(multiply(arithmetic, rows, weights, start), expected)


@pytest.mark.parametrize(
    ("x", "w"), [(3.4e38, 1e-10), (-3.4e38, 1e-30), (1e-30, 1e30), (1e-15, 1e-15), (0, 1), (1, 0)]
)
def test_the_ends_of_float32s_range(arithmetic, x, w):
    rows, weights = np.full((1, 1500), x, np.float32), np.full((1500, LANES), w, np.float32)
    found = multiply(arithmetic, rows, weights, np.zeros((1, LANES), np.float32))
    assert_allclose(found, 1500 * x * w, rtol=1e-3)
