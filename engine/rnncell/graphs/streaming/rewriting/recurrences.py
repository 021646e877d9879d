"""Recurrent nodes and scans. One that runs along time takes one step, from states that we add."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from rnncell.graphs.analysis.structure import RECURRENT_OPERATORS
from rnncell.graphs.arguments import Shape
from rnncell.graphs.streaming.frame_graph import NotStreamable
from rnncell.graphs.streaming.rewriting.framewise import Operands
from rnncell.graphs.streaming.rewriting.probing import Prober
from rnncell.graphs.streaming.rewriting.timeline import Operand, Timed, Untimed, resized
from rnncell.graphs.streaming.rewriting.writer import FrameWriter
from rnncell.graphs.tracing.nodes import Node
from rnncell.graphs.tracing.values.tensors import GraphTensor

# Places among a recurrent node's inputs, and axes of its X.
_RECURRENT_WEIGHTS, _LENGTHS, _FIRST_STATE = 2, 4, 5
_STEP_AXIS, _BATCH_AXIS = 0, 1


def runs_along_time(node: Node, operands: Operands) -> bool:
    if node.op == "Scan":
        return any(_is_timed_along(operands[name], axis) for name, axis in _scanned(node))
    return node.op in RECURRENT_OPERATORS and _is_timed_along(operands[node.inputs[0]], _STEP_AXIS)


def runs_within_frames(node: Node, operands: Operands) -> bool:
    """Whether time is its batch, as for a layer that runs along a spectrum's frequencies."""
    return node.op in RECURRENT_OPERATORS and _is_timed_along(operands[node.inputs[0]], _BATCH_AXIS)


def _is_timed_along(operand: Operand, axis: int) -> bool:
    return isinstance(operand, Timed) and operand.axis == axis % len(operand.shape)


def _scanned(scan: Node) -> list[tuple[str, int]]:
    count = scan.attributes["num_scan_inputs"]
    axes = scan.attributes.get("scan_input_axes", [0] * count)
    return list(zip(scan.inputs[-count:], axes, strict=True))


class Recurrences:
    """`carried` names the tensors that come from the file's own states."""

    def __init__(
        self, prober: Prober, writer: FrameWriter, length: int, carried: Collection[str]
    ) -> None:
        self._prober = prober
        self._writer = writer
        self._length = length
        self._carried = carried

    def along_time(self, node: Node, operands: Operands) -> dict[str, Operand]:
        frames = {name: self._writer.aligned(each) for name, each in operands.items()}
        if node.op == "Scan":
            return self._scan(node, frames)
        return self._recurrent(node, frames)

    def _recurrent(self, node: Node, operands: dict[str, Operand]) -> dict[str, Operand]:
        if node.attributes.get("direction", "forward") != "forward":
            raise NotStreamable(f"looks ahead: its direction is {node.attributes['direction']!r}")
        x = self._one_step(node, operands, node.inputs[:1])[0]
        suffixes = "hc" if node.op == "LSTM" else "h"
        inputs = _padded(node.inputs, _FIRST_STATE + len(suffixes))
        lengths = operands.get(inputs[_LENGTHS])
        if lengths is not None and not _holds_only(lengths, self._length):
            raise NotStreamable("takes lengths or a mask, but each step of a stream is a real one")
        inputs[_LENGTHS] = ""

        outputs = self._named(node, 1 + len(suffixes))
        shape = (1, x.shape[_BATCH_AXIS], _hidden_size(node, operands))
        results: dict[str, Operand] = {}
        for index, suffix in enumerate(suffixes):
            final = Untimed(outputs[1 + index], shape, x.dtype, is_final=True)
            place = _FIRST_STATE + index
            inputs[place] = self._carry(f"{node.name}.{suffix}", inputs[place], final, operands)
            results[final.name] = final
        self._writer.copy(replace(node, inputs=inputs, outputs=outputs), operands)
        y = Timed(outputs[0], (self._length, *shape), x.dtype, 0, np.arange(self._length))
        return results | {y.name: y}

    def _scan(self, node: Node, operands: dict[str, Operand]) -> dict[str, Operand]:
        attributes = node.attributes
        for name in ("scan_input_directions", "scan_output_directions"):
            if any(attributes.get(name, ())):
                raise NotStreamable("looks ahead: it runs in reverse")
        scanned = _scanned(node)
        if not all(_is_timed_along(operands[name], axis) for name, axis in scanned):
            raise NotStreamable("scans a tensor that is not part of the sequence")
        self._one_step(node, operands, [name for name, _ in scanned])

        count = len(node.inputs) - len(scanned)
        inputs = list(node.inputs)
        outputs = self._named(node, len(attributes["body"].outputs))
        results: dict[str, Operand] = {}
        for index in range(count):
            initial = operands[inputs[index]]
            assert not isinstance(initial, list)
            final = Untimed(outputs[index], initial.shape, initial.dtype, is_final=True)
            inputs[index] = self._carry(f"{node.name}.{index}", inputs[index], final, operands)
            results[final.name] = final
        node = replace(node, inputs=inputs, outputs=outputs)
        frames = self._prober.probe(node, operands).results
        self._writer.copy(node, operands)

        axes = attributes.get("scan_output_axes", [0] * (len(outputs) - count))
        for name, axis in zip(outputs[count:], axes, strict=True):
            if name in frames:
                frame = frames[name]
                axis %= len(frame.shape)
                shape = resized(frame.shape, axis, self._length)
                results[name] = Timed(name, shape, frame.dtype, axis, np.arange(self._length))
        return results

    def _one_step(
        self, node: Node, operands: dict[str, Operand], sequences: Sequence[str]
    ) -> list[Untimed]:
        """Put frames in the place of the sequences. No other operand may depend on them."""
        frames = []
        for name in dict.fromkeys(node.reads()):
            operand = operands[name]
            if name in sequences and isinstance(operand, Timed):
                if not np.array_equal(operand.steps, np.arange(self._length)):
                    raise NotStreamable("does not take one step for each step of the input")
                frames.append(operand.frame())
                operands[name] = frames[-1]
            elif isinstance(operand, Timed) or (isinstance(operand, Untimed) and operand.is_final):
                raise NotStreamable(f"looks ahead: {name!r:.200} depends on the whole sequence")
        return frames

    def _carry(self, wish: str, initial: str, final: Untimed, operands: dict[str, Operand]) -> str:
        """The operand from which a step begins: the state that the step before it left."""
        if initial in self._carried:
            return initial
        state = self._writer.state(wish, final.shape, final.dtype)
        self._writer.continue_state(state, final.name)
        start = self._writer.beginning_as(state, operands[initial]) if initial else state
        operands[state.name] = start
        return state.name

    def _named(self, node: Node, count: int) -> list[str]:
        """Its outputs, and those that it leaves out."""
        return [name or self._writer.new_name(node.name) for name in _padded(node.outputs, count)]

    def within_frames(self, node: Node, operands: Operands) -> dict[str, Operand]:
        frames = {name: self._writer.aligned(each) for name, each in operands.items()}
        x = frames[node.inputs[0]]
        assert isinstance(x, Timed)
        inputs = list(node.inputs)
        for place, name in enumerate(node.inputs[: _FIRST_STATE + 2]):
            operand = frames.get(name)
            axis = 0 if place == _LENGTHS else _BATCH_AXIS
            if place >= _LENGTHS and isinstance(operand, GraphTensor):
                inputs[place] = self._writer.new_name(name)
                values = operand.known().compress(x.steps == 0, axis)
                frames[inputs[place]] = GraphTensor(values, operand.dtype)
        self._writer.copy(replace(node, inputs=inputs), frames)

        directions = 2 if node.attributes.get("direction") == "bidirectional" else 1
        state: Shape = (directions, x.shape[_BATCH_AXIS], _hidden_size(node, operands))
        shapes = [(x.shape[_STEP_AXIS], *state), state, state]
        return {
            name: Timed(name, shape, x.dtype, len(shape) - 2, x.steps)
            for name, shape in zip(node.outputs, shapes, strict=False)
        }


def _padded(names: list[str], count: int) -> list[str]:
    return names + [""] * (count - len(names))


def _holds_only(operand: Operand, value: int) -> bool:
    return isinstance(operand, GraphTensor) and bool((operand.known() == value).all())


def _hidden_size(node: Node, operands: Operands) -> int:
    weights = operands[node.inputs[_RECURRENT_WEIGHTS]]
    assert not isinstance(weights, list)
    return weights.shape[-1]
