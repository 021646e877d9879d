"""The kernel that finishes one phase of one step, after cuBLAS has taken its product."""

from collections.abc import Callable

from rnncell.cuda import instructions as gpu
from rnncell.cuda.language import Integers, Pointer, given, registers
from rnncell.cuda.phases import ZERO, Form, phases


def kernel(form: Form, index: int, threads: int) -> Callable[..., None]:
    """A thread takes one unit of one row. `h` and `carry` are the layer's, and change in place."""
    phase, (units, sum_count, _) = phases(form)[index], form.products[index]
    hidden_size, gates, constant_count = form.hidden_size, form.gates, form.constants
    directions, reverse, has_attention = form.directions, form.reverse, form.attention
    is_last, is_gru = index == len(form.products) - 1, form.kind == "gru"
    projects = bool(form.projection_size) and is_last  # its units are not the hidden ones
    has_carry = (form.kind == "lstm" or not form.linear_before_reset) and not projects

    def stepwise(
        z: Pointer,
        sums: Pointer,
        constants: Pointer,
        lengths: Integers,
        attention: Pointer,
        h: Pointer,
        carry: Pointer,
        between: Pointer,
        y: Pointer,
        steps: int,
        batch: int,
        step_stride: int,
        row_stride: int,
        done: int,
    ) -> None:
        side, item = gpu.direction(), gpu.rank() * threads + gpu.thread()
        if item >= batch * units:
            return
        row, unit, own = item // units, item % units, side * batch * units + item
        step = steps - 1 - done if reverse or side == 1 else done
        frame = step * step_stride + row * row_stride
        live = step < lengths[row] if given(lengths) else True

        own_z, own_sums = registers(gates), registers(sum_count)
        b = registers(constant_count)
        for at in range(sum_count):
            own_sums[at] = sums[own * sum_count + at]
        if not projects:
            for at in range(gates):
                own_z[at] = z[((side * steps * batch + frame) * hidden_size + unit) * gates + at]
            for at in range(constant_count):
                b[at] = constants[(side * hidden_size + unit) * constant_count + at]
        a = attention[frame] if has_attention else ZERO
        own_h, own_carry = h[own] if is_gru else ZERO, carry[own] if has_carry else ZERO
        value, own_carry = phase(own_z, own_sums, b, own_h, own_carry, a)

        if has_carry and live:
            carry[own] = own_carry
        if is_last:
            y[(frame * directions + side) * units + unit] = value if live else ZERO
            if live:
                h[own] = value
        else:
            between[own] = value

    return stepwise
