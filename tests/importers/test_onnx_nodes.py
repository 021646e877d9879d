"""One LSTM, GRU or RNN node: each attribute is honoured or refused by name."""

import importlib

import numpy as np
import pytest
from numpy.testing import assert_allclose

import rnncell
from tests.importers.graphs import (
    GATES,
    load_cell,
    onnx,
    random,
    recurrent_weights,
    run_onnxruntime,
    save,
)


def node_cases():
    for op in GATES:
        importlib.import_module(f"onnx.backend.test.case.node.{op.lower()}")
    cases = importlib.import_module("onnx.backend.test.case.node")._NodeTestCases
    return [case for case in cases if case.model.graph.node[0].op_type in GATES]


def as_onnx_gives(result, directions, batch_first=False):
    y = result.y.reshape(*result.y.shape[:2], directions, -1)
    states = [state for state in (result.h_n, result.c_n) if state is not None]
    if batch_first:
        return [y, *(state.swapaxes(0, 1) for state in states)]
    return [y.swapaxes(1, 2), *states]


def test_there_are_18_node_cases():
    assert len(node_cases()) == 18


@pytest.mark.parametrize("case", node_cases(), ids=lambda case: case.name)
def test_onnx_node_cases(case, tmp_path):
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    (node,), (values, expected) = model.graph.node, case.data_sets[0]
    inputs = dict(zip((each.name for each in model.graph.input), values, strict=True))
    for name in inputs.keys() & {"W", "R", "B", "P"}:
        model.graph.initializer.append(onnx.numpy_helper.from_array(inputs[name], name))
    onnx.save(model, tmp_path / "model.onnx")

    cell = rnncell.load(tmp_path / "model.onnx")
    given = (inputs.get(name) for name in ("X", "initial_h", "initial_c", "sequence_lens"))
    batch_first = "batchwise" in case.name
    assert cell.descriptor.activation_format == ("ntc" if batch_first else "tnc")
    results = as_onnx_gives(cell.forward(*given), len(inputs["W"]), batch_first)
    named = [result for name, result in zip(node.output, results, strict=False) if name]
    for found, wanted in zip(named, expected, strict=True):
        assert_allclose(found, wanted, rtol=case.rtol, atol=case.atol, strict=True)


def one_node(folder, op, attributes, directions=1, layout=0):
    """With random weights, and every optional input and output."""
    states = "hc" if op == "LSTM" else "h"
    shape = f"N, {directions}, 3" if layout else f"{directions}, N, 3"
    text = f"""(float[{"N, T" if layout else "T, N"}, 4] x, int32[N] lengths,
                {", ".join(f"float[{shape}] {state}0" for state in states)})
        => (float[A, B, C, 3] y, {", ".join(f"float[{shape}] {state}" for state in states)}) {{
        y, {", ".join(states)} = {op}<hidden_size = 3, layout = {layout}, {attributes}>
            (x, W, R, B, lengths, h0{", c0, P" * (op == "LSTM")})
    }}"""
    weights = recurrent_weights(op, directions=directions) | {"P": random(directions, 9)}
    inputs = {"x": 3 * random(6, 5, 4), "lengths": np.int32([2, 6, 1, 5, 6])}
    inputs |= {f"{state}0": random(directions, 5, 3, seed=ord(state)) for state in states}
    return save(folder, text, weights), inputs


DIRECTIONS = [f'direction = "{name}"' for name in ("forward", "reverse", "bidirectional")]
HONOURED = [(op, each) for op in GATES for each in (*DIRECTIONS, "clip = 0.4")] + [
    ("GRU", "linear_before_reset = 1"),
    ("GRU", 'linear_before_reset = 1, direction = "bidirectional", clip = 0.5'),
    ("LSTM", "input_forget = 1"),
    ("LSTM", 'input_forget = 1, clip = 0.5, direction = "bidirectional"'),
    ("RNN", 'activations = ["Relu"]'),
    ("RNN", 'activations = ["Sigmoid", "Sigmoid"], direction = "bidirectional"'),
    ("RNN", 'activations = ["LeakyRelu"], activation_alpha = [0.3]'),
    ("GRU", 'activations = ["HardSigmoid", "LeakyRelu"]'),
    ("GRU", 'activations = ["Sigmoid", "LeakyRelu"], activation_alpha = [0.3]'),
    (
        "LSTM",
        'activations = ["HardSigmoid", "LeakyRelu", "LeakyRelu"],'
        "activation_alpha = [0.3, 0.1, 0.1], activation_beta = [0.4]",
    ),
]


@pytest.mark.parametrize(("op", "attributes"), HONOURED)
def test_random_weights_against_onnxruntime(tmp_path, op, attributes):
    directions = 1 + ("bidirectional" in attributes)
    path, inputs = one_node(tmp_path, op, attributes, directions)
    expected = run_onnxruntime(path, **inputs)
    found = as_onnx_gives(rnncell.load(path).forward(**inputs), directions)
    for ours, theirs in zip(found, expected, strict=True):
        assert_allclose(ours, theirs, atol=1e-5)


@pytest.mark.parametrize(
    ("op", "attributes"),
    [(op, DIRECTIONS[2]) for op in GATES] + [("GRU", f"{DIRECTIONS[2]}, linear_before_reset = 1")],
)
def test_random_weights_batch_first_against_the_reference_evaluator(tmp_path, op, attributes):
    path, inputs = one_node(tmp_path, op, attributes, directions=2, layout=1)
    inputs["lengths"][:] = 6  # the evaluator ignores them
    feeds = {name: a.swapaxes(0, 1) if a.ndim == 3 else a for name, a in inputs.items()}
    expected = (
        importlib.import_module("onnx.reference").ReferenceEvaluator(str(path)).run(None, feeds)
    )
    result = rnncell.load(path).forward(**inputs | {"x": feeds["x"]})
    for ours, theirs in zip(as_onnx_gives(result, 2, batch_first=True), expected, strict=True):
        assert_allclose(ours, theirs, atol=1e-5)


@pytest.mark.parametrize(
    ("op", "attributes", "cause"),
    [
        *(
            ("RNN", f'activations = ["{name}"]', name)
            for name in ("Affine", "ThresholdedRelu", "ScaledTanh", "Elu", "Softsign", "Softplus")
        ),
        ("LSTM", 'activations = ["Sigmoid", "Tanh", "Relu"]', "activations are"),
        ("RNN", 'activations = ["Tanh", "Relu"], direction = "bidirectional"', "both directions"),
        ("GRU", 'activations = ["Sigmoid"]', "expected 2 activations"),
        ("LSTM", 'input_forget = 1, activations = ["Relu", "Tanh", "Tanh"]', "input_forget"),
        ("LSTM", "linear_before_reset = 1", "linear_before_reset"),
        ("GRU", "input_forget = 1", "input_forget"),
        ("GRU", 'direction = "sideways"', "sideways"),
        ("GRU", "clip = -1.0", "clip"),
        ("GRU", "dropout = 0.5", "dropout"),
    ],
)
def test_attributes_refused_by_name(tmp_path, op, attributes, cause):
    path, _ = one_node(tmp_path, op, attributes, 1 + ("bidirectional" in attributes))
    with pytest.raises(rnncell.Error, match=cause):
        load_cell(path)
