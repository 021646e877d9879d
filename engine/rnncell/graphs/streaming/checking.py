"""Holds a stream to the whole-sequence graph, on a drawn input, before it serves."""

from collections.abc import Mapping

import numpy as np

from rnncell.errors import CancelledError, Error
from rnncell.graphs.arguments import Feeds
from rnncell.graphs.planning import GraphPlan
from rnncell.graphs.running import comparison
from rnncell.graphs.streaming.frame_graph import NotStreamable
from rnncell.graphs.streaming.stepping import GraphStepper
from rnncell.graphs.tracing import TracedTensor
from rnncell.model.signature import Array

# Times a slot program's tolerance, since rounding adds up over the steps.
_LOOSENESS = 5


def check_stream(whole: GraphPlan, stepper: GraphStepper, steps: int) -> None:
    """Raises `NotStreamable` unless stepping gives what one run over the sequence does."""
    description = stepper.signature.description
    tensors = description.inputs | {name: description.states[name] for name in whole.states}
    inputs = {
        name: TracedTensor(tensor.whole_shape(steps), np.dtype(tensor.dtype))
        for name, tensor in tensors.items()
    }
    names = list(whole.interface.outputs)
    cause = "its results were not finite"
    for drawn in comparison.drawn_inputs(inputs):
        try:
            expected = dict(zip(names, whole.run(whole.checker.feeds(drawn), names), strict=True))
            if not all(np.isfinite(array).all() for array in expected.values()):
                continue
            streamed = _streamed(stepper, drawn, whole.states)
        except CancelledError:
            raise
        except Error as error:
            cause = str(error)
            continue
        tolerance = _LOOSENESS * comparison.tolerance_for(whole.model.graph)
        for name, array in expected.items():
            difference = comparison.difference(streamed[name], array)
            if not difference <= tolerance:
                raise NotStreamable(
                    f"on a drawn input of {steps} steps, running one step at a time changes "
                    f"{name!r:.200}, by {difference:.1e} of its largest value"
                )
        return
    raise NotStreamable(f"no drawn input could test its stream against the whole graph: {cause}")


def _streamed(stepper: GraphStepper, drawn: Feeds, states: Mapping[str, str]) -> dict[str, Array]:
    """The file's outputs."""
    signature = stepper.signature
    row = np.zeros((1, signature.state_size), np.float32)
    views = signature.state_views(row)
    for name in states:
        views[name][0] = drawn[name]
    frames = signature.frames_from_batch_of_one({n: drawn[n] for n in signature.frames.inputs})
    out = stepper.step({name: chunk[:, None] for name, chunk in frames.items()}, row, None)
    results = {output: views[name][0, ...] for name, output in states.items()}
    results |= signature.named_outputs(out[:, 0])
    return {name: signature.to_batch_of_one(name, array) for name, array in results.items()}
