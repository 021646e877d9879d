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
    ZERO,
    Computation,
    Float32s,
    FoldNode,
    LookupNode,
    MapNode,
    ProductNode,
    SlotNode,
)
from rnncell.cpu.slots.building.tensor import Slots, SlotTensor, Value
from rnncell.errors import UnsupportedError

# The element-wise functions, by their number of operands. They mean what numpy's do, and:
#   round: to the nearest, and to even on a tie     softplus(x): log(1 + exp(x))
#   prelu(x, slope): x < 0 ? x * slope : x          multiply_add(a, b, c): a * b + c
#   where(condition, a, b): a if the condition is not 0, and else b
_FUNCTIONS = {
    1: "abs sqrt floor ceil round trunc exp expm1 log sin cos atan erf sigmoid tanh softplus",
    2: "add subtract multiply divide power maximum minimum prelu less less_equal equal",
    3: "multiply_add where",
}
ARITY = {name: arity for arity, names in _FUNCTIONS.items() for name in names.split()}

# Past these, planning would take seconds and a program would not stay in the caches.
MAX_ELEMENTS = 8_000_000  # read and written by all nodes together
MAX_WEIGHTS = 64_000_000
MAX_NODES = 6_000

Reduction = Literal["add", "multiply", "maximum", "minimum"]
_IDENTITIES = {"add": 0, "multiply": 1, "maximum": -np.inf, "minimum": np.inf}


class ProgramTooLargeError(UnsupportedError):
    """The computation is past the limits of a slot program."""


class ProgramBuilder:
    """Records nodes. Any method may raise `ProgramTooLargeError`, before it allocates."""

    def __init__(self) -> None:
        self._inputs: dict[str, Slots] = {}
        self._nodes: list[SlotNode] = []
        self._slot_count = 0
        self._constants: dict[int, int] = {0: ZERO}  # slots, by the bits of their values
        self._elements = 0
        self._weights: dict[bytes, Float32s] = {}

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
        return self.apply_fused(function, *operands)

    def apply_fused(self, function: str, *operands: Value) -> SlotTensor:
        """Like `apply`, for any function that the kernels have. Front ends have no need of it."""
        tables = [self.tensor(operand).slots for operand in operands]
        shape = np.broadcast_shapes(*(table.shape for table in tables))
        self._spend((len(tables) + 1) * math.prod(shape))
        stacked = np.empty((len(tables), *shape), np.int32)
        for index, table in enumerate(tables):
            stacked[index] = table
        out = self._new_slots(shape)
        self._add(MapNode(function, stacked.reshape(len(tables), out.size), out.ravel()))
        return SlotTensor(self, out)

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
        if isinstance(b, SlotTensor) or right.shape[-1] == 1 or not right.size:
            out = self._dot(left, self.tensor(b).slots)
        else:
            out = self._product(left, right)
        result = SlotTensor(self, out)
        return result if bias is None else result + bias

    def lookup(self, table: ArrayLike, ids: Value, label: str) -> SlotTensor:
        """table[ids], of shape (*ids.shape, *table.shape[1:]). Negative ids count from the end.

        A run with an id outside the table fails alone, and `label` names the look-up in its error.
        """
        shape = np.shape(table)
        id_slots = self.tensor(ids).slots
        columns = math.prod(shape[1:])
        self._spend(id_slots.size * (columns + 1))
        entries = self._shared(np.reshape(table, (shape[0], columns)))
        out = self._new_slots((id_slots.size, columns))
        self._add(LookupNode(id_slots.ravel(), entries, out, label))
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

    def _product(self, a: Slots, weights: Float32s) -> Slots:
        """One node for each matrix of weights, over all the rows that share it."""
        depth, columns = weights.shape[-2:]
        batch = np.broadcast_shapes(a.shape[:-2], weights.shape[:-2])
        self._spend(math.prod(batch) * a.shape[-2] * (depth + columns))
        a = np.broadcast_to(a, batch + a.shape[-2:])
        weights = weights.reshape((1,) * (a.ndim - weights.ndim) + weights.shape)
        out = np.empty((*a.shape[:-1], columns), np.int32)
        for group in np.ndindex(weights.shape[:-2]):
            users = tuple(
                index if size > 1 else slice(None)
                for index, size in zip(group, weights.shape, strict=False)
            )
            rows = a[users].reshape(-1, depth)
            sums = self._new_slots((len(rows), columns))
            bias = np.zeros(columns, np.float32)
            self._add(ProductNode(rows, self._shared(weights[group]), bias, sums))
            out[users] = sums.reshape(out[users].shape)
        return out

    def _fold(self, function: str, operands: Slots) -> Slots:
        out = self._new_slots(operands.shape[2:])
        self._add(FoldNode(function, operands, out))
        return out

    def _shared(self, weights: ArrayLike) -> Float32s:
        return np.asarray(weights, np.float32)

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

    def _spend(self, elements: int) -> None:
        self._elements += elements
        if self._elements > MAX_ELEMENTS:
            raise ProgramTooLargeError(f"its operations touch more than {MAX_ELEMENTS:,} elements")
