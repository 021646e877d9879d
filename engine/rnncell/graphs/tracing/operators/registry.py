"""The table of operators, and how a node's inputs and attributes reach their functions.

A function's signature is the whole of what its operator understands. Its positional parameters
are the node's inputs, in order, and attributes are passed by name. So one parameter serves for
what is an attribute in one opset and an input in the next, and a node with anything that the
signature lacks is refused. A test holds each function to reading all of its parameters.

The annotation says what an input may be. A `GraphTensor` may be computed at run time. An `int`, a
`float`, `Ints` or an `Array` must be known while tracing. A parameter named `call` gets a `Call`.
"""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import UnionType
from typing import Any, get_args

from rnncell.graphs.tracing.limits import ITEMS_PER_STEP, NotTraceable
from rnncell.graphs.tracing.nodes import GraphBody, Node
from rnncell.graphs.tracing.values.context import current
from rnncell.graphs.tracing.values.tensors import Array, GraphTensor

Ints = Sequence[int]
Tensors = list[GraphTensor]  # ONNX's sequence
Value = GraphTensor | Tensors


def _integers(array: Array) -> list[int]:
    current().allowance.step(array.size // ITEMS_PER_STEP)
    return [int(each) for each in array.ravel().tolist()]


_FROM_ARRAY: dict[object, Callable[[Array], object]] = {
    int: lambda array: int(array.item()),
    float: lambda array: float(array.item()),
    Ints: _integers,
    Array: lambda array: array,
}


@dataclass(frozen=True)
class Call:
    """What an operator may need beyond its inputs and attributes."""

    node: Node
    opset: int
    run: Callable[
        [GraphBody, Sequence[Value]], list[Value]
    ]  # a graph within the node, in its scope


class Operator:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self._parameters = inspect.signature(function).parameters
        self._inputs = [
            each for each in self._parameters.values() if each.kind != each.KEYWORD_ONLY
        ]

    def __call__(self, call: Call, inputs: Sequence[Value | None]) -> tuple[Value, ...]:
        for name in call.node.attributes:
            if name not in self._parameters:
                raise NotTraceable(f"its attribute {name!r:.200} is not supported")
        named = dict(call.node.attributes)
        if "call" in self._parameters:
            named["call"] = call

        arguments = []
        for position, value in enumerate(inputs):
            parameter = self._parameter_at(position)
            if value is not None:
                arguments.append(_converted(value, parameter))
            elif parameter.default is not parameter.empty:
                arguments.append(parameter.default)
            elif type(None) in get_args(parameter.annotation):
                arguments.append(None)
            else:
                raise NotTraceable(f"its input {parameter.name!r} is missing")
        results = self.function(*arguments, **named)
        return results if isinstance(results, tuple) else (results,)

    def _parameter_at(self, position: int) -> inspect.Parameter:
        if position < len(self._inputs):
            return self._inputs[position]
        if self._inputs and self._inputs[-1].kind == inspect.Parameter.VAR_POSITIONAL:
            return self._inputs[-1]
        raise NotTraceable(f"its input number {position + 1} is not supported")


OPERATORS: dict[str, Operator] = {}


def operator[Function: Callable[..., Value | tuple[Value, ...]]](
    *names: str,
) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        OPERATORS.update(dict.fromkeys(names, Operator(function)))
        return function

    return register


def one_of(name: str, value: object, *choices: object) -> None:
    """Refuse an attribute's value unless it is among those that the caller goes on to handle."""
    if value not in choices:
        raise NotTraceable(f"{name}={value!r:.200} is not supported")


def _converted(value: Value, parameter: inspect.Parameter) -> object:
    annotation = parameter.annotation
    kinds = get_args(annotation) if isinstance(annotation, UnionType) else (annotation,)
    if (GraphTensor if isinstance(value, GraphTensor) else Tensors) in kinds:
        return value
    if not isinstance(value, GraphTensor) or Tensors in kinds:
        raise NotTraceable(f"its input {parameter.name!r} is of the wrong kind")
    return _FROM_ARRAY[kinds[0]](value.known(f"its input {parameter.name!r}"))
