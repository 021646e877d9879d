"""The Open Inference Protocol byte by byte, with what real clients never send."""

import gzip
import json
import zlib

import numpy as np
import pytest

from tests import factories
from tests.engine.cases import dense, layer
from tests.service.api import assert_same_bits, ok

X = factories.inputs(factories.descriptor(), steps=6, batch=1)["x"]
LENGTH = "Inference-Header-Content-Length"


def tensor(array=X, name="x", **changes):
    fields = {"shape": array.shape, "datatype": "FP32", "data": array.ravel().tolist()}
    return {"name": name, **fields, **changes}


def in_bytes(size=X.nbytes, **changes):
    return tensor(data=None, parameters={"binary_data_size": size}, **changes)


def infer(api, *inputs, outputs=(), **parameters):
    outputs = [{"name": name} for name in outputs]
    message = {"inputs": inputs, "outputs": outputs, "parameters": parameters}
    return api.http.post("/v2/models/m/infer", json=message)


def post(api, body, **headers):
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    return api.http.post("/v2/models/m/infer", content=body, headers=headers)


def outputs_in(response):
    return {o["name"]: np.reshape(o["data"], o["shape"]) for o in ok(response)["outputs"]}


def refused(response, status, mentioning):
    assert (response.status_code, response.headers["content-type"]) == (status, "application/json")
    assert list(response.json()) == ["error"]
    assert mentioning in response.json()["error"]


def test_nested_data_a_byte_order_mark_and_strange_members_are_taken(api):
    expected = api.serve("m").forward(X)
    message = {"inputs": [tensor(data=X.tolist())], "model_name": "m", "id": "7"}
    reply = post(api, json.dumps(message, indent=1).replace("\n", "\r\n").encode("utf-8-sig"))
    for name, array in outputs_in(reply).items():
        assert_same_bits(array, getattr(expected, name))
    assert [sorted(o) for o in ok(reply)["outputs"]] == 3 * [["data", "datatype", "name", "shape"]]
    assert ok(reply)["id"] == "7"


def test_large_json_and_unaligned_bytes_give_the_same_bits(api):
    x = factories.inputs(factories.descriptor(), steps=3000, batch=4)["x"]
    expected = api.serve("m").forward(x).y
    assert_same_bits(outputs_in(infer(api, tensor(x)))["y"], expected)
    for padding in b"", b" ":
        text = json.dumps({"inputs": [in_bytes(x.nbytes, shape=x.shape)]}).encode() + padding
        reply = post(api, text + x.tobytes(), **{LENGTH: str(len(text))})
        assert_same_bits(outputs_in(reply)["y"], expected)


def test_each_mistake_is_named(api):
    api.serve("m")
    for inputs, cause in [
        ([], "needs x"),
        ([tensor(), tensor()], "twice"),
        ([tensor(), tensor(name="version")], "no input 'version', only 'x', 'h0', 'c0', 'lengths'"),
        ([tensor(datatype="BYTES")], "datatype must be one of"),
        ([tensor(datatype="INT32")], "must hold integers"),
        ([tensor(shape=[6, 1, 4])], "takes 24 values, but data has 30"),
        ([tensor(shape=[5, 1, 6])], "x must have shape"),
        ([tensor(shape=[-1, 1, 5])], "shape[0]"),
        ([tensor(shape=[2**31 - 1] * 7 + [0], data=[])], "input 'x'"),
        ([in_bytes(0, shape=[2**31 - 1] * 7 + [0])], "input 'x'"),
        ([tensor(data=["1"] * 30)], "expected numbers"),
        ([tensor(data={})], "must be a list"),
        ([tensor(data=None)], "either data or"),
        ([tensor(data=[1e39] * 30)], "float32"),
        ([in_bytes(4)], "takes 120 bytes"),
        ([in_bytes()], "the 0 bytes left"),
        ([tensor(parameters={"shared_memory_region": "a"})], "not supported"),
    ]:
        refused(infer(api, *inputs), 400, cause)
    refused(infer(api, tensor(), outputs=["z"]), 400, "no 'z'")
    for id in -1, 1.5, "a" * 129:
        refused(infer(api, tensor(), sequence_id=id), 400, "sequence_id")
    refused(infer(api, tensor(), sequence_start=True), 400, "non-zero")

    text = json.dumps({"inputs": [tensor()]}).encode()
    refused(post(api, text[:-1]), 400, "invalid JSON")
    refused(post(api, b'{"inputs": [{"data": ' + b"[" * 100_000), 400, "invalid JSON")
    refused(post(api, text + b"??", **{LENGTH: str(len(text))}), 400, "2 bytes follow")
    for length in "0", "-1", "many", str(len(text) + 1), "9" * 5000:
        refused(post(api, text, **{LENGTH: length}), 400, LENGTH)

    refused(api.http.get("/v2/models/other"), 404, "no cell named 'other'")
    refused(api.http.get("/v2/models/a%00b/config"), 400, "name")
    refused(api.http.get("/v2/models/m/versions/2"), 404, "nothing answers")
    refused(api.http.get("/v2/models/m/infer"), 405, "nothing answers")
    refused(api.http.post("/v2/repository/index", json=[]), 400, "ready")


def test_a_compressed_body_is_whole_and_bounded(start_app):
    api = start_app(max_body_bytes=10_000)
    expected = api.serve("m").forward(X).y
    text = json.dumps({"inputs": [tensor()]}).encode()
    reply = post(api, gzip.compress(text.ljust(10_000)), content_encoding="gzip")
    assert_same_bits(outputs_in(reply)["y"], expected)
    assert "content-encoding" not in reply.headers  # though httpx accepts several
    refused(post(api, gzip.compress(text.ljust(10_001)), content_encoding="gzip"), 413, "inflates")
    for body in zlib.compress(text)[:-2], zlib.compress(text) + b"more", text:
        refused(post(api, body, content_encoding="deflate"), 400, "deflate")
    refused(post(api, text, content_encoding="br"), 415, "gzip or deflate")


def test_only_the_probes_need_no_key(start_app):
    api = start_app(admin_key="secret")
    assert ok(api.http.get("/v2/health/live")) == {"live": True}
    assert api.http.get("/v2/health/ready").status_code in (200, 503)
    for reply in api.http.get("/v2"), infer(api, tensor()), api.http.post("/v2/repository/index"):
        refused(reply, 401, "key")


@pytest.mark.parametrize("format", ["tnc", "ntc", "packed"])
def test_a_sequence_is_a_batch_of_one_in_the_cells_format(api, format):
    blocks = {"block_c": 2, "block_k": 4}
    cell = api.serve("m", factories.descriptor("lstm", 6, 8, activation_format=format, **blocks))
    given = factories.inputs(cell.descriptor, steps=6, batch=1)
    expected = cell.forward_time_major(**given)
    states = [tensor(given[name], name) for name in ("h0", "c0")]
    for start, stop in (0, 1), (1, 1), (1, 6):
        x = cell.layout("x", stop - start, 1).pack(given["x"][start:stop])
        inputs = [tensor(x), *([] if start else states)]
        reply = infer(api, *inputs, outputs=["y", "c_n"], sequence_id=1, sequence_start=not start)
        y = cell.layout("y", stop - start, 1).pack(expected.y[start:stop])
        assert_same_bits(outputs_in(reply)["y"], y)
    assert_same_bits(outputs_in(reply)["c_n"], expected.c_n)
    two_rows = cell.layout("x", 1, 2).pack(np.zeros((1, 2, 6), np.float32))
    refused(infer(api, tensor(two_rows), sequence_id=1), 400, "batch of one")


def test_attention_goes_with_or_without_its_width(api):
    cell = api.serve("m", factories.descriptor("gru", attention=True))
    attention = factories.inputs(cell.descriptor, steps=6, batch=1)["attention"]
    for given in attention, attention[..., 0]:
        reply = infer(api, tensor(), tensor(given, "attention"), sequence_id=1, sequence_start=True)
        assert_same_bits(outputs_in(reply)["y"], cell.forward(X, attention=attention).y)


def test_a_refused_request_leaves_its_sequence_as_it_was(api):
    y = api.serve("m").forward(X).y
    wide = tensor(np.zeros((1, 1, 9)))
    refused(infer(api, wide, sequence_id=1, sequence_start=True), 400, "5 numbers")
    assert ok(api.get("m/streams"))["streams"] == []
    ok(infer(api, tensor(X[:2]), sequence_id=1, sequence_start=True))
    refused(infer(api, wide, sequence_id=1, sequence_start=True), 400, "shape")
    refused(infer(api, wide, sequence_id=1, sequence_end=True), 400, "5 numbers")
    refused(infer(api, tensor(), outputs=["gate_i"], sequence_id=1), 400, "only y, h_n, c_n")
    refused(infer(api, tensor(), tensor(y[:1], "h0"), sequence_id=1), 400, "first request")
    refused(infer(api, tensor(), tensor(name="lengths"), sequence_id=1), 400, "no lengths")
    assert_same_bits(outputs_in(infer(api, tensor(X[2:]), sequence_id=1))["y"], y[2:])


def test_seq_makes_starts_and_steps_safe_to_repeat(api):
    y = api.serve("m").forward(X).y
    for seq in 1, 1, 2, 2, 3:
        x = tensor(X[seq - 1 : seq])
        reply = infer(api, x, sequence_id="a", sequence_start=seq == 1, seq=seq)
        assert_same_bits(outputs_in(reply)["y"], y[seq - 1 : seq])
        assert ok(reply)["parameters"] == {"seq": seq}
    refused(infer(api, tensor(X[:1]), sequence_id="a", sequence_start=True, seq=1), 409, "at seq 3")
    assert ok(api.get("m/streams/a"))["seq"] == 3


def test_a_start_never_replaces_a_stream_that_was_opened_otherwise(api):
    api.serve("m")
    ok(api.open("m", "7"))
    refused(infer(api, tensor(), sequence_id=7, sequence_start=True), 409, "open already")
    assert ok(api.get("m/streams/7"))["seq"] == 0


def test_an_empty_tensor_cannot_have_any_other_sizes(api):
    api.serve("m")
    shape = [2**31 - 1, 2**31 - 1, 0]
    for h0 in tensor(name="h0", shape=shape, data=[]), in_bytes(0, name="h0", shape=shape):
        refused(infer(api, tensor(), h0), 400, "non-zero sizes")


def test_a_worker_that_lags_behind_an_upload_answers_as_the_current_version(api, monkeypatch):
    pooled = factories.descriptor(output_layers=[layer("last_step"), dense(7, 2)])
    api.serve("m", pooled)
    loaded = api.http.app_state["service"].loaded
    earlier = loaded.latest("m")
    cell = api.serve("m", factories.descriptor(output_layers=[dense(7, 2)]))
    ok(infer(api, tensor(X[:2]), sequence_id=1, sequence_start=True))
    monkeypatch.setattr(loaded, "latest", lambda _: earlier)  # as until its next refresh
    reply = infer(api, tensor(X[2:]), sequence_id=1)
    assert_same_bits(outputs_in(reply)["out"], cell.forward(X).out[2:])
