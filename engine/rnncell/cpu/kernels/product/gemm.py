"""The loops that cover a whole product with register tiles."""

import functools
from typing import NamedTuple

from rnncell.cpu.emit.host import CPU, PANEL, VECTOR_BYTES
from rnncell.cpu.emit.intrinsics import expand, template
from rnncell.cpu.emit.jit import Kernel, inlined
from rnncell.cpu.emit.vector import Emitter, Word
from rnncell.cpu.kernels.product.arithmetic import Arithmetic
from rnncell.cpu.kernels.product.panels import head_bytes, line_bytes
from rnncell.cpu.kernels.product.tile import WIDE, Tile, emit_any_tile

_TILE_ROWS = CPU.tile_rows
_L1_BYTES = CPU.l1_bytes
_STREAM_LINE = 256  # bytes that L2 delivers within the latency of one multiply-add


class Gemm(NamedTuple):
    """out[rows, vectors] = start + a[:, first:last] @ panels[first:last]

    The fields that a `Tile` also has mean the same here.
    """

    a: int
    a_stride: int
    a_step: int
    rows: int
    panels: int
    panel_stride: int
    vectors: int
    first: int
    last: int
    band_lines: int
    depth_tile: int  # the lines in one sum. Each is added to those before, so this sets the bits
    start: int
    start_stride: int
    out: int
    out_stride: int
    descending: int  # if not 0, the last panel comes first


class Conversion(NamedTuple):
    """float32 rows, and the place for them as a product's operand."""

    source: int
    source_stride: int
    target: int
    target_stride: int
    rows: int
    width: int


@inlined
def _tile_height(rows_left: int) -> int:
    if _TILE_ROWS < rows_left < 2 * _TILE_ROWS:
        return (rows_left + 1) // 2  # two even tiles beat a full and a thin one
    return min(rows_left, _TILE_ROWS)


@inlined
def _as_one_tile(gemm: Gemm) -> Tile[int]:
    return Tile(
        a=gemm.a,
        a_stride=gemm.a_stride,
        a_step=gemm.a_step,
        panel=gemm.panels,
        panel_stride=gemm.panel_stride,
        first=gemm.first,
        last=gemm.last,
        band_lines=gemm.band_lines,
        start=gemm.start,
        start_stride=gemm.start_stride,
        out=gemm.out,
        out_stride=gemm.out_stride,
        prefetch=gemm.a,
        prefetch_step=0,
    )


@inlined
def _next_weights(gemm: Gemm, panel: int, high: int, head: int, line: int) -> int:
    """The weights that are needed after this panel's lines up to `high`."""
    if high < gemm.last:
        return panel + head + high * line
    next_panel = panel - gemm.panel_stride if gemm.descending else panel + gemm.panel_stride
    return next_panel if gemm.band_lines else next_panel + gemm.first * line


@functools.cache
def product_kernel(arithmetic: Arithmetic) -> Kernel:
    """The kernel that takes a `Gemm` in this number type."""
    any_tile = template(f"tile_{arithmetic.name}", functools.partial(emit_any_tile, arithmetic))
    head = head_bytes(arithmetic)
    line = line_bytes(arithmetic)

    def product(gemm: Gemm) -> None:
        rows, vectors = gemm.rows, gemm.vectors
        # Beyond L1, two streams of weights come slower than one that is wide enough by itself.
        fits_l1 = gemm.panel_stride * vectors <= PANEL * _L1_BYTES
        wide = rows == 1 and (line < _STREAM_LINE or fits_l1)
        span = WIDE if wide else PANEL  # the vectors across a tile
        if 0 < rows <= _TILE_ROWS and vectors <= span and gemm.last - gemm.first <= gemm.depth_tile:
            # One tile does it, in less time than it takes to set up the loops.
            expand(any_tile, rows, vectors, _as_one_tile(gemm))
            return

        # Each tile fetches its part of the weights that come next, so no tile waits for memory.
        tiles = (rows + _TILE_ROWS - 1) // _TILE_ROWS
        prefetch_step = (line + tiles - 1) // tiles if tiles > 1 else 0
        spans = (vectors + WIDE - 1) // WIDE if wide else (vectors + PANEL - 1) // PANEL
        for index in range(spans):
            vector = (spans - 1 - index if gemm.descending else index) * span
            width = min(span, vectors - vector)
            panel = gemm.panels + vector // PANEL * gemm.panel_stride
            out = gemm.out + vector * VECTOR_BYTES
            start = gemm.start + vector * VECTOR_BYTES
            start_stride = gemm.start_stride
            low = gemm.first
            while True:  # over the depth; once even if that is empty, to copy `start`
                high = min(low + gemm.depth_tile, gemm.last)
                lowest_read = 0 if gemm.band_lines else low
                prefetch = _next_weights(gemm, panel, high, head, line)
                row = 0
                while row < rows:
                    height = _tile_height(rows - row)
                    tile = Tile(
                        a=gemm.a + row * gemm.a_stride,
                        a_stride=gemm.a_stride,
                        a_step=gemm.a_step,
                        panel=panel,
                        panel_stride=gemm.panel_stride,
                        first=low,
                        last=high,
                        band_lines=gemm.band_lines,
                        start=start + row * start_stride,
                        start_stride=start_stride,
                        out=out + row * gemm.out_stride,
                        out_stride=gemm.out_stride,
                        prefetch=prefetch - lowest_read * prefetch_step,
                        prefetch_step=prefetch_step,
                    )
                    expand(any_tile, height, width, tile)
                    prefetch += (high - lowest_read) * prefetch_step
                    row += height
                if high == gemm.last:
                    break
                low = high
                start, start_stride = out, gemm.out_stride

    return Kernel(product, f"product_{arithmetic.name}")


@functools.cache
def convert_kernel(arithmetic: Arithmetic) -> Kernel | None:
    """The kernel that takes a `Conversion`, if this number type needs one."""
    convert_row = arithmetic.convert
    if convert_row is None:
        return None

    def emit_row(_: Emitter, source: Word, target: Word, width: Word) -> None:
        convert_row(source.pointer, target.pointer, width)

    name = template(f"convert_{arithmetic.name}", emit_row)

    def convert(conversion: Conversion) -> None:
        for row in range(conversion.rows):
            source = conversion.source + row * conversion.source_stride
            target = conversion.target + row * conversion.target_stride
            expand(name, source, target, conversion.width)

    return Kernel(convert, name)
