"""Audio over HTTP: forward, and stored streams. The same model in this process gives the bits."""

import re

import numpy as np
import onnx
import pytest

import rnncell
from rnnserve.client import Client, Conflict
from tests.audio.models import graph_of, noise, smoother
from tests.engine.processes import ROOT
from tests.service.api import JSON, MSGPACK, assert_same_bits, ok, refused

MODELS = {
    "enhancer": (smoother(33), {"window": "hann", "input": "magnitude", "output": "mask"}),
    "detector": (smoother(64, 2), {}),
}


@pytest.fixture(params=MODELS)
def graph(request):
    model, fields = MODELS[request.param]
    return graph_of(model, frame=64, hop=16, **fields)


@pytest.fixture
def api(start_app, graph):
    api = start_app()
    ok(api.put_file("m", graph.to_bytes()))
    return api


def pcm(count, seed=0):
    return (noise(count, seed) * 32768).astype(np.int16)


def test_forward_takes_floats_and_pcm(api, graph):
    x = pcm(100)
    expected = graph.forward(x).out
    assert_same_bits(ok(api.forward("m", x=x))["out"], expected)
    assert_same_bits(ok(api.forward("m", JSON, x=x / 32768))["out"], expected)
    refused(api.forward("m", JSON, x=x), 422, "invalid_tensor", "full scale")


def test_every_step_can_be_repeated_also_after_a_restart(api, start_app, graph):
    """The sizes lead to steps that are logged, remembered, and computed again."""
    sizes = [5, 0, 20, 16, 1, 40, 100, 3, 3000, 7, 31]
    x = pcm(sum(sizes))
    ok(api.open("m", "s"))
    parts = []
    for seq, chunk in enumerate(np.split(x, np.cumsum(sizes)[:-1]), 1):
        end = seq == len(sizes)
        parts.append(ok(api.step("m", "s", chunk, seq, end=end))["out"])
        if seq % 3 == 2:
            api = start_app()
        assert_same_bits(ok(api.step("m", "s", chunk, seq, end=end))["out"], parts[-1])
    assert_same_bits(np.concatenate(parts), graph.forward(x).out)
    refused(api.step("m", "s", chunk, seq), 409, "seq_conflict")
    refused(api.step("m", "s", chunk, seq + 1), 409, "stream_ended")
    refused(api.step("m", "s", chunk[:0], "any", end=True), 409, "stream_ended")
    assert ok(api.get("m/streams/s"))["seq"] == seq


@pytest.mark.parametrize("encoding", [JSON, MSGPACK])
def test_an_end_needs_no_samples_and_the_states_carry_the_unused_ones(api, graph, encoding):
    x = noise(70)
    ok(api.open("m", "s"))
    first = ok(api.step("m", "s", x, 1, encoding))["out"]
    ok(api.open("m", "fork", fork_of="s"))
    ok(api.open("m", "copy", states=ok(api.get("m/streams/s"))["states"]))
    for id in "s", "fork", "copy":
        rest = ok(api.send("POST", f"m/streams/{id}/step", {"seq": "any", "end": True}, encoding))
        assert_same_bits(np.concatenate([first, rest["out"]]), graph.forward(x).out)


def test_many_streams_have_their_own_lengths_ends_and_failures(api, graph):
    ids = list("abcde")
    alone = [graph.stream() for _ in ids]
    for id in ids:
        ok(api.open("m", id))

    def step(x, seq, lengths, ends, errors):
        fields = {"lengths": np.array(lengths), "end": ends}
        reply = ok(api.step_many("m", ids, x, seq, **fields))
        assert {int(row): error["code"] for row, error in reply["errors"].items()} == errors
        assert len(reply["out"]) == max(reply["out_lengths"])
        for row, length in enumerate(reply["out_lengths"]):
            assert not reply["out"][length:, row].any()
            if row in errors:
                assert length == 0
            else:
                expected = alone[row].step(x[: lengths[row], row], end=ends[row])
                assert_same_bits(reply["out"][:length, row], expected)
        again = ok(api.step_many("m", ids, x, seq, **fields))
        assert again["out_lengths"] == reply["out_lengths"]
        assert_same_bits(again["out"], reply["out"])

    step(pcm(1000).reshape(-1, 5), [1] * 5, [200, 0, 7, 90, 64], [False] * 4 + [True], {})
    x = noise(500).reshape(-1, 5)
    x[99, 0] = 1024  # which must not pass for an end
    x[3, 1] = np.nan
    x[50:, 2] = np.inf  # past its length
    errors = {0: "invalid_tensor", 1: "invalid_tensor", 4: "stream_ended"}
    step(x, [2] * 5, [100, 100, 50, 33, 100], [False, False, True, False, False], errors)


def test_what_is_not_audio_is_refused_and_moves_nothing(api):
    ok(api.open("m", "s"))
    refused(api.step("m", "s", noise(20).reshape(10, 2), 1), 422, "invalid_tensor", "one channel")
    refused(api.step("m", "s", pcm(20), 1, JSON), 422, "invalid_tensor", "full scale")
    refused(api.step("m", "s", np.float32(pcm(20)), 1), 422, "invalid_tensor", "full scale is 1")
    refused(api.step("m", "s", noise(9), 1, end=1), 422, "invalid_request", "end")
    ok(api.step("m", "s", np.zeros(9, int), 1, JSON))  # as JavaScript writes silence
    ok(api.put_file("plain", smoother(2).SerializeToString()))
    ok(api.open("plain", "s"))
    refused(api.step("plain", "s", noise(2)[None], 1, end=True), 422, "invalid_request", "audio")
    refused(api.step("plain", "s", noise(2), 1), 422, "invalid_tensor", "(T, C) numbers")


def test_a_stream_migrates_only_to_the_same_framing(api, graph):
    x = noise(100)
    ok(api.open("m", "s"))
    first = ok(api.step("m", "s", x[:70], 1))["out"]
    model, fields = MODELS["enhancer" if graph.descriptor.audio.gives_samples else "detector"]
    ok(api.put_file("m", graph_of(model, frame=64, hop=16, rate=16_000, **fields).to_bytes()))
    refused(api.send("POST", "m/streams/s/migrate", {}), 409, "version_conflict", "audio")
    renamed = onnx.ModelProto(producer_name="later")
    renamed.MergeFrom(model)
    ok(api.put_file("m", graph_of(renamed, frame=64, hop=16, **fields).to_bytes()))
    ok(api.send("POST", "m/streams/s/migrate", {}))
    rest = ok(api.step("m", "s", x[70:], 2, end=True))["out"]
    assert_same_bits(np.concatenate([first, rest]), graph.forward(x).out)


def test_the_end_of_a_v2_sequence_ends_its_audio(api, graph):
    x = pcm(100)
    parts = []
    for chunk, flag in (x[:70], "sequence_start"), (x[70:], "sequence_end"):
        tensor = {"name": "x", "datatype": "INT16", "shape": [len(chunk)], "data": chunk.tolist()}
        message = {"inputs": [tensor], "parameters": {"sequence_id": 1, flag: True}}
        [out] = ok(api.http.post("/v2/models/m/infer", json=message))["outputs"]
        parts.append(np.reshape(out["data"], out["shape"]))
    assert_same_bits(np.concatenate(parts), graph.forward(x).out)


@pytest.mark.parametrize("websocket", [False, True])
def test_the_client(server, name, graph, websocket):
    x = pcm(300).reshape(-1, 2)
    with Client(server.url, websocket=websocket) as client:
        client.push(name, graph)
        with client.streams(name, 2) as streams:
            client.step(streams, x, [100, 150], end=np.array([False, True]))
            assert_same_bits(streams[1].out, graph.forward(x[:, 1]).out)
            parts = [streams[0].out, streams[0].step(x[100:, 0], end=True)]
            assert_same_bits(np.concatenate(parts), graph.forward(x[:, 0]).out)
            with pytest.raises(Conflict, match="has ended"):
                streams[0].step(x[:, 0])


def test_the_manuals_code_runs(server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    manual = (ROOT / "docs/audio.md").read_text("utf-8")
    code = "\n".join(re.findall(r"```python\n(.*?)```", manual, re.DOTALL))
    exec(code.replace("127.0.0.1:8000", f"127.0.0.1:{server.port}"), {})


@pytest.mark.slow
def test_serve_joins_and_suggests_and_an_upload_takes_a_shipped_name(start_server, shared):
    stages = [shared / f"models/dtln/model_{number}.onnx" for number in (1, 2)]
    server = start_server(*stages, "--join", "--descriptor", "dtln")
    x = pcm(2000)
    out = ok(server.api.forward("model_1", x=x))["out"]
    assert_same_bits(out, rnncell.join(stages, "dtln").forward(x).out)
    silero = shared / "models/silero_vad/silero_vad.onnx"
    info = ok(server.api.put_file("vad?descriptor=silero-8k", silero.read_bytes()))
    assert info["descriptor"]["audio"]["rate"] == 8000
    server.kill()
    assert "--descriptor silero" in start_server(silero).log.read_text()
