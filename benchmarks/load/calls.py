"""Measure how many real-time calls one core holds, with this client on another.

Each call sends 20 ms of 16 kHz audio every 20 ms on a live socket. A packet's delay runs from when
it was due until all the output that it completes has come, and 99% of delays must be under 50 ms.
The models' files are in RNNSERVE_SHARED/models.
"""

import argparse
import select
import socket
import sys
import time
from collections import deque
from contextlib import ExitStack
from itertools import count
from typing import NamedTuple

import numpy as np
from websockets.frames import Frame, Opcode
from websockets.sync.client import connect

import rnncell
from benchmarks.load import servers
from benchmarks.real_models import SILERO
from benchmarks.table import Row, Table
from rnnserve.client import Client

PERIOD = 0.02  # seconds
PACKET = 320  # samples
MOST_DELAY = 0.05
HOPELESS_DELAY = 0.5  # at which a trial is given up
WARM_UP = 0.4  # seconds of a trial that do not count
CYCLE = 8  # packets, after which the pattern of hops in packets repeats
PRECISION = 0.04  # of the search


class VoiceModel(NamedTuple):
    title: str
    files: list[str]
    hop: int
    delay: int | None  # in samples; None for a model that gives a value for each hop

    def output_bytes(self, packets: int) -> int:
        hops = packets * PACKET // self.hop
        return 4 * (hops if self.delay is None else max(hops * self.hop - self.delay, 0))


MODELS = {  # by the names of their shipped descriptors
    "gtcrn": VoiceModel("GTCRN", ["gtcrn/gtcrn_simple.onnx"], 256, 256),
    "dtln": VoiceModel("DTLN, whole", ["dtln/model_1.onnx", "dtln/model_2.onnx"], 128, 384),
    "silero": VoiceModel("Silero VAD", ["silero_vad/silero_vad.onnx"], 512, None),
}


def speech() -> list[bytes]:
    samples = SILERO.case()["pcm"] / np.float32(32768)
    return [samples[i : i + PACKET].tobytes() for i in range(0, len(samples) - PACKET, PACKET)]


class Call:
    """On a raw socket, since a WebSocket library would be slower than the server."""

    def __init__(self, link: socket.socket, name: str) -> None:
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        link.sendall(
            f"GET /v1/cells/{name}/live HTTP/1.1\r\nHost: localhost\r\nConnection: Upgrade\r\n"
            "Upgrade: websocket\r\nSec-WebSocket-Version: 13\r\n"
            "Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\r\n".encode()
        )
        if not (reply := link.recv(4096)).startswith(b"HTTP/1.1 101"):
            raise RuntimeError(f"the handshake failed: {reply!r}")
        self.link = link
        self.packets = 0
        self.received = 0  # bytes of output
        self.awaited: deque[tuple[int, float]] = deque()  # such counts, and when each was due
        self._unparsed = b""

    def read(self) -> None:
        data = self.link.recv(65536)
        if not data:
            raise RuntimeError("the server closed a call")
        data = self._unparsed + data
        while len(data) >= 4:
            is_short = data[1] < 126
            size = data[1] if is_short else int.from_bytes(data[2:4])
            end = size + (2 if is_short else 4)
            if data[0] != 0x82 or data[1] == 127:
                raise RuntimeError(f"expected a small binary message, got {data[:200]!r}")
            if len(data) < end:
                break
            self.received += size
            data = data[end:]
        self._unparsed = data


def delays_of(port: int, name: str, size: int, seconds: float) -> list[float]:
    """Of `size` calls, whose packets are spread evenly over the period. Empty if it is hopeless."""
    frames = [Frame(Opcode.BINARY, packet).serialize(mask=True) for packet in speech()]
    periods = round((WARM_UP + seconds) / PERIOD)
    expected = [MODELS[name].output_bytes(packets) for packets in range(periods + 1)]
    delays = []
    with ExitStack() as stack:
        poll = stack.enter_context(select.epoll())
        links = (
            stack.enter_context(socket.create_connection(("127.0.0.1", port))) for _ in count()
        )
        calls = [Call(next(links), name) for _ in range(size)]
        by_number = {call.link.fileno(): call for call in calls}
        for number in by_number:
            poll.register(number, select.EPOLLIN)

        start = time.perf_counter()
        spacing = PERIOD / size
        turn = 0
        unanswered = 0
        while turn < periods * size or unanswered:
            due = start + turn * spacing
            if turn < periods * size and due <= time.perf_counter():
                period, index = divmod(turn, size)
                turn += 1
                if period >= index % CYCLE:  # calls begin at different times
                    call = calls[index]
                    call.link.sendall(frames[(call.packets + index) % len(frames)])
                    call.packets += 1
                    if expected[call.packets] > expected[call.packets - 1]:
                        call.awaited.append((expected[call.packets], due))
                        unanswered += 1
            elif time.perf_counter() > start + periods * PERIOD + HOPELESS_DELAY:
                return []
            for number, _ in poll.poll(0):
                call = by_number[number]
                call.read()
                while call.awaited and call.awaited[0][0] <= call.received:
                    _, was_due = call.awaited.popleft()
                    unanswered -= 1
                    delay = time.perf_counter() - was_due
                    if delay > HOPELESS_DELAY:
                        return []
                    if was_due > start + WARM_UP:
                        delays.append(delay)
    return delays


def capacity(side: str, port: int, name: str, first: int, seconds: float) -> Row:
    """Add half as many calls again until the server lags, and then bisect."""
    held, failed = 0, None
    best = {"calls": 0}
    size = first
    while failed is None or failed - held > max(1, PRECISION * held):
        p50, p99 = np.percentile(delays_of(port, name, size, seconds) or [HOPELESS_DELAY], [50, 99])
        print(f"{name}, {side}, {size} calls: p99 {1e3 * p99:.1f} ms", file=sys.stderr)
        if p99 < MOST_DELAY:
            held = size
            best = {"calls": size, "p50 ms": 1e3 * p50, "p99 ms": 1e3 * p99}
        else:
            failed = size
            output_of(port, name)  # by whose end the server has dealt with its backlog
        size = size * 3 // 2 if failed is None else (held + failed) // 2
    return {f"{side} {column}": figure for column, figure in best.items()}


def output_of(port: int, name: str) -> np.ndarray:
    """Of one call with the whole recording."""
    packets = speech()
    output = b""
    with connect(f"ws://127.0.0.1:{port}/v1/cells/{name}/live", proxy=None, max_queue=None) as call:
        for packet in packets:
            call.send(packet)
        while len(output) < MODELS[name].output_bytes(len(packets)):
            output += call.recv(60)
    return np.frombuffer(output, np.float32)


def upload(port: int, name: str) -> None:
    files = [SILERO.folder.parent / file for file in MODELS[name].files]
    model = rnncell.join(files, name) if len(files) > 1 else rnncell.load(files[0], descriptor=name)
    with Client(f"http://127.0.0.1:{port}") as client:
        client.push(name, model)


def compare(name: str, ours: int, baseline: int, seconds: float) -> Row:
    upload(ours, name)
    difference = float(np.abs(output_of(ours, name) - output_of(baseline, name)).max())
    if not difference < 1e-4:
        raise RuntimeError(f"the outputs of {name} differ by {difference}")
    theirs = capacity("baseline", baseline, name, 32, seconds)
    mine = capacity("ours", ours, name, max(3 * theirs["baseline calls"], 32), seconds)
    lead = mine["ours calls"] / max(theirs["baseline calls"], 1)
    return {"": MODELS[name].title, **mine, **theirs, "lead": lead, "difference": difference}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.load.calls", description=__doc__)
    parser.add_argument("models", nargs="*", help=f"any of {', '.join(MODELS)}; all by default")
    parser.add_argument("--seconds", type=float, default=3.0, help="of each trial")
    options = parser.parse_args()
    if unknown := set(options.models).difference(MODELS):
        parser.error(f"no such model: {', '.join(sorted(unknown))}")
    core = servers.core_for_servers()
    with (
        servers.process(core) as (ours, _, _),
        servers.module(core, "benchmarks.load.calls_baseline") as (baseline, _),
    ):
        rows = [compare(name, ours, baseline, options.seconds) for name in options.models or MODELS]
    print(Table("Real-time calls on one core, with p99 under 50 ms", rows).markdown())


if __name__ == "__main__":
    main()
