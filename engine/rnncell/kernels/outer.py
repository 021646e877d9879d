"""Weight gradients: products that sum over the rows of a run."""

from rnncell.kernels.cpu import PANEL, VECTOR_BYTES
from rnncell.kernels.intrinsics import call
from rnncell.kernels.jit import Kernel
from rnncell.kernels.moving import copy_vectors
from rnncell.kernels.state import Chain, Rows, portion, row_address
from rnncell.kernels.structs import Struct

LINE_BYTES = PANEL * VECTOR_BYTES


class Outer(Struct):
    """out[width, vectors] = left.T @ right, and bias = right's column sums, over all runs."""

    chain: Chain
    product: int
    left: Rows
    width: int
    right: Rows
    vectors: int
    out: Rows
    bias: int  # or 0
    panel: Rows  # each thread's own; `advance` leads from one to the next
    zeros: int
    one: int


@Kernel
def run_outer(op: Outer, _: int, part: int, parts: int) -> None:
    chain, rows = op.chain, op.chain.rows
    left, right = row_address(op.left, chain, 0), row_address(op.right, chain, 0)
    panel, stride = op.panel.address + part * op.panel.advance, op.out.stride
    first, last = portion((op.vectors + PANEL - 1) // PANEL, part, parts)
    for index in range(first, last):
        vectors, column = min(PANEL, op.vectors - index * PANEL), index * LINE_BYTES
        for row in range(rows):
            copy_vectors(panel + row * LINE_BYTES, right + row * op.right.stride + column, vectors)
        out = op.out.address + column
        start, start_stride = (op.zeros, 0) if chain.opening else (out, stride)
        if op.width:
            call(
                op.product,
                left,
                4,
                op.left.stride,
                op.width,
                panel,
                rows,
                vectors,
                start,
                start_stride,
                out,
                stride,
                0,
            )
        if op.bias:
            out = op.bias + column
            start = op.zeros if chain.opening else out
            call(op.product, op.one, 0, 0, 1, panel, rows, vectors, start, 0, out, 0, 0)
