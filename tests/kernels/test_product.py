"""The product, held exactly to numpy on small integers, for every tile shape and number type."""

import ctypes
import itertools

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from rnncell.cpu.emit.host import CPU, LANES, PANEL
from rnncell.cpu.kernels.product.arithmetic import arithmetic_for
from rnncell.cpu.kernels.product.gemm import (
    DEPTH_TILE,
    Conversion,
    Gemm,
    convert_kernel,
    product_kernel,
)
from rnncell.cpu.kernels.product.panels import Matrix, pad
from rnncell.cpu.kernels.product.tile import WIDE
from rnncell.cpu.runtime.alignment import allocate

POISON = -12345


def run(kernel, words):
    """numba's calling convention starts with places for a result and an exception."""
    unread = np.zeros(2, np.int64)
    function = ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_int64] * (2 + len(words)))
    assert function(kernel.address)(unread.ctypes.data, unread[1:].ctypes.data, *words) in (0, -2)


def multiply(dtype, a, weights, start, descending, banded=False):
    (rows, depth), columns = a.shape, weights.shape[1]
    matrix = Matrix(arithmetic_for(dtype), depth, 1, columns)
    panels = allocate(matrix.nbytes)
    matrix.pack(weights, panels)
    operand = pad(a)
    if convert := convert_kernel(matrix.arithmetic):
        source, operand = operand, np.zeros((rows, 64 + 4 * operand.shape[1]), np.uint8)[:, 64:]
        run(convert, Conversion(*place(source), *place(operand), rows, depth))
    out = np.full((rows + 2, columns + LANES), POISON, np.float32)
    gemm = Gemm(
        a=operand.ctypes.data,
        a_stride=operand.strides[0],
        a_step=4,
        rows=rows,
        panels=panels.ctypes.data,
        panel_stride=matrix.panel_bytes,
        vectors=columns // LANES,
        first=matrix.lines * 2 // 3 if banded else 0,
        last=matrix.lines,
        band_lines=matrix.lines // 2 if banded else 0,
        depth_tile=matrix.lines if banded else DEPTH_TILE,
        start=start.ctypes.data,
        start_stride=start.strides[0],
        out=out[1:].ctypes.data,
        out_stride=out.strides[0],
        descending=descending,
    )
    run(product_kernel(matrix.arithmetic), gemm)
    inside = out[1:-1, :columns].copy()
    out[1:-1, :columns] = POISON
    assert (out == POISON).all()
    return inside


def place(rows):
    return rows.ctypes.data, rows.strides[0]


@pytest.mark.parametrize(
    ("dtype", "banded"),
    [*itertools.product(["float32", "bfloat16", "float16"], [False, True]), ("int8", False)],
)
@pytest.mark.parametrize("depth", [2, 37, DEPTH_TILE + 1, 4 * DEPTH_TILE + 3])
def test_every_tile_and_every_edge_is_exact(dtype, banded, depth):
    rng = np.random.default_rng(depth)
    for rows in range(1, 2 * CPU.tile_rows + 2):
        for vectors in range(1, 2 + (WIDE if rows == 1 else PANEL)):
            a = rng.integers(-7, 8, (rows, depth)).astype(np.float32)
            weights = rng.integers(-7, 8, (depth, vectors * LANES)).astype(np.float32)
            a[:, :2], weights[0] = (-100, 155), 127  # so that int8's scales are 1
            start = rng.integers(-99, 99, (rows, vectors * LANES)).astype(np.float32)
            got = multiply(dtype, a, weights, start, (rows + vectors) % 2, banded)
            assert_array_equal(got, start + a.astype(np.float64) @ weights)


def test_float16_weights_widen_exactly():
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    weights = np.where(np.isfinite(halves), halves, 0).astype(np.float32)[None]
    got = multiply("float16", np.ones((1, 1), np.float32), weights, np.zeros_like(weights), 0)
    assert_array_equal(got, weights)
