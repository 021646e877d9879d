"""The product, held exactly to numpy on small integers, for every tile shape and number type."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from rnncell.cpu.emit.host import CPU, LANES, PANEL
from rnncell.cpu.kernels.product.arithmetic import DEPTH_TILE, arithmetic_for
from rnncell.cpu.kernels.product.tile import WIDE
from tests.kernels.products import multiply


@pytest.mark.parametrize(
    ("dtype", "banded"),
    [
        *itertools.product(["float32", "bfloat16", "float16"], [False, True]),
        ("int16", False),
        ("int8", False),
    ],
)
@pytest.mark.parametrize("depth", [2, 37, DEPTH_TILE + 1, 4 * DEPTH_TILE + 3])
def test_every_tile_and_every_edge_is_exact(dtype, banded, depth):
    rng = np.random.default_rng(depth)
    for rows in range(1, 2 * CPU.tile_rows + 2):
        for vectors in range(1, 2 + (WIDE if rows == 1 else PANEL)):
            a = rng.integers(-7, 8, (rows, depth)).astype(np.float32)
            weights = rng.integers(-7, 8, (depth, vectors * LANES)).astype(np.float32)
            if dtype == "int16":  # so that the scales are 1, and the sums fit float32
                a[:, :2], weights[:2] = (32_767, 0), [[0], [-32_767]]
            else:  # so that int8's scales are 1
                a[:, :2], weights[0] = (-100, 155), 127
            start = rng.integers(-99, 99, (rows, vectors * LANES)).astype(np.float32)
            got = multiply(arithmetic_for(dtype), a, weights, start, (rows + vectors) % 2, banded)
            assert_array_equal(got, start + a.astype(np.float64) @ weights)


def test_float16_weights_widen_exactly():
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    weights = np.where(np.isfinite(halves), halves, 0).astype(np.float32)[None]
    got = multiply(
        arithmetic_for("float16"), np.ones((1, 1), np.float32), weights, np.zeros_like(weights)
    )
    assert_array_equal(got, weights)
