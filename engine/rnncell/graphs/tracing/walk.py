"""Runs a model's nodes on traced tensors, in their scopes."""

from collections import ChainMap
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import onnx
from onnx import defs, helper

from rnncell.cpu.slots.building.recording import ProgramTooLargeError
from rnncell.graphs.tracing import limits
from rnncell.graphs.tracing.limits import NotTraceable
from rnncell.graphs.tracing.nodes import GraphBody, Node, read_function, standard_opset
from rnncell.graphs.tracing.operators import OPERATORS
from rnncell.graphs.tracing.operators.registry import Call, Value
from rnncell.graphs.tracing.values.context import current
from rnncell.graphs.tracing.values.tensors import GraphTensor, stored

# These are traced through the definitions that ONNX gives of them, in simpler operators.
EXPANDED = frozenset({"Attention", "CenterCropPad", "MeanVarianceNormalization", "RotaryEmbedding"})

Scope = Mapping[str, Value | None]  # None for an input that a function was called without


class _NodeRefusal(NotTraceable):
    """Its message already names the node."""


class Walk:
    def __init__(self, model: onnx.ModelProto) -> None:
        self._functions = {
            (each.domain, each.name, each.overload): each for each in model.functions
        }
        self._stored: dict[int, tuple[GraphBody, dict[str, GraphTensor]]] = {}
        self._depth = 0

    def run(self, body: GraphBody, inputs: Scope, outer: Scope, opset: int) -> list[Value]:
        self._depth += 1
        if self._depth > limits.MOST_NESTING:
            raise NotTraceable(f"graphs are nested over {limits.MOST_NESTING} deep")
        own: dict[str, Value | None] = dict(inputs)
        scope = ChainMap[str, Any](own, self._initializers(body), outer)  # type: ignore[arg-type]
        for node in body.nodes:
            results = self.run_node(node, scope, opset)
            for name in node.outputs[len(results) :]:
                if name in body.read_names:
                    raise _NodeRefusal(f"{node}: its output {name!r:.200} is not supported")
            own.update(zip(node.outputs, results, strict=False))
        self._depth -= 1
        return [_made(scope, name) for name in body.outputs]

    def run_node(self, node: Node, scope: Scope, opset: int) -> Sequence[Value]:
        try:
            current().begin(node)
            inputs = [_look_up(scope, name) if name else None for name in node.inputs]
            return self._results(node, inputs, scope, opset)
        except _NodeRefusal:
            raise
        except NotTraceable as refusal:
            raise _NodeRefusal(f"{node}: {refusal}") from None
        except ProgramTooLargeError as error:
            raise _NodeRefusal(
                f"{node}: the graph is too large for a slot program: {error}"
            ) from None
        except (ValueError, TypeError, IndexError, ArithmeticError) as error:
            # This is how numpy refuses shapes and axes that do not fit.
            raise _NodeRefusal(f"{node}: its inputs and attributes do not fit: {error}") from error

    def _results(
        self, node: Node, inputs: list[Value | None], scope: Scope, opset: int
    ) -> Sequence[Value]:
        proto = node.proto
        function = self._functions.get((proto.domain, proto.op_type, proto.overload))
        if function is not None and node.op not in OPERATORS:
            return self._call(function, node, inputs, opset)
        if node.op not in OPERATORS and node.op not in EXPANDED:
            raise NotTraceable("this operator is not compiled")
        _check_against_schema(node, opset)
        if node.op in EXPANDED:
            return self._call(_definition(node, inputs, opset), node, inputs, opset)

        def run(body: GraphBody, values: Sequence[Value]) -> list[Value]:
            current().allowance.step(1 + (len(values) + len(body.outputs)) // limits.ITEMS_PER_STEP)
            return self.run(body, dict(zip(body.inputs, values, strict=True)), scope, opset)

        return OPERATORS[node.op](Call(node, opset, run), inputs)

    def _call(
        self, function: onnx.FunctionProto, node: Node, inputs: list[Value | None], opset: int
    ) -> list[Value]:
        if len(inputs) > len(function.input):
            raise NotTraceable(f"it has {len(inputs)} inputs, more than its function takes")
        current().allowance.step(len(function.node))
        body = read_function(function, node)
        arguments: dict[str, Value | None] = dict.fromkeys(body.inputs)
        arguments.update(zip(body.inputs, inputs, strict=False))
        results = self.run(body, arguments, {}, standard_opset(function.opset_import) or opset)
        # An output that has no name is never read, so an empty sequence keeps its place.
        return [results.pop(0) if name else [] for name in node.outputs[: len(function.output)]]

    def _initializers(self, body: GraphBody) -> dict[str, GraphTensor]:
        """Read once, however often a loop runs the body. Holding the body keeps its id its own."""
        if id(body) not in self._stored:
            tensors = body.initializers.items()
            read = {name: stored(tensor) for name, tensor in tensors if name in body.read_names}
            self._stored[id(body)] = (body, read)
        return self._stored[id(body)][1]


def _look_up(scope: Scope, name: str) -> Value | None:
    try:
        return scope[name]
    except KeyError:
        raise NotTraceable(f"no node, input or dense initializer gives {name!r:.200}") from None


def _made(scope: Scope, name: str) -> Value:
    value = _look_up(scope, name)
    if value is None:
        raise NotTraceable(f"the output {name!r:.200} is an input that was left out")
    return value


def _check_against_schema(node: Node, opset: int) -> None:
    """An operator's function serves every opset, so it takes more than any one of them has."""
    attribute_types, most_inputs = _allowed(node.op, opset)
    for attribute in node.proto.attribute:
        if attribute.name not in attribute_types:
            raise NotTraceable(f"opset {opset} has no attribute {attribute.name!r:.200} for it")
        if attribute.type != attribute_types[attribute.name]:
            raise NotTraceable(f"its attribute {attribute.name!r} is of the wrong type")
    if len(node.inputs) > most_inputs:
        raise NotTraceable(f"it has {len(node.inputs)} inputs; opset {opset} allows {most_inputs}")


@cache
def _allowed(op: str, opset: int) -> tuple[dict[str, int], int]:
    if not limits.OLDEST_OPSET <= opset <= limits.NEWEST_OPSET:
        raise NotTraceable(
            f"it is of opset {opset}; {limits.OLDEST_OPSET} to {limits.NEWEST_OPSET} are compiled"
        )
    if not defs.has(op, opset):
        raise NotTraceable(f"opset {opset} has no such operator")
    schema: Any = defs.get_schema(op, opset)  # onnx's stubs lack the types' numbers
    return {name: each.type.value for name, each in schema.attributes.items()}, schema.max_input


def _definition(node: Node, inputs: Sequence[Value | None], opset: int) -> onnx.FunctionProto:
    if node.op == "Attention" and any(node.outputs[3:]):
        raise NotTraceable("runtimes disagree on its output of scores")
    schema: Any = defs.get_schema(node.op, opset)  # onnx's stubs lack its functions
    if schema.has_context_dependent_function:
        versions = schema.context_dependent_function_opset_versions
        version = max(each for each in versions if each <= opset)
        types = [_type_of(value).SerializeToString() for value in inputs]
        text = schema.get_context_dependent_function_with_opset_version(
            version, node.proto.SerializeToString(), types
        )
    else:
        text = schema.get_function_with_opset_version(opset)
    function: onnx.FunctionProto = onnx.FunctionProto.FromString(text)
    if not function.node:
        raise NotTraceable("ONNX does not define it for these inputs and attributes")
    defaults = [each.default_value for each in schema.attributes.values()]
    function.attribute_proto.extend(default for default in defaults if default.name)
    return function


def _type_of(value: Value | None) -> onnx.TypeProto:
    if not isinstance(value, GraphTensor):
        return onnx.TypeProto()
    element_type = helper.np_dtype_to_tensor_dtype(np.dtype(value.dtype))
    return helper.make_tensor_type_proto(element_type, value.shape)
