"""Graphs that take a whole sequence, written by hand, against ONNX Runtime on all of it."""

import numpy as np
import pytest

import rnncell
from tests.graphs.models import graph_of, onnx_bytes, oracle, random
from tests.streaming.checks import assert_bits_do_not_depend_on_cuts, assert_close

GRU = {"W": random(1, 9, 4), "R": random(1, 9, 3)}

# Two inputs and two outputs, as an encoder has. Time is not first, and its axes have other names.
ENCODER = onnx_bytes(
    """(float[1, 2, a, 2] bands, float[b, 1, 4] side)
        => (float[c, 1, 1, 3] y, float[1, 2, d, 2] skip) {
        skip = Conv<pads=[2, 0, 0, 0]>(bands, K)
        by_step = Transpose<perm=[2, 0, 1, 3]>(skip)
        flat = Reshape(by_step, shape)
        x = Add(flat, side)
        y = GRU<hidden_size=3>(x, W, R)
    }""",
    K=random(2, 2, 3, 1),
    shape=[-1, 1, 4],
    **GRU,
)


def test_further_inputs_and_outputs_have_their_own_time_axes():
    graph = graph_of(ENCODER)
    bands = random(1, 2, 10, 2)
    side = random(10, 1, 4)
    expected = oracle(ENCODER)({"bands": bands, "side": side})
    x = bands.transpose(2, 0, 1, 3).reshape(10, 4)
    outputs = assert_bits_do_not_depend_on_cuts(graph, x, {"side": side[:, 0]})
    assert_close(outputs["y"], expected["y"].reshape(10, 3))
    assert_close(outputs["skip"], expected["skip"].transpose(2, 0, 1, 3).reshape(10, 4))


def test_an_input_without_time_must_be_said_to_be_no_state():
    data = onnx_bytes(
        """(float[t, 1, 4] x, float[1, 1, 3] h0) => (float[t, 1, 1, 3] y) {
            y = GRU<hidden_size=3>(x, W, R, "", "", h0) }""",
        **GRU,
    )
    with pytest.raises(rnncell.UnsupportedError, match="no output continues 'h0'"):
        graph_of(data).stream()
    x = random(5, 1, 4)
    h0 = random(1, 1, 3)
    out = graph_of(data, {"states": {}}).stream().step(x[:, 0], {"h0": h0[0].repeat(5, 0)})
    assert_close(out, oracle(data)({"x": x, "h0": h0})["y"].reshape(5, 3))


@pytest.mark.parametrize(("steps", "reach"), [("t", 1), ("t", 300), (400, 2)])
def test_states_are_added_to_those_of_the_file(steps, reach):
    data = onnx_bytes(
        f"""(float[1, 4, {steps}] x, float[1, 1, 3] h)
            => (float[{steps}, 1, 1, 3] y, float[1, 1, 3] h_n) {{
            filtered = Conv<pads=[{reach}, 0], dilations=[{reach}]>(x, K)
            by_step = Transpose<perm=[2, 0, 1]>(filtered)
            y, h_n = GRU<hidden_size=3>(by_step, W, R, "", "", h)
        }}""",
        K=random(4, 4, 2),
        **GRU,
    )
    x = random(1, 4, 400)
    h = random(1, 1, 3)
    expected = oracle(data)({"x": x, "h": h})
    stream = graph_of(data).stream({"h": h})
    assert list(stream.states) == ["h", "filtered.history"]
    assert_close(stream.step(x[0].T), expected["y"].reshape(400, 3))
    assert_close(stream.states["h"], expected["h_n"])


def test_a_file_that_keeps_its_own_history_runs_a_step_at_a_time():
    data = onnx_bytes(
        """(float[1, 2, t] x, float[1, 2, 2] cache) => (float[1, 2, t] y, float[1, 2, 2] cache_n) {
            joined = Concat<axis=2>(cache, x)
            y = Conv(joined, K)
            cache_n = Slice(joined, start, end, axis)
        }""",
        K=random(2, 2, 3),
        start=[-2],
        end=[2**62],
        axis=[2],
    )
    x = random(1, 2, 8)
    expected = oracle(data)({"x": x, "cache": np.zeros((1, 2, 2), np.float32)})
    assert_close(graph_of(data).stream().step(x[0].T), expected["y"][0].T)


def test_an_open_axis_that_is_not_the_states_batch_needs_its_size():
    data = onnx_bytes(
        """(float[t, 1, bins] x) => (float[t, 1, 1, 3] y) {
            level = ReduceMean(x, last)
            y = GRU<hidden_size=3>(level, W, R)
        }""",
        last=[2],
        W=random(1, 9, 1),
        R=GRU["R"],
    )
    with pytest.raises(rnncell.UnsupportedError, match="'x' has open sizes"):
        graph_of(data).stream()
    x = random(4, 1, 5)
    out = graph_of(data, {"shapes": {"x": [100, 1, 5]}}).stream().step(x[:, 0])
    assert_close(out, oracle(data)({"x": x})["y"].reshape(4, 3))


def test_a_frame_too_large_for_a_slot_program_runs_on_onnx_runtime(monkeypatch):
    monkeypatch.setattr("rnncell.graphs.analysis.costs._MOST_WORK_OF_PROGRAM", 1)
    graph = graph_of(ENCODER)
    assert graph.description.stream.runs_on == "ONNX Runtime"
    x = random(10, 4)
    outputs = assert_bits_do_not_depend_on_cuts(graph, x, {"side": x}, others=2)
    bands = x.reshape(10, 1, 2, 2).transpose(1, 2, 0, 3)
    assert_close(outputs["y"], oracle(ENCODER)({"bands": bands, "side": x[:, None]})["y"][:, 0, 0])


def test_a_scan_along_time_carries_its_state():
    data = onnx_bytes(
        """(float[2, t] x) => (float[2, t] y, float[2] last) {
            last, y = Scan<num_scan_inputs=1, scan_input_axes=[1], scan_output_axes=[-1],
                body = step (float[2] level, float[2] frame) => (float[2] next, float[2] out) {
                    kept = Mul(level, decay)
                    next = Add(kept, frame)
                    out = Tanh(next)
                }>(start, x)
        }""",
        start=np.float32([1, -2]),
        decay=np.float32(0.9),
    )
    x = random(2, 12)
    expected = oracle(data)({"x": x})
    outputs = assert_bits_do_not_depend_on_cuts(graph_of(data), np.ascontiguousarray(x.T))
    assert_close(outputs["y"], expected["y"].T)
    assert_close(outputs["last"][-1], expected["last"])
