"""Weight gradients: products that sum over the rows of a run."""

from rnncell.cpu.emit.intrinsics import call
from rnncell.cpu.emit.jit import Kernel, inlined
from rnncell.cpu.emit.structs import Struct
from rnncell.cpu.kernels.moving import copy_vectors
from rnncell.cpu.kernels.product.gemm import DEPTH_BLOCK
from rnncell.cpu.runtime.call_state import Chain, Rows, portion, row_address
from rnncell.cpu.targets import PANEL, VECTOR_BYTES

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


@inlined
def _add_product(
    op: Outer, a: int, a_stride: int, a_step: int, rows: int, panel: int, vectors: int, out: int
) -> None:
    stride = op.out.stride
    start, start_stride = (op.zeros, 0) if op.chain.opening else (out, stride)
    call(
        op.product, a, a_stride, a_step, rows, panel, 0, vectors, 0, op.chain.rows, 0, DEPTH_BLOCK,
        start, start_stride, out, stride, 0,
    )  # fmt: skip


@Kernel
def run_outer(op: Outer, _: int, part: int, parts: int) -> None:
    chain, rows = op.chain, op.chain.rows
    left, right = row_address(op.left, chain, 0), row_address(op.right, chain, 0)
    panel = op.panel.address + part * op.panel.advance
    first, last = portion((op.vectors + PANEL - 1) // PANEL, part, parts)
    for index in range(first, last):
        vectors, column = min(PANEL, op.vectors - index * PANEL), index * LINE_BYTES
        for row in range(rows):
            copy_vectors(panel + row * LINE_BYTES, right + row * op.right.stride + column, vectors)
        if op.width:
            out = op.out.address + column
            _add_product(op, left, 4, op.left.stride, op.width, panel, vectors, out)
        if op.bias:
            _add_product(op, op.one, 0, 0, 1, panel, vectors, op.bias + column)
