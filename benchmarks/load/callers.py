"""Each interface as a caller uses it, from a numpy x (T, N, C) to a numpy y.

Those on http.client are as light as a Python caller gets, so they show the server's share.
"""

import asyncio
import http.client
from collections.abc import Callable
from contextlib import ExitStack, closing
from itertools import count
from typing import Any

import httpx
import msgspec
import numpy as np
import tritonclient.http as triton
from websockets.sync.client import connect

from benchmarks.load.servers import Servers
from benchmarks.load.traffic import CELL, OCTET_STREAM
from benchmarks.timing import Contender, check_agreement, race
from rnnserve.client import AsyncClient, Client
from rnnserve.wire import tensors
from rnnserve.wire.encodings import JSON, MSGPACK, Encoding

NAME = CELL.rpartition("/")[2]

Call = Callable[[], np.ndarray]


def timed(case: object, calls: dict[str, Call | None], seconds: float) -> dict[str, float]:
    """The seconds of each call, once all have given the same numbers."""
    each = [Contender(name, call, lambda y: [y.ravel()]) for name, call in calls.items() if call]
    check_agreement(each)
    return race(case, each, seconds)


class Callers:
    """Every call that has state begins on fresh streams. One that takes one row only gives None."""

    _numbers = count(1)

    def __init__(self, running: Servers, x: np.ndarray, stack: ExitStack) -> None:
        self._running, self._x, self._keep = running, x, stack.enter_context
        self._steps, self._batch = x.shape[:2]
        self.url = f"http://127.0.0.1:{running.ours}"
        self._client = self._keep(Client(self.url))

    def engine(self) -> Call:
        return lambda: self._running.cell.forward(self._x).y

    def binding(self) -> Call:
        binding = self._running.cell.binding(self._batch, self._steps, train=False)
        binding.bind("x", self._x)
        binding.bind("y", y := np.empty(binding.layout("y").shape, np.float32))
        return lambda: binding.execute("forward") or y

    def engine_backward(self, dy: np.ndarray) -> Call:
        cell = self._running.cell
        return lambda: cell.backward(cell.forward(self._x, train=True), dy).weights()["r"]

    def client_backward(self, dy: np.ndarray) -> Call:
        version = self._running.cell.version
        return lambda: self._client.backward(NAME, self._x, version=version, dy=dy).weights["r"]

    def engine_upload(self, weights: dict[str, np.ndarray]) -> Call:
        """Gives the new version's bytes, as `client_upload` does."""
        cell = self._running.cell
        return lambda: cell.set_weights(weights) or _as_numbers(cell.version)

    def client_upload(self, weights: dict[str, np.ndarray]) -> Call:
        return lambda: _as_numbers(self._client.set_weights(NAME, weights)["version"])

    def http_forward(self, encoding: Encoding) -> Call:
        post = self._poster(self._running.ours, f"{CELL}/forward", encoding.media_type)
        if self._running.cell.type == "graph":
            return lambda: _y(encoding, post(encoding.encode({"x": self._x})), "out")
        message = {"x": self._x, "outputs": ["y"]}
        return lambda: _y(encoding, post(encoding.encode(message)))

    def http_step(self, encoding: Encoding) -> Call:
        ids, message = self._step_message()
        path = f"{CELL}/step" if self._batch > 1 else f"{CELL}/streams/{ids[0]}/step"
        post = self._poster(self._running.ours, path, encoding.media_type)
        return lambda: _y(encoding, post(encoding.encode(message())))

    def websocket_step(self) -> Call:
        ids, message = self._step_message()
        url = f"ws://127.0.0.1:{self._running.ours}{CELL}/ws"
        socket = self._keep(connect(url, max_size=None, proxy=None))
        named = {} if self._batch > 1 else {"stream": ids[0]}

        def call() -> np.ndarray:
            socket.send(MSGPACK.encode(message() | named))
            return _y(MSGPACK, socket.recv())

        return call

    def triton(self, is_step: bool) -> Call | None:
        if is_step and self._batch > 1:
            return None
        client = self._keep(triton.InferenceServerClient(f"127.0.0.1:{self._running.ours}"))
        signature = self._running.cell.signature
        input, output = signature.main_input, signature.main_output
        options = {"outputs": [triton.InferRequestedOutput(output)]}
        if is_step:
            options["sequence_id"] = self._client.stream(NAME).id

        def call() -> np.ndarray:
            x = triton.InferInput(input, self._x.shape, "FP32").set_data_from_numpy(self._x)
            return client.infer(NAME, [x], **options).as_numpy(output)

        return call

    def client_forward(self) -> Call:
        if self._running.cell.type == "graph":
            return lambda: self._client.forward(NAME, self._x).out
        return lambda: self._client.forward(NAME, self._x, outputs=["y"]).y

    def client_step(self) -> Call:
        streams = self._keep(self._client.streams(NAME, self._batch))
        if self._batch > 1:
            return lambda: self._client.step(streams, self._x)
        return lambda: streams[0].step(self._x[:, 0])

    def async_client_forward(self) -> Call:
        loop, client = self._keep(closing(asyncio.new_event_loop())), AsyncClient(self.url)
        self._keep(ExitStack()).callback(lambda: loop.run_until_complete(client.close()))
        return lambda: loop.run_until_complete(client.forward(NAME, self._x, outputs=["y"])).y

    def baseline_binary(self, on_httpx: bool) -> Call:
        ids = [str(next(self._numbers)) for _ in range(self._batch)]
        path = "/many" if self._batch > 1 else f"/binary/{ids[0]}"
        post = self._poster(self._running.baseline, path, OCTET_STREAM, on_httpx)

        def call() -> np.ndarray:
            data = self._x.tobytes()
            body = msgspec.msgpack.encode([ids, data]) if self._batch > 1 else data
            return np.frombuffer(post(body), np.float32)

        return call

    def baseline_json(self) -> Call | None:
        if self._batch > 1:
            return None
        path = f"/typed-json/{next(self._numbers)}"
        post = self._poster(self._running.baseline, path, JSON.media_type)
        return lambda: _y(JSON, post(JSON.encode({"x": self._x[:, 0]})))

    def baseline_forward(self, as_json: bool) -> Call:
        if as_json:
            post = self._poster(self._running.baseline, "/forward-json", JSON.media_type)
            return lambda: _y(JSON, post(JSON.encode({"x": self._x})))
        post = self._poster(self._running.baseline, "/forward", OCTET_STREAM)
        return lambda: np.frombuffer(post(self._x.tobytes()), np.float32)

    def _step_message(self) -> tuple[list[str], Callable[[], dict[str, Any]]]:
        ids, seqs = [self._client.stream(NAME).id for _ in range(self._batch)], count(1)
        if self._batch > 1:
            return ids, lambda: {"streams": ids, "x": self._x, "seq": [next(seqs)] * len(ids)}
        return ids, lambda: {"x": self._x[:, 0], "seq": next(seqs)}

    def _poster(
        self, port: int, path: str, media_type: str, on_httpx: bool = False
    ) -> Callable[[bytes], bytes]:
        headers = {"content-type": media_type}
        if on_httpx:
            client = self._keep(httpx.Client(headers=headers, trust_env=False))
            url = f"http://127.0.0.1:{port}{path}"
            return lambda body: client.post(url, content=body).raise_for_status().content
        link = self._keep(closing(http.client.HTTPConnection("127.0.0.1", port)))

        def post(body: bytes) -> bytes:
            link.request("POST", path, body, headers)
            reply = link.getresponse()
            if reply.status != 200:
                raise RuntimeError(f"a request failed: {reply.read()!r}")
            return reply.read()

        return post


def _as_numbers(version: Any) -> np.ndarray:
    return np.frombuffer(version.encode(), np.uint8)


def _y(encoding: Encoding, body: Any, name: str = "y") -> np.ndarray:
    if (reply := encoding.decode(body)).get("errors") or name not in reply:
        raise RuntimeError(f"a step failed: {reply.get('errors') or reply}")
    return tensors.decode(reply[name])
