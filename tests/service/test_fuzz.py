"""Damaged and strange requests get a refusal: never a 5xx, a crash or a hang."""

import io
import json
import os
import random
import subprocess
import sys
import zipfile

import msgpack
import numpy as np
import pytest
import safetensors.numpy

from tests import factories, optional
from tests.service.api import JSON, MSGPACK, ok, pack, packed

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 150))
LSTM = factories.descriptor("lstm", 2, 3)
INPUTS = factories.inputs(LSTM, 2, 2, ragged=True)
X, WEIGHTS = INPUTS["x"], factories.weights(LSTM)
FILE = "application/octet-stream"


def nested(depth, wrap):
    value = 0
    for _ in range(depth):
        value = wrap(value)
    return value


STRANGE = [
    *(None, True, 0, 1, -1, 0.5, 1e39, 1e308, 5e-324, 2**31 - 1, 2**31, 2**63, 2**64 - 1, -(2**63)),
    *("", "any", "é\0", "x" * 300, "int8", "uint64", "bfloat16", "BF16", "I64", "F8_E4M3", "INT8"),
    *([], [[]], [[[]]], [0], [1, 1], [[1], []], [None], ["x"], [2**31 - 1] * 7 + [0], [0, 2**40]),
    *({}, {"": {}}, nested(9, lambda v: [v]), nested(300, lambda v: {"a": v})),
]


def with_strange_member(value, rng):
    """One member, at any depth, is replaced, dropped or added."""
    if not isinstance(value, dict | list | tuple) or not value or rng.random() < 0.15:
        return rng.choice(STRANGE)
    if not isinstance(value, dict):
        return list(with_member_changed(dict(enumerate(value)), rng).values())
    return with_member_changed(value, rng)


def with_member_changed(members, rng):
    key, chance = rng.choice(list(members)), rng.random()
    if chance < 0.1:
        return {other: member for other, member in members.items() if other != key}
    if chance < 0.15:
        return members | {rng.choice(["scale", "shift", "attention", "?"]): rng.choice(STRANGE)}
    return members | {key: with_strange_member(members[key], rng)}


def with_damaged_bytes(data, rng):
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(data) + 1)
        new = rng.choice([rng.randbytes(1), b"\xff" * 4, bytes(4), b"9", b"-", b"(", b""])
        data[at : at + (len(new) if rng.random() < 0.8 else rng.choice([0, 9, 9999]))] = new
    return bytes(data)


def message(method, path, fields, media_type):
    encode = pack if media_type == MSGPACK else lambda value: json.dumps(value).encode()

    def make(rng):
        if rng.random() < 0.7:
            body = encode(with_member_changed(fields, rng))
        else:
            body = with_damaged_bytes(encode(fields), rng)
        return method, f"/v1/cells{path}", body, {"content-type": media_type}

    return make


def safetensors_file(path, data):
    size = int.from_bytes(data[:8], "little")
    header, tensors = json.loads(data[8 : 8 + size]), data[8 + size :]

    def make(rng):
        text = json.dumps(with_member_changed(header, rng)).encode()
        rebuilt = len(text).to_bytes(8, "little") + text + tensors
        body = rebuilt if rng.random() < 0.6 else with_damaged_bytes(data, rng)
        return "PUT", path, body, {"content-type": FILE}

    return make


def npz_file(rng):
    """Damage to an array is made before it is zipped, or the checksum would catch it all."""
    file, in_array = io.BytesIO(), rng.random() < 0.5
    method = rng.choice([zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_LZMA])
    with zipfile.ZipFile(file, "w", method) as archive:
        for name, array in WEIGHTS.items():
            np.save(entry := io.BytesIO(), array)
            data = entry.getvalue()
            if in_array and name == "b":
                data = with_damaged_bytes(data[:80], rng) + data[80:]
            archive.writestr(zipfile.ZipInfo(f"{name}.npy"), data, method)
    body = file.getvalue() if in_array else with_damaged_bytes(file.getvalue(), rng)
    return "PUT", "/v1/cells/a/weights", body, {"content-type": FILE}


def v2_binary(rng):
    x = {"name": "x", "shape": [2, 1, 2], "datatype": "FP32"}
    fields = {
        "inputs": [x | {"parameters": {"binary_data_size": 16}}],
        "outputs": [{"name": "y", "parameters": {"binary_data": True}}],
        "parameters": rng.choice([{}, {"sequence_id": 7, "sequence_start": True, "seq": "any"}]),
    }
    in_bytes = rng.random() < 0.3
    text = json.dumps(fields if in_bytes else with_member_changed(fields, rng)).encode()
    body, headers = text + X[:, 0].tobytes(), {"inference-header-content-length": str(len(text))}
    return (
        "POST",
        "/v2/models/a/infer",
        with_damaged_bytes(body, rng) if in_bytes else body,
        headers,
    )


CELL = factories.cell(LSTM)
CODES = packed(np.ones((2, 2), np.uint8), scale=2.0, shift=1.0)
AS_MAPS = {name: packed(array) for name, array in INPUTS.items()}
NARROW = {"output_dtype": {"dtype": "int8", "scale": 9, "shift": 0}}
MANY = {"streams": ["s", "t"], "seq": ["any", 1], "epoch": [None, 1], "lengths": [1, 2]}
MAKERS = {
    "lists": message("POST", "/a/forward", {k: v.tolist() for k, v in INPUTS.items()}, JSON),
    "maps": message("POST", "/a/forward", AS_MAPS | NARROW | {"outputs": ["y"]}, MSGPACK),
    "step": message("POST", "/a/streams/s/step", {"x": CODES, "seq": "any"} | NARROW, MSGPACK),
    "many": message("POST", "/a/step", MANY | {"x": AS_MAPS["x"]}, MSGPACK),
    "weights": message("PUT", "/a/weights", {k: packed(v) for k, v in WEIGHTS.items()}, MSGPACK),
    "safetensors": safetensors_file("/v1/cells/a/weights", safetensors.numpy.save(WEIGHTS)),
    "saved cell": safetensors_file("/v1/cells/b", CELL.to_bytes()),
    "npz": npz_file,
    "v2": v2_binary,
}


@pytest.mark.parametrize("kind", MAKERS)
def test_decoders(api, kind):
    api.serve("a", LSTM)
    ok(api.open("a", "s")), ok(api.open("a", "t", epoch=1))
    rng, refusals = random.Random(kind), 0
    for _ in range(ROUNDS):
        method, path, body, headers = MAKERS[kind](rng)
        response = api.http.request(method, path, content=body, headers=headers)
        assert response.status_code < 500, body
        refusals += not response.is_success
    assert refusals > ROUNDS // 2


@pytest.mark.parametrize("depth", [950, 1020])
def test_nesting_that_the_parsers_just_allow(api, depth):
    api.serve("a", LSTM)
    text = b'{"a":' * depth + b"0" + b"}" * depth
    tensor = b'{"shape": %s, "dtype": "float32", "data": ""}' % text
    codes = b'{"shape": [1, 1, 2], "dtype": "int8", "data": "AAA=", "scale": %s}' % text
    for x in b"[%s]" % text, tensor, codes:
        assert api.http.post("/v1/cells/a/forward", content=b'{"x": %s}' % x).status_code < 500
    v2 = b'{"inputs": [{"name": "x", "shape": [1], "datatype": "FP32", "data": [%s]}]}' % text
    assert api.http.post("/v2/models/a/infer", content=v2).status_code == 400


def test_a_websocket_answers_every_message(api):
    api.serve("a", LSTM)
    ok(api.open("a", "s"))
    rng, fields = random.Random(0), {"id": 1, "stream": "s", "x": CODES, "seq": "any"}
    with api.http.websocket_connect("ws://127.0.0.1/v1/cells/a/ws") as socket:
        for _ in range(ROUNDS):
            body = pack(with_member_changed(fields, rng))
            socket.send_bytes(with_damaged_bytes(body, rng) if rng.random() < 0.3 else body)
            reply = msgpack.unpackb(socket.receive_bytes())
            assert "y" in reply or reply["error"]["status"] < 500, body


@pytest.mark.slow
def test_schemathesis_finds_no_server_error(start_server, tmp_path):
    optional.module("schemathesis")
    server = start_server()
    server.api.serve("example", factories.descriptor("lstm", 2, 1))  # as in the examples
    ok(server.api.open("example", "first"))
    options = (
        "--checks not_a_server_error,response_schema_conformance,content_type_conformance "
        "--phases examples,fuzzing --seed 1 --max-examples 20 --generation-database none "
        "--suppress-health-check all --request-timeout 100 --exclude-method DELETE"
    )
    command = [sys.executable, "-c", "from schemathesis.cli import schemathesis; schemathesis()"]
    run = subprocess.run(
        [*command, "run", f"{server.url}/openapi.json", *options.split()],
        cwd=tmp_path,
        env=os.environ | {"NO_PROXY": "127.0.0.1"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert run.returncode == 0, run.stdout[-6000:] + run.stderr
    assert "Traceback" not in server.log.read_text()
