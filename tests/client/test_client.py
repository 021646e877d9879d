"""The client gives what the engine gives in this process, bit for bit."""

import asyncio
import pickle
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import rnncell
from rnnserve.client import (
    AsyncClient,
    AsyncStream,
    Client,
    Conflict,
    Gone,
    Invalid,
    NotFound,
    Quantized,
    StepsFailed,
    Stream,
)
from tests import factories
from tests.service.api import assert_same_bits

GIVEN = factories.inputs(factories.descriptor(), ragged=True)
X = GIVEN["x"]


def test_it_loads_neither_the_engine_nor_the_server():
    check = "assert not {'numba', 'rnncell', 'fastapi', 'uvicorn'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", f"import sys, rnnserve.client; {check}"], check=True)


@pytest.mark.parametrize(("blocking", "awaited"), [(Client, AsyncClient), (Stream, AsyncStream)])
def test_the_blocking_classes_lack_nothing(blocking, awaited):
    assert {name for name in dir(awaited) if name[0] != "_"} <= set(dir(blocking))


def test_a_cells_life(client, name, tmp_path):
    descriptor = factories.descriptor()
    cell, other = (factories.cell(descriptor, factories.weights(descriptor, s)) for s in (1, 2))
    assert client.create(name, descriptor)["version"] is None
    with pytest.raises(Conflict, match="exists already"):
        client.create(name, {"kind": "gru", "input_size": 1, "hidden_size": 1})
    assert client.layouts(name, 6, 3)["layouts"]["y"]["shape"] == [6, 3, 7]

    awkward = {key: np.asfortranarray(array, ">f8") for key, array in cell.weights().items()}
    assert client.set_weights(name, awkward)["version"] == cell.version
    np.testing.assert_equal(client.weights(name, "torch"), cell.weights("torch"))

    other.save(path := tmp_path / "other.safetensors")
    sent = []
    assert client.push(name, path, lambda *state: sent.append(state))["version"] == other.version
    assert sent[-1] == (path.stat().st_size,) * 2
    assert client.push(name, cell) == client.cell(name)
    assert client.cell(name) in client.cells()

    client.delete(name)
    with pytest.raises(NotFound) as caught:
        client.forward(name, X)
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.status, error.code) == (404, "cell_not_found")


def test_forward(client, name, cell):
    expected, result = cell.forward(**GIVEN, gates=True), client.forward(name, **GIVEN)
    for field in "y", "out", "h_n", "c_n":
        np.testing.assert_array_equal(getattr(result, field), getattr(expected, field), strict=True)
    assert result.version == cell.version
    result.y *= 2  # it is the caller's to change
    result = client.forward(name, **GIVEN, outputs=["tanh_c"])
    assert result.y is None
    assert_same_bits(result.gates["tanh_c"], expected.gates["tanh_c"])


@pytest.mark.parametrize("x", [X.tolist(), X.astype(">f4"), np.asfortranarray(X), X[::-1], X[:0]])
def test_any_array_like_will_do(client, name, cell, x):
    assert_same_bits(client.forward(name, x).y, cell.forward(x).y)


def test_narrow_types(client, name, cell):
    half = X.astype(np.float16)
    y = client.forward(name, half, output_dtype="bfloat16").y
    np.testing.assert_array_equal(y, cell.forward(half, output_dtype="bfloat16").y, strict=True)
    codes, wanted = (X * 20).astype(np.int8), rnncell.Quantization("uint8", 100, 128)
    y = client.forward(name, Quantized(codes, np.float32(20)), output_dtype=vars(wanted)).y
    assert_same_bits(y.values, cell.forward(rnncell.Quantized(codes, 20), output_dtype=wanted).y)
    assert (y.scale, y.shift) == (100, 128)


def test_backward(client, name, cell):
    result = cell.forward(**GIVEN, train=True)
    upstream = factories.upstream(result)
    expected = cell.backward(result, **upstream)
    found = client.backward(name, **GIVEN, **upstream, version=cell.version, naming="torch")
    for field in "dx", "dh0", "dc0":
        assert_same_bits(getattr(found, field), getattr(expected, field))
    np.testing.assert_equal(found.weights, expected.weights("torch"))
    with pytest.raises(Conflict) as caught:
        client.backward(name, X, **upstream, version="old")
    assert caught.value.problem["version"] == cell.version


def test_mistakes_are_named(client, name, cell):
    for x, cause in (X[..., :4], "shape"), ([[1], []], "not an array"), (["a"], "real numbers"):
        with pytest.raises(Invalid, match=cause):
            client.forward(name, x)
    for other_route in f"{name}/streams/a", "..", f"{name}?", "":
        with pytest.raises(Invalid, match="must match"):
            client.delete(other_route)
    for url in "localhost:8000", "ftp://127.0.0.1", "http://127.0.0.1:x", "http://a:b@127.0.0.1":
        with pytest.raises(Invalid, match="URL"):
            Client(url)


def test_a_stream_its_state_and_its_forks(client, name, cell):
    state = {key: GIVEN[key][:, 0] for key in ("h0", "c0")}
    expected = cell.forward(X, GIVEN["h0"], GIVEN["c0"])
    y = expected.y[:, 0]
    with client.stream(name, "mine", **state, ttl=np.float32(60)) as stream:
        assert_same_bits(stream.step(X[:2, 0]), y[:2])
        with pytest.raises(Invalid, match="NaN"):
            stream.step(X[2:, 0] * np.nan)
        with stream.fork() as fork, client.stream(name, h0=stream.state().h) as other:
            assert_same_bits(fork.step(X[2:, 0]), y[2:])
            assert_same_bits(other.state().h, y[1:2])
            assert {s["id"] for s in client.list_streams(name)} == {"mine", fork.id, other.id}
        assert_same_bits(client.resume(name, "mine").step(X[2:, 0]), y[2:])
        assert_same_bits(stream.state().c, expected.c_n[:, 0])
        with pytest.raises(Conflict, match="at seq 2"):  # the resumed one has moved it
            stream.step(X[:1, 0])
    assert client.list_streams(name) == []


def test_a_stream_leaves_its_successor_alone(client, name, cell):
    first = client.stream(name, "a")
    first.close()
    with client.stream(name, "a") as second:
        with pytest.raises(Conflict, match="epoch"):
            first.step(X[:, 0])
        first.close()
        assert_same_bits(second.step(X[:, 0]), cell.forward(X).y[:, 0])


def test_an_expired_stream_is_gone(client, name, cell):
    with client.stream(name, ttl=0.001) as stream:
        time.sleep(0.01)
        with pytest.raises(Gone):
            stream.step(X[:, 0])


def test_many_streams_at_once_fail_one_by_one(client, name, cell):
    y, lengths = cell.forward(X).y, [1, 2, 2]
    with client.streams(name, 3) as streams:
        assert_same_bits(
            client.step(streams, X[:2], lengths), cell.forward(X[:2], lengths=lengths).y
        )
        assert_same_bits(streams[0].step(X[1:2, 0]), y[1:2, 0])
        spoiled = X[2:].copy()
        spoiled[0, 1] = np.inf
        with pytest.raises(StepsFailed, match="1 of 3 streams failed; at 1") as caught:
            client.step(streams, spoiled)
        failure = pickle.loads(pickle.dumps(caught.value))
        assert_same_bits(failure.out[:, ::2], y[2:, ::2])
        assert {index: type(error) for index, error in failure.errors.items()} == {1: Invalid}
        assert [stream.seq for stream in streams] == [3, 1, 2]
        assert_same_bits(streams[1].step(X[2:, 1]), y[2:, 1])
    assert client.list_streams(name) == []


@pytest.mark.anyio
async def test_a_cancelled_opening_closes_the_streams_that_it_had(server, name, cell, monkeypatch):
    async with AsyncClient(server.url) as client:
        await client.push(name, cell)
        opened = [client.stream(name), client.stream(name)]

        def stream(*_, **__):
            if opened:
                return opened.pop()
            raise asyncio.CancelledError

        monkeypatch.setattr(client, "stream", stream)
        with pytest.raises(asyncio.CancelledError):
            await client.streams(name, 3)
        assert await client.list_streams(name) == []


def test_threads_share_a_client(client, name, cell):
    def run(row):
        with client.stream(name) as stream:
            return np.concatenate([stream.step(frame[None]) for frame in X[:, row]])

    with ThreadPoolExecutor(3) as threads:
        assert_same_bits(np.stack(list(threads.map(run, range(3))), axis=1), cell.forward(X).y)


@pytest.mark.anyio
async def test_the_async_client(server, name, cell):
    x = factories.inputs(cell.descriptor, steps=3, batch=150)["x"]
    y = cell.forward(x).y
    async with AsyncClient(server.url) as client:
        await client.push(name, cell)
        assert_same_bits((await client.forward(name, x)).y, y)
        async with client.streams(name, 150) as streams:
            assert_same_bits(await client.step(streams, x[:1]), y[:1])
            steps = (stream.step(x[1:2, row]) for row, stream in enumerate(streams))
            assert_same_bits(np.stack(await asyncio.gather(*steps), axis=1), y[1:2])
            async with streams[0].fork() as fork:
                assert_same_bits(await fork.step(x[2:, 0]), y[2:, 0])
        assert await client.list_streams(name) == []

        stream = await client.stream(name)
        at_once = stream.step(x[:1, 0]), stream.step(x[:1, 0])
        first, second = await asyncio.gather(*at_once, return_exceptions=True)
        assert_same_bits(first, y[:1, 0])
        assert "one step at a time" in str(second)


def test_a_stale_handle_does_not_fork_its_successor(client, name, cell):
    stale = client.stream(name, "call")
    stale.close()
    with client.stream(name, "call"), pytest.raises(Conflict, match="another epoch"):
        stale.fork()
