"""Calls of a graph: by whichever way they run, they give what ONNX Runtime gives."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx.parser
import onnxruntime
import pytest

import rnncell
from rnncell.graphs import planning
from rnncell.graphs.running import sessions
from rnncell.graphs.running.sessions import Session
from tests.graphs.models import (
    STEP,
    STEP_DESCRIPTOR,
    assert_same,
    graph_of,
    onnx_bytes,
    oracle,
    random,
)

X = random(2, 4)
H = random(2, 3)
GAIN = np.array(2.0, np.float32)
LOOKUP = onnx_bytes(
    "(int64[3] ids) => (float[3, 2] y, int64[3] z) { y = Gather(E, ids)  z = Add(ids, ids) }",
    E=random(6, 2),
)


@pytest.fixture(scope="module", params=["slot program", "ONNX Runtime"])
def step(request):
    has_shapes = request.param == "slot program"
    graph = graph_of(STEP, STEP_DESCRIPTOR if has_shapes else {"constants": {"gain": 2.0}})
    assert graph.description.runs_on == request.param
    return graph


def test_it_shows_the_files_names(step):
    assert list(step.inputs) == ["x", "gain", "h"]
    assert list(step.outputs) == ["y", "h_n"]
    assert step.inputs["x"] == rnncell.TensorSpec("float32", ("n", 4))
    assert step.states == {"h": "h_n"}
    assert [spec.is_optional for spec in step.signature.inputs.values()] == [False, True, True]


@pytest.mark.parametrize(
    "inputs",
    [
        {"x": X},
        {"x": X, "h": H},
        {"h": H, "gain": GAIN, "x": X},
        {"x": X, "gain": np.array(3.0, np.float32)},
        {"x": X, "gain": 2},
        {"x": random(5, 4)},
        {"x": X.astype(np.float64), "h": H.tolist()},
        {"x": X.astype(">f4")},
        {"x": np.asfortranarray(X)},
        {"x": np.frombuffer(b"\0" + X.tobytes(), np.float32, offset=1).reshape(2, 4)},
    ],
)
def test_run(step, inputs):
    defaults = {"gain": GAIN, "h": np.zeros((len(inputs["x"]), 3))}
    complete = {
        name: np.array(value, "f4", order="C") for name, value in (defaults | inputs).items()
    }
    assert_same(step.run(inputs), oracle(STEP)(complete))


def test_forward_and_chosen_outputs(step):
    everything = step.run({"x": X})
    assert_same({"y": step.forward(X).out}, {"y": everything["y"]}, 0)
    assert_same(step.run({"x": X}, ["h_n"]), {"h_n": everything["h_n"]}, 0)


@pytest.mark.parametrize("gains", [None, [2.0, 2.0, 2.0], [2.0, 5.0, 2.0]])
def test_each_of_many_runs_has_the_bits_of_a_lone_one(step, gains):
    inputs = {"x": random(3, 2, 4), "h": random(3, 2, 3)}
    if gains:
        inputs["gain"] = np.array(gains, np.float32)
    many = step.run_many(inputs)
    for run in range(3):
        alone = step.run({name: array[run] for name, array in inputs.items()})
        assert_same({name: array[run] for name, array in many.items()}, alone, 0)


def test_the_runs_of_a_quantised_graph_do_not_share_a_scale():
    data = onnx_bytes(
        """(float[n, 4] x) => (float[n, 4] y) {
            q, scale, zero = DynamicQuantizeLinear(x)
            y = DequantizeLinear(q, scale, zero)
        }"""
    )
    x = np.stack([random(1, 4), random(1, 4, scale=1000)])
    assert_same({"y": graph_of(data).run_many({"x": x})["y"][0]}, oracle(data)({"x": x[0]}), 0)


def test_threads_may_share_a_graph(step):
    inputs = [{"x": random(2, 4, seed=seed)} for seed in range(200)]
    with ThreadPoolExecutor(4) as pool:
        for each, result in zip(inputs, pool.map(step.run, inputs), strict=True):
            assert_same(result, step.run(each), 0)


@pytest.mark.parametrize(
    ("inputs", "cause"),
    [
        ({}, "needs x"),
        ({"x": X, "z": X}, "no input 'z', only 'x', 'gain', 'h'"),
        ({"x": random(2, 5)}, r"'x' must have shape \(n, 4\), got \(2, 5\)"),
        ({"x": X[0]}, r"got \(4\)"),
        ({"x": X, "h": None}, "'h' must hold real numbers"),
        ({"x": X > 0}, "'x' must hold real numbers, got bool"),
        ({"x": [[1], [2, 3]]}, "not an array of numbers"),
        ({"x": X, "h": random(3, 3)}, "cannot run on these inputs.*Add"),
        (X, "must map names to tensors"),
    ],
)
def test_bad_inputs_are_named(step, inputs, cause):
    with pytest.raises(rnncell.TensorError, match=cause) as refusal:
        step.run(inputs)
    assert ".cc" not in str(refusal.value)
    assert ".h:" not in str(refusal.value)


def test_bad_outputs_and_runs_are_named(step):
    with pytest.raises(rnncell.UnknownTensorError, match="has no 'z'"):
        step.run({"x": X}, ["z"])
    with pytest.raises(rnncell.TensorError, match="same first axis"):
        step.run_many({"x": random(3, 2, 4), "h": random(4, 2, 3)})


def test_integers_keep_their_values_and_ids_are_checked():
    graph = graph_of(LOOKUP)
    assert graph.description.runs_on == "slot program"
    assert_same(graph.run({"ids": [0, -1, 5]}), oracle(LOOKUP)({"ids": np.array([0, -1, 5])}))
    with pytest.raises(rnncell.TensorError, match="Gather"):
        graph.run({"ids": [0, 6, 1]})
    with pytest.raises(rnncell.TensorError, match="run 1"):
        graph.run_many({"ids": [[0, 1, 2], [0, 6, 1]]})
    with pytest.raises(rnncell.TensorError, match="must hold integers, got float64"):
        graph.run({"ids": [0.5, 1, 2]})
    with pytest.raises(rnncell.TensorError, match="do not fit int64"):
        graph.run({"ids": np.array([2**63, 1, 2], np.uint64)})


def test_an_integer_that_no_slot_can_hold_goes_to_onnx_runtime():
    graph = graph_of(onnx_bytes("(int64[1] a) => (int64[1] b) { b = Add(a, a) }"))
    assert graph.description.runs_on == "slot program"
    assert graph.run_many({"a": [[3], [2**40 + 1]]})["b"].tolist() == [[6], [2**41 + 2]]


def test_a_slot_program_does_not_call_onnx_runtime(monkeypatch):
    graph = graph_of(STEP, STEP_DESCRIPTOR)
    monkeypatch.setattr(sessions.Session, "run", None)
    assert graph.run({"x": X, "gain": GAIN})["y"].shape == (2, 3)
    assert graph.run({"x": X.tolist(), "gain": 2})["y"].shape == (2, 3)
    assert graph.run_many({"x": X[None]})["y"].shape == (1, 2, 3)


def test_a_wrong_slot_program_does_not_serve(monkeypatch):
    trace = planning.trace

    def trace_wrongly(model, shapes, constants):
        return trace(model, shapes, {"gain": np.array(2.001, np.float32)})

    monkeypatch.setattr(planning, "trace", trace_wrongly)
    graph = graph_of(STEP, STEP_DESCRIPTOR)
    assert graph.description.runs_on == "ONNX Runtime"
    assert "differs from ONNX Runtime in 'y'" in graph.description.why
    assert_same(graph.run({"x": X, "h": H}), oracle(STEP)({"x": X, "h": H, "gain": GAIN}))


@pytest.mark.parametrize(
    ("size", "way"), [(6, "slot program"), (32, "ONNX Runtime"), (200, "ONNX Runtime")]
)
def test_a_large_convolution_stays_on_onnx_runtime(size, way):
    text = f"(float[1, 16, {size}, {size}] x) => (float[1, 16, ?, ?] y) {{ y = Conv(x, W) }}"
    description = graph_of(onnx_bytes(text, W=random(16, 16, 3, 3))).description
    assert description.runs_on == way
    if way == "ONNX Runtime":
        assert f"{16 * (size - 2) ** 2 * 16 * 9:,} multiply-adds" in description.why


@pytest.mark.parametrize("size", ["n", "3"])
def test_a_model_with_none_of_the_standard_operators(size):
    text = f"""<ir_version: 9, opset_import: ["ai.onnx.ml": 1]>
        model (float[{size}] x) => (float[{size}] y) {{ y = ai.onnx.ml.Binarizer(x) }}"""
    graph = graph_of(onnx.parser.parse_model(text).SerializeToString())
    assert graph.forward([-1, 0, 2]).out.tolist() == [0, 0, 1]


def test_a_large_result_is_the_callers_own():
    text = "(float[n] x) => (float[n] y, float[?] z) { y = Identity(x)  z = Identity(W) }"
    graph = graph_of(onnx_bytes(text, W=np.ones(10**5, np.float32)))
    x = np.ones(10**5, np.float32)
    for _ in range(2):
        for result in graph.run({"x": x}).values():
            assert result.all()
            result.fill(0)


def test_a_fourier_transform_with_an_empty_last_input():
    text = '(float[n, 8, 1] x) => (float[n, 8, 2] y) { y = DFT(x, eight, "") }'
    x = random(2, 8, 1)
    y = graph_of(onnx_bytes(text, opset=20, eight=8)).forward(x).out
    np.testing.assert_allclose(y[..., 0] + 1j * y[..., 1], np.fft.fft(x[..., 0]), atol=1e-5)


@pytest.mark.parametrize("name", ["backward", "weights", "set_weights", "layout", "binding"])
def test_what_only_cells_have_is_refused_by_name(step, name):
    with pytest.raises(rnncell.UnsupportedError, match=f"a graph has no {name.split('_')[-1]}"):
        getattr(step, name)()


def test_a_repeated_call_is_checked_as_strictly_as_the_first():
    graph = graph_of(onnx_bytes("(float[n, 2] x) => (float[n, 2] y) { y = Neg(x) }"))
    x = random(3, 2)
    for same in x, x, x.astype(np.float64), x.tolist(), np.asfortranarray(x):
        assert_same(graph.run({"x": same}), {"y": -x}, 0)
    for wrong in {"x": x.T}, {"x": x[:0]}, {"x": x > 0}, {"x": x, "z": x}, {}:
        with pytest.raises(rnncell.TensorError):
            graph.run(wrong)
    cancellation = rnncell.Cancellation()
    cancellation.cancel()
    with cancellation, pytest.raises(rnncell.CancelledError):
        graph.run({"x": x})


@pytest.mark.parametrize("batch", [1, 2])
def test_one_frame_with_open_sizes_runs_as_the_streams_program(monkeypatch, batch):
    graph = graph_of(STEP, {"constants": {"gain": 2.0}})
    assert graph.description.runs_on == "ONNX Runtime"
    assert "one frame of one stream" in graph.description.why
    inputs = {"x": random(batch, 4), "h": random(batch, 3)}
    expected = oracle(STEP)(inputs | {"gain": np.array(2, np.float32)})
    other_gain = inputs | {"gain": np.array(3, np.float32)}
    assert_same(graph.run(other_gain), oracle(STEP)(other_gain))

    sessions = []
    run = Session.run
    monkeypatch.setattr(Session, "run", lambda *given: sessions.append(1) or run(*given))
    assert_same(graph.run(inputs), expected)
    assert len(sessions) == (batch > 1)


@pytest.mark.parametrize(("rows", "threads"), [(2, 1), (5000, 2)])
def test_only_a_long_call_wakes_onnx_runtimes_threads(monkeypatch, rows, threads):
    data = onnx_bytes("(float[n, 32] x) => (float[n, 32] y) { y = MatMul(x, W) }", W=random(32, 32))
    graph = rnncell.Graph.from_bytes(data, threads=2)
    inputs = {"x": random(rows, 32)}
    expected = oracle(data)(inputs)
    used = []
    run = onnxruntime.InferenceSession.run

    def noting_threads(session, *given):
        used.append(session.get_session_options().intra_op_num_threads)
        return run(session, *given)

    monkeypatch.setattr(onnxruntime.InferenceSession, "run", noting_threads)
    assert_same(graph.run(inputs), expected)
    assert used == [threads]
