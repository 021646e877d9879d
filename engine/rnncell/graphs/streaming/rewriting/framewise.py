"""Nodes that take each step by itself, and those that only move elements about."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

import numpy as np
from onnx import helper

from rnncell.graphs.streaming.frame_graph import NotStreamable
from rnncell.graphs.streaming.rewriting.probing import Probe, Prober
from rnncell.graphs.streaming.rewriting.timeline import Live, Operand, Timed, located
from rnncell.graphs.streaming.rewriting.writer import FrameWriter
from rnncell.graphs.tracing.limits import NotTraceable
from rnncell.graphs.tracing.nodes import Node
from rnncell.graphs.tracing.values.tensors import GraphTensor
from rnncell.model.signature import Array

Operands = Mapping[str, Operand]


def rewrite_framewise(
    node: Node, operands: Operands, prober: Prober, writer: FrameWriter
) -> dict[str, Operand]:
    """Returns the node's results."""
    probe = prober.probe(node, operands)
    if not probe.results:
        return dict(probe.known)
    timed = [each for each in operands.values() if isinstance(each, Timed)]
    if len(timed) == 1 and timed[0].lead and probe.only_moves:
        # The padding stays pending, since a convolution may yet take it for its history.
        with suppress(NotStreamable):
            return {**probe.known, **_moved(probe, writer)}

    if any(each.lead for each in timed):
        operands = {name: writer.aligned(each) for name, each in operands.items()}
        probe = prober.probe(node, operands)
    if timed and probe.only_moves:
        return {**probe.known, **_moved(probe, writer)}

    results = _computed(probe)
    node = replace(node, outputs=[_new_if_known(name, probe, writer) for name in node.outputs])
    if timed:
        node, operands = _fitted_to_frame(node, operands, results, prober, writer)
    writer.copy(node, operands)
    return {**probe.known, **results}


def _new_if_known(name: str, probe: Probe, writer: FrameWriter) -> str:
    """A known result is stored as a constant, under its own name."""
    return writer.new_name(name) if name and name in probe.known else name


def _computed(probe: Probe) -> dict[str, Live]:
    results = {}
    for name, result in probe.results.items():
        latest = probe.latest(name)
        if not np.array_equal(latest, probe.earliest(name), equal_nan=True):
            if np.nanmin(latest) >= probe.length - 1:
                raise NotStreamable("looks ahead or pools over time: it needs the whole sequence")
            raise NotStreamable(
                "mixes steps, and only recurrent nodes, convolutions and pools can keep a history"
            )
        results[name] = located(result, latest, probe.length)
    return results


def _fitted_to_frame(
    node: Node, operands: Operands, results: Mapping[str, Live], prober: Prober, writer: FrameWriter
) -> tuple[Node, Operands]:
    """Constants that are repeated for each step are cut down to one frame."""
    wanted = {name: result.frame().shape for name, result in results.items()}
    frames = {
        name: each.frame() if isinstance(each, Timed) else each for name, each in operands.items()
    }

    def fits() -> bool:
        with suppress(NotTraceable):
            found = prober.probe(node, frames).results
            return {name: result.shape for name, result in found.items()} == wanted
        return False

    if fits():
        return node, frames
    timed = next(each for each in operands.values() if isinstance(each, Timed))
    inputs = []
    for name in node.inputs:
        operand = operands.get(name)
        if isinstance(operand, GraphTensor):
            name = writer.new_name(name)
            frames[name] = GraphTensor(_one_frame_of(operand.known(), timed), operand.dtype)
        inputs.append(name)
    node = replace(node, inputs=inputs)
    if not fits():
        raise NotStreamable("depends on the sequence's length, or on each step's position in it")
    return node, frames


def _one_frame_of(values: Array, timed: Timed) -> Array:
    """Their axes line up from the last, as in broadcasting."""
    axis = timed.axis - len(timed.shape)
    if values.ndim < -axis or values.shape[axis] != len(timed.steps):
        return values
    frames = [values.compress(timed.steps == step, axis) for step in np.unique(timed.steps)]
    return frames[0] if all(np.array_equal(each, frames[0]) for each in frames) else values


def _moved(probe: Probe, writer: FrameWriter) -> dict[str, Live]:
    """Whatever the operator, each result's frame is picked from the operands' frames."""
    results = {}
    for name, result in probe.results.items():
        place = located(result, probe.latest(name), probe.length)
        if isinstance(place, Timed) and place.lead:
            place = replace(place, fill=_fill(probe, place))
            place = replace(place, name=writer.new_name(name))  # its own may be for an output
        results[name] = place
    for name, place in results.items():
        slots = probe.computation.outputs[name]
        if isinstance(place, Timed):
            _pick(probe, place.at_step(slots, 0), 0, place, writer)
        else:
            _pick(probe, slots, probe.length - 1, place, writer)
    return results


def _fill(probe: Probe, place: Timed) -> float:
    """The one value of the padding before step 0."""
    computation = probe.computation
    values = computation.for_each_slot(np.nan, np.float32)
    values[~np.arange(len(computation.constants))] = computation.constants
    for name, operand in probe.operands.items():
        if isinstance(operand, Timed):
            values[computation.inputs[name].compress(operand.steps < 0, operand.axis)] = (
                operand.fill
            )
    padding = values[computation.outputs[place.name].compress(place.steps < 0, place.axis)]
    if not np.isfinite(padding).all() or padding.min() != padding.max():
        raise NotStreamable("begins the sequence with other values than one finite constant")
    return float(padding.min())


def _pick(probe: Probe, slots: Array, step: int, result: Live, writer: FrameWriter) -> None:
    """Write a result whose elements are these slots: constants, or the operands' at this step."""
    computation = probe.computation
    places = computation.for_each_slot(-1, np.int64)
    sources = []
    count = 0
    for name, operand in probe.operands.items():
        own = computation.inputs[name]
        if isinstance(operand, Timed):
            own = operand.at_step(own, step)
        if np.isin(own, slots).any():
            places[own.ravel()] = count + np.arange(own.size)
            count += own.size
            source = writer.reshape(operand.name, (own.size,))
            if operand.dtype != result.dtype:
                element_type = helper.np_dtype_to_tensor_dtype(result.dtype)
                source = writer.add("Cast", [source], to=element_type)
            sources.append(source)
    constants = np.unique(slots[slots < 0])
    if constants.size:
        places[constants] = count + np.arange(constants.size)
        count += constants.size
        sources.append(writer.constant(computation.constants[~constants].astype(result.dtype)))

    picked = writer.add("Concat", sources, axis=0) if len(sources) > 1 else sources[0]
    indices = places[slots.ravel()]
    if not np.array_equal(indices, np.arange(count)):
        picked = writer.take(picked, indices, axis=0)
    writer.reshape(picked, slots.shape, result.name)
