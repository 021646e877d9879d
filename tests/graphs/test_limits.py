"""Graphs that are damaged, huge or endless, and what calls cost."""

import threading

import numpy as np
import pytest

import rnncell
from rnncell.graphs.running import isolated
from rnncell.graphs.running.sessions import Session
from rnnserve.support.failures import as_problem
from tests.graphs.models import STEP, assert_same, graph_of, onnx_bytes, oracle, random

MIB = 2**20
CONSTANTS = {"yes": True, "many": 10**12, "thousand": 1000, "huge": [30_000, 30_000]}


def loop(trips, condition="going", inputs="float[n, n] x"):
    return onnx_bytes(
        f"""({inputs}) => (float[n, n] y) {{
            y = Loop({trips}, yes, x) <body = body (int64 i, bool going, float[n, n] a)
                => (bool on, float[n, n] c) {{
                positive = GreaterOrEqual(i, i)
                on = Identity({condition})
                b = MatMul(a, a)
                c = Tanh(b)
            }}>
        }}""",
        **CONSTANTS,
    )


COUNTED = loop("trips", inputs="float[n, n] x, int64 trips")
FILLED = onnx_bytes("(int64[1] size) => (float[?] y) { y = ConstantOfShape(size) }")
OUTER = onnx_bytes("(float[n, 1] x) => (float[n, n] y) { y = Gemm<transB = 1>(x, x) }")


@pytest.fixture
def processes(monkeypatch):
    started = []
    start = isolated.CappedProcess
    monkeypatch.setattr(
        isolated, "CappedProcess", lambda cap: started.append(start(cap)) or started[-1]
    )
    return started


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("(float[2] x) => (float[2] y) { y = acme.Magic(x) }", r"\(acme.Magic\) is a custom"),
        ("(float[2] x) => (float[2] y) { y = com.microsoft.EPContext(x) }", "EPContext"),
        ("(float[2] x) => (float[2] y) { y = Magic(x) }", "Magic"),
        ("(string[2] x) => (string[2] y) { y = Identity(x) }", "input 'x' holds strings"),
        ("(float[2] x) => (seq(float[2]) y) { y = SequenceConstruct(x) }", "'y' has the type seq"),
        ("(bfloat16[2] x) => (bfloat16[2] y) { y = Identity(x) }", "bfloat16"),
        ("(float[2] x) => (float[2] y) { y = Add(x, absent) }", "absent"),
        ("(float[2] x) => (float[2] y) { y = Add(x, thousand) }", "int64"),
        (
            "(float[n] x) => (float[?, ?] y) { y = Expand(x, huge) }",
            r"Expand\) needs 3,600,000,000",
        ),
        ("(float[1000000, 1000000] x) => (float[?, ?] y) { y = Neg(x) }", "the limit"),
    ],
)
def test_refusals_name_the_cause(tmp_path, text, cause):
    path = tmp_path / "model.onnx"
    path.write_bytes(onnx_bytes(text, **CONSTANTS))
    with pytest.raises(rnncell.ModelFileError, match=cause) as refusal:
        rnncell.load(path)
    assert str(refusal.value) == f"{path}: {rnncell.inspect(path).refusal}"


@pytest.mark.parametrize(("trips", "cause"), [('""', "never end"), ("many", "multiply-adds")])
def test_an_endless_loop_is_refused_when_it_is_loaded(trips, cause):
    with pytest.raises(rnncell.ModelFileError, match=cause):
        graph_of(loop(trips))


def test_an_endless_loop_is_found_where_no_size_is_known():
    with pytest.raises(rnncell.ModelFileError, match="never end"):
        graph_of(loop('""', inputs="float[] x"))


def test_a_cycle_is_refused():
    with pytest.raises(rnncell.ModelFileError, match="needs its own result"):
        graph_of(onnx_bytes("(float[2] x) => (float[2] y) { a = Add(x, y)  y = Neg(a) }"))


def test_a_file_cut_short_is_refused():
    for size in range(0, len(STEP) - 40, 7):
        with pytest.raises(rnncell.ModelFileError):
            graph_of(STEP[:size])


def test_cost_follows_the_shapes():
    graph = graph_of(loop("thousand"))
    cost = graph.cost({"x": (200, 200)})
    assert 1000 * 200**3 <= cost.work < 1100 * 200**3
    assert cost.values == 200 * 200
    assert 3 * 4 * 200 * 200 <= cost.nbytes < 10 * 4 * 200 * 200


def test_cost_follows_shapes_that_the_graph_computes():
    text = "(float[n] x) => (float[?] y) { n = Shape(x)  m = Mul(n, n)  y = Tile(x, m) }"
    graph = graph_of(onnx_bytes(text))
    assert [graph.cost({"x": (n,)}).values for n in (3, 1000, 3)] == [27, 1000**3, 27]


def test_the_arena_is_capped_for_each_graph():
    small = graph_of(OUTER, memory=8 * MIB)
    large = graph_of(OUTER, memory=64 * MIB)
    x = random(2000, 1)
    with pytest.raises(rnncell.LimitError, match="8,388,608 bytes"):
        small.forward(x)
    assert large.forward(x).out.shape == (2000, 2000)
    assert small.forward(x[:10]).out.shape == (10, 10)


def test_a_call_that_fits_alone_is_told_that_others_filled_the_arena(monkeypatch):
    graph = graph_of(OUTER, memory=8 * MIB)
    x = random(1100, 1)  # its result takes 4.6 MiB
    run = Session.run

    def run_beside_another(*arguments):
        results = run(*arguments)
        monkeypatch.undo()
        with pytest.raises(rnncell.BusyError, match="at the same time") as refusal:
            graph.forward(x)
        assert as_problem(refusal.value).code == "overloaded"
        return results

    monkeypatch.setattr(Session, "run", run_beside_another)
    assert graph.forward(x).out.shape == (1100, 1100)
    assert Session.run is run
    with pytest.raises(rnncell.LimitError) as refusal:
        graph.forward(random(2000, 1))
    assert as_problem(refusal.value).code == "limit_exceeded"


def test_kept_results_do_not_fill_the_arena():
    graph = graph_of(OUTER, memory=8 * MIB)
    inputs = [random(300, 1, seed=seed) for seed in range(100)]
    rows = [graph.forward(x).out[0] for x in inputs]  # each keeps 360 kB alive
    del graph
    for x, row in zip(inputs, rows, strict=True):
        np.testing.assert_allclose(row, x[0] * x[:, 0], rtol=1e-6)


def test_a_call_stops_at_its_deadline(processes):
    graph = graph_of(loop("thousand"), seconds=0.2)
    with pytest.raises(rnncell.LimitError, match=r"deadline of 0\.2 seconds"):
        graph.forward(random(600, 600))
    assert graph.forward(random(2, 2)).out.shape == (2, 2)
    assert processes == []


def run_until_cancelled(graph, inputs, after):
    cancellation = rnncell.Cancellation()
    threading.Timer(after, cancellation.cancel).start()
    with pytest.raises(rnncell.CancelledError), cancellation:
        graph.run(inputs)


def test_a_call_stops_when_it_is_cancelled():
    run_until_cancelled(graph_of(loop("thousand")), {"x": random(600, 600)}, after=0.05)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (COUNTED, "trip count"),
        (loop("thousand", condition="positive"), "trip count"),
        (FILLED, "ConstantOfShape"),
        (onnx_bytes("(float[n] x) => (int64[1, ?] y) { y = NonZero(x) }"), "NonZero"),
    ],
    ids=["count", "condition", "shape", "selection"],
)
def test_sizes_that_depend_on_values_are_found(data, cause):
    graph = graph_of(data, memory=64 * MIB)
    assert "process of its own" in graph.description.why
    assert cause in graph.description.why.partition("process of its own")[2]
    shapes = {name: (1,) * len(spec.shape) for name, spec in graph.inputs.items()}
    assert graph.cost(shapes).nbytes == 64 * MIB


@pytest.mark.slow
def test_such_a_graphs_process_is_killed_and_started_again(processes):
    graph = graph_of(COUNTED, seconds=1)
    short = {"x": random(2, 2), "trips": np.array(3)}
    endless = short | {"trips": 2**62}
    with pytest.raises(rnncell.LimitError, match="deadline"):
        graph.run(endless)
    assert_same(graph.run(short), oracle(COUNTED)(short))
    assert [process.is_usable for process in processes] == [False, True]
    run_until_cancelled(graph, endless, after=0.05)
    assert [process.is_usable for process in processes] == [False, False]


@pytest.mark.slow
def test_such_a_graph_keeps_to_its_memory(processes):
    graph = graph_of(FILLED, memory=16 * MIB)
    with pytest.raises(rnncell.LimitError, match="memory"):
        graph.forward([10**9])
    assert graph.forward([3]).out.tolist() == [0, 0, 0]
    assert len(processes) == 1


def recurrent_on_a_slice(op, gates):
    """It drops the first step and the first row."""
    return onnx_bytes(
        f"""(float[t, n, 4] x) => (float[1, ?, 8] h) {{
            rest = Slice(x, ones, ends)
            y, h = {op}<hidden_size = 8>(rest, W, R)
        }}""",
        ones=[1, 1],
        ends=[99, 99],
        W=random(1, gates * 8, 4),
        R=random(1, gates * 8, 8),
    )


@pytest.mark.parametrize(
    ("op", "gates", "shape"), [("GRU", 3, (1, 3, 4)), ("GRU", 3, (3, 1, 4)), ("LSTM", 4, (3, 1, 4))]
)
def test_an_empty_tensor_at_a_recurrent_node_does_not_end_the_process(op, gates, shape):
    data = recurrent_on_a_slice(op, gates)
    graph = graph_of(data)
    with pytest.raises(rnncell.TensorError, match="no steps or no rows"):
        graph.forward(random(*shape))
    inputs = {"x": random(3, 3, 4)}
    assert_same(graph.run(inputs), oracle(data)(inputs))


@pytest.mark.parametrize("operands", ["rest, rest", "empty, empty"])
def test_an_empty_tensor_at_an_einsum_does_not_end_the_process(operands):
    data = onnx_bytes(
        f"""(float[m, n] x) => (float[?, ?] y) {{
            rest = Slice(x, ones, ends)
            y = Einsum<equation = "ij,kj->ki">({operands})
        }}""",
        ones=[1, 1],
        ends=[99, 99],
        empty=random(0, 0),
    )
    with pytest.raises(rnncell.Error, match=r"Einsum node would get an empty|division by zero"):
        graph_of(data).forward(random(1, 1))
    if operands == "rest, rest":
        inputs = {"x": random(3, 4)}
        assert_same(graph_of(data).run(inputs), oracle(data)(inputs))


@pytest.mark.parametrize("dtype", ["int32", "int64"])
@pytest.mark.parametrize("opset", [7, 18])
def test_the_lowest_integer_over_minus_one_wraps_around(dtype, opset):
    lowest = np.iinfo(dtype).min
    inputs = {
        "a": np.array([lowest, lowest, 7, 7, -7], dtype),
        "b": np.array([-1, 1, -1, -2, 2], dtype),
    }
    signature = f"({dtype}[n] a, {dtype}[n] b) => ({dtype}[n] y)"
    divide = onnx_bytes(signature + "{ q = Div(a, b)  y = Identity(q) }", opset)
    assert graph_of(divide).run(inputs)["y"].tolist() == [lowest, lowest, -7, -3, -3]
    remainder = onnx_bytes(signature + "{ y = Mod(a, b) }")
    assert graph_of(remainder).run(inputs)["y"].tolist() == [0, 0, 0, -1, 1]


def test_nor_does_that_division_end_the_process_among_the_constants_of_a_branch():
    data = onnx_bytes(
        """(int64[n] x) => (int64[n] y) {
            q = If(yes) <
                then_branch = a () => (int64[1] c) { c = Div(lowest, minus_one) },
                else_branch = b () => (int64[1] d) { d = Identity(lowest) }
            >
            y = Add(x, q)
        }""",
        yes=True,
        lowest=[-(2**63)],
        minus_one=[-1],
    )
    assert graph_of(data).run({"x": np.array([1])})["y"].tolist() == [1 - 2**63]


@pytest.mark.parametrize("shape", [(0, 3, 4), (3, 0, 4)])
def test_an_empty_main_input_is_refused(shape):
    graph = graph_of(recurrent_on_a_slice("GRU", 3))
    with pytest.raises(rnncell.TensorError, match="'x' is empty"):
        graph.forward(random(*shape))
    with pytest.raises(rnncell.TensorError, match="'x' is empty"):
        graph.cost({"x": shape})


def test_a_failing_node_is_named_plainly():
    graph = graph_of(onnx_bytes("(float[n] x) => (float[2] y) { [fold] y = Reshape(x, s) }", s=[2]))
    with pytest.raises(rnncell.TensorError, match=r"these inputs: node 'fold' \(Reshape\): "):
        graph.forward(random(3))
