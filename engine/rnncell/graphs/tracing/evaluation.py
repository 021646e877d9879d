"""One node on known values, for code that walks a graph in its own way."""

from collections.abc import Callable, Mapping, Sequence
from typing import NoReturn

import ml_dtypes
import numpy as np

from rnncell.graphs.tracing.limits import Allowance, NotTraceable
from rnncell.graphs.tracing.nodes import GraphBody, Node
from rnncell.graphs.tracing.operators import OPERATORS
from rnncell.graphs.tracing.operators.registry import Call, Value
from rnncell.graphs.tracing.values.context import new_tracing
from rnncell.graphs.tracing.values.tensors import Array, GraphTensor, constant

# These always make a program, or run graphs of their own.
_NOT_EVALUATED = {"LSTM", "GRU", "RNN", "DFT", "STFT", "If", "Loop", "Scan"}


class _CallersAllowance(Allowance):
    def __init__(self, pay: Callable[[int], None]) -> None:
        super().__init__()
        self._pay_caller = pay

    def pay(self, count: int, *, is_constant: bool) -> None:
        self._pay_caller(count)


def evaluate(
    node: Node, values: Mapping[str, Array], opset: int, pay: Callable[[int], None]
) -> dict[str, Array]:
    """The node's results, by name, with 16-bit floats as float32.

    `pay` gets the number of elements of each array before that is made, and may raise.
    A node that is not understood raises `NotTraceable`, and inputs that do not fit numpy's errors.
    """
    if node.op not in OPERATORS or node.op in _NOT_EVALUATED:
        raise NotTraceable("this operator is not evaluated")
    inputs = [_widened(values[name]) if name else None for name in node.inputs]
    with new_tracing(_CallersAllowance(pay)):
        results = OPERATORS[node.op](Call(node, opset, _no_subgraph), inputs)
    tensors = [result for result in results if isinstance(result, GraphTensor)]
    if any(node.outputs[len(tensors) :]):
        raise NotTraceable("not all of its outputs are evaluated")
    pairs = zip(node.outputs, tensors, strict=False)
    return {name: tensor.known() for name, tensor in pairs if name}


def _widened(array: Array) -> GraphTensor:
    is_narrow = array.dtype in (np.float16, ml_dtypes.bfloat16)
    return constant(array, np.float32 if is_narrow else array.dtype)


def _no_subgraph(_: GraphBody, __: Sequence[Value]) -> NoReturn:
    raise NotTraceable("graphs within a node are not evaluated")
