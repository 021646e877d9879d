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

from rnncell.cpu.slots.building.nodes import (
    ONE,
    ZERO,
    Computation,
    Float32s,
    SlotFold,
    SlotLookup,
    SlotMap,
    SlotNode,
    SlotPairProduct,
    SlotProduct,
)
from rnncell.cpu.slots.building.tensor import Slots, SlotTensor, Value
from rnncell.errors import UnsupportedError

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

# Past these, planning would take seconds and a program would not stay in the caches.
MAX_ELEMENTS = 8_000_000  # read and written by all nodes together
MAX_WEIGHTS = 32_000_000  # each counted as often as it is used
MAX_NODES = 6_000

_MOST_PAIRS = 64  # more products of run-time matrices than this become one fold
_BITS_OF_ONE = 0x3F800000

Reduction = Literal["add", "multiply", "maximum", "minimum"]
_IDENTITIES = {"add": 0, "multiply": 1, "maximum": -np.inf, "minimum": np.inf}


class ProgramTooLargeError(UnsupportedError):
    """The computation is past the limits of a slot program."""


def _is_one_row(bias: Value | None, shape: tuple[int, ...]) -> bool:
    """Whether the bias is known, and one row for each matrix in weights of this shape."""
    if bias is None or isinstance(bias, SlotTensor):
        return False
    row = (*shape[:-2], 1, shape[-1])
    return np.broadcast_shapes(np.shape(bias), row) == row


class ProgramBuilder:
    """Records nodes. Any method may raise `ProgramTooLargeError`, before it allocates."""

    def __init__(self) -> None:
        self._inputs: dict[str, Slots] = {}
        self._nodes: list[SlotNode] = []
        self._slot_count = 0
        self._constants: dict[int, int] = {
            0: ZERO,
            _BITS_OF_ONE: ONE,
        }  # slots, by their values' bits
        self._elements = 0
        self._weights = 0
        self._maps: dict[tuple[str, bytes], Slots] = {}  # so that none is computed twice

    def input(self, name: str, shape: Sequence[int]) -> SlotTensor:
        """Declare the next input. The runner takes inputs in this order."""
        self._spend(math.prod(shape))
        self._inputs[name] = self._new_slots(shape)
        return SlotTensor(self, self._inputs[name])

    def tensor(self, value: Value) -> SlotTensor:
        """A tensor as it is, or known values as a tensor of constants."""
        if isinstance(value, SlotTensor):
            return value
        self.check_size(np.shape(value))
        values = np.asarray(value, np.float32)
        self._spend(values.size)
        distinct, places = np.unique(values.view(np.int32), return_inverse=True)
        known = self._constants
        slots = [known.setdefault(bits, ~len(known)) for bits in distinct.tolist()]
        self.check_size([len(known)])
        return SlotTensor(self, np.array(slots, np.int32)[places].reshape(values.shape))

    def known(self, tensor: SlotTensor) -> Float32s | None:
        """The values of a tensor, if all its elements are constants."""
        if (tensor.slots >= 0).any():
            return None
        return np.asarray(self._constant_values()[~tensor.slots])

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
        shape = np.broadcast_shapes(*(table.shape for table in tables))
        count = math.prod(shape)
        self._spend((len(tables) + 1) * count)
        stacked = np.empty((len(tables), *shape), np.int32)
        for index, table in enumerate(tables):
            stacked[index] = table
        key = (function, stacked.tobytes())
        if key not in self._maps:
            self._maps[key] = self._new_slots([count])
            self._add(SlotMap(function, stacked.reshape(len(tables), count), self._maps[key]))
        return SlotTensor(self, self._maps[key].reshape(shape))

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
            self._spend(slots.size)
            moved = np.moveaxis(slots, axes, range(len(axes)))
            result = self._fold(function, moved.reshape(1, terms, math.prod(kept))).reshape(kept)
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
        right = b.slots if isinstance(b, SlotTensor) else np.asarray(b, np.float32)
        if left.shape[-1] != right.shape[-2]:
            raise ValueError(f"cannot multiply shapes {left.shape} and {right.shape}")

        groups = math.prod(right.shape[:-2])
        is_thin = right.shape[-1] == 1 and (groups > 1 or left.shape[-2] == 1)
        if is_thin or not left.size or not right.size:
            out = self._dot(left, self.tensor(b).slots)
        elif isinstance(b, SlotTensor):
            out = self._pairs(left, b.slots)
        elif _is_one_row(bias, right.shape):
            return SlotTensor(self, self._product(left, np.asarray(right, np.float32), bias))
        else:
            out = self._product(left, np.asarray(right, np.float32), None)
        result = SlotTensor(self, out)
        return result if bias is None else result + bias

    def lookup(self, table: ArrayLike, ids: Value) -> SlotTensor:
        """table[ids], of shape (*ids.shape, *table.shape[1:]). Negative ids count from the end.

        An id outside the table gives NaN, in that run alone.
        """
        shape = np.shape(table)
        id_slots = self.tensor(ids).slots
        columns = math.prod(shape[1:])
        self._spend(id_slots.size * (columns + 1), weights=math.prod(shape))
        entries = np.asarray(table, np.float32).reshape(shape[0], columns)
        out = self._new_slots((id_slots.size, columns))
        self._add(SlotLookup(id_slots.ravel(), entries, out))
        return SlotTensor(self, out.reshape(id_slots.shape + shape[1:]))

    def finish(self, outputs: Mapping[str, Value]) -> Computation:
        """What `SlotRunner` takes. An output may be known, or an input itself."""
        slots = {name: self.tensor(value).slots for name, value in outputs.items()}
        self._spend(sum(output.size for output in slots.values()))
        constants = self._constant_values()
        return Computation(
            dict(self._inputs), slots, list(self._nodes), constants, self._slot_count
        )

    def _dot(self, a: Slots, b: Slots) -> Slots:
        """A product with no weights that its columns could share."""
        left = a[..., :, None, :]
        right = b.swapaxes(-1, -2)[..., None, :, :]
        *shape, depth = np.broadcast_shapes(left.shape, right.shape)
        self._spend((2 * depth + 1) * math.prod(shape))
        if depth == 0:
            return np.full(shape, ZERO, np.int32)
        operands = np.moveaxis(np.stack(np.broadcast_arrays(left, right)), -1, 1)
        return self._fold("dot", operands.reshape(2, depth, -1)).reshape(shape)

    def _product(self, a: Slots, weights: Float32s, bias: Any) -> Slots:
        """One node for each matrix of weights."""
        columns = weights.shape[-1]
        biases = np.zeros((*weights.shape[:-2], 1, columns), np.float32)
        if bias is not None:
            biases += np.asarray(bias, np.float32)
        self._spend(0, weights=weights.size)

        def node_for(rows: Slots, group: tuple[int, ...], out: Slots) -> SlotNode:
            return SlotProduct(rows, weights[group], biases[group][0], out)

        return self._each_matrix(a, weights.shape, node_for)

    def _pairs(self, a: Slots, b: Slots) -> Slots:
        self._spend(b.size)
        if math.prod(b.shape[:-2]) > _MOST_PAIRS:
            return self._dot(a, b)
        return self._each_matrix(
            a, b.shape, lambda rows, group, out: SlotPairProduct(rows, b[group], out)
        )

    def _each_matrix(
        self,
        a: Slots,
        shape: tuple[int, ...],
        node_for: Callable[[Slots, tuple[int, ...], Slots], SlotNode],
    ) -> Slots:
        """Add a node for each matrix of a right side of this shape, with the rows that share it."""
        *groups, depth, columns = shape
        batch = np.broadcast_shapes(a.shape[:-2], tuple(groups))
        self._spend(math.prod(batch) * a.shape[-2] * (depth + columns))
        a = np.broadcast_to(a, batch + a.shape[-2:])
        out = np.empty((*a.shape[:-1], columns), np.int32)
        for group in np.ndindex(*groups):
            own = [n if size > 1 else slice(None) for n, size in zip(group, groups, strict=True)]
            users = (..., *own, slice(None), slice(None))
            rows = a[users].reshape(-1, depth)
            sums = self._new_slots((len(rows), columns))
            self._add(node_for(rows, group, sums))
            out[users] = sums.reshape(out[users].shape)
        return out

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

    def _fold(self, function: str, operands: Slots) -> Slots:
        out = self._new_slots(operands.shape[2:])
        self._add(SlotFold(function, operands, out))
        return out

    def _constant_values(self) -> Float32s:
        return np.fromiter(self._constants, np.int32, len(self._constants)).view(np.float32)

    def _new_slots(self, shape: Sequence[int]) -> Slots:
        first = self._slot_count
        self._slot_count += math.prod(shape)
        return np.arange(first, self._slot_count, dtype=np.int32).reshape(shape)

    def _add(self, node: SlotNode) -> None:
        if len(self._nodes) >= MAX_NODES:
            raise ProgramTooLargeError(f"it takes more than {MAX_NODES:,} operations")
        if node.out.size:
            self._nodes.append(node)

    def _spend(self, elements: int, weights: int = 0) -> None:
        self._weights += weights
        if self._weights > MAX_WEIGHTS:
            raise ProgramTooLargeError(f"its operations read more than {MAX_WEIGHTS:,} weights")
        self._elements += elements
        if self._elements > MAX_ELEMENTS:
            raise ProgramTooLargeError(f"its operations touch more than {MAX_ELEMENTS:,} elements")
