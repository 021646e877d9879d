"""The one matrix product: a register tile, and the loops that cover a matrix with it."""

import functools
import itertools
from typing import NamedTuple

from llvmlite import ir
from numba.core import cgutils

from rnncell.cpu.emit.intrinsics import expand, template
from rnncell.cpu.emit.jit import Kernel
from rnncell.cpu.emit.vector import I64, Emitter, Variable, Word
from rnncell.cpu.kernels.product.arithmetic import Arithmetic
from rnncell.cpu.targets import CACHE_LINE, CPU, PANEL, VECTOR_BYTES, Cpu

WIDE = 8  # vectors in a one-row tile: it takes that many independent sums to hide FMA latency
DEPTH_BLOCK = 512  # lines of a panel that stay in L2, beside the next ones, while rows pass over
_TILE_ROWS = CPU.tile_rows
_L1_BYTES = 48 * 1024
_STREAM_LINE = 256  # bytes that L2 delivers within the latency of one multiply-add


class Tile(NamedTuple):
    """out[r, :] = start[r, :] + sum(a[r, k] * panel[k, :] for first <= k < last)

    The sum runs in the order of k whatever the tile's shape, so a row's bits do not depend on
    its neighbours. With a `band`, two more sums are added in turn: from line 0 to `band` lines
    before `first`, and then over those lines.

    Strides count bytes. `start` may be `out`, or one row with a stride of zero. A tile wider than
    a panel goes on `panel_stride` further. At line k it prefetches `ahead + k * ahead_step`.
    """

    a: Word
    a_stride: Word
    a_step: Word
    panel: Word
    panel_stride: Word
    first: Word
    last: Word
    band: Word
    start: Word
    start_stride: Word
    out: Word
    out_stride: Word
    ahead: Word
    ahead_step: Word


def head_bytes(arithmetic: Arithmetic, cpu: Cpu = CPU) -> int:
    return 2 * cpu.panel * cpu.lanes * 4 if arithmetic.scaled else 0


def line_bytes(arithmetic: Arithmetic, cpu: Cpu = CPU) -> int:
    """The size of one step of a panel along the depth."""
    return cpu.panel * cpu.lanes * arithmetic.group * arithmetic.itemsize


def emit_tile(emit: Emitter, arithmetic: Arithmetic, rows: int, vectors: int, tile: Tile) -> None:
    with emit.when(tile.start_stride):  # running sums, which are seldom in the cache
        for row, offset in itertools.product(
            range(rows), range(0, vectors * emit.vector_bytes, CACHE_LINE)
        ):
            (tile.start.pointer + tile.start_stride * row + offset).prefetch()

    if arithmetic.scaled:  # it has no bands
        _emit_sum(emit, arithmetic, rows, vectors, tile)
        return
    low = tile.first - tile.band
    for turn in emit.range(0, tile.band.choose(1, 3)):
        piece = tile._replace(
            first=turn.choose(tile.first, 0, low),
            last=turn.choose(tile.last, low, tile.first),
            start=turn.choose(tile.start, tile.out),
            start_stride=turn.choose(tile.start_stride, tile.out_stride),
        )
        _emit_sum(emit, arithmetic, rows, vectors, piece)


def _emit_sum(emit: Emitter, arithmetic: Arithmetic, rows: int, vectors: int, tile: Tile) -> None:
    cpu = emit.cpu
    head, line = head_bytes(arithmetic, cpu), line_bytes(arithmetic, cpu)
    a = [tile.a.pointer + tile.a_stride * row for row in range(rows)]
    panels = [tile.panel.pointer + tile.panel_stride * (v // cpu.panel) for v in range(vectors)]
    inside = [v % cpu.panel for v in range(vectors)]
    totals = [[Variable(emit.vec(0)) for _ in range(vectors)] for _ in range(rows)]

    for k in emit.range(tile.first, tile.last):
        weights = [
            arithmetic.weights(panel + k * line + (head + v * line // cpu.panel))
            for panel, v in zip(panels, inside, strict=True)
        ]
        if rows >= cpu.tile_rows - 1:  # shorter tiles need all the bandwidth that there is
            ahead = tile.ahead.pointer + k * tile.ahead_step
            for offset in range(0, line // 2, CACHE_LINE):
                (ahead + offset).prefetch()
        for row in range(rows):
            operand = (a[row] + k * tile.a_step).splat()
            for total, weight in zip(totals[row], weights, strict=True):
                total.set(arithmetic.accumulate(total.get(), operand, weight))

    opening = emit.real(tile.first.equals(0))
    for row in range(rows):
        start = tile.start.pointer + tile.start_stride * row
        out = tile.out.pointer + tile.out_stride * row
        results = [
            arithmetic.finish(
                totals[row][v].get(),
                (start + v * emit.vector_bytes).load(),
                a[row],
                panels[v] + inside[v] * emit.vector_bytes,
                opening,
            )
            for v in range(vectors)
        ]
        for v, result in enumerate(results):
            (out + v * emit.vector_bytes).store(result)


def tile_function(emit: Emitter, arithmetic: Arithmetic, rows: int, vectors: int) -> ir.Function:
    """A function of its own, so that the tile has all the registers to itself."""
    signature = ir.FunctionType(ir.VoidType(), [I64] * len(Tile._fields))
    name = f"tile_{arithmetic.name}_{rows}x{vectors}_{emit.cpu.name}"
    function = ir.Function(emit.builder.module, signature, name)
    function.linkage = "internal"
    function.attributes.add("noinline")
    inner = Emitter(ir.IRBuilder(function.append_basic_block()), emit.target)
    emit_tile(inner, arithmetic, rows, vectors, Tile(*(Word(inner, a) for a in function.args)))
    inner.builder.ret_void()
    return function


def emit_any_tile(
    arithmetic: Arithmetic, emit: Emitter, rows: Word, vectors: Word, *tile: Word
) -> None:
    """Call the tile of this shape, through a table."""
    builder, cpu = emit.builder, emit.cpu
    if (table := builder.module.globals.get("tiles")) is None:
        functions = [
            tile_function(emit, arithmetic, height, width)
            for height in range(1, cpu.tile_rows + 1)
            for width in range(1, 1 + (WIDE if height == 1 else cpu.panel))
        ]
        table = cgutils.global_constant(builder, "tiles", ir.Constant.literal_array(functions))
    wide = rows.equals(1) * (WIDE - cpu.panel)
    index = (rows - 1) * cpu.panel + vectors - wide + (WIDE - cpu.panel - 1)
    builder.call(builder.load(builder.gep(table, [I64(0), index.value])), [w.value for w in tile])


@functools.cache
def product_kernel(arithmetic: Arithmetic) -> Kernel:
    tile = template(f"tile_{arithmetic.name}", functools.partial(emit_any_tile, arithmetic))
    head, line = head_bytes(arithmetic), line_bytes(arithmetic)

    def product(
        a: int,
        a_stride: int,
        a_step: int,
        rows: int,
        panels: int,
        panel_stride: int,
        vectors: int,
        first: int,
        last: int,
        band: int,
        block: int,
        start: int,
        start_stride: int,
        out: int,
        out_stride: int,
        turned: int,
    ) -> None:
        """out[rows, vectors] = start + a @ panels, as in a `Tile`, `block` lines at a time.

        If `turned`, the last panel comes first.
        """
        # Beyond L1, two streams of weights come slower than one that is wide enough by itself.
        wide = rows == 1 and (line < _STREAM_LINE or panel_stride * vectors <= PANEL * _L1_BYTES)
        span = WIDE if wide else PANEL
        if 0 < rows <= _TILE_ROWS and vectors <= span and last - first <= block:
            # One tile does it, in less time than it takes to set up the loops.
            expand(
                tile, rows, vectors, a, a_stride, a_step, panels, panel_stride, first, last, band,
                start, start_stride, out, out_stride, a, 0,
            )  # fmt: skip
            return
        spans = (vectors + WIDE - 1) // WIDE if wide else (vectors + PANEL - 1) // PANEL
        tiles = (rows + _TILE_ROWS - 1) // _TILE_ROWS
        # Each tile fetches its part of the weights that come next, so no tile waits for memory.
        ahead_step = (line + tiles - 1) // tiles if tiles > 1 else 0
        for index in range(spans):
            column = (spans - 1 - index if turned else index) * span
            width, offset = min(span, vectors - column), column * VECTOR_BYTES
            panel = panels + column // PANEL * panel_stride
            low, origin, origin_stride = first, start, start_stride
            while True:
                high = min(low + block, last)
                lowest = 0 if band else low
                ahead = panel + head + high * line
                if high == last:
                    ahead = panel + (-panel_stride if turned else panel_stride)
                    ahead += 0 if band else first * line
                row = 0
                while row < rows:
                    left = rows - row
                    height = min(left, _TILE_ROWS)
                    if _TILE_ROWS < left < 2 * _TILE_ROWS:
                        height = (left + 1) // 2  # two even tiles beat a full and a thin one
                    expand(
                        tile, height, width, a + row * a_stride, a_stride, a_step,
                        panel, panel_stride, low, high, band,
                        origin + row * origin_stride + offset, origin_stride,
                        out + row * out_stride + offset, out_stride,
                        ahead - lowest * ahead_step, ahead_step,
                    )  # fmt: skip
                    ahead += ahead_step * (high - lowest)
                    row += height
                if high == last:
                    break
                low, origin, origin_stride = high, out, out_stride

    return Kernel(product, f"product_{arithmetic.name}")


@functools.cache
def convert_kernel(arithmetic: Arithmetic) -> Kernel | None:
    """The kernel that turns float32 rows into this arithmetic's operand, if it needs one."""
    if (emit_row := arithmetic.convert) is None:
        return None
    name = template(
        f"convert_{arithmetic.name}",
        lambda _, source, target, width: emit_row(source.pointer, target.pointer, width),
    )

    def convert(
        source: int, source_stride: int, target: int, target_stride: int, rows: int, width: int
    ) -> None:
        for row in range(rows):
            expand(name, source + row * source_stride, target + row * target_stride, width)

    return Kernel(convert, name)
