"""A graph's `dtype`: which nodes take it, on every way in, and when it is refused."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import rnncell
from tests.graphs.models import assert_same, graph_of, onnx_bytes, oracle, random

WIDTH = 128
WEIGHTS = {
    "W": random(1, 4 * WIDTH, WIDTH, seed=1, scale=0.15),
    "R": random(1, 4 * WIDTH, WIDTH, seed=2, scale=0.15),
    "small_W": random(1, 32, WIDTH, scale=0.15),
    "small_R": random(1, 32, 8),
}
X = random(9, 3, WIDTH)
# The largest error of an output that is about 1. Float32's is below 1e-6.
ERRORS = {"bfloat16": 1e-2, "float16": 1e-3, "int16": 1e-3, "int8": 4e-2}


def residual(shape="t, n", attributes=""):
    """A large node with a tensor that skips it, and then a small node."""
    return onnx_bytes(
        f"""(float[{shape}, {WIDTH}] x) => (float[{shape}, {WIDTH}] y, float[?, 1, ?, 8] z) {{
            large = LSTM<hidden_size = {WIDTH}{attributes}>(x, W, R)
            squeezed = Squeeze(large, one)
            y = Add(squeezed, x)
            z = LSTM<hidden_size = 8>(y, small_W, small_R)
        }}""",
        **WEIGHTS,
        one=[1],
    )


def large_node_alone(x, dtype):
    """On a cell that gets the weights from here, and not from the graph."""
    cell = rnncell.Cell(
        rnncell.Descriptor(kind="lstm", input_size=WIDTH, hidden_size=WIDTH, dtype=dtype)
    )
    weights = {"b": np.zeros(4 * WIDTH)}
    for name in "wr":
        i, o, f, g = np.split(WEIGHTS[name.upper()][0].T, 4, axis=1)
        weights[name] = np.concatenate([i, g, f, o], axis=1)
    cell.set_weights(weights)
    return cell.forward(x).y


@pytest.fixture
def path(tmp_path):
    (path := tmp_path / "residual.onnx").write_bytes(residual())
    return path


@pytest.mark.parametrize("dtype", ERRORS)
def test_the_large_node_runs_in_the_type_and_the_small_one_does_not(dtype):
    graph = graph_of(residual(), {"dtype": dtype})
    found, expected = graph.run({"x": X}), oracle(residual())({"x": X})
    assert_array_equal(found["y"], large_node_alone(X, dtype) + X)
    assert 1e-6 < np.abs(found["y"] - expected["y"]).max() < ERRORS[dtype]
    assert_same(found, expected, ERRORS[dtype])

    assert [cell.dtype for cell in graph.description.cells] == [dtype, "float32"]
    large, small = graph.description.node_types
    assert (large.label, large.why_unchanged) == ("node 'large' (LSTM)", None)
    assert "4,352 weights" in small.why_unchanged


@pytest.mark.parametrize("shape", ["t, n", "1, 1"])
def test_it_applies_to_the_shortest_call_and_to_known_shapes(shape):
    x = X[:1, :1]
    graph = graph_of(residual(shape), {"dtype": "int16"})
    expected = large_node_alone(x, "int16") + x
    assert_array_equal(graph.forward(x).out, expected)
    assert_array_equal(graph.run_many({"x": np.stack([x, x])})["y"], [expected] * 2)


def test_it_applies_beside_an_empty_sequence():
    text = f"""(float[t, n, {WIDTH}] x, int32[n] lengths, float[1, n, {WIDTH}] h)
        => (float[t, 1, n, {WIDTH}] y, float[1, n, {WIDTH}] h_n, float[1, n, {WIDTH}] c_n) {{
        y, h_n, c_n = LSTM<hidden_size = {WIDTH}>(x, W, R, "", lengths, h, h)
    }}"""
    data = onnx_bytes(text, W=WEIGHTS["W"], R=WEIGHTS["R"])
    inputs = {"x": X, "lengths": np.int32([9, 0, 4]), "h": random(1, 3, WIDTH)}
    inputs["h"][:, 0] = 0
    found = graph_of(data, {"dtype": "int16"}).run(inputs)
    assert_same(found, oracle(data)(inputs), ERRORS["int16"])
    assert_array_equal(found["y"][:, 0, 0], large_node_alone(X, "int16")[:, 0])


def test_it_applies_to_streams():
    graph = graph_of(residual(), {"dtype": "int16"})
    stream, x = graph.stream(), X[:, :1]
    out = np.concatenate([stream.step(chunk[:, 0]) for chunk in np.split(x, [1, 5])])
    assert_array_equal(out[:, :WIDTH], (large_node_alone(x, "int16") + x)[:, 0])


def test_it_applies_to_audio():
    audio = {"rate": 8000, "frame": WIDTH, "hop": WIDTH}
    graph = graph_of(residual("t, 1"), {"audio": audio, "dtype": "int16"})
    x = X[:, :1]
    assert_array_equal(graph.forward(x.ravel()).out, (large_node_alone(x, "int16") + x)[:, 0])
    assert graph.description.node_types[0].why_unchanged is None


def test_every_way_to_give_it_makes_the_same_graph(path, tmp_path):
    graph = rnncell.Graph(path, {"dtype": "int16"})
    graph.save(saved := tmp_path / "saved")
    rnncell.Graph(path).save(plain := tmp_path / "plain")
    others = [
        rnncell.load(path, dtype="int16"),
        rnncell.load(path, dtype=np.int16, graph=True),
        rnncell.load(path, descriptor={"dtype": "int16"}),
        rnncell.load(path, descriptor={"dtype": "int8"}, dtype="int16"),
        rnncell.load(saved),
        rnncell.load(plain, dtype="int16"),
        pickle.loads(pickle.dumps(graph)),
    ]
    for other in others:
        assert other.version == graph.version
        assert_array_equal(other.forward(X).out, graph.forward(X).out)
    assert rnncell.inspect(path, dtype="int16").graph == graph.description
    assert rnncell.read(path, dtype="int16")[0] == graph.descriptor

    float32 = rnncell.load(plain).version
    assert float32 != graph.version
    assert rnncell.load(saved, dtype="float32").version == float32
    assert rnncell.Graph(saved, rnncell.GraphDescriptor(dtype="float32")).version == float32


def test_joined_models_have_one_type(path):
    narrow = rnncell.Graph(path, {"dtype": "int16"})
    twice = narrow.forward(narrow.forward(X).out).out
    for joined in rnncell.join([path, path], dtype="int16"), rnncell.join([narrow, narrow]):
        assert_array_equal(joined.forward(X).out, twice)
    with pytest.raises(rnncell.DescriptorError, match=r"float32.*int16.*for all"):
        rnncell.join([narrow, path])
    exact = rnncell.join([narrow, path], dtype="float32")
    assert_allclose(exact.forward(X).out, twice, atol=2 * ERRORS["int16"])


def with_body(body, output="float[t, 1, n, ?]"):
    return onnx_bytes(f"(float[t, n, {WIDTH}] x, bool go) => ({output} y) {{ {body} }}", **WEIGHTS)


LARGE = f"LSTM<hidden_size = {WIDTH}>(x, W, R)"
BRANCH = f"() => (float[t, 1, n, ?] inner) {{ inner = {LARGE} }}"
REFUSED = {
    "no LSTM, GRU or RNN node": with_body("y = Tanh(x)", "float[t, n, ?]"),
    "4,352 weights": with_body("y = LSTM<hidden_size = 8>(x, small_W, small_R)"),
    "in a branch": with_body(f"y = If<then_branch = a {BRANCH}, else_branch = b {BRANCH}>(go)"),
    "no cell runs": residual(attributes=', activations = ["Sigmoid", "Softsign", "Softsign"]'),
    "NonZero": with_body(f"h = {LARGE} y = NonZero(h)", "int64[4, ?]"),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_type_that_would_apply_to_nothing_is_refused(cause):
    with pytest.raises(rnncell.DescriptorError, match=f"int8 would apply to none.*{cause}"):
        graph_of(REFUSED[cause], {"dtype": "int8"})


def test_an_unknown_type_is_refused(path):
    with pytest.raises(rnncell.DescriptorError, match=r"dtype.*int16"):
        rnncell.load(path, dtype="int4")
