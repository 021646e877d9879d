"""The sizes of one node's results, and its cost.

ONNX infers the shapes. Exporters also compute shapes within the graph, so small tensors that do
not depend on the inputs' values are worked out on the way.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper, shape_inference
from onnx.reference import ReferenceEvaluator

from rnncell.graphs.analysis import operators
from rnncell.graphs.analysis.structure import label, operator
from rnncell.graphs.arguments import Shape
from rnncell.model.signature import Array

SMALL = 256  # the most elements of a tensor whose values are followed
WORK_OF_NODE = 10_000  # what starting a node costs, in multiply-adds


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
    multiply_adds: int = 0  # in products, convolutions and the like
    work: int = 0  # those, and as many as the rest of the call takes the time of
    nbytes: int = 0  # of all tensors, as if none were freed
    most_work: Largest = field(default_factory=Largest)
    most_bytes: Largest = field(default_factory=Largest)

    def add(self, node: str, work: int, nbytes: int, multiply_adds: int = 0) -> None:
        self.multiply_adds += multiply_adds
        self.work += work
        self.nbytes += nbytes
        if work > self.most_work.amount:
            self.most_work = Largest(work, node)
        if nbytes > self.most_bytes.amount:
            self.most_bytes = Largest(nbytes, node)

    def nested(self) -> CallSizes:
        """Fresh sums for a branch or a loop's body. Names are unique, so the tensors are shared."""
        return CallSizes(self.tensors)


class NodeSizer:
    def __init__(self, proto: onnx.NodeProto, model: onnx.ModelProto) -> None:
        self.proto = proto
        self.model = model
        self.label = label(proto)
        self.inputs = list(proto.input)
        self.outputs = list(proto.output)
        self.needs = self.inputs  # the tensors whose sizes must be known before `results`

    def results(self, call: CallSizes) -> list[Sized] | None:
        """Adds its cost to the call. None if the sizes cannot be told."""
        raise NotImplementedError


class _Outcome(NamedTuple):
    results: list[Sized] | None
    work: int = 0
    nbytes: int = 0
    multiply_adds: int = 0
    has_failed: bool = False


class PlainSizer(NodeSizer):
    def __init__(self, proto: onnx.NodeProto, model: onnx.ModelProto) -> None:
        super().__init__(proto, model)
        self.outputs = [name for name in proto.output if name]
        self._op = operator(proto)
        self._is_understood = operators.is_understood(proto)
        self._standard = operators.standard_form(proto)
        self._sizing_inputs = operators.sizing_inputs(self._standard)
        standard_sets = [each for each in model.opset_import if each.domain in ("", "ai.onnx")]
        self._opset = max((each.version for each in standard_sets), default=0)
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
        call.add(self.label, outcome.work, outcome.nbytes, outcome.multiply_adds)
        call.has_failed |= outcome.has_failed
        return outcome.results

    def _outcome(self, inputs: Mapping[str, Sized]) -> _Outcome:
        results = self._inferred(inputs)
        if results is None:
            return _Outcome(None)
        if all(math.prod(result.shape) <= SMALL for result in results):
            arrays = self._evaluated(inputs)
            if arrays is not None:
                pairs = zip(results, arrays, strict=True)
                results = [result._replace(values=array) for result, array in pairs]

        input_shapes = [inputs[name].shape for name in self.inputs if name]
        output_shapes = [result.shape for result in results]
        multiply_adds, scratch = operators.work_and_scratch(self.proto, input_shapes, output_shapes)
        work = multiply_adds + WORK_OF_NODE + sum(map(math.prod, output_shapes))
        if self._op not in ("Shape", "Size", "Gather"):  # these do not read all of their input
            work += sum(map(math.prod, input_shapes))
        nbytes = 4 * scratch + sum(result.nbytes for result in results)
        return _Outcome(results, work, nbytes, multiply_adds)

    def _inferred(self, inputs: Mapping[str, Sized]) -> list[Sized] | None:
        types = {name: _type_proto(each.element_type, each.shape) for name, each in inputs.items()}
        values = {
            name: numpy_helper.from_array(array)
            for name in self._sizing_inputs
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
            result = _sized(inferred[name].SerializeToString()) if name in inferred else None
            if result is None:
                return None
            results.append(result)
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


# A call's tensors have few shapes among them, and protobuf is slow to build and to read.
_type_proto = lru_cache(1024)(helper.make_tensor_type_proto)


@lru_cache(1024)
def _sized(type_proto: bytes) -> Sized | None:
    tensor = onnx.TypeProto.FromString(type_proto).tensor_type
    dimensions = tensor.shape.dim
    if not tensor.HasField("shape") or not all(each.HasField("dim_value") for each in dimensions):
        return None
    shape = tuple(each.dim_value for each in dimensions)
    if min(shape, default=0) < 0:
        raise ValueError("an input is too short")
    return Sized(tensor.elem_type, shape)
