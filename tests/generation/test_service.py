"""Generation over HTTP and in the client. It has the bits of generation in this process."""

import json
import re

import httpx
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from safetensors.numpy import load_file

import rnncell
from rnnserve.client import Invalid
from tests.engine.processes import ROOT
from tests.generation import models
from tests.generation.models import RUNNERS, forecaster, writer
from tests.graphs.models import random
from tests.service.api import ENCODINGS, assert_same_bits, ok, refused
from tests.service.servers import wait_until

X = random(4, 5, 3)
IDS = np.random.default_rng(0).integers(models.VOCABULARY, size=(3, 4))


def serve(api, model):
    ok(api.put_file("m", model.to_bytes()))
    return model


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_prompts_of_a_cell(api, encoding):
    cell = serve(api, forecaster(outputs=2))
    fields = {"x": X, "h0": random(1, 5, 8), "lengths": np.array([4, 1, 2, 3, 4]), "steps": 6}
    fields |= {"feedback_to": [2, 0], "known": random(5, 5, 1)}
    reply = ok(api.send("POST", "m/generate", fields, encoding))
    assert_same_bits(reply["out"], cell.generate(**fields).out)
    assert_array_equal(reply["lengths"], [6] * 5)
    assert reply["version"] == cell.version


@pytest.mark.parametrize("runs_on", RUNNERS)
def test_prompts_of_a_graph(api, runs_on):
    graph = serve(api, models.graph_writer(runs_on))
    fields = {"inputs": {"ids": IDS}, "lengths": np.array([4, 1, 2]), "steps": 9}
    fields |= {"feedback": "sample", "seed": [5, 2**64 - 1, 0], "top_k": 4, "stop": [1]}
    reply = ok(api.send("POST", "m/generate", fields))
    out, lengths = graph.generate(**fields)
    assert_same_bits(reply["out"], out)
    assert_same_bits(reply["lengths"], lengths)


@pytest.mark.parametrize("make", [forecaster, models.graph_forecaster])
def test_a_stream_stays_where_it_was(api, make):
    local = serve(api, make()).stream()
    x = X[:, 0]
    ok(api.open("m", "s", epoch=1))

    def generate(**fields):
        return api.send("POST", "m/streams/s/generate", {"steps": 5, **fields})

    refused(generate(), 422, "invalid_tensor", "no output to go on from")
    assert_same_bits(ok(generate(x=x))["out"], local.generate(x, steps=5).out)
    for seq, chunk in enumerate([x[:2], x[2:], x], 1):
        assert_same_bits(ok(api.step("m", "s", chunk, seq))["out"], local.step(chunk))
        reply = ok(generate())
        assert_same_bits(reply["out"], local.generate(steps=5).out)
        assert reply["seq"] == seq
    assert generate(epoch=2).status_code == 409


def test_limits_and_bad_input(start_app):
    api = start_app(max_steps=10**6, max_work=10**11, max_memory_bytes=2**27)
    serve(api, forecaster(outputs=2))

    def generate(**fields):
        message = {"x": X, "steps": 3, "feedback_to": [0, 1], "known": random(2, 5, 1)}
        return api.send("POST", "m/generate", message | fields)

    ok(generate())
    refused(generate(steps=2**62), 422, "limit_exceeded", "max_steps")
    refused(generate(steps=900_000, x=random(1, 999, 3)), 422, "limit_exceeded", "max_work")
    refused(generate(steps=900_000), 422, "limit_exceeded", "memory")
    refused(generate(known=random(2, 5, 1) * np.inf), 422, "invalid_tensor", "known holds NaN")
    refused(generate(x=X * np.nan), 422, "invalid_tensor", "x holds NaN")
    refused(generate(feedback="best"), 422, "invalid_request", "feedback")
    refused(generate(hidden=X), 422, "invalid_request", "hidden")


@pytest.mark.slow
def test_a_generation_stops_when_its_caller_goes(server, client, name):
    client.push(name, writer(hidden=256))
    client.generate(name, IDS, steps=2, feedback="argmax")
    message = {"x": [[0]], "steps": 10**6, "feedback": "sample"}  # ten seconds or more
    with pytest.raises(httpx.ReadTimeout):
        server.api.http.post(f"/v1/cells/{name}/generate", json=message, timeout=0.3)
    wait_until(lambda: client.status()["memory"]["requests"] < 10**6, seconds=5)


def test_a_token_generates_only_from_its_own_model_and_streams(api):
    serve(api, forecaster())
    ok(api.put_file("other", forecaster().to_bytes()))
    ok(api.open("m", "s"))
    token = ok(api.http.post("/v1/tokens", json={"model": "m"}))["token"]
    api.http.headers["authorization"] = f"Bearer {token}"
    ok(api.send("POST", "m/generate", {"x": X, "steps": 2}))
    assert api.send("POST", "other/generate", {"x": X, "steps": 2}).status_code == 403
    from_stream = {"x": X[:, 0], "steps": 2}
    assert api.send("POST", "m/streams/s/generate", from_stream).status_code == 404
    assert api.send("POST", "m/streams/s/generate", from_stream | {"owner": ""}).status_code == 403


@pytest.mark.slow
def test_the_client(client, name):
    cell = writer()
    client.push(name, cell)
    options = {"steps": 12, "feedback": "sample", "seed": np.arange(4), "stop": (3,)}
    result = client.generate(name, IDS, **options)
    out, lengths = cell.generate(IDS, **options)
    assert_same_bits(result.out, out)
    assert_same_bits(result.lengths, lengths)
    with client.stream(name) as stream:
        stream.step(IDS[:, 2])
        assert_same_bits(stream.generate(**options | {"seed": 2}).out, out[:, 2])
    with pytest.raises(Invalid, match="takes ids"):
        client.generate(name, IDS, steps=2)


@pytest.mark.slow
def test_g2p_gives_its_words_in_two_requests(shared, client):
    folder = shared / "models/g2p_en"
    case = load_file(folder / "case.safetensors")
    for part in "encoder", "decoder":
        descriptor = json.loads((ROOT / f"examples/g2p_{part}.json").read_text())
        client.push(part, rnncell.load(folder / "checkpoint20.npz", descriptor=descriptor))

    state = client.forward("encoder", case["ids"], lengths=case["lengths"]).h_n
    start = np.full((1, 8), 2)
    words = client.generate("decoder", start, state, steps=20, feedback="argmax", stop=[3])
    assert_array_equal(words.lengths, case["dec.lengths"])
    is_real = np.arange(13)[:, None] < case["dec.lengths"]
    assert_array_equal(words.out[:13], case["dec.tokens"] * is_real)
    assert not words.out[13:].any()


@pytest.mark.slow
def test_the_manuals_example_runs(server, client, monkeypatch):
    monkeypatch.setenv("RNNSERVE_URL", server.url)
    client.push("writer", writer())
    page = (ROOT / "docs/generation.md").read_text("utf-8")
    names = {"alphabet": "\n ehlo"}
    for block in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(block, names)
    assert len(names["texts"]) == 2
    assert all(text.endswith("\n") for text in names["texts"])
