"""Weight gradients: products that sum over the rows of a time tile."""

from rnncell.cpu.emit.host import PANEL, VECTOR_BYTES
from rnncell.cpu.emit.intrinsics import call
from rnncell.cpu.emit.jit import Kernel, inlined
from rnncell.cpu.emit.structs import Struct
from rnncell.cpu.kernels.copying import copy_vectors
from rnncell.cpu.kernels.product.arithmetic import DEPTH_TILE
from rnncell.cpu.kernels.product.gemm import Gemm
from rnncell.cpu.runtime.call_state import Rows, TimeLoop, portion, row_address

LINE_BYTES = PANEL * VECTOR_BYTES


class WeightGradient(Struct):
    """out[width, vectors] = left.T @ right, and bias = right's column sums, over all time tiles."""

    loop: TimeLoop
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
    op: WeightGradient, a: int, a_step: int, rows: int, panel: int, vectors: int, out: int
) -> None:
    """out += a.T @ panel, where the rows of `a` are `a_step` apart. The first tile starts at 0."""
    start, start_stride = (op.zeros, 0) if op.loop.opening else (out, op.out.stride)
    gemm = Gemm(
        a=a,
        a_stride=4,
        a_step=a_step,
        rows=rows,
        panels=panel,
        panel_stride=0,
        vectors=vectors,
        first=0,
        last=op.loop.rows,
        band_lines=0,
        depth_tile=DEPTH_TILE,
        start=start,
        start_stride=start_stride,
        out=out,
        out_stride=op.out.stride,
        descending=0,
    )
    call(op.product, gemm)


@Kernel
def run_weight_gradient(op: WeightGradient, _: int, part: int, parts: int) -> None:
    """Pack one panel of `right` after another, and multiply by it."""
    loop = op.loop
    left = row_address(op.left, loop, 0)
    right = row_address(op.right, loop, 0)
    panel = op.panel.address + part * op.panel.advance
    first, last = portion((op.vectors + PANEL - 1) // PANEL, part, parts)
    for index in range(first, last):
        vectors = min(PANEL, op.vectors - index * PANEL)
        offset = index * LINE_BYTES
        for row in range(loop.rows):
            copy_vectors(panel + row * LINE_BYTES, right + row * op.right.stride + offset, vectors)
        if op.width:
            out = op.out.address + offset
            _add_product(op, left, op.left.stride, op.width, panel, vectors, out)
        if op.bias:
            _add_product(op, op.one, 0, 1, panel, vectors, op.bias + offset)
