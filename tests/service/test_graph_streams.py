"""Streams of graphs on every transport. They have the bits of a stream in this process."""

import numpy as np
import pytest

from tests.graphs.models import STEP, graph_of, oracle, random
from tests.service import test_v2 as v2
from tests.service.api import ENCODINGS, assert_same_bits, ok, pack, refused, unpack
from tests.service.graphs import assert_outputs_close, onnx_file
from tests.service.test_inference import FORECASTER
from tests.streaming.test_frames import FURTHER, IDS, TAGGER_STATES, tagger
from tests.streaming.test_last_step import FILES
from tests.streaming.test_sequences import ENCODER

X = random(8, 4)
SIDE = random(8, 4, seed=1)


def serve(api, data, descriptor=None):
    graph = graph_of(data, descriptor)
    ok(api.put_file("m", graph.to_bytes()))
    return graph


def stepped(graph, x, inputs):
    stream = graph.stream()
    stream.step(x, inputs)
    return stream


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_steps_repeats_and_states_survive_a_restart(start_app, encoding):
    api = start_app()
    local = stepped(serve(api, ENCODER), X, {"side": SIDE})
    ok(api.open("m", "s"))
    for seq, chunk in enumerate([slice(0, 1), slice(1, 5), slice(5, 5), slice(5, 8)], 1):
        inputs = {"side": SIDE[chunk].tolist()}
        for _ in range(2):
            reply = ok(api.step("m", "s", X[chunk], seq, encoding, inputs=inputs))
            assert (list(reply), list(reply["outputs"])) == (["out", "outputs", "seq"], ["skip"])
            if chunk.stop > chunk.start:
                assert_same_bits(reply["out"], local.out[chunk])
                assert_same_bits(reply["outputs"]["skip"], local.outputs["skip"][chunk])
        if seq == 2:
            api = start_app()

    states = ok(api.get("m/streams/s"))["states"]
    assert list(states) == list(local.states)
    ok(api.open("m", "t", encoding, states={n: np.asarray(s).tolist() for n, s in states.items()}))
    reply = ok(api.step("m", "t", X, 1, inputs={"side": SIDE}))
    assert_same_bits(reply["out"], local.step(X, {"side": SIDE}))


@pytest.mark.parametrize("runs_on", ["slot program", "ONNX Runtime"])
def test_many_streams_fail_and_move_by_themselves(api, runs_on):
    local = stepped(serve(api, tagger(runs_on), TAGGER_STATES), IDS, FURTHER)
    for id in "pqr":
        ok(api.open("m", id))
    ids = np.stack([IDS] * 3, 1)
    ids[4, 1] = 5
    inputs = {name: np.stack([x] * 3, 1) for name, x in FURTHER.items()}
    reply = ok(api.step_many("m", list("pqr"), ids, [1] * 3, inputs=inputs, lengths=[9, 9, 2]))
    assert (reply["seq"], reply["errors"]["1"]["code"]) == ([1, None, 1], "invalid_tensor")
    assert_same_bits(reply["out"][:, 0], local.out)
    assert_same_bits(reply["outputs"]["best"][:, 0], local.outputs["best"])
    assert_same_bits(reply["out"][:2, 2], local.out[:2])
    assert not reply["out"][2:, 2].any()
    assert not reply["out"][:, 1].any()

    with api.http.websocket_connect("ws://127.0.0.1/v1/cells/m/ws") as socket:
        socket.send_bytes(pack({"id": 1, "stream": "q", "x": IDS, "inputs": FURTHER, "seq": 1}))
        reply = unpack(socket.receive_bytes())
    assert_same_bits(reply["out"], local.out)
    assert_same_bits(reply["outputs"]["best"], local.outputs["best"])


def test_refused_steps_and_opens(api):
    serve(api, ENCODER)
    refused(api.open("m", "s", states={"h": X}), 422, "invalid_request", "'h'")
    refused(api.open("m", "s", states={"y.h": X}), 422, "invalid_tensor", "(1, 1, 3)")
    ok(api.open("m", "s"))
    for inputs, code, cause in [
        ({}, "invalid_tensor", "needs side"),
        ({"side": SIDE[:2]}, "invalid_tensor", "side must have shape"),
        ({"side": SIDE[:, :3]}, "invalid_tensor", "side must hold 4 numbers"),
        ({"side": SIDE * np.float32("inf")}, "invalid_tensor", "side holds NaN"),
        ({"side": SIDE, "other": SIDE}, "invalid_request", "no input 'other'"),
        ({"side": SIDE, "bands": X}, "invalid_request", "give it as x"),
    ]:
        refused(api.step("m", "s", X, 1, inputs=inputs), 422, code, cause)
    twice = api.step("m", "s", X, 1, inputs={"side": SIDE}, side=SIDE)
    refused(twice, 422, "invalid_request", "given twice")
    assert ok(api.get("m/streams/s"))["seq"] == 0


def test_tensors_may_have_the_names_of_a_messages_fields(api):
    data = onnx_file("""
        odd (float[1] a, float[1] x, float[1] seq) => (float[1] y, float[1] out, float[1] id) {
            y = Sub(a, x)
            out = Neg(y)
            id = Add(seq, y)
        }""")
    serve(api, data, {"states": {"seq": "id"}})
    ok(api.open("m", "s", states={"seq": [10.0]}))
    reply = ok(api.step("m", "s", [[5.0]], 1, inputs={"x": [2.0]}))
    assert (reply["out"].tolist(), reply["outputs"]["out"].tolist()) == ([[3]], [[-3]])
    info = ok(api.get("m/streams/s"))
    assert (info["id"], info["seq"], info["states"]["seq"].tolist()) == ("s", 1, [13])


def sequence(api, inputs, outputs=(), **flags):
    tensors = [v2.tensor(np.asarray(array), name) for name, array in inputs.items()]
    return v2.infer(api, *tensors, outputs=outputs, sequence_id=1, **flags)


def test_a_sequence_has_the_files_names_and_shapes(api):
    serve(api, ENCODER)
    bands = random(1, 2, 8, 2)
    side = random(8, 1, 4)
    first = sequence(api, {"bands": bands[:, :, :3], "side": side[:3]}, sequence_start=True)
    rest = sequence(api, {"bands": bands[:, :, 3:], "side": side[3:]}, sequence_end=True)
    parts = [v2.outputs_in(first), v2.outputs_in(rest)]
    axes = {"y": 0, "skip": 2}
    joined = {n: np.concatenate([part[n] for part in parts], axis) for n, axis in axes.items()}
    assert_outputs_close(joined, oracle(ENCODER)({"bands": bands, "side": side}))


def test_a_sequence_keeps_the_files_states_and_takes_its_constants(api):
    serve(api, STEP, {"constants": {"gain": 2.0}})
    gain = np.array(2, np.float32)
    h = random(1, 3)
    for step in range(3):
        inputs = {"x": X[step : step + 1], "gain": gain}
        expected = oracle(STEP)(inputs | {"h": h})
        given = inputs if step else inputs | {"h": h}
        reply = sequence(api, given, ["y", "h_n"], sequence_start=not step)
        assert_outputs_close(v2.outputs_in(reply), expected)
        h = expected["h_n"]
    v2.refused(sequence(api, {"x": X[:1], "gain": gain + 1}), 400, "the descriptor's constant")
    v2.refused(sequence(api, {"x": X[:2]}), 400, "has shape (1, 4)")


def test_a_sequence_of_a_graph_of_fixed_length_takes_any_chunk(api):
    path = FILES / "onnx-states-last-step-legacy" / "model.onnx"
    out = serve(api, path.read_bytes()).stream().step(X)
    for _ in range(2):  # the second start replaces the first
        ok(sequence(api, {"x": X[None, :2]}, sequence_start=True))
    bad = v2.tensor(X[None, :2], data=[1e39] * 8)
    v2.refused(v2.infer(api, bad, sequence_id=1, sequence_start=True), 400, "x")
    assert_same_bits(v2.outputs_in(sequence(api, {"x": X[None, 2:]}))["out"], out[-1:])


def test_a_cell_with_a_head_on_the_last_step(api):
    cell = api.serve("m", FORECASTER)
    x = random(6, 1, 5)
    ok(api.open("m", "s"))
    assert_same_bits(ok(api.step("m", "s", x[:, 0], 1))["out"][-1:], cell.forward(x).out)
    ok(sequence(api, {"x": x[:2]}, sequence_start=True))
    assert_same_bits(v2.outputs_in(sequence(api, {"x": x[2:]}))["out"], cell.forward(x).out)
