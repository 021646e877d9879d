"""The product's kernels, called on numpy arrays."""

import ctypes

import numpy as np

from rnncell.cpu.emit.host import LANES
from rnncell.cpu.kernels.product.arithmetic import DEPTH_TILE
from rnncell.cpu.kernels.product.gemm import (
    Conversion,
    Gemm,
    convert_kernel,
    product_kernel,
)
from rnncell.cpu.kernels.product.panels import Matrix, pad
from rnncell.cpu.runtime.alignment import allocate

POISON = -12345


def run(kernel, words):
    """numba's calling convention starts with places for a result and an exception."""
    unread = np.zeros(2, np.int64)
    function = ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_int64] * (2 + len(words)))
    assert function(kernel.address)(unread.ctypes.data, unread[1:].ctypes.data, *words) in (0, -2)


def converted(arithmetic, rows):
    """The rows as the product's operand, each after 64 bytes that end with its scale."""
    source = pad(rows)
    memory = np.zeros((len(rows), 64 + 4 * source.shape[1]), np.uint8)
    run(convert_kernel(arithmetic), Conversion(*place(source), *place(memory[:, 64:]), *rows.shape))
    return memory


def multiply(arithmetic, a, weights, start, descending=0, banded=False):
    (rows, depth), columns = a.shape, weights.shape[1]
    matrix = Matrix(arithmetic, depth, 1, columns)
    panels = allocate(matrix.nbytes)
    matrix.pack(weights, panels)
    operand = converted(arithmetic, a)[:, 64:] if arithmetic.convert else pad(a)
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
