"""Traces one node by itself, to see which steps each element of its results depends on."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import onnx

from rnncell.cpu.slots.building.nodes import (
    Computation,
    SlotFold,
    SlotLookup,
    SlotMap,
    SlotNode,
    SlotPairProduct,
    SlotProduct,
)
from rnncell.cpu.slots.building.recording import ProgramTooLargeError
from rnncell.graphs.analysis.structure import all_tensors
from rnncell.graphs.streaming.rewriting.timeline import Live, Operand, Timed, Untimed
from rnncell.graphs.tracing.limits import Allowance, NotTraceable
from rnncell.graphs.tracing.nodes import Node, standard_opset
from rnncell.graphs.tracing.operators.registry import Value
from rnncell.graphs.tracing.values.context import new_tracing
from rnncell.graphs.tracing.values.tensors import GraphTensor, stored
from rnncell.graphs.tracing.walk import Walk
from rnncell.model.signature import Array

_MOST_ELEMENTS = 2**26  # that all probes of one attempt may read and write: a second or two


@dataclass(frozen=True)
class Probe:
    """One traced node. The computation's inputs and outputs have its live tensors' names."""

    operands: Mapping[str, Live]
    known: dict[str, Value]  # the results that depend on no live operand
    results: dict[str, Untimed]  # the others, wherever their steps may lie
    computation: Computation
    length: int  # of the sequence

    @property
    def only_moves(self) -> bool:
        """Whether each element of its results is a constant, or an element of an operand."""
        first_computed = sum(slots.size for slots in self.computation.inputs.values())
        return all((slots < first_computed).all() for slots in self.computation.outputs.values())

    def latest(self, name: str) -> Array:
        """The latest step that each element of this result depends on, or NaN."""
        return np.asarray(self._latest[self.computation.outputs[name]])

    def earliest(self, name: str) -> Array:
        return np.asarray(self._earliest[self.computation.outputs[name]])

    @cached_property
    def _latest(self) -> Array:
        return self._spread(np.fmax)

    @cached_property
    def _earliest(self) -> Array:
        return self._spread(np.fmin)

    def _spread(self, combine: np.ufunc) -> Array:
        steps = self.computation.for_each_slot(np.nan, np.float32)
        for name, operand in self.operands.items():
            slots = self.computation.inputs[name]
            if isinstance(operand, Timed):
                steps[slots] = operand.labels()
            elif operand.is_final:
                steps[slots] = self.length - 1
        for node in self.computation.nodes:
            steps[node.out] = _combined(steps, node, combine)
        return steps


def _combined(steps: Array, node: SlotNode, combine: np.ufunc) -> Array:
    """For each slot that the node fills, the steps of those that it reads, combined."""
    combined: Array
    match node:
        case SlotMap():
            combined = combine.reduce(steps[node.operands], 0)
        case SlotFold():
            combined = combine.reduce(steps[node.operands], (0, 1))
        case SlotProduct():
            combined = combine.reduce(steps[node.a], 1, keepdims=True)
        case SlotPairProduct():
            rows = combine.reduce(steps[node.a], 1, keepdims=True)
            combined = combine(rows, combine.reduce(steps[node.b], 0))
        case SlotLookup():
            combined = steps[node.ids][:, None]
    return combined


class Prober:
    """Its methods raise `NotTraceable`."""

    def __init__(self, model: onnx.ModelProto, length: int) -> None:
        self._model = model
        self._length = length
        self._opset = standard_opset(model.opset_import)
        self._stored_bytes = sum(tensor.ByteSize() for tensor in all_tensors(model.graph))
        self._kept = Allowance(self._stored_bytes)  # bounds the constants of all nodes together
        self._elements = 0

    def initializer(self, tensor: onnx.TensorProto) -> GraphTensor:
        with new_tracing(self._kept):
            return stored(tensor)

    def probe(self, node: Node, operands: Mapping[str, Operand]) -> Probe:
        try:
            return self._probe(node, operands)
        except ProgramTooLargeError as error:
            raise NotTraceable(f"{node}: {error}") from None

    def _probe(self, node: Node, operands: Mapping[str, Operand]) -> Probe:
        live = {}
        scope: dict[str, Value] = {}
        with new_tracing(Allowance(self._stored_bytes)) as tracing:
            for name, operand in operands.items():
                if isinstance(operand, Live):
                    live[name] = operand
                    slots = tracing.builder.input(name, operand.shape)
                    scope[name] = GraphTensor(slots, operand.dtype)
                else:
                    scope[name] = operand
            values = Walk(self._model).run_node(node, scope, self._opset)

        known: dict[str, Value] = {}
        results = {}
        data = {}
        for name, value in zip(node.outputs, values, strict=False):
            tensors = [value] if isinstance(value, GraphTensor) else value
            if all(tensor.is_constant for tensor in tensors):
                self._kept.pay(sum(tensor.size for tensor in tensors), is_constant=True)
                known[name] = value
            elif not isinstance(value, GraphTensor):
                raise NotTraceable(f"{node}: it makes a sequence of run-time tensors")
            elif name:
                results[name] = Untimed(name, value.shape, value.dtype)
                data[name] = value.data
        computation = tracing.builder.finish(data)
        self._elements += computation.slot_count + sum(
            each.reads.size for each in computation.nodes
        )
        if self._elements > _MOST_ELEMENTS:
            raise NotTraceable(f"{node}: by then its tensors have over {_MOST_ELEMENTS:,} elements")
        return Probe(live, known, results, computation, self._length)
