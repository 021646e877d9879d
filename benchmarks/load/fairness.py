"""One key does its worst to a server of one core and 4 GiB, while a second steps its streams."""

import argparse
import json
import resource
import socket
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from unittest import mock

import httpx
import msgspec
import numpy as np
from websockets.sync.client import connect

import rnncell
from benchmarks.load import bystander, servers
from benchmarks.load.driver import Traffic, drive
from benchmarks.load.traffic import CELL, JSON, MSGPACK, X, http_body, http_request, tensor
from benchmarks.table import Row, Table
from rnnserve.support import machine
from rnnserve.support.settings import GIB, MIB, Settings

CAP = 4 * GIB
MAX_STREAMS = 40_000  # lower than by default, so that they are soon used up
MAX_CONNECTIONS = 2000
KEYS = "admin:admin:admin,greedy:inference:greedy,modest:inference:modest"
MANY = [f"s{number}" for number in range(16_384)]

encode = msgspec.msgpack.encode


@dataclass
class Target:
    port: int
    pid: int

    def send(self, method: str, path: str, body: bytes = b"", key="greedy", media_type=MSGPACK):
        headers = {"authorization": f"Bearer {key}", "content-type": media_type}
        url = f"http://127.0.0.1:{self.port}{path}"
        return httpx.request(
            method, url, content=body, headers=headers, timeout=120, trust_env=False
        )

    def post_together(self, count: int, path: str, body: bytes, media_type: str) -> str:
        def post(_: int) -> int:
            return self.send("POST", path, body, media_type=media_type).status_code

        with ThreadPoolExecutor(count) as threads:
            return _tally(threads.map(post, range(count)))

    @contextmanager
    def sockets(self, count: int, data: bytes = b"") -> Iterator[list[socket.socket]]:
        """Connections that have sent this, and read nothing."""
        with ExitStack() as stack:
            opened = []
            for _ in range(count):
                each = stack.enter_context(socket.create_connection(("127.0.0.1", self.port), 60))
                each.sendall(data)
                opened.append(each)
            yield opened

    def seconds_until_quiet(self) -> float:
        start = time.perf_counter()
        while time.perf_counter() < start + 30:
            since = time.perf_counter()
            before = bystander.processor_seconds(self.pid)
            time.sleep(0.1)
            if bystander.processor_seconds(self.pid) - before < 0.05:
                break
        return since - start

    def open_streams(self, ids: list[str]) -> None:
        def opening(id: str) -> bytes:
            return _request(f"{CELL}/streams/{id}", JSON, b"{}", "PUT")

        requests = [map(opening, ids[first::64]) for first in range(64)]
        drive(Traffic(self.port, requests, http_body), float("inf"))


def _request(path: str, media_type: str, body: bytes, method: str = "POST") -> bytes:
    return http_request(path, media_type, body, method, "Authorization: Bearer greedy\r\n")


def _tally(statuses) -> str:
    return ", ".join(f"{count} x {status}" for status, count in sorted(Counter(statuses).items()))


def _saved(**fields: object) -> bytes:
    descriptor = rnncell.Descriptor(**fields)
    rng = np.random.default_rng(0)
    shapes = rnncell.weight_shapes(descriptor)
    arrays = {name: 0.02 * rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    return rnncell.dump_saved(descriptor, rnncell.Weights(descriptor, arrays))


def _speller() -> bytes:
    """The sizes of g2p_en's decoder, which gives 74 numbers for each id."""
    embedding = {"type": "embedding", "weight": "e", "vocabulary_size": 74, "output_size": 256}
    head = {"type": "dense", "weight": "fc", "input_size": 256, "output_size": 74}
    layers = {"input_layers": [embedding], "output_layers": [head]}
    return _saved(kind="gru", input_size=256, hidden_size=256, **layers)


def _ids_as_json(steps: int) -> bytes:
    return json.dumps({"x": [[1] * 1000] * steps}, separators=(",", ":")).encode()


def empty_forwards(target: Target) -> str:
    body = encode({"x": {"shape": [0, 2**20, 16], "dtype": "float32", "data": b""}})
    return target.post_together(2, "/v1/cells/narrow/forward", body, MSGPACK)


def json_forwards(target: Target) -> str:
    return target.post_together(2, "/v1/cells/speller/forward", _ids_as_json(500), JSON)


def unread_replies(target: Target) -> str:
    request = _request("/v1/cells/speller/forward", JSON, _ids_as_json(500))
    with target.sockets(16, request) as sockets:
        return _tally(int(each.recv(12).split()[1]) for each in sockets)


def _queue_steps(target: Target, sockets: int, steps: int, stack: ExitStack) -> list:
    url = f"ws://127.0.0.1:{target.port}{CELL}/ws"
    options = {"additional_headers": {"authorization": "Bearer greedy"}, "max_queue": None}
    links = [stack.enter_context(connect(url, proxy=None, **options)) for _ in range(sockets)]
    message = encode({"stream": MANY[0], "x": tensor(X[:, 0]), "seq": "any"})
    for link in links:
        for _ in range(steps):
            link.send(message)
    return links


def _steps_a_second(target: Target, sockets: int, steps: int) -> float:
    with ExitStack() as stack:
        start = time.perf_counter()
        for link in _queue_steps(target, sockets, steps, stack):
            for _ in range(steps):
                if "error" in (reply := msgspec.msgpack.decode(link.recv())):
                    raise RuntimeError(reply)
        return sockets * steps / (time.perf_counter() - start)


def queued_steps(target: Target) -> str:
    short = _steps_a_second(target, 2, 1000)
    long = _steps_a_second(target, 64, 1000)
    return f"{long:,.0f} steps a second; {short:,.0f} with 2,000 queued"


def queued_steps_dropped(target: Target) -> str:
    with ExitStack() as stack:
        for link in _queue_steps(target, 64, 1000, stack):
            link.socket.shutdown(socket.SHUT_RDWR)
        return f"quiet after {target.seconds_until_quiet():.2f} s"


def hung_up_forwards(target: Target) -> str:
    body = encode({"x": tensor(np.zeros((16_000, 8, 1), np.float32)), "outputs": ["h_n"]})
    request = _request("/v1/cells/wide/forward", MSGPACK, body)
    brief = encode({"x": tensor(np.zeros((40, 8, 1), np.float32))})
    with target.sockets(66, request):
        time.sleep(2)
        other = target.send("POST", "/v1/cells/wide/forward", brief, "modest")
    other_key = f"{other.status_code} in {other.elapsed.total_seconds():.2f} s"
    return f"quiet after {target.seconds_until_quiet():.2f} s; another key's forward: {other_key}"


def many_streams_in_a_step(target: Target) -> str:
    x = tensor(np.zeros((1, len(MANY), servers.SIZE), np.float32))
    body = encode({"streams": MANY, "x": x, "seq": "any"})
    return _tally(target.send("POST", f"{CELL}/step", body).status_code for _ in range(5))


def all_streams(target: Target) -> str:
    try:
        target.open_streams([f"more{number}" for number in range(MAX_STREAMS)])
    except RuntimeError as error:
        if "too_many_streams" not in str(error):
            raise
    greedy = target.send("PUT", f"{CELL}/streams/last").status_code
    modest = target.send("PUT", f"{CELL}/streams/second", key="modest").status_code
    return f"its next open: {greedy}; another key's: {modest}"


def idle_connections(target: Target) -> str:
    with target.sockets(2 * MAX_CONNECTIONS):
        status = target.send("GET", f"{CELL}/streams", key="modest").status_code
    return f"another key's new connection: {status}"


def _upload() -> Callable[[Target], str]:
    data = _saved(kind="rnn", input_size=4096, hidden_size=6144)
    request = http_request("/v1/cells/large", "", data, "PUT", "Authorization: Bearer admin\r\n")

    def upload(target: Target) -> str:
        with target.sockets(1, request) as (link,):
            return link.recv(12).split()[1].decode()

    return upload


def _cases() -> dict[str, Callable[[Target], str]]:
    return {
        "nothing": lambda _: time.sleep(2) or "",
        "2 forwards of 58 bytes, x of [0, 1048576, 16]": empty_forwards,
        "2 JSON forwards of 1 MB of ids": json_forwards,
        "16 such, whose replies are not read": unread_replies,
        "64,000 steps queued on one stream": queued_steps,
        "the same, and hanging up": queued_steps_dropped,
        "66 long forwards, and hanging up": hung_up_forwards,
        "5 steps of 16,384 streams": many_streams_in_a_step,
        "an upload of 252 MB": _upload(),
        "opening streams in a loop": all_streams,
        "twice max_connections, idle and without a key": idle_connections,
    }


@contextmanager
def _server(core: int) -> Iterator[Target]:
    with mock.patch.object(machine, "memory_bytes", return_value=CAP):
        budget = Settings().memory_budget()
    port = servers.free_port()
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "rnnserve", "serve", "--data-dir", folder, "--port", port]
        with servers.program(
            core,
            command,
            lambda: servers.is_ready(port),
            RNNSERVE_KEYS=KEYS,
            RNNSERVE_MAX_MEMORY_BYTES=str(budget),
            RNNSERVE_MAX_STREAMS=str(MAX_STREAMS),
            RNNSERVE_MAX_CONNECTIONS=str(MAX_CONNECTIONS),
        ) as pid:
            yield Target(port, pid)


def _prepare(target: Target) -> None:
    cells = {
        "lstm": _saved(kind="lstm", input_size=servers.SIZE, hidden_size=servers.SIZE),
        "narrow": _saved(kind="lstm", input_size=16, hidden_size=128),
        "wide": _saved(kind="lstm", input_size=1, hidden_size=1024),
        "speller": _speller(),
        "large": _saved(kind="rnn", input_size=1, hidden_size=1),  # so that its kernels are there
    }
    for name, data in cells.items():
        target.send("PUT", f"/v1/cells/{name}", data, "admin").raise_for_status()
    for id in bystander.STREAMS:
        target.send("PUT", f"{CELL}/streams/{id}", key="modest").raise_for_status()
    target.open_streams(MANY)


def _measure(target: Target, case: Callable[[Target], str]) -> Row:
    with bystander.watching(target.port, target.pid, "modest", CAP) as observed:
        outcome = case(target)
    target.seconds_until_quiet()
    return {
        "outcome": outcome,
        "peak MiB": observed.peak_bytes // MIB,
        "p50 ms": observed.percentile_ms(50),
        "p99 ms": observed.percentile_ms(99),
        "failed": observed.failures,
    }


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.load.fairness", description=__doc__)
    parser.add_argument("words", nargs="*", help="only the cases whose titles hold one of these")
    words = parser.parse_args().words or [""]
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_files, 4 * MAX_CONNECTIONS), most_files))
    cases = {title: case for title, case in _cases().items() if any(w in title for w in words)}
    with _server(servers.core_for_servers()) as target:
        _prepare(target)
        rows = [{"one key sends": title} | _measure(target, case) for title, case in cases.items()]
    print(Table("What one key does, and the steps of a second key meanwhile", rows).markdown())


if __name__ == "__main__":
    main()
