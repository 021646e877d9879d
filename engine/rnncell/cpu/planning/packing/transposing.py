"""Packs and transposes float32 weights in compiled code, for training, which does so at each step.

The kernels are compiled with those of a backward. Until then numpy does the same work more slowly,
so a cell that only infers never waits for them.
"""

from pathlib import Path

import numpy as np

from rnncell.cpu.emit.host import LANES, PANEL, VECTOR_BYTES
from rnncell.cpu.emit.intrinsics import emitted
from rnncell.cpu.emit.jit import Entry
from rnncell.cpu.emit.vector import I64, Emitter, Mask, Vec, Word
from rnncell.cpu.kernels.copying import FILL, move
from rnncell.cpu.kernels.product.panels import Matrix
from rnncell.cpu.runtime.alignment import Bytes
from rnncell.kernel_cache import digest_files
from rnncell.model.number_types import Floats
from rnncell.model.weights.torch_names import transpose_in_strips

_LINE_BYTES = PANEL * VECTOR_BYTES


def _lanes_if(emit: Emitter, index: int, limit: Word, lanes: Word) -> Mask:
    """The first `lanes` where index < limit, and none otherwise."""
    is_inside = emit.builder.icmp_signed("<", I64(index), limit.value)
    return emit.first_lanes(Word(emit, emit.builder.select(is_inside, lanes.value, I64(0))))


@emitted
def _transpose_square(
    emit: Emitter,
    target: Word,
    target_stride: Word,
    source: Word,
    source_stride: Word,
    rows: Word,
    columns: Word,
    stored: Word,
) -> None:
    """target[c, r] = source[r, c], for c < columns and r < stored. It is zero from r = rows on.

    No count may exceed a vector's lanes. Strides are in bytes.
    """
    lanes = emit.cpu.lanes
    half = lanes // 2
    vectors = [
        (source.pointer + source_stride * row).load(_lanes_if(emit, row, rows, columns)).value
        for row in range(lanes)
    ]
    # Interleaving the two halves of the list, log2(lanes) times, transposes it.
    low = [lane // 2 + lanes * (lane % 2) for lane in range(lanes)]
    high = [lane + half for lane in low]
    for _ in range(half.bit_length()):
        vectors = [
            emit.builder.shuffle_vector(vectors[row], vectors[row + half], emit.integers(order))
            for row in range(half)
            for order in (low, high)
        ]
    for column, vector in enumerate(vectors):
        mask = _lanes_if(emit, column, columns, stored)
        (target.pointer + target_stride * column).store(Vec(emit, vector), mask)


def _transpose(
    target: int, target_stride: int, source: int, source_stride: int, rows: int, columns: int
) -> None:
    for column in range(0, columns, LANES):
        for row in range(0, rows, LANES):
            height = min(LANES, rows - row)
            width = min(LANES, columns - column)
            to = target + column * target_stride + 4 * row
            start = source + row * source_stride + 4 * column
            _transpose_square(to, target_stride, start, source_stride, height, width, height)


def _pack(
    memory: int,
    values: int,
    depth: int,
    gates: int,
    units: int,
    depth_stride: int,
    gate_stride: int,
    unit_stride: int,
) -> None:
    """`Matrix.pack` in float32. The values must be contiguous along the units or the depth."""
    for vector in range(gates * ((units + LANES - 1) // LANES)):
        unit = vector // gates * LANES
        count = min(LANES, units - unit)
        source = values + vector % gates * gate_stride + unit * unit_stride
        target = memory + vector // PANEL * depth * _LINE_BYTES + vector % PANEL * VECTOR_BYTES
        if unit_stride == 4:
            for line in range(depth):
                move(target + line * _LINE_BYTES, source + line * depth_stride, count, FILL)
        else:
            for line in range(0, depth, LANES):
                lines = min(LANES, depth - line)
                to = target + line * _LINE_BYTES
                start = source + 4 * line
                _transpose_square(to, _LINE_BYTES, start, unit_stride, count, lines, LANES)


_SOURCE = digest_files([Path(__file__)])
_TRANSPOSE = Entry(_transpose, "transpose_floats", _SOURCE)
_PACK = Entry(_pack, "pack_floats", _SOURCE)
KERNELS = frozenset({_TRANSPOSE, _PACK})


def pack(matrix: Matrix, values: Floats, memory: Bytes) -> None:
    """What `matrix.pack(values, memory)` does."""
    values = values.reshape(matrix.depth, matrix.gates, matrix.units)
    is_float32 = matrix.arithmetic.dtype == "float32" and values.dtype == np.float32
    if is_float32 and 4 in values.strides[::2] and _PACK.is_compiled:
        _PACK.run(memory.ctypes.data, values.ctypes.data, *values.shape, *values.strides)
    else:
        matrix.pack(values, memory)


def transpose(source: Floats, target: Floats) -> None:
    """target[...] = source.T"""
    if source.strides[1] == target.strides[1] == 4 and _TRANSPOSE.is_compiled:
        to = (target.ctypes.data, target.strides[0])
        _TRANSPOSE.run(*to, source.ctypes.data, source.strides[0], *source.shape)
    else:
        transpose_in_strips(source, target)
