"""A whole model: its inputs, its outputs, and the checks that its program makes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper

from rnncell.cpu.slots.building.nodes import Computation
from rnncell.cpu.slots.building.recording import ProgramTooLargeError
from rnncell.cpu.slots.building.tensor import SlotTensor
from rnncell.errors import ModelFileError
from rnncell.graphs.analysis.structure import all_tensors
from rnncell.graphs.tracing.limits import Allowance, NotTraceable
from rnncell.graphs.tracing.nodes import read_graph, standard_opset
from rnncell.graphs.tracing.operators import OPERATORS
from rnncell.graphs.tracing.operators.registry import Value
from rnncell.graphs.tracing.values.context import Check, current, new_tracing
from rnncell.graphs.tracing.values.tensors import (
    Array,
    GraphTensor,
    check_slots_hold,
    computed,
    constant,
    dtype_of,
)
from rnncell.graphs.tracing.walk import EXPANDED, Walk

COMPILED_OPERATORS = tuple(sorted(OPERATORS.keys() | EXPANDED))


class TracedTensor(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype[Any]  # the file's; the program takes and gives float32


@dataclass(frozen=True)
class Traced:
    """With any `checks`, the program has one more output, last: 1 for each that a run failed."""

    program: Computation
    inputs: dict[str, TracedTensor]
    outputs: dict[str, TracedTensor]
    checks: tuple[Check, ...]


def trace(
    model: onnx.ModelProto, shapes: Mapping[str, Sequence[int]], constants: Mapping[str, Array]
) -> Traced:
    """The program's inputs are those in `shapes`, in that order. `constants` fixes the others.

    Raises `NotTraceable` if the graph cannot be a slot program.
    """
    stored_bytes = sum(tensor.ByteSize() for tensor in all_tensors(model.graph))
    try:
        with new_tracing(Allowance(stored_bytes)):
            return _trace(model, shapes, constants)
    except ProgramTooLargeError as error:
        raise NotTraceable(f"it is too large for a slot program: {error}") from None
    except ModelFileError as error:
        raise NotTraceable(str(error)) from None


def _trace(
    model: onnx.ModelProto, shapes: Mapping[str, Sequence[int]], constants: Mapping[str, Array]
) -> Traced:
    tracing = current()
    graph = model.graph
    tracing.allowance.step(len(graph.node) // 2)  # reading them
    declared = {value.name: value for value in graph.input}
    values: dict[str, Value] = {}
    inputs = {}
    for name, shape in shapes.items():
        values[name] = _input(declared[name], shape)
        inputs[name] = TracedTensor(tuple(shape), _declared_type(declared[name]))
    for name, array in constants.items():
        values[name] = constant(array, dtype_of(declared[name].type.tensor_type.elem_type))

    results = Walk(model).run(read_graph(graph), values, {}, standard_opset(model.opset_import))

    outputs = {}
    data = {}
    for value, result in zip(graph.output, results, strict=True):
        outputs[value.name], data[value.name] = _output(value, result)
    if tracing.conditions:
        data[_unused_name(data)] = _failures()
    return Traced(tracing.builder.finish(data), inputs, outputs, tuple(tracing.conditions))


def _declared_type(value: onnx.ValueInfoProto) -> np.dtype[Any]:
    return helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)


def _input(value: onnx.ValueInfoProto, shape: Sequence[int]) -> GraphTensor:
    try:
        if not value.type.HasField("tensor_type"):
            raise NotTraceable("it is no tensor")
        dtype = dtype_of(value.type.tensor_type.elem_type)
        current().allowance.allocate(shape, is_constant=False)
        return computed(current().builder.input(value.name, shape), dtype)
    except NotTraceable as refusal:
        raise NotTraceable(f"input {value.name!r:.200}: {refusal}") from None


def _output(value: onnx.ValueInfoProto, result: Value) -> tuple[TracedTensor, Array | SlotTensor]:
    try:
        if not isinstance(result, GraphTensor):
            raise NotTraceable("it is no tensor")
        element_type = value.type.tensor_type.elem_type
        if dtype_of(element_type) != result.dtype:
            raise NotTraceable(f"it is declared as {_declared_type(value)}, but is {result.dtype}")
        check_slots_hold(result.dtype)
        return TracedTensor(result.shape, _declared_type(value)), result.exact()
    except NotTraceable as refusal:
        raise NotTraceable(f"output {value.name!r:.200}: {refusal}") from None


def _failures() -> SlotTensor:
    builder = current().builder
    passed = []
    for conditions in current().conditions.values():
        joined = builder.move(lambda *parts: np.concatenate(parts, None), *conditions)
        passed.append(builder.reduce("minimum", joined, [0]))
    return 1 - builder.move(lambda *parts: np.stack(parts), *passed)


def _unused_name(outputs: Mapping[str, object]) -> str:
    name = "failed checks"
    while name in outputs:
        name += "'"
    return name
