"""Branches and loops, which are followed while tracing. A slot program has neither."""

from collections.abc import Sequence

import numpy as np

from rnncell.graphs.tracing.limits import NotTraceable
from rnncell.graphs.tracing.nodes import GraphBody
from rnncell.graphs.tracing.operators.registry import Call, Ints, Value, operator
from rnncell.graphs.tracing.values.tensors import GraphTensor, constant, stack


@operator("If")
def if_(
    condition: int, *, then_branch: GraphBody, else_branch: GraphBody, call: Call
) -> tuple[Value, ...]:
    return tuple(call.run(then_branch if condition else else_branch, []))


@operator("Loop")
def loop(
    trip_count: int | None, condition: int | None, *initial: Value, body: GraphBody, call: Call
) -> tuple[Value, ...]:
    carried = list(initial)
    emitted: list[list[Value]] = []
    goes_on = condition is None or bool(condition)
    while goes_on and (trip_count is None or len(emitted) < trip_count):
        trip = constant(len(emitted), np.int64)
        again, *results = call.run(body, [trip, constant(True, np.bool_), *carried])
        carried = results[: len(initial)]
        emitted.append(results[len(initial) :])
        # The specification ignores this when the node has no condition. ONNX Runtime does not.
        goes_on = bool(_tensor(again).known("whether it goes on").item())
    count = len(body.outputs) - 1 - len(initial)
    return (*carried, *(_stacked(emitted, index, 0) for index in range(count)))


@operator("Scan")
def scan(
    *values: GraphTensor,
    body: GraphBody,
    num_scan_inputs: int,
    scan_input_axes: Ints | None = None,
    scan_input_directions: Ints | None = None,
    scan_output_axes: Ints | None = None,
    scan_output_directions: Ints | None = None,
    call: Call,
) -> tuple[Value, ...]:
    if call.opset < 9:
        raise NotTraceable("the batched form of opset 8 is not supported")
    if not 0 < num_scan_inputs <= len(values):
        raise NotTraceable(f"it cannot scan {num_scan_inputs} of {len(values)} inputs")
    states = len(values) - num_scan_inputs
    sequences = [
        x.moveaxis(axis, 0)[:: -1 if is_backward else 1]
        for x, axis, is_backward in zip(
            values[states:],
            scan_input_axes or [0] * num_scan_inputs,
            scan_input_directions or [0] * num_scan_inputs,
            strict=True,
        )
    ]
    if len({x.shape[0] for x in sequences}) != 1:
        raise NotTraceable("its sequences have different lengths")

    carried: list[Value] = list(values[:states])
    emitted = []
    for step in range(sequences[0].shape[0]):
        results = call.run(body, [*carried, *(x[step] for x in sequences)])
        carried = results[:states]
        emitted.append(results[states:])

    zeros = [0] * (len(body.outputs) - states)
    placements = zip(scan_output_axes or zeros, scan_output_directions or zeros, strict=True)
    outputs = [
        _stacked(emitted[::-1] if is_backward else emitted, index, axis)
        for index, (axis, is_backward) in enumerate(placements)
    ]
    return (*carried, *outputs)


def _stacked(emitted: Sequence[Sequence[Value]], index: int, axis: int) -> GraphTensor:
    if not emitted:
        raise NotTraceable("it never runs, so the shapes of its outputs are unknown")
    return stack([_tensor(results[index]) for results in emitted], axis)


def _tensor(value: Value) -> GraphTensor:
    if not isinstance(value, GraphTensor):
        raise NotTraceable("its body gives a sequence in place of a tensor")
    return value
