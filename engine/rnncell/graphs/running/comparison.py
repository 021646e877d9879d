"""Holds a new slot program to ONNX Runtime, on a drawn input, before it serves."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import onnx

from rnncell.errors import Error
from rnncell.graphs.analysis.structure import all_tensors
from rnncell.graphs.arguments import Feeds, Run
from rnncell.graphs.tracing import NotTraceable, TracedTensor
from rnncell.model.signature import Array


def tolerance_for(graph: onnx.GraphProto) -> float:
    """Of an output's largest value, or of 1. Slots hold float32, also where a file has float16."""
    types = {tensor.data_type for tensor in all_tensors(graph)}
    types |= {value.type.tensor_type.elem_type for value in (*graph.input, *graph.output)}
    return 2e-3 if onnx.TensorProto.FLOAT16 in types else 2e-5


def disagreement(
    program: Run,
    reference: Run,
    inputs: Mapping[str, TracedTensor],
    constants: Feeds,
    outputs: Sequence[str],
    tolerance: float,
) -> str | None:
    """None if both give the same on the first drawn input that the graph takes."""
    cause = "its results were not finite"
    for drawn in drawn_inputs(inputs):
        try:
            expected = reference(drawn | constants, outputs)
        except Error as error:
            cause = str(error)
            continue
        if not all(np.isfinite(array).all() for array in expected):
            continue
        try:
            results = program(drawn | constants, outputs)
        except NotTraceable as error:  # slots cannot hold these values, which tells nothing
            cause = str(error)
            continue
        except Error as error:
            return f"its slot program refused an input that ONNX Runtime takes: {error}"
        for name, ours, theirs in zip(outputs, results, expected, strict=True):
            gap = difference(ours, theirs)
            if not gap <= tolerance:
                return (
                    f"on a drawn input, its slot program differs from ONNX Runtime in "
                    f"{name!r:.200}, by {gap:.1e} of the largest value"
                )
        return None
    return f"no drawn input could test its slot program against ONNX Runtime: {cause}"


def drawn_inputs(inputs: Mapping[str, TracedTensor]) -> Iterator[Feeds]:
    """From the most telling to those that almost any graph takes: as magnitudes, ids or lengths."""
    random = np.random.default_rng(0)
    for lowest_real, integers in ((-1.0, (1, 5)), (0.1, (1, 5)), (0.1, (1, 2)), (0.1, (0, 1))):
        drawn = {}
        values: Array
        for name, (shape, dtype) in inputs.items():
            if dtype.kind == "f":
                values = random.uniform(lowest_real, 1.0, shape)
            elif dtype.kind == "b":
                values = random.random(shape) > (0.3 if lowest_real < 0 else 0.0)
            else:
                values = random.integers(*integers, shape)
            drawn[name] = np.asarray(values, dtype)
        yield drawn


def difference(ours: Array, theirs: Array) -> float:
    if ours.shape != theirs.shape:
        return np.inf
    if theirs.dtype.kind != "f":
        return 0.0 if np.array_equal(ours, theirs) else np.inf
    reference = theirs.astype(np.float64)
    return float(np.abs(ours - reference).max(initial=0) / np.abs(reference).max(initial=1))
