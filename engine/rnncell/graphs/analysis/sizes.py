"""The size of every tensor in a call, and the call's work, from the shapes of its inputs.

ONNX infers each node's shapes. Exporters also compute shapes within the graph, so small tensors
that do not depend on the inputs' values are worked out on the way.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper, shape_inference
from onnx.reference import ReferenceEvaluator

from rnncell.graphs.analysis import operators
from rnncell.graphs.analysis.structure import in_order, label, operator
from rnncell.graphs.arguments import Feeds, Shape, Shapes
from rnncell.model.signature import Array

_SMALL = 256  # the most elements of a tensor whose values are followed
_WORK_OF_NODE = 10_000  # what starting a node costs, in multiply-adds
_ENDLESS = 2**63 - 1  # the trips of a loop that has no count


class Sized(NamedTuple):
    """A tensor whose shape is known."""

    element_type: int
    shape: Shape
    values: Array | None = None

    @property
    def nbytes(self) -> int:
        """ONNX Runtime computes narrow types in four bytes."""
        itemsize = helper.tensor_dtype_to_np_dtype(self.element_type).itemsize
        return math.prod(self.shape) * max(itemsize, 4)

    @property
    def key(self) -> tuple[object, ...]:
        return self.element_type, self.shape, None if self.values is None else self.values.tobytes()


class Largest(NamedTuple):
    amount: int = 0
    node: str = ""


@dataclass
class CallSizes:
    """Where a call is not complete, the sums count only the nodes whose sizes could be told."""

    tensors: dict[str, Sized] = field(default_factory=dict)
    is_complete: bool = True
    has_failed: bool = False  # a node's inputs do not fit it
    work: int = 0
    nbytes: int = 0  # of all tensors, as if none were freed
    most_work: Largest = field(default_factory=Largest)
    most_bytes: Largest = field(default_factory=Largest)

    def add(self, node: str, work: int, nbytes: int) -> None:
        self.work += work
        self.nbytes += nbytes
        self.most_work = max(self.most_work, Largest(work, node))
        self.most_bytes = max(self.most_bytes, Largest(nbytes, node))

    def nested(self) -> "CallSizes":
        """Fresh sums for a branch or a loop's body. Names are unique, so the tensors are shared."""
        return CallSizes(self.tensors)


class GraphSizer:
    def __init__(self, model: onnx.ModelProto) -> None:
        self._body = _NodeList(model.graph, model)
        self._types = {value.name: value.type.tensor_type.elem_type for value in model.graph.input}

    def sizes(self, shapes: Shapes, values: Feeds) -> CallSizes:
        """For inputs of these shapes, and others with these values."""
        call = CallSizes({name: Sized(self._types[name], each) for name, each in shapes.items()})
        for name, array in values.items():
            small = array if array.size <= _SMALL else None
            call.tensors[name] = Sized(self._types[name], array.shape, small)
        self._body.walk(call)
        return call


class _NodeList:
    """The nodes of a graph, a branch or a loop."""

    def __init__(self, graph: onnx.GraphProto, model: onnx.ModelProto) -> None:
        self.inputs = [value.name for value in graph.input]
        self.outputs = [value.name for value in graph.output]
        self._weights = {tensor.name: _stored(tensor) for tensor in graph.initializer}
        self._nodes = []
        for node in in_order(graph.node):
            if operator(node) == "Constant" and node.attribute and node.attribute[0].HasField("t"):
                self._weights[node.output[0]] = _stored(node.attribute[0].t)
            else:
                self._nodes.append(_NODE_TYPES.get(operator(node), _PlainNode)(node, model))

    def walk(self, call: CallSizes, inputs: Sequence[Sized] = ()) -> list[Sized] | None:
        """The outputs, if all their sizes can be told."""
        call.tensors.update(self._weights)
        call.tensors.update(zip(self.inputs, inputs, strict=False))
        for node in self._nodes:
            results = None
            if all(name in call.tensors for name in node.inputs if name):
                results = node.results(call)
            if results is None:
                call.is_complete = False
            else:
                call.tensors.update(zip(node.outputs, results, strict=False))
        if not all(name in call.tensors for name in self.outputs):
            return None
        return [call.tensors[name] for name in self.outputs]


class _Node:
    def __init__(self, proto: onnx.NodeProto, model: onnx.ModelProto) -> None:
        self.proto = proto
        self.model = model
        self.label = label(proto)
        self.inputs = list(proto.input)
        self.outputs = list(proto.output)

    def results(self, call: CallSizes) -> list[Sized] | None:
        """Adds its cost to the call. The sizes of all its inputs are known."""
        raise NotImplementedError

    def body(self, attribute: str) -> _NodeList:
        return _NodeList(helper.get_node_attr_value(self.proto, attribute), self.model)


class _Outcome(NamedTuple):
    results: list[Sized] | None
    work: int = 0
    nbytes: int = 0
    has_failed: bool = False


class _PlainNode(_Node):
    def __init__(self, proto: onnx.NodeProto, model: onnx.ModelProto) -> None:
        super().__init__(proto, model)
        self.outputs = [name for name in proto.output if name]
        self._op = operator(proto)
        self._is_understood = operators.is_understood(proto)
        self._standard = operators.standard_form(proto)
        standard_sets = [each for each in model.opset_import if each.domain in ("", "ai.onnx")]
        self._opset = max(each.version for each in standard_sets)
        # Many nodes see the same inputs in every call.
        self._latest: tuple[object, _Outcome] = (None, _Outcome(None))

    def results(self, call: CallSizes) -> list[Sized] | None:
        if not self._is_understood:
            return None
        inputs = {name: call.tensors[name] for name in self.inputs if name}
        key = [tensor.key for tensor in inputs.values()]
        latest_key, outcome = self._latest
        if key != latest_key:
            try:
                outcome = self._outcome(inputs)
            except Exception:  # onnx raises anything; ONNX Runtime will say what is wrong
                outcome = _Outcome(None, has_failed=True)
            self._latest = key, outcome
        call.add(self.label, outcome.work, outcome.nbytes)
        call.has_failed |= outcome.has_failed
        return outcome.results

    def _outcome(self, inputs: Mapping[str, Sized]) -> _Outcome:
        results = self._inferred(inputs)
        if results is None:
            return _Outcome(None)
        if all(math.prod(result.shape) <= _SMALL for result in results):
            arrays = self._evaluated(inputs)
            if arrays is not None:
                pairs = zip(results, arrays, strict=True)
                results = [result._replace(values=array) for result, array in pairs]

        input_shapes = [inputs[name].shape for name in self.inputs if name]
        output_shapes = [result.shape for result in results]
        work, scratch = operators.work_and_scratch(self.proto, input_shapes, output_shapes)
        work += _WORK_OF_NODE + sum(map(math.prod, output_shapes))
        if self._op not in ("Shape", "Size", "Gather"):  # these do not read all of their input
            work += sum(map(math.prod, input_shapes))
        return _Outcome(results, work, 4 * scratch + sum(result.nbytes for result in results))

    def _inferred(self, inputs: Mapping[str, Sized]) -> list[Sized] | None:
        types = {
            name: helper.make_tensor_type_proto(tensor.element_type, tensor.shape)
            for name, tensor in inputs.items()
        }
        values = {
            name: numpy_helper.from_array(array)
            for name in operators.sizing_inputs(self._standard)
            if name and (array := inputs[name].values) is not None
        }
        inferred = shape_inference.infer_node_outputs(
            onnx.defs.get_schema(self._standard.op_type, self._opset),
            self._standard,
            types,
            values,
            opset_imports=list(self.model.opset_import),
        )
        results = []
        for name in self.outputs:
            tensor = inferred[name].tensor_type if name in inferred else onnx.TypeProto.Tensor()
            dimensions = tensor.shape.dim
            if not tensor.HasField("shape") or not all(d.HasField("dim_value") for d in dimensions):
                return None
            shape = tuple(each.dim_value for each in dimensions)
            if min(shape, default=0) < 0:
                raise ValueError("an input is too short")
            results.append(Sized(tensor.elem_type, shape))
        return results

    def _evaluated(self, inputs: Mapping[str, Sized]) -> list[Array] | None:
        if self._op in ("Shape", "Size"):
            (tensor,) = inputs.values()
            feeds = {self.inputs[0]: np.broadcast_to(False, tensor.shape)}
        elif self._op in operators.SHAPE_ARITHMETIC or self._op == "Constant":
            feeds = {name: each.values for name, each in inputs.items() if each.values is not None}
            if len(feeds) < len(inputs):
                return None
        else:
            return None
        with np.errstate(all="ignore"):
            return [np.asarray(array) for array in self._evaluator.run(self.outputs, feeds)]

    @cached_property
    def _evaluator(self) -> ReferenceEvaluator:
        graph = helper.make_graph([self.proto], "", [], [])
        return ReferenceEvaluator(graph, {"": self._opset})


class _IfNode(_Node):
    """Where the condition depends on values, the larger branch counts."""

    def __init__(self, proto: onnx.NodeProto, model: onnx.ModelProto) -> None:
        super().__init__(proto, model)
        self._branches = {True: self.body("then_branch"), False: self.body("else_branch")}

    def results(self, call: CallSizes) -> list[Sized] | None:
        condition = call.tensors[self.inputs[0]].values
        choices = (True, False) if condition is None else (bool(condition.all()),)
        walks = []
        for choice in choices:
            branch = call.nested()
            walks.append((branch, self._branches[choice].walk(branch)))
        # A branch that these shapes do not fit ends in an error, and nothing runs after it.
        possible = [(branch, results) for branch, results in walks if not branch.has_failed]
        work = max(branch.work for branch, _ in walks)
        call.add(self.label, work, max(branch.nbytes for branch, _ in walks))
        call.has_failed |= not possible
        if not possible or not all(branch.is_complete for branch, _ in possible):
            return None
        first = possible[0][1]
        last = possible[-1][1]
        if first is None or last is None or _shapes(first) != _shapes(last):
            return None
        return first if len(possible) == 1 else _without_values(first)


class _RepeatingNode(_Node):
    def __init__(self, proto: onnx.NodeProto, model: onnx.ModelProto) -> None:
        super().__init__(proto, model)
        self._body = self.body("body")

    def repeated(
        self, call: CallSizes, once: CallSizes, trips: int, carried: list[Sized], given: list[Sized]
    ) -> list[Sized] | None:
        """The results of `trips` runs of a body that takes `carried` and gives `given`."""
        after = given[: len(carried)]
        stacked = [Sized(each.element_type, (trips, *each.shape)) for each in given[len(carried) :]]
        # ONNX Runtime keeps each trip's results, and then joins them.
        nbytes = once.nbytes + 2 * sum(each.nbytes for each in stacked)
        call.add(self.label, trips * (once.work + _WORK_OF_NODE), nbytes)
        if not once.is_complete or _shapes(after) != _shapes(carried):
            return None
        return _without_values(after) + stacked


class _LoopNode(_RepeatingNode):
    def results(self, call: CallSizes) -> list[Sized] | None:
        count_name, condition_name, *carried_names = self.inputs
        count = call.tensors[count_name].values if count_name else np.array(_ENDLESS)
        starts = call.tensors[condition_name].values if condition_name else np.array(True)
        carried = _without_values([call.tensors[name] for name in carried_names])
        trip = Sized(onnx.TensorProto.INT64, ())
        condition = Sized(onnx.TensorProto.BOOL, (), np.array(True))
        once = call.nested()
        given = self._body.walk(once, [trip, condition, *carried])
        call.has_failed |= once.has_failed
        if not given or count is None or starts is None:
            return None
        goes_on = given[0].values
        if goes_on is None or not goes_on.all():
            return None
        trips = max(int(count.max(initial=0)), 0) if starts.all() else 0
        return self.repeated(call, once, trips, carried, given[1:])


class _ScanNode(_RepeatingNode):
    def results(self, call: CallSizes) -> list[Sized] | None:
        attributes = {each.name: helper.get_attribute_value(each) for each in self.proto.attribute}
        if any(attributes.get("scan_input_axes", ())) or any(
            attributes.get("scan_output_axes", ())
        ):
            return None
        inputs = _without_values([call.tensors[name] for name in self.inputs if name])
        carried = inputs[: -attributes["num_scan_inputs"]]
        sequences = inputs[len(carried) :]
        slices = [Sized(each.element_type, each.shape[1:]) for each in sequences]
        once = call.nested()
        given = self._body.walk(once, carried + slices)
        call.has_failed |= once.has_failed
        if given is None:
            return None
        return self.repeated(call, once, math.prod(sequences[0].shape[:1]), carried, given)


_NODE_TYPES: dict[str, type[_Node]] = {"If": _IfNode, "Loop": _LoopNode, "Scan": _ScanNode}


def _stored(tensor: onnx.TensorProto) -> Sized:
    shape = tuple(tensor.dims)
    values = numpy_helper.to_array(tensor) if math.prod(shape) <= _SMALL else None
    return Sized(tensor.data_type, shape, values)


def _shapes(tensors: Sequence[Sized]) -> list[Shape]:
    return [tensor.shape for tensor in tensors]


def _without_values(tensors: Sequence[Sized]) -> list[Sized]:
    return [tensor._replace(values=None) for tensor in tensors]
