"""The table of a cell's tensors: what each is called, and what its axes are."""

import re
from collections.abc import Iterator, Mapping
from functools import lru_cache
from types import MappingProxyType
from typing import Literal, NamedTuple

from rnncell.errors import DescriptorError
from rnncell.model.descriptor import Descriptor, Scan
from rnncell.model.layers import Shapes

# What forward takes and gives in any cell. `tensor_table` has those of one cell.
STATES = {"h0": "h_n", "c0": "c_n"}  # each initial state, and the final one
INPUTS = ("x", "attention", *STATES, "lengths")
OUTPUTS = ("y", "out", *STATES.values())
# Each gradient, and the tensor that it is of.
INPUT_GRADIENTS = {"d" + name: name for name in INPUTS if name != "lengths"}
OUTPUT_GRADIENTS = {"d" + name: name for name in OUTPUTS}

Shape = tuple[int, ...]

TORCH_STEMS = ("weight_ih", "weight_hh", "bias_ih", "bias_hh", "weight_hr")
TORCH_NAME = re.compile(rf"({'|'.join(TORCH_STEMS)})(_l\d+(_reverse)?)?")
_OTHER_USES = ("scratch", "workspace", "__metadata__")  # in a binding, and in a saved cell


class Axis(NamedTuple):
    name: str
    size: int | None = None  # steps and batch come with the call
    block: str | None = None  # the descriptor's field that blocks it in a packed format
    gates: int = 1  # how many gates lie side by side, each of `size`


class Tensor(NamedTuple):
    """A tensor in its plain form. `role` says which of the descriptor's formats governs it."""

    role: Literal["sequence", "matrix", "transposed", "plain"]
    axes: tuple[Axis, ...]
    gates: tuple[str, ...] = ()
    dtype: str = "float32"
    last_axis_is_optional: bool = False  # it has size 1, and a caller may leave it out


STEPS = Axis("T")
BATCH = Axis("N")


def _sequence(width: int, axis: str = "K", block: str = "block_k") -> Tensor:
    return Tensor("sequence", (STEPS, Axis("N", block="block_n"), Axis(axis, width, block)))


def _data(descriptor: Descriptor) -> Iterator[tuple[str, Tensor]]:
    """What forward takes and gives."""
    ids = Tensor("sequence", (STEPS, BATCH), dtype="int64")
    per_row = Tensor("plain", (BATCH,), dtype="int64")
    yield "x", ids if descriptor.takes_ids else _sequence(descriptor.x_size, "C", "block_c")
    yield "y", _sequence(descriptor.y_size)
    if descriptor.pools:
        pooled = Tensor("plain", (BATCH, Axis("K", descriptor.out_size)))
        yield "out", per_row if descriptor.gives_ids else pooled
    else:
        yield "out", ids if descriptor.gives_ids else _sequence(descriptor.out_size)
    if descriptor.attention:
        axes = STEPS, BATCH, Axis("A", 1)
        yield "attention", Tensor("sequence", axes, last_axis_is_optional=True)
    yield "lengths", per_row
    scans = Axis("LD", descriptor.num_layers * descriptor.directions)
    widths = {"h0": descriptor.state_size}
    if descriptor.kind == "lstm":
        widths["c0"] = descriptor.hidden_size
    for initial, width in widths.items():
        state = Tensor("plain", (scans, BATCH, Axis("K", width)))
        yield initial, state
        yield STATES[initial], state


def required_inputs(descriptor: Descriptor) -> list[str]:
    """Those without a default. States default to zero, and lengths to the steps of x."""
    table = tensor_table(descriptor)
    optional = [*STATES] if descriptor.needs_lengths else [*STATES, "lengths"]
    return [name for name in INPUTS if name in table and name not in optional]


def _scan_weights(descriptor: Descriptor, scan: Scan) -> Iterator[tuple[str, Tensor]]:
    size = descriptor.hidden_size
    gates = descriptor.gates
    units = Axis("K", size, "block_k", len(gates))
    state = Axis("P", descriptor.state_size, "block_k")
    yield "w", Tensor("matrix", (Axis("C", scan.input_size, "block_c"), units), gates)
    yield "r", Tensor("matrix", (state, units), gates)
    yield "b", Tensor("plain", (units,), gates)
    if descriptor.kind == "gru" and descriptor.linear_before_reset:
        yield "b_x", Tensor("plain", (Axis("K", size),), ("n",))
    if descriptor.peephole:
        yield "p", Tensor("plain", (Axis("K", size, gates=3),), ("i", "f", "o"))
    if descriptor.projection_size:
        yield "wp", Tensor("matrix", (Axis("K", size, "block_k"), state))


def step_tensors(descriptor: Descriptor) -> tuple[str, ...]:
    """The activations that a scan has at every step, named without its suffix."""
    if descriptor.kind == "rnn":
        return ("h",)
    gates = tuple(f"gate_{gate}" for gate in descriptor.gates)
    if descriptor.kind == "lstm":
        return ("h", *gates, "c", "tanh_c")
    return ("h", *gates, "recurrent_n" if descriptor.linear_before_reset else "reset_h")


@lru_cache(maxsize=64)
def all_step_tensors(descriptor: Descriptor) -> tuple[str, ...]:
    """Those of every scan, with its suffix."""
    names = step_tensors(descriptor)
    return tuple(name + scan.suffix for scan in descriptor.scans for name in names)


def layer_shapes(descriptor: Descriptor) -> Shapes:
    """The tensors that the layers around the cell name."""
    shapes: Shapes = {}
    for layers, frames in (
        (descriptor.input_layers, descriptor.input_frames),
        (descriptor.output_layers, descriptor.output_frames),
    ):
        for layer, frame in zip(layers, frames, strict=False):
            for name, shape in layer.tensors(frame).items():
                if shapes.setdefault(name, shape) != shape:
                    raise DescriptorError(
                        f"two layers name the tensor {name!r}, as {shapes[name]} and as {shape}"
                    )
    return shapes


def _with_gradient(name: str, tensor: Tensor) -> dict[str, Tensor]:
    if tensor.dtype != "float32":
        return {name: tensor}
    return {name: tensor, "d" + name: tensor}


@lru_cache(maxsize=64)
def tensor_table(descriptor: Descriptor) -> Mapping[str, Tensor]:
    """Every tensor of the cell: values, gradients, transposed weights, per-step activations."""
    table: dict[str, Tensor] = {}
    for name, tensor in _data(descriptor):
        table |= _with_gradient(name, tensor)
    for scan in descriptor.scans:
        for name, tensor in _scan_weights(descriptor, scan):
            table |= _with_gradient(name + scan.suffix, tensor)
            if name in ("w", "r"):
                transposed = Tensor("transposed", tensor.axes[::-1], tensor.gates)
                table[f"{name}_t{scan.suffix}"] = transposed
        for name in step_tensors(descriptor):
            width = descriptor.state_size if name == "h" else descriptor.hidden_size
            table[name + scan.suffix] = _sequence(width)
    for name, shape in layer_shapes(descriptor).items():
        axes = tuple(Axis(f"axis{index}", size) for index, size in enumerate(shape))
        entries = _with_gradient(name, Tensor("plain", axes))
        for entry in entries:
            if entry in table or entry in _OTHER_USES or TORCH_NAME.fullmatch(entry):
                raise DescriptorError(
                    f"a layer cannot call its tensor {name!r}: the cell has another use for "
                    f"the name {entry!r}"
                )
        table |= entries
    return MappingProxyType(table)


def weight_shapes(descriptor: Descriptor) -> Shapes:
    """The native name and plain shape of every weight, those of the layers included."""
    table = tensor_table(descriptor)
    names = [
        name + scan.suffix
        for scan in descriptor.scans
        for name, _ in _scan_weights(descriptor, scan)
    ]
    return {
        name: tuple(axis.gates * (axis.size or 0) for axis in table[name].axes)
        for name in (*names, *layer_shapes(descriptor))
    }
