"""The kernel that runs a layer's whole sequence in one launch, with R in its threads' registers."""

from collections.abc import Callable
from typing import NamedTuple

from numpy import int32

from rnncell.cuda import instructions as gpu
from rnncell.cuda.language import Integers, Pointer, given, inlined, registers, unrolled
from rnncell.cuda.links import Seat, exchange
from rnncell.cuda.phases import ZERO, Form, Product, phases
from rnncell.cuda.tiling import Tiling


class _Tile(NamedTuple):
    size: int  # of a thread's weights
    load: Callable[[Pointer, Pointer, int, int], None]
    multiply: Callable[[Pointer, Pointer, int, int], None]


def _adder(lanes: int, items: int, gates: int) -> Callable[[Pointer, int], None]:
    """Adds up the lanes' sums. At each level a lane hands half of its items to its partner, until
    it has one left.
    """
    if lanes == 1:
        return inlined(lambda sums, lane: None)
    distance, half, kept = lanes // 2, items // 2 * gates, max(items // 2, 1)
    rest = _adder(distance, kept, gates)

    @inlined
    def add_up(sums: Pointer, lane: int) -> None:
        for at in range(kept * gates):
            low, high = sums[at], sums[at + half]
            keep, give = (high, low) if lane & distance else (low, high)
            sums[at] = keep + gpu.swap(give, distance)
        rest(sums, lane)

    return add_up


def _tile(product: Product, tiling: Tiling, width: int) -> _Tile:
    """A thread's share of one product."""
    lanes, rows, quads = tiling.lanes, tiling.rows, tiling.quads(product)
    gates, stride, all_columns = product.gates, product.stride, product.units * product.gates
    columns, add_up = tiling.units * gates, _adder(lanes, rows * tiling.units, gates)

    @unrolled(columns * quads)
    def load(index: int, weights: Pointer, matrix: Pointer, first_unit: int, lane: int) -> None:
        column, depth = first_unit * gates + index // quads, 4 * (index % quads * lanes + lane)
        values, at = (ZERO, ZERO, ZERO, ZERO), 4 * index
        if column < all_columns and depth < stride:
            start = (gpu.direction() * all_columns + column) * stride
            values = gpu.load_quad(matrix, start + depth)
        weights[at], weights[at + 1], weights[at + 2], weights[at + 3] = values

    @unrolled(quads * rows)
    def accumulate(index: int, sums: Pointer, weights: Pointer, start: int) -> None:
        quad, row = index // rows, index % rows
        a, b, c, d = gpu.load_shared_quad(start, row * width + 4 * quad * lanes)
        for column in range(columns):
            at, own = 4 * (column * quads + quad), row * columns + column
            total = (sums[own] if quad else ZERO) + a * weights[at] + b * weights[at + 1]
            sums[own] = total + c * weights[at + 2] + d * weights[at + 3]

    @inlined
    def multiply(sums: Pointer, weights: Pointer, buffer: int, lane: int) -> None:
        """Leaves the gates of the lane's own unit and row at the start of `sums`."""
        accumulate(sums, weights, buffer + 4 * lane)
        add_up(sums, lane)

    return _Tile(4 * columns * quads, load, multiply)


def kernel(form: Form, tiling: Tiling) -> Callable[..., None]:
    lanes, units, rows, copies = tiling.lanes, tiling.units, tiling.rows, tiling.copies
    threads = tiling.threads
    hidden_size, state_size, gates = form.hidden_size, form.state_size, form.gates
    directions, reverse, constant_count = form.directions, form.reverse, form.constants
    has_c, has_attention, two_phases = form.kind == "lstm", form.attention, len(form.products) == 2
    tiles = [_tile(product, tiling, tiling.width(form)) for product in form.products]
    (size, load, multiply), (last_size, load_last, multiply_last) = tiles[0], tiles[-1]
    first_phase, last_phase = (each := phases(form))[0], each[-1]
    open_exchange, send, receive, buffer = exchange(form, tiling)
    sum_count = rows * units * gates

    def resident(
        z: Pointer,
        matrix: Pointer,
        last_matrix: Pointer,
        constants: Pointer,
        h0: Pointer,
        c0: Pointer,
        lengths: Integers,
        attention: Pointer,
        y: Pointer,
        h_n: Pointer,
        c_n: Pointer,
        layer: int,
        steps: int,
        batch: int,
        step_stride: int,
        row_stride: int,
        teams: int,
    ) -> None:
        side, lane = gpu.direction(), gpu.thread() % lanes
        first_unit = (gpu.rank() * threads + gpu.thread()) // lanes * units
        own_row, unit = lane // copies // units, first_unit + lane // copies % units
        seat = Seat(own_row, unit, lane % copies)
        in_hidden, in_state = unit < hidden_size, unit < state_size
        hidden_unit = min(unit, hidden_size - 1)  # padding reads a real unit's inputs

        weights, last_weights = registers(size), registers(last_size)
        load(weights, matrix, first_unit, lane)
        if two_phases:
            load_last(last_weights, last_matrix, first_unit, lane)
        b, sums = registers(constant_count), registers(sum_count)
        for at in range(constant_count):
            b[at] = constants[(side * hidden_size + hidden_unit) * constant_count + at]
        z_now, z_next = registers(gates), registers(gates)
        first_step, advance = (steps - 1, -1) if reverse or side == 1 else (0, 1)
        frame_advance = advance * step_stride
        z_advance = frame_advance * hidden_size * gates
        y_advance = frame_advance * directions * state_size
        open_exchange()

        turn = 0
        for first_row in range(gpu.team() * rows, batch, teams * rows):
            row = min(first_row + own_row, batch - 1)
            stores = seat.copy == 0 and first_row + own_row < batch
            state = (layer * directions + side) * batch + row
            h = h0[state * state_size + unit] if given(h0) and in_state else ZERO
            carry = c0[state * hidden_size + hidden_unit] if given(c0) else ZERO
            length = int32(lengths[row] if given(lengths) else steps)

            step, frame = int32(first_step), first_step * step_stride + row * row_stride
            z_at = ((side * steps * batch + frame) * hidden_size + hidden_unit) * gates
            y_at = (frame * directions + side) * state_size + unit
            for at in range(gates):
                z_next[at] = z[z_at + at]
            a_next = attention[frame] if has_attention else ZERO
            send(seat, turn, h)

            # 32-bit counters, and bookkeeping while values travel: a small cell's step is short.
            left = int32(steps)
            while left:
                live, a = step < length, a_next
                left, step = int32(left - 1), int32(step + advance)
                for at in range(gates):
                    z_now[at] = z_next[at]
                if left:  # the inputs are asked for a step early
                    z_at, frame = z_at + z_advance, frame + frame_advance
                    for at in range(gates):
                        z_next[at] = z[z_at + at]
                    a_next = attention[frame] if has_attention else ZERO

                receive(turn)
                multiply(sums, weights, buffer(turn), lane)
                value, new_carry = first_phase(z_now, sums, b, h, carry, a)
                turn = (turn + 1) & 3
                if two_phases:
                    send(seat, turn, value if in_hidden else ZERO)
                    receive(turn)
                    multiply_last(sums, last_weights, buffer(turn), lane)
                    value, new_carry = last_phase(z_now, sums, b, h, new_carry, a)
                    turn = (turn + 1) & 3
                h = value if live & in_state else h
                if left:
                    send(seat, turn, h)

                carry = new_carry if live else carry
                if stores & in_state:
                    y[y_at] = value if live else ZERO
                y_at += y_advance

            if stores and in_state:
                h_n[state * state_size + unit] = h
            if has_c and stores and in_hidden:
                c_n[state * hidden_size + unit] = carry

    return resident
