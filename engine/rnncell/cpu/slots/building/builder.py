"""The builder, on which a front end records a computation.

All values are float32. Integers are held as floats, which is exact up to 2**24, and truth values
as 1 and 0. Wherever a `Value` is taken, known values (arrays or numbers) do as well as tensors.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.typing import ArrayLike

from rnncell.cpu.slots.building import products
from rnncell.cpu.slots.building.nodes import Computation, Float32s, SlotLookup, SlotMap
from rnncell.cpu.slots.building.recording import MAX_ELEMENTS, ProgramTooLargeError, Recording
from rnncell.cpu.slots.building.tensor import Slots, SlotTensor, Value

# The element-wise functions, by their number of operands. They mean what numpy's do, and:
#   round: to the nearest, and to even on a tie     softplus(x): log(1 + exp(x))
#   prelu(x, slope): x < 0 ? x * slope : x          multiply_add(a, b, c): a * b + c
#   elu(x, alpha): x > 0 ? x : alpha * expm1(x)
#   where(condition, a, b): a if the condition is not 0, and else b
_FUNCTIONS = {
    1: "abs sqrt floor ceil round trunc exp expm1 log sin cos atan erf sigmoid tanh softplus",
    2: "add subtract multiply divide power maximum minimum prelu elu less less_equal equal",
    3: "multiply_add where",
}
ARITY = {name: arity for arity, names in _FUNCTIONS.items() for name in names.split()}

Reduction = Literal["add", "multiply", "maximum", "minimum"]
_IDENTITIES = {"add": 0, "multiply": 1, "maximum": -np.inf, "minimum": np.inf}


def _without_repeats(slots: Slots) -> Slots:
    """With a size of 1 along each axis that broadcasting has made."""
    return slots[(*(slice(None if stride else 1) for stride in slots.strides), ...)]


def _is_one_row(bias: ArrayLike, shape: tuple[int, ...]) -> bool:
    """Whether the bias is one row for each matrix in weights of this shape."""
    row = (*shape[:-2], 1, shape[-1])
    return np.broadcast_shapes(np.shape(bias), row) == row


class ProgramBuilder:
    """Records nodes. Any method may raise `ProgramTooLargeError`, before it allocates."""

    def __init__(self) -> None:
        self._inputs: dict[str, Slots] = {}
        self._recording = Recording()
        self._maps: dict[tuple[str, bytes], Slots] = {}  # so that none is computed twice

    def input(self, name: str, shape: Sequence[int]) -> SlotTensor:
        """Declare the next input. The runner takes inputs in this order."""
        self._recording.spend(math.prod(shape))
        self._inputs[name] = self._recording.new_slots(shape)
        return SlotTensor(self, self._inputs[name])

    def tensor(self, value: Value) -> SlotTensor:
        """A tensor as it is, or known values as a tensor of constants."""
        if isinstance(value, SlotTensor):
            return value
        self._recording.spend(np.size(value))
        return SlotTensor(self, self._recording.constant_slots(np.asarray(value, np.float32)))

    def known(self, tensor: SlotTensor) -> Float32s | None:
        """The values of a tensor, if all its elements are constants."""
        if (tensor.slots >= 0).any():
            return None
        return np.asarray(self._recording.constant_values()[~tensor.slots])

    def check_size(self, shape: Sequence[int]) -> None:
        """Refuse a tensor of this shape, if it is too large. Call it before a move that grows."""
        if math.prod(map(int, shape)) > MAX_ELEMENTS:
            raise ProgramTooLargeError(
                f"a tensor of shape {tuple(shape)} has more than {MAX_ELEMENTS:,} elements"
            )

    def move(self, function: Callable[..., Any], *values: Value) -> SlotTensor:
        """The tensor that `function` makes of these, by moving, repeating or dropping elements.

        It gets an int32 array for each value, and must not compute with them or add numbers of its
        own: `move(lambda x, fill: np.pad(x, 1, constant_values=fill), x, 0.0)`.
        """
        moved = np.asarray(function(*(self.tensor(value).slots for value in values)))
        if moved.dtype != np.int32:
            raise TypeError(f"a move must keep its arrays int32, but gave {moved.dtype}")
        self.check_size(moved.shape)
        return SlotTensor(self, moved)

    def apply(self, function: str, *operands: Value) -> SlotTensor:
        """An element-wise function from `ARITY`. The operands broadcast as numpy's do."""
        if len(operands) != ARITY[function]:
            raise TypeError(f"{function} takes {ARITY[function]} operands, got {len(operands)}")
        if function == "power":
            return self._power(*map(self.tensor, operands))
        return self.apply_fused(function, *operands)

    def apply_fused(self, function: str, *operands: Value) -> SlotTensor:
        """Like `apply`, for any function that the kernels have. Front ends have no need of it."""
        tables = [self.tensor(operand).slots for operand in operands]
        whole_shape = np.broadcast_shapes(*(table.shape for table in tables))
        tables = [_without_repeats(table) for table in tables]
        shape = np.broadcast_shapes(*(table.shape for table in tables))
        count = math.prod(shape)
        self._recording.spend((len(tables) + 1) * count)
        stacked = np.empty((len(tables), *shape), np.int32)
        for index, table in enumerate(tables):
            stacked[index] = table
        key = (function, stacked.tobytes())
        if key not in self._maps:
            out = self._maps[key] = self._recording.new_slots([count])
            self._recording.add(SlotMap(function, stacked.reshape(len(tables), count), out))
        return SlotTensor(self, np.broadcast_to(self._maps[key].reshape(shape), whole_shape))

    def reduce(
        self, function: Reduction, x: Value, axes: Sequence[int], keepdims: bool = False
    ) -> SlotTensor:
        """Combine the elements along some axes. `maximum` and `minimum` pass NaN on."""
        slots = self.tensor(x).slots
        axes = normalize_axis_tuple(tuple(axes), slots.ndim)
        kept = [size for axis, size in enumerate(slots.shape) if axis not in axes]
        terms = math.prod(slots.shape[axis] for axis in axes)
        if terms == 0:
            result = self.tensor(np.broadcast_to(_IDENTITIES[function], kept)).slots
        else:
            self._recording.spend(slots.size)
            moved = np.moveaxis(slots, axes, range(len(axes)))
            operands = moved.reshape(1, terms, math.prod(kept))
            result = self._recording.add_fold(function, operands).reshape(kept)
        return SlotTensor(self, np.expand_dims(result, axes) if keepdims else result)

    def matmul(self, a: Value, b: Value, bias: Value | None = None) -> SlotTensor:
        """a (..., rows, depth) @ b (..., depth, columns) + bias. Leading axes broadcast.

        Either side may be known, or neither. Pass known weights as arrays. A convolution is a
        product of its windows, with its groups on a leading axis; depthwise is `columns` = 1.
        Elements that are the constant 0, such as padding, cost next to nothing.
        """
        if not isinstance(a, SlotTensor) and isinstance(b, SlotTensor):
            flipped = self.matmul(b.swapaxes(-1, -2), np.swapaxes(a, -1, -2)).swapaxes(-1, -2)
            return flipped if bias is None else flipped + bias
        left = self.tensor(a).slots
        shape = b.shape if isinstance(b, SlotTensor) else np.shape(b)
        if left.shape[-1] != shape[-2]:
            raise ValueError(f"cannot multiply shapes {left.shape} and {shape}")

        # One column is worth a tile only where many rows share it.
        is_thin = shape[-1] == 1 and (math.prod(shape[:-2]) > 1 or left.shape[-2] == 1)
        if is_thin or 0 in left.shape or 0 in shape:
            out = products.as_dots(self._recording, left, self.tensor(b).slots)
        elif isinstance(b, SlotTensor):
            out = products.of_pairs(self._recording, left, b.slots)
        elif bias is None or isinstance(bias, SlotTensor) or not _is_one_row(bias, shape):
            out = products.with_weights(self._recording, left, b, 0.0)
        else:
            return SlotTensor(self, products.with_weights(self._recording, left, b, bias))
        result = SlotTensor(self, out)
        return result if bias is None else result + bias

    def lookup(self, table: ArrayLike, ids: Value) -> SlotTensor:
        """table[ids], of shape (*ids.shape, *table.shape[1:]). Negative ids count from the end.

        An id outside the table gives NaN, in that run alone.
        """
        shape = np.shape(table)
        id_slots = self.tensor(ids).slots
        columns = math.prod(shape[1:])
        self._recording.spend(id_slots.size * (columns + 1))
        self._recording.spend_weights(shape[0], columns)
        entries = np.asarray(table, np.float32).reshape(shape[0], columns)
        out = self._recording.new_slots((id_slots.size, columns))
        self._recording.add(SlotLookup(id_slots.ravel(), entries, out))
        return SlotTensor(self, out.reshape(id_slots.shape + shape[1:]))

    def finish(self, outputs: Mapping[str, Value]) -> Computation:
        """What `SlotRunner` takes. An output may be known, or an input itself."""
        slots = {name: self.tensor(value).slots for name, value in outputs.items()}
        self._recording.spend(sum(output.size for output in slots.values()))
        recording = self._recording
        return Computation(
            inputs=dict(self._inputs),
            outputs=slots,
            nodes=list(recording.nodes),
            constants=recording.constant_values(),
            slot_count=recording.slot_count,
        )

    def _power(self, x: SlotTensor, y: SlotTensor) -> SlotTensor:
        """The usual exponents are exact, and far quicker than a logarithm."""
        exponent = self.known(y) if y.size == 1 and y.ndim <= x.ndim else None
        match None if exponent is None else exponent.item():
            case 1:
                return x
            case 2:
                return x * x
            case 3:
                return x * x * x
            case 0.5:
                return self.apply("sqrt", x)
            case -1:
                return 1 / x
        return self.apply_fused("power", x, y)
