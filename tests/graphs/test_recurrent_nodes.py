"""Recurrent nodes on cells, between sessions of ONNX Runtime."""

import numpy as np
import onnx
import pytest

import rnncell
from rnncell.graphs.running.rewriting.zeros import without_zero_states
from tests.graphs.models import assert_same, graph_of, onnx_bytes, oracle, random
from tests.importers.graphs import GATES

WIDTH = 32
X = random(40, 8, WIDTH)
LENGTHS = np.array([40, 1, 7, 40, 23, 2, 39, 11], np.int32)


def residual(op="LSTM", direction="bidirectional", attributes=""):
    """Two nodes with a norm between them, and a tensor that skips both."""
    directions = 2 if direction == "bidirectional" else 1
    rows = GATES[op] * WIDTH
    node = f'{op}<hidden_size = {WIDTH}, direction = "{direction}"{attributes}>'
    return onnx_bytes(
        f"""(float[t, n, {WIDTH}] x, int32[n] lengths, float[{directions}, n, {WIDTH}] h)
            => (float[t, n, ?] y, float[?, n, ?] h_n, float[t, ?, n, ?] second) {{
            skipped = Tanh(x)
            first, h_n = {node}(skipped, W, R, B, lengths, h)
            joined = ReduceSum<keepdims = 0>(first, one)
            normal = LayerNormalization(joined, scale)
            second = {node}(normal, R, W, B, lengths)
            mean = ReduceMean<keepdims = 0>(second, one)
            y = Add(mean, skipped)
        }}""",
        W=random(directions, rows, WIDTH, seed=1, scale=0.15),
        R=random(directions, rows, WIDTH, seed=2, scale=0.15),
        B=random(directions, 2 * rows),
        scale=random(WIDTH),
        one=[1],
    )


def inputs_for(graph, x=X, lengths=LENGTHS):
    return {
        "x": x,
        "lengths": lengths,
        "h": random(graph.inputs["h"].shape[0], len(lengths), WIDTH),
    }


@pytest.fixture
def cell_runs(monkeypatch):
    runs = []
    run = rnncell.Cell.run
    monkeypatch.setattr(rnncell.Cell, "run", lambda *given: runs.append(1) or run(*given))
    return runs


@pytest.mark.parametrize(
    ("op", "direction", "attributes"),
    [
        ("LSTM", "bidirectional", ""),
        ("LSTM", "forward", ", clip = 0.5"),
        ("LSTM", "reverse", ", input_forget = 1"),
        ("GRU", "forward", ", linear_before_reset = 1"),
        ("GRU", "bidirectional", ""),
        ("RNN", "reverse", ""),
    ],
)
def test_cells_give_what_onnx_runtime_gives(cell_runs, op, direction, attributes):
    data = residual(op, direction, attributes)
    graph = graph_of(data)
    assert_same(graph.run(inputs_for(graph)), oracle(data)(inputs_for(graph)))
    assert len(graph.description.cells) == len(cell_runs) == 2


@pytest.mark.parametrize("op", GATES)
@pytest.mark.parametrize("empty", [[2], slice(None)])
def test_an_empty_row_ends_in_zeros_as_on_onnx_runtime(cell_runs, op, empty):
    data = residual(op)
    graph = graph_of(data)
    inputs = inputs_for(graph, random(160, 8, WIDTH), LENGTHS.copy())
    inputs["lengths"][empty] = 0
    assert_same(graph.run(inputs), oracle(data)(inputs))
    assert len(cell_runs) == 2


@pytest.mark.parametrize("corner", ["NaN", "NaN in padding"])
def test_corner_cases_are_onnx_runtimes(corner):
    data = residual()
    graph = graph_of(data)
    inputs = inputs_for(graph, X.copy())
    inputs["x"][3, 0 if corner == "NaN" else 1, 5] = np.nan
    assert_same(graph.run(inputs), oracle(data)(inputs))


def test_a_length_past_the_end_is_refused():
    graph = graph_of(residual())
    with pytest.raises(rnncell.TensorError, match="sequence_lens"):
        graph.run(inputs_for(graph, lengths=LENGTHS + 1))


def test_a_short_call_is_not_worth_cutting(cell_runs):
    data = residual()
    graph = graph_of(data)
    inputs = inputs_for(graph, random(2, 1, WIDTH), np.array([2], np.int32))
    for _ in range(2):
        assert_same(graph.run(inputs), oracle(data)(inputs), 0)
    assert cell_runs == []


def test_a_node_that_no_cell_can_run_stays_where_it_is():
    data = residual("RNN", "forward", ', activations = ["Softsign"]')
    graph = graph_of(data)
    assert graph.description.cells == ()
    assert_same(graph.run(inputs_for(graph)), oracle(data)(inputs_for(graph)))


def test_the_deadline_reaches_a_running_cell():
    text = """(float[t, 1, 1] x) => (float[1, 1, 1024] y) {
        steps, h = LSTM<hidden_size = 1024>(x, W, R)
        y = Neg(h)
    }"""
    data = onnx_bytes(text, W=random(1, 4096, 1), R=random(1, 4096, 1024, scale=0.01))
    graph = graph_of(data, seconds=0.1)
    with pytest.raises(rnncell.LimitError, match="deadline"):
        graph.forward(random(20_000, 1, 1))
    assert graph.forward(random(2, 1, 1)).out.shape == (1, 1, 1024)


def test_the_description_tells_which_kernels_are_needed():
    description = graph_of(residual()).description
    rnncell.Graph.precompile(description)
    assert rnncell.Graph.load_cached(description)
    assert rnncell.Graph.is_compiled(description)


def stacked(first_state):
    """As PyTorch exports two layers: with axes rearranged between them, and a state made to fit."""
    return onnx_bytes(
        f"""(float[n, t, {WIDTH}] x) => (float[t, 1, n, {WIDTH}] y) {{
            steps = Transpose<perm = [1, 0, 2]>(x)
            batch = Shape<end = 1>(x)
            shape = Concat<axis = 0>(three, batch, width)
            states = {first_state}
            two_states, one_state = Split(states, parts)
            first = GRU<hidden_size = {WIDTH}, direction = "bidirectional">(
                steps, W, W, "", "", two_states
            )
            by_row = Transpose<perm = [0, 2, 1, 3]>(first)
            joined = Reshape(by_row, flat)
            y = GRU<hidden_size = {WIDTH}>(joined, V, R, "", "", one_state)
        }}""",
        W=random(2, 3 * WIDTH, WIDTH, scale=0.15),
        V=random(1, 3 * WIDTH, 2 * WIDTH, scale=0.15),
        R=random(1, 3 * WIDTH, WIDTH, scale=0.15),
        three=[3],
        width=[WIDTH],
        parts=[2, 1],
        flat=[0, 0, -1],
        zero=np.float32(0),
        half=np.float32(0.5),
    )


@pytest.mark.parametrize(
    ("first_state", "is_zero"),
    [
        ("ConstantOfShape(shape)", True),
        ("ConstantOfShape<value = float[1] {0}>(shape)", True),
        ("ConstantOfShape<value = float[1] {0.5}>(shape)", False),
        ("Expand(zero, shape)", True),
        ("Expand(half, shape)", False),
    ],
)
def test_only_first_states_of_zero_are_left_out(cell_runs, first_state, is_zero):
    data = stacked(first_state)
    lean = without_zero_states(onnx.load_from_string(data))
    assert len(lean.graph.node) == (5 if is_zero else 9)

    graph = graph_of(data)
    cell_runs.clear()
    for x in random(1, 2, WIDTH), random(8, 40, WIDTH):
        assert_same(graph.run({"x": x}), oracle(data)({"x": x}))
    assert len(cell_runs) == 2


def test_a_reshape_between_cells_that_does_not_fit_is_refused_by_name():
    model = onnx.load_from_string(stacked("ConstantOfShape(shape)"))
    [flat] = [tensor for tensor in model.graph.initializer if tensor.name == "flat"]
    flat.CopyFrom(onnx.numpy_helper.from_array(np.array([40, 8, 2 * WIDTH]), "flat"))
    graph = graph_of(model.SerializeToString())
    assert graph.forward(random(8, 40, WIDTH)).out.shape == (40, 1, 8, WIDTH)
    with pytest.raises(rnncell.TensorError, match="Reshape"):
        graph.forward(random(8, 41, WIDTH))
