"""A problem as the leanest ONNX graph: fixed shapes, and a recurrent node per layer.

States enter and leave per layer, and y keeps ONNX's layout, so no copy between layouts is timed.
"""

from collections.abc import Sequence

import numpy as np
import onnx
from onnx import helper, numpy_helper

from benchmarks.problem import TORCH_TENSORS, Array, Problem, torch_name

GATE_ORDER = {"rnn": [0], "lstm": [0, 3, 1, 2], "gru": [1, 0, 2]}  # ONNX's, from PyTorch's


def feeds(problem: Problem) -> dict[str, Array]:
    arrays = {"x": problem.x}
    for letter, state in zip("hc", problem.states, strict=False):
        for layer, part in enumerate(np.split(state, problem.shape.layers)):
            arrays[f"{letter}0_{layer}"] = part
    if problem.lengths is not None:
        arrays["lengths"] = problem.lengths.astype(np.int32)
    return arrays


def common_layout(problem: Problem, outputs: Sequence[Array]) -> list[Array]:
    (y, *states), shape = outputs, problem.shape
    y = y.transpose(0, 2, 1, 3).reshape(shape.steps, shape.batch, -1)
    return [y, *np.split(np.concatenate(states), len(problem.states))]


def model(problem: Problem) -> onnx.ModelProto:
    shape, descriptor = problem.shape, problem.shape.descriptor
    letters = "hc"[: len(problem.states)]
    constants = {"flat": np.array([shape.steps, shape.batch, -1])} if shape.layers > 1 else {}
    nodes = []
    for layer in range(shape.layers):
        x = f"x_{layer}" if layer else "x"
        if layer:
            below = f"y_{layer - 1}"
            if shape.bidirectional:
                nodes.append(helper.make_node("Transpose", [below], [f"{x}t"], perm=[0, 2, 1, 3]))
                below = f"{x}t"
            nodes.append(helper.make_node("Reshape", [below, "flat"], [x]))
        weights = _weights(problem, layer)
        constants |= weights
        lengths = "" if problem.lengths is None else "lengths"
        nodes.append(
            helper.make_node(
                shape.kind.upper(),
                [x, *weights, lengths, *(f"{letter}0_{layer}" for letter in letters)],
                [f"y_{layer}", *(f"{letter}n_{layer}" for letter in letters)],
                hidden_size=shape.hidden_size,
                direction=descriptor.direction,
                linear_before_reset=1 if shape.kind == "gru" else None,
            )
        )
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(a.dtype), a.shape)
        for name, a in feeds(problem).items()
    ]
    states = [f"{letter}n_{layer}" for letter in letters for layer in range(shape.layers)]
    outputs = [
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None)
        for name in (f"y_{shape.layers - 1}", *states)
    ]
    initializers = [numpy_helper.from_array(array, name) for name, array in constants.items()]
    graph = helper.make_graph(nodes, str(shape), inputs, outputs, initializers)
    return helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 17)])


def _weights(problem: Problem, layer: int) -> dict[str, Array]:
    order = GATE_ORDER[problem.shape.kind]

    def reordered(array: Array) -> Array:
        return array.reshape(len(order), -1)[order].reshape(array.shape)

    directions = range(problem.shape.descriptor.directions)
    w, r, b_ih, b_hh = (
        np.stack([reordered(problem.weights[torch_name(name, layer, d)]) for d in directions])
        for name in TORCH_TENSORS
    )
    return {f"w_{layer}": w, f"r_{layer}": r, f"b_{layer}": np.concatenate([b_ih, b_hh], axis=1)}
