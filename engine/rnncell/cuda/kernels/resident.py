"""The kernel that runs a layer's whole sequence, with the recurrent weights in registers."""

from collections.abc import Callable
from typing import NamedTuple

from numpy import int32

from rnncell.cuda.emit import instructions as gpu
from rnncell.cuda.emit.language import Integers, Pointer, given, inlined, registers, unrolled
from rnncell.cuda.kernels.all_gather import Sender, all_gather
from rnncell.cuda.kernels.phases import ZERO, phase_functions
from rnncell.cuda.spec import CellSpec, PhaseShape
from rnncell.cuda.tiling import Tiling

# The caller's tensors, in the order of the kernel's parameters.
INPUTS = ("h0", "c0", "lengths", "attention")
FINAL_STATES = ("h_n", "c_n")


class _ThreadProduct(NamedTuple):
    """A thread's share of one product."""

    weight_count: int
    load: Callable[[Pointer, Pointer, int, int], None]
    multiply: Callable[[Pointer, Pointer, int, int], None]


def _adder(splits: int, items: int, gates: int) -> Callable[[Pointer, int], None]:
    """Adds up the sums of the threads that split a depth. An item is one unit of one row.

    At each level a thread hands half of its items to a partner, until it has only one left.
    """
    if splits == 1:
        return inlined(lambda sums, split: None)
    distance = splits // 2
    half = items // 2 * gates
    kept_items = max(items // 2, 1)
    next_level = _adder(distance, kept_items, gates)

    @inlined
    def add_up(sums: Pointer, split: int) -> None:
        for at in range(kept_items * gates):
            low, high = sums[at], sums[at + half]
            keep, give = (high, low) if split & distance else (low, high)
            sums[at] = keep + gpu.swap(give, distance)
        next_level(sums, split)

    return add_up


def _thread_product(phase: PhaseShape, tiling: Tiling, width: int) -> _ThreadProduct:
    # Compiled functions can close over numbers, but not over these tuples.
    splits = tiling.splits
    rows = tiling.rows
    quads = tiling.quads(phase)
    gates = phase.gates
    stride = phase.stride
    all_columns = phase.units * gates
    columns = tiling.units * gates  # of this thread
    add_up = _adder(splits, rows * tiling.units, gates)

    @unrolled(columns * quads)
    def load(index: int, weights: Pointer, matrix: Pointer, first_unit: int, split: int) -> None:
        column = first_unit * gates + index // quads
        depth = 4 * (index % quads * splits + split)
        values = ZERO, ZERO, ZERO, ZERO
        if column < all_columns and depth < stride:
            start = (gpu.direction() * all_columns + column) * stride
            values = gpu.load_quad(matrix, start + depth)
        at = 4 * index
        weights[at], weights[at + 1], weights[at + 2], weights[at + 3] = values

    @unrolled(quads * rows)
    def accumulate(index: int, sums: Pointer, weights: Pointer, start: int) -> None:
        quad = index // rows
        row = index % rows
        a, b, c, d = gpu.load_shared_quad(start, row * width + 4 * quad * splits)
        for column in range(columns):
            at = 4 * (column * quads + quad)
            own = row * columns + column
            total = (sums[own] if quad else ZERO) + a * weights[at] + b * weights[at + 1]
            sums[own] = total + c * weights[at + 2] + d * weights[at + 3]

    @inlined
    def multiply(sums: Pointer, weights: Pointer, buffer: int, split: int) -> None:
        """Leaves the gates of the thread's own unit and row at the start of `sums`."""
        accumulate(sums, weights, buffer + 4 * split)
        add_up(sums, split)

    return _ThreadProduct(4 * columns * quads, load, multiply)


def kernel(spec: CellSpec, tiling: Tiling) -> Callable[..., None]:
    """Each cluster takes `tiling.rows` rows at a time through all steps of one direction."""
    splits, units, rows, threads, _ = tiling
    copies = tiling.copies
    hidden_size = spec.hidden_size
    state_size = spec.state_size
    gates = spec.gates
    directions = spec.directions
    reverse = spec.reverse
    constant_count = spec.constants
    has_c = spec.kind == "lstm"
    has_attention = spec.attention
    sum_count = rows * units * gates
    start_gathering, send, receive, buffer = all_gather(spec, tiling)

    # Where a step has one phase, the last is the first again, and the kernel leaves it out.
    two_phases = len(spec.phases) == 2
    products = [_thread_product(phase, tiling, tiling.width(spec)) for phase in spec.phases]
    weight_count, load, multiply = products[0]
    last_weight_count, load_last, multiply_last = products[-1]
    functions = phase_functions(spec)
    first_phase, last_phase = functions[0], functions[-1]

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
        clusters: int,
    ) -> None:
        direction = gpu.direction()
        split = gpu.thread() % splits
        first_unit = (gpu.rank() * threads + gpu.thread()) // splits * units
        own_row = split // copies // units
        unit = first_unit + split // copies % units
        sender = Sender(own_row, unit, split % copies)
        in_hidden = unit < hidden_size
        in_state = unit < state_size
        hidden_unit = min(unit, hidden_size - 1)  # padding reads a real unit's inputs

        weights = registers(weight_count)
        last_weights = registers(last_weight_count)
        load(weights, matrix, first_unit, split)
        if two_phases:
            load_last(last_weights, last_matrix, first_unit, split)
        b = registers(constant_count)
        sums = registers(sum_count)
        for at in range(constant_count):
            b[at] = constants[(direction * hidden_size + hidden_unit) * constant_count + at]
        z_now = registers(gates)
        z_next = registers(gates)
        first_step, advance = (steps - 1, -1) if reverse or direction == 1 else (0, 1)
        frame_advance = advance * step_stride
        z_advance = frame_advance * hidden_size * gates
        y_advance = frame_advance * directions * state_size
        start_gathering()

        round_ = 0
        for first_row in range(gpu.cluster() * rows, batch, clusters * rows):
            row = min(first_row + own_row, batch - 1)
            stores = sender.copy == 0 and first_row + own_row < batch
            state = (layer * directions + direction) * batch + row
            h = h0[state * state_size + unit] if given(h0) and in_state else ZERO
            carry = c0[state * hidden_size + hidden_unit] if given(c0) else ZERO
            length = int32(lengths[row] if given(lengths) else steps)

            step = int32(first_step)
            frame = first_step * step_stride + row * row_stride
            z_at = ((direction * steps * batch + frame) * hidden_size + hidden_unit) * gates
            y_at = (frame * directions + direction) * state_size + unit
            for at in range(gates):
                z_next[at] = z[z_at + at]
            a_next = attention[frame] if has_attention else ZERO
            send(sender, round_, h)

            # A small cell's step is short. So the counters have 32 bits, and the bookkeeping
            # stands between a send and its receive, while the values travel.
            left = int32(steps)
            while left:
                live = step < length
                a = a_next
                left = int32(left - 1)
                step = int32(step + advance)
                for at in range(gates):
                    z_now[at] = z_next[at]
                if left:  # the inputs are asked for a step early
                    z_at += z_advance
                    frame += frame_advance
                    for at in range(gates):
                        z_next[at] = z[z_at + at]
                    a_next = attention[frame] if has_attention else ZERO

                receive(round_)
                multiply(sums, weights, buffer(round_), split)
                value, new_carry = first_phase(z_now, sums, b, h, carry, a)
                round_ = (round_ + 1) & 3
                if two_phases:
                    send(sender, round_, value if in_hidden else ZERO)
                    receive(round_)
                    multiply_last(sums, last_weights, buffer(round_), split)
                    value, new_carry = last_phase(z_now, sums, b, h, new_carry, a)
                    round_ = (round_ + 1) & 3
                h = value if live & in_state else h
                if left:
                    send(sender, round_, h)

                carry = new_carry if live else carry
                if stores & in_state:
                    y[y_at] = value if live else ZERO
                y_at += y_advance

            if stores and in_state:
                h_n[state * state_size + unit] = h
            if has_c and stores and in_hidden:
                c_n[state * hidden_size + unit] = carry

    return resident
