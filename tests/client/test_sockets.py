"""The Python client on the live socket and on the step socket."""

import asyncio
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from rnnserve.client import AsyncClient, Client, Conflict, Invalid, NotFound, Unavailable
from tests.service.api import assert_same_bits

X = np.random.default_rng(0).normal(size=(30, 8, 5)).astype(np.float32)


def socket_steps(server, name):
    pattern = rf'requests_total{{cell="{name}",route="socket_step",status="200"}} (.*)'
    return float(re.search(pattern, server.api.http.get("/metrics").text)[1])


def test_a_live_call(client, cell, name):
    y = cell.forward(X).y[:, 0]
    with client.live(name) as call:
        assert call.version == cell.version
        call.send(X[0, 0].tobytes()[:7])
        with pytest.raises(TimeoutError):
            call.receive(timeout=0.01)
        call.send(X[0, 0].tobytes()[7:])
        assert_same_bits(call.receive(), y[:1])
        call.send(X[1:, 0].astype(np.float64))
        assert_same_bits(call.finish(), y[1:])
        assert list(call) == []
        with pytest.raises(Invalid, match="ended"):
            call.send(X[:, 0])


def test_a_live_calls_errors(client, cell, name):
    with pytest.raises(NotFound):
        client.live("absent")
    with pytest.raises(Invalid, match="no audio model"):
        client.live(name, format="s16")
    with client.live(name) as call:
        with pytest.raises(Invalid, match="5 numbers a frame"):
            call.send(X[:5, :, 0])
        call.send([[np.nan] * 5])
        for _ in range(2):
            with pytest.raises(Invalid, match="NaN"):
                call.finish()


@pytest.mark.anyio
async def test_async_live_calls(server, cell, name):
    async def through(client, x):
        async with client.live(name) as call:
            for frame in x:
                await call.send(frame)
            await call.end()
            return np.concatenate([out async for out in call])

    async with AsyncClient(server.url) as client:
        outputs = await asyncio.gather(*(through(client, X[:, row]) for row in range(8)))
        with pytest.raises(NotFound):
            await client.live("absent")
    assert_same_bits(np.stack(outputs, axis=1), cell.forward(X).y)


def test_threads_step_on_sockets(server, cell, name):
    def through(row):
        with client.stream(name) as stream:
            return np.concatenate([stream.step(frame[None]) for frame in X[:, row]])

    with Client(server.url, websocket=True) as client, ThreadPoolExecutor(4) as threads:
        assert_same_bits(np.stack(list(threads.map(through, range(8))), 1), cell.forward(X).y)
        with client.streams(name, 8) as streams:
            assert_same_bits(client.step(streams, X), cell.forward(X).y)
            streams[0]._async.seq = 9
            with pytest.raises(Conflict):
                streams[0].step(X[:, 0])
    assert socket_steps(server, name) == 8 * 30 + 1


@pytest.mark.anyio
async def test_tasks_share_a_step_socket(server, cell, name):
    async def through(client, x):
        async with client.stream(name) as stream:
            return np.concatenate([await stream.step(frame[None]) for frame in x])

    async with AsyncClient(server.url, websocket=True) as client:
        outputs = await asyncio.gather(*(through(client, X[:, row]) for row in range(8)))
    assert_same_bits(np.stack(outputs, axis=1), cell.forward(X).y)
    assert socket_steps(server, name) == 8 * 30
    metrics = server.api.http.get("/metrics").text
    assert f'cell="{name}",route="open_socket",status="101"}} 1.0' in metrics


@pytest.mark.slow
@pytest.mark.anyio
async def test_a_restart_cuts_a_live_call_but_not_a_stream_on_a_socket(start_server):
    server = start_server()
    y = server.api.serve("a").forward(X).y[:, 0]
    async with AsyncClient(server.url, websocket=True) as async_client:
        with Client(server.url, websocket=True) as client, client.live("a") as call:
            stream, async_stream = client.stream("a"), await async_client.stream("a")
            stream.step(X[:9, 0])
            await async_stream.step(X[:9, 0])
            server.kill()
            server.start()
            assert_same_bits(stream.step(X[9:, 0]), y[9:])
            assert_same_bits(await async_stream.step(X[9:, 0]), y[9:])
            with pytest.raises(Unavailable, match="cut off"):
                call.finish()
