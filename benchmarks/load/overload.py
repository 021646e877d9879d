"""Offer a server on one core five times what it can carry, and see what it still does.

Requests arrive on schedule whether or not earlier ones were answered, and Retry-After is ignored.
"""

import argparse
import asyncio
import json
import time
from collections import Counter
from collections.abc import Callable
from itertools import count

import httptools
import msgspec
import numpy as np
import uvloop

import rnncell
from benchmarks.load import servers, traffic
from benchmarks.load.traffic import CELL, JSON, MSGPACK, http_request, tensor
from benchmarks.table import Row, Table

FACTOR = 5
MOST_CONNECTIONS = 900  # within the usual limit on open files
PROBE = b"GET /healthz HTTP/1.1\r\nHost: 127.0.0.1\r\n\r\n"

Requests = Callable[[int], bytes]  # from a connection's number


def _cell() -> rnncell.Cell:
    rng = np.random.default_rng(0)
    cell = rnncell.Cell(rnncell.Descriptor(kind="lstm", input_size=32, hidden_size=512))
    cell.set_weights({n: rng.uniform(-0.04, 0.04, cell.layout(n).shape) for n in ("w", "r", "b")})
    return cell


def _cases() -> dict[str, Requests]:
    x = np.random.default_rng(1).standard_normal((400, 16, 32), np.float32)

    def forward(media_type: str, body: bytes) -> Requests:
        request = http_request(f"{CELL}/forward", media_type, body)
        return lambda _: request

    binary = msgspec.msgpack.encode({"x": tensor(x[:40]), "outputs": ["h_n"]})
    text = json.dumps({"x": x[:60, :8].tolist(), "outputs": ["h_n"]})
    step = msgspec.msgpack.encode({"x": tensor(x[:, 0]), "seq": "any"})
    return {
        "forward, binary": forward(MSGPACK, binary),
        "forward, JSON": forward(JSON, json.dumps({"x": x[:40, :4].tolist()}).encode()),
        "forward, JSON, final state": forward(JSON, text.encode()),
        "long steps": lambda n: http_request(f"{CELL}/streams/s{n}/step", MSGPACK, step),
    }


class Connection(asyncio.Protocol):
    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport, self._parser = transport, httptools.HttpResponseParser(self)

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_message_complete(self) -> None:
        self._status.set_result(self._parser.get_status_code())

    def ask(self, request: bytes) -> asyncio.Future[int]:
        self._status = asyncio.get_running_loop().create_future()
        self.transport.write(request)
        return self._status


async def _connect(port: int) -> Connection:
    return (await asyncio.get_running_loop().create_connection(Connection, "127.0.0.1", port))[1]


class Crowd:
    """Callers that open another connection whenever all of theirs are busy."""

    def __init__(self, port: int, requests: Requests) -> None:
        self._port, self._requests = port, requests
        self._idle: list[tuple[Connection, bytes]] = []
        self._numbers = count()
        self.answers: list[tuple[float, int, float]] = []  # when, the status, the latency

    async def call(self) -> None:
        start = time.perf_counter()
        if self._idle:
            connection, request = self._idle.pop()
        elif (number := next(self._numbers)) < MOST_CONNECTIONS:
            connection, request = await _connect(self._port), self._requests(number)
        else:
            raise RuntimeError("the server neither answers nor refuses")
        status = await asyncio.wait_for(connection.ask(request), 10)
        self.answers.append((now := time.perf_counter(), status, now - start))
        self._idle.append((connection, request))

    def served_per_second(self, start: float, end: float) -> float:
        """Between two replies, since a batch's come all at once."""
        times = [at for at, status, _ in self.answers if status == 200 and start <= at <= end]
        bursts = [i for i in range(1, len(times)) if times[i] - times[i - 1] > 0.002]
        return (bursts[-1] - bursts[0]) / (times[bursts[-1]] - times[bursts[0]])


async def _capacity(crowd: Crowd, seconds: float) -> float:
    async def keep_calling() -> None:
        while time.perf_counter() < start + seconds:
            await crowd.call()

    await crowd.call()
    start = time.perf_counter()
    await asyncio.gather(*(keep_calling() for _ in range(32)))
    if refused := [status for _, status, _ in crowd.answers if status != 200]:
        raise RuntimeError(f"32 callers got {Counter(refused)}")
    return crowd.served_per_second(start + seconds / 5, start + seconds)


async def _probe(port: int, end: float) -> list[float]:
    latencies = []
    while (start := time.perf_counter()) < end:
        connection = await _connect(port)
        if await connection.ask(PROBE) != 200:
            raise RuntimeError("/healthz failed")
        latencies.append(time.perf_counter() - start)
        connection.transport.close()
        await asyncio.sleep(0.05)
    return latencies


async def _measure(port: int, requests: Requests, seconds: float) -> Row:
    crowd = Crowd(port, requests)
    capacity = await _capacity(crowd, seconds)
    crowd.answers.clear()
    start = time.perf_counter()
    async with asyncio.TaskGroup() as calls:
        probes = calls.create_task(_probe(port, start + seconds))
        for due in np.arange(start, start + seconds, 1 / (FACTOR * capacity)):
            await asyncio.sleep(due - time.perf_counter())
            calls.create_task(crowd.call())
    if strange := {status for _, status, _ in crowd.answers} - {200, 503}:
        raise RuntimeError(f"requests were answered with {strange}")
    served = crowd.served_per_second(start + seconds / 5, start + seconds)
    refusals = [latency for _, status, latency in crowd.answers if status == 503]
    return {
        "ms each": 1e3 / capacity,
        "capacity /s": capacity,
        "offered /s": sum(at - took < start + seconds for at, _, took in crowd.answers) / seconds,
        "served /s": served,
        "kept %": 100 * served / capacity,
        "refused %": 100 * len(refusals) / len(crowd.answers),
        "refusal p50 ms": 1e3 * float(np.median(refusals or [0])),
        "/healthz worst ms": 1e3 * max(probes.result()),
    }


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.load.overload", description=__doc__)
    parser.add_argument("--seconds", type=float, default=5.0, help="of each load")
    seconds = parser.parse_args().seconds
    with servers.ours(servers.core_for_servers(), _cell()) as port:
        traffic.open_streams(port, [[f"s{n}" for n in range(MOST_CONNECTIONS)]])
        rows = [
            {"": title} | uvloop.run(_measure(port, requests, seconds))
            for title, requests in _cases().items()
        ]
    print(Table(f"LSTM 512 under {FACTOR} times the load that it can carry", rows).markdown())


if __name__ == "__main__":
    main()
