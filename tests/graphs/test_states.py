"""Which inputs are taken for states, and what they are when a call leaves them out."""

import json
import re

import numpy as np
import pytest

import rnncell
from tests.graphs.models import STEP, assert_same, graph_of, onnx_bytes, oracle, random

WEIGHTS = {"W": random(1, 12, 4), "R": random(1, 12, 3), "M": random(3, 3)}


def lstm(inputs, outputs, order=(0, 1), batch="n"):
    """`order` says which of the node's final states each of the last outputs is."""
    typed = [
        ", ".join(f"float[1, {batch}, 3] {name}" for name in each) for each in (inputs, outputs)
    ]
    return onnx_bytes(
        f"""(float[?, ?, 4] x, {typed[0]}) => (float[?, 1, ?, 3] y, {typed[1]}) {{
            y, {outputs[order[0]]}, {outputs[order[1]]} =
                LSTM<hidden_size = 3>(x, W, R, "", "", {inputs[0]}, {inputs[1]})
        }}""",
        **WEIGHTS,
    )


def elementwise(inputs, outputs, body):
    text = f"(float[1, 3] x, {inputs}) => (float[1, 3] y, {outputs}) {{ y = Relu(x)  {body} }}"
    return onnx_bytes(text, **WEIGHTS)


def advised_descriptor(graph):
    return json.loads(re.search(r"\{.*\}", graph.description.why_no_states)[0])


def test_the_order_pairs_them_where_names_say_nothing():
    graph = graph_of(lstm(["input_2", "input_3"], ["output_1", "output_2"]))
    assert graph.states == {"input_2": "output_1", "input_3": "output_2"}


def test_shapes_pick_among_the_outputs():
    outputs = "float[1, 6] both, float[1, 3] after"
    body = "both = Concat<axis = 1>(x, s)  after = Add(x, s)"
    assert graph_of(elementwise("float[1, 3] s", outputs, body)).states == {"s": "after"}


@pytest.mark.parametrize(
    ("inputs", "outputs", "witness"),
    [(["h0", "c0"], ["cn", "hn"], "names"), (["a", "b"], ["p", "q"], "structure")],
)
def test_swapped_outputs_are_not_guessed_at(inputs, outputs, witness):
    data = lstm(inputs, outputs, order=(1, 0))
    graph = graph_of(data)
    assert graph.states == {}
    with pytest.raises(rnncell.UnsupportedError, match=witness):
        _ = graph.stream_signature
    with pytest.raises(rnncell.TensorError, match=f"needs '{inputs[0]}'.*{witness}"):
        graph.forward(random(2, 1, 4))
    advised = graph_of(data, advised_descriptor(graph))
    assert advised.states == dict(zip(inputs, outputs[::-1], strict=True))


def test_the_structure_of_an_unrolled_cell_speaks_too():
    body = "g = MatMul(a, M)  kept = Mul(g, b)  p = Add(kept, x)  q = Tanh(p)"
    data = elementwise("float[1, 3] a, float[1, 3] b", "float[1, 3] p, float[1, 3] q", body)
    assert advised_descriptor(graph_of(data)) == {"states": {"a": "q", "b": "p"}}


@pytest.mark.parametrize(
    ("inputs", "outputs", "body", "cause"),
    [
        ("float[1, 3] s", "float[1, 3] z", "z = Neg(x)", "'z' does not depend on 's'"),
        ("float[1, 3] s", "float[1, 3] z", "k = Shape(s)  z = Expand(x, k)", "does not depend"),
        ("int64[1] lengths", "int64[1] z", "z = Identity(lengths)", "continues 'lengths'"),
        ("float[1, 3] mask", "float[1, 3] z", "z = Mul(x, mask)", "continues 'mask'"),
        ("float[n, t] s", "float[n, t] z", "z = Neg(s)", "continues 's'"),
        ("float[1, 3] s, float k", "float[1, 3] z", "z = Mul(s, k)", "continues 'k'"),
    ],
)
def test_no_other_input_defaults_to_zero(inputs, outputs, body, cause):
    graph = graph_of(elementwise(inputs, outputs, body))
    assert graph.states == {}
    with pytest.raises(rnncell.TensorError, match=cause):
        graph.forward(random(1, 3))


@pytest.mark.parametrize(("steps", "batch"), [(1, 1), (1, 3), (5, 1), (5, 3), (3, 5), (4, 4)])
def test_a_states_unnamed_open_size_is_the_batch(steps, batch):
    data = lstm(["h", "c"], ["hn", "cn"], batch="?")
    x = random(steps, batch, 4)
    zeros = np.zeros((1, batch, 3), np.float32)
    assert_same(graph_of(data).run({"x": x}), oracle(data)({"x": x, "h": zeros, "c": zeros}))


def test_the_main_input_is_the_first_that_is_no_state():
    text = (
        "(float[3] s, float[3] x) => (float[3] after, float[3] y) { after = Add(s, x)  y = Neg(x) }"
    )
    graph = graph_of(onnx_bytes(text), {"states": {"s": "after"}})
    assert list(graph.inputs) == ["s", "x"]
    assert graph.forward([1, 2, 3]).out.tolist() == [-1, -2, -3]


@pytest.mark.parametrize(
    ("descriptor", "cause"),
    [
        ({"constants": {"rate": 1}}, "constants: the graph has no input 'rate', only 'x'"),
        ({"constants": {"gain": "two"}}, "constants: 'gain' must hold real numbers"),
        ({"constants": {"gain": [1, 2]}}, r"has shape \(\), got \(2\)"),
        ({"shapes": {"x": [1, 5]}}, r"has shape \(n, 4\), got \(1, 5\)"),
        ({"shapes": {"x": [-1, 4]}}, "shapes.x.0"),
        ({"states": {"h": "hn"}}, "no output 'hn'"),
        ({"states": {"x": "y"}}, "cannot continue it"),
        ({"states": {"h": "y", "x": "y"}}, "same output"),
        ({"constants": {"gain": 1}, "shapes": {"gain": []}}, "is a constant"),
        ({"hidden_size": 3}, "no 'hidden_size'"),
    ],
)
def test_a_descriptor_that_does_not_fit(descriptor, cause):
    with pytest.raises(rnncell.DescriptorError, match=cause):
        graph_of(STEP, descriptor)
