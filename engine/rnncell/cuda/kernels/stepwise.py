"""The kernel that finishes one phase of one step, after cuBLAS has taken its product."""

from collections.abc import Callable

from rnncell.cuda.emit import instructions as gpu
from rnncell.cuda.emit.language import Integers, Pointer, given, registers
from rnncell.cuda.kernels.phases import ZERO, phase_functions
from rnncell.cuda.spec import CellSpec

INPUTS = ("lengths", "attention")  # the caller's tensors, in the order of the kernel's parameters


def kernel(spec: CellSpec, index: int, threads: int) -> Callable[..., None]:
    """A thread takes one unit of one row. `h` and `carry` are the layer's, and change in place."""
    phase = phase_functions(spec)[index]
    name, units, sum_count, _ = spec.phases[index]
    # Compiled functions can close over numbers, but not over the spec.
    hidden_size = spec.hidden_size
    gates = spec.gates
    constant_count = spec.constants
    directions = spec.directions
    reverse = spec.reverse
    has_attention = spec.attention
    reads_h = spec.kind == "gru"
    is_last = index == len(spec.phases) - 1
    projects = name == "projection"  # its units are not the hidden ones
    has_carry = name in ("lstm", "gru_reset", "gru_update")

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
        steps_done: int,
    ) -> None:
        direction = gpu.direction()
        item = gpu.rank() * threads + gpu.thread()
        if item >= batch * units:
            return
        row = item // units
        unit = item % units
        own = direction * batch * units + item
        step = steps - 1 - steps_done if reverse or direction == 1 else steps_done
        frame = step * step_stride + row * row_stride
        live = step < lengths[row] if given(lengths) else True

        own_z = registers(gates)
        own_sums = registers(sum_count)
        b = registers(constant_count)
        for at in range(sum_count):
            own_sums[at] = sums[own * sum_count + at]
        if not projects:
            z_at = ((direction * steps * batch + frame) * hidden_size + unit) * gates
            for at in range(gates):
                own_z[at] = z[z_at + at]
            for at in range(constant_count):
                b[at] = constants[(direction * hidden_size + unit) * constant_count + at]
        a = attention[frame] if has_attention else ZERO
        own_h = h[own] if reads_h else ZERO
        own_carry = carry[own] if has_carry else ZERO
        value, own_carry = phase(own_z, own_sums, b, own_h, own_carry, a)

        if has_carry and live:
            carry[own] = own_carry
        if is_last:
            y[(frame * directions + direction) * units + unit] = value if live else ZERO
            if live:
                h[own] = value
        else:
            between[own] = value

    return stepwise
