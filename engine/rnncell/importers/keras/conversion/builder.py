"""Writes ONNX nodes one at a time. ONNX's own inference checks each, and gives its shapes."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from rnncell.errors import ModelFileError
from rnncell.importers.limits import SizeBudget
from rnncell.importers.source import Array, Arrays, Fields

OPSETS = [helper.make_opsetid("", 18)]
FLOAT, INT, BOOL = TensorProto.FLOAT, TensorProto.INT64, TensorProto.BOOL
END = 2**63 - 1  # a slice's bound that lies past any axis
# More than a node takes. This also bounds the time for nested models that call each other twice.
_NODE_BYTES = 8192
_SIZES_AT_MOST = 64  # a longer constant is no list of axes or sizes

Size = int | str | None  # an open size has a name, or none
type Operand = KerasTensor | Array | float | Sequence[int] | None


@dataclass(frozen=True, eq=False)
class KerasTensor:
    """A value in the graph, with the mask that Keras carries along with it."""

    builder: OnnxBuilder
    name: str
    shape: tuple[Size, ...]
    type: int
    mask: KerasTensor | None = None
    is_state: bool = False  # a final state that a recurrent layer returns beside its output

    @property
    def rank(self) -> int:
        return len(self.shape)

    def size(self, axis: int) -> int | None:
        """None where it is open."""
        size = self.shape[axis]
        return size if isinstance(size, int) else None

    def axis(self, axis: int) -> int:
        """Counted from the front."""
        if not -self.rank <= axis < self.rank:
            raise ModelFileError(f"it acts along axis {axis}, and its input is {self.shape}")
        return axis % self.rank

    def axes(self, axes: int | Iterable[int]) -> list[int]:
        return sorted(map(self.axis, [axes] if isinstance(axes, int) else axes))

    def masked(self, mask: KerasTensor | None) -> KerasTensor:
        return replace(self, mask=mask)

    def shaped(self, shape: Iterable[Size]) -> KerasTensor:
        """For a shape that inference cannot work out."""
        return replace(self, shape=tuple(shape))

    def apply(self, op: str, *others: Operand, **attributes: Any) -> KerasTensor:
        return self.builder.node(op, self, *others, **attributes)

    def __add__(self, other: Operand) -> KerasTensor:
        return self.apply("Add", other)

    def __sub__(self, other: Operand) -> KerasTensor:
        return self.apply("Sub", other)

    def __mul__(self, other: Operand) -> KerasTensor:
        return self.apply("Mul", other)

    def __truediv__(self, other: Operand) -> KerasTensor:
        return self.apply("Div", other)

    def __matmul__(self, other: Operand) -> KerasTensor:
        return self.apply("MatMul", other)

    def where(self, if_true: Operand, if_false: Operand) -> KerasTensor:
        return self.apply("Where", if_true, if_false)

    def cast(self, type: int) -> KerasTensor:
        return self if type == self.type else self.apply("Cast", to=type)

    def transpose(self, *order: int) -> KerasTensor:
        return self if order == tuple(range(self.rank)) else self.apply("Transpose", perm=order)

    def move_axis(self, source: int, destination: int) -> KerasTensor:
        order = [axis for axis in range(self.rank) if axis != self.axis(source)]
        order.insert(self.axis(destination), self.axis(source))
        return self.transpose(*order)

    def unsqueeze(self, *axes: int) -> KerasTensor:
        return self.apply("Unsqueeze", axes) if axes else self

    def squeeze(self, *axes: int) -> KerasTensor:
        return self.apply("Squeeze", axes) if axes else self

    def reshape(self, *sizes: int) -> KerasTensor:
        """0 keeps an axis as it is, and -1 takes what is left."""
        return self.apply("Reshape", sizes)

    def flip(self, axis: int) -> KerasTensor:
        return self.apply("Slice", [-1], [-END], [axis], [-1]).shaped(self.shape)

    def reduce(self, op: str, axes: Sequence[int], keepdims: bool = True) -> KerasTensor:
        return self.apply(f"Reduce{op}", axes, keepdims=int(keepdims))

    def any(self, axes: Sequence[int], keepdims: bool = False) -> KerasTensor:
        return self.cast(BOOL).cast(FLOAT).reduce("Max", axes, keepdims).cast(BOOL)

    def all(self, axes: Sequence[int], keepdims: bool = False) -> KerasTensor:
        return self.cast(BOOL).cast(FLOAT).reduce("Min", axes, keepdims).cast(BOOL)

    def sizes(self, start: int = 0, end: int | None = None) -> KerasTensor:
        """Some of its sizes, as the graph finds them when it runs."""
        return self.apply("Shape", start=start, end=end)

    def value_info(self) -> onnx.ValueInfoProto:
        return helper.make_tensor_value_info(self.name, self.type, self.shape)


def concatenate(tensors: Sequence[KerasTensor], axis: int) -> KerasTensor:
    first, *others = tensors
    return first.apply("Concat", *others, axis=axis) if others else first


@dataclass
class OnnxBuilder:
    budget: SizeBudget
    scope: str = ""  # the layer that is being written, which gives its nodes their names
    nodes: list[onnx.NodeProto] = field(default_factory=list)
    # ONNX rounds numbers to float32. These keep them as stated, by the node's or constant's name.
    stated_attributes: dict[str, Fields] = field(default_factory=dict)
    stated_constants: Arrays = field(default_factory=dict)
    _initializers: dict[str, TensorProto] = field(default_factory=dict)
    _constants: dict[tuple[object, ...], KerasTensor] = field(default_factory=dict)
    _names: Counter[str] = field(default_factory=Counter)

    def subgraph(self) -> OnnxBuilder:
        """A builder for a loop's body, whose names differ from this graph's."""
        return OnnxBuilder(self.budget, self.scope, _names=self._names)

    def new_name(self, wanted: str) -> str:
        name = wanted
        while name in self._names:
            name = f"{wanted}_{self._names[wanted]}"
            self._names[wanted] += 1
        self._names[name] = 1
        return name

    def input(self, name: str, shape: Iterable[Size], type: int = FLOAT) -> KerasTensor:
        return KerasTensor(self, self.new_name(name), tuple(shape), type)

    def output(self, name: str, tensor: KerasTensor) -> KerasTensor:
        name = self.new_name(name)
        self.nodes.append(helper.make_node("Identity", [tensor.name], [name], name))
        return replace(tensor, name=name)

    def constant(self, value: Operand, type: int | None = None) -> KerasTensor:
        """Unless a type is given, integers become int64 and other numbers float32."""
        if isinstance(value, KerasTensor):
            return value
        stated = np.asarray(value)
        type = type or {"b": BOOL, "i": INT, "u": INT}.get(stated.dtype.kind, FLOAT)
        # Equal constants are stored once, so a shared layer's weights are too.
        key = (type, stated.dtype, stated.shape, hashlib.sha256(stated.tobytes()).digest())
        if key not in self._constants:
            array = stated.astype(helper.tensor_dtype_to_np_dtype(type))
            self.budget.spend(array.nbytes, "its weights")
            name = self.new_name(f"{self.scope}/constant")
            self._initializers[name] = numpy_helper.from_array(array, name)
            self._constants[key] = KerasTensor(self, name, array.shape, type)
            if isinstance(value, float):
                self.stated_constants[name] = stated
        return self._constants[key]

    def spend_a_node(self) -> None:
        self.budget.spend(_NODE_BYTES, "its layers written out")

    def node(self, op: str, *operands: Operand, **attributes: Any) -> KerasTensor:
        (result,) = self.node_with_outputs(1, op, *operands, **attributes)
        return result

    def node_with_outputs(
        self, count: int, op: str, *operands: Operand, **attributes: Any
    ) -> list[KerasTensor]:
        """An operand or an attribute that is None is left out."""
        for _ in range(count):
            self.spend_a_node()
        inputs = [None if each is None else self.constant(each) for each in operands]
        while inputs[-1] is None:
            inputs.pop()
        outputs = [self.new_name(f"{self.scope}/{op}") for _ in range(count)]
        input_names = [each.name if each else "" for each in inputs]
        node = helper.make_node(op, input_names, outputs, outputs[0], **attributes)
        types = self._output_types(node, [each for each in inputs if each])
        self.nodes.append(node)
        self.stated_attributes[node.name] = attributes
        return [self._tensor(name, types[name].tensor_type) for name in outputs]

    def graph(
        self, name: str, inputs: list[KerasTensor], outputs: list[KerasTensor]
    ) -> onnx.GraphProto:
        """It holds only what leads to the outputs."""
        needed = {each.name for each in outputs}
        nodes = []
        for node in reversed(self.nodes):
            if needed.intersection(node.output):
                nodes.append(node)
                needed.update(node.input)
        return helper.make_graph(
            nodes[::-1],
            name,
            [each.value_info() for each in inputs],
            [each.value_info() for each in outputs],
            [tensor for name, tensor in self._initializers.items() if name in needed],
        )

    def _output_types(
        self, node: onnx.NodeProto, inputs: list[KerasTensor]
    ) -> dict[str, onnx.TypeProto]:
        types = {each.name: each.value_info().type for each in inputs}
        sizes = {
            each.name: self._initializers[each.name]
            for each in inputs
            if each.name in self._initializers
            and each.type == INT
            and np.prod(self._initializers[each.name].dims) <= _SIZES_AT_MOST
        }
        schema = onnx.defs.get_schema(node.op_type, OPSETS[0].version)
        try:
            return onnx.shape_inference.infer_node_outputs(
                schema, node, types | {"": onnx.TypeProto()}, sizes, opset_imports=OPSETS
            )
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
            shapes = " and ".join(str(each.shape) for each in inputs)
            raise ModelFileError(f"its {node.op_type} cannot take {shapes}: {error}") from None

    def _tensor(self, name: str, type: onnx.TypeProto.Tensor) -> KerasTensor:
        shape = tuple(
            size.dim_value if size.HasField("dim_value") else size.dim_param or None
            for size in type.shape.dim
        )
        return KerasTensor(self, name, shape, type.elem_type)
