"""The requests of each scenario. Ours carry real sequence numbers, and every reply is checked."""

import json
import struct
from collections.abc import Iterator, Sequence
from itertools import count, repeat

import msgspec
import numpy as np

from benchmarks.load.driver import Traffic, drive
from benchmarks.load.servers import SIZE

JSON, MSGPACK = "application/json", "application/msgpack"
OCTET_STREAM = "application/octet-stream"
CELL = "/v1/cells/lstm"
X = np.random.default_rng(1).standard_normal((1, 64, SIZE), np.float32)  # a step of 64 streams

Groups = Sequence[Sequence[str]]  # the streams of each connection

_HANDSHAKE = (
    f"GET {CELL}/ws HTTP/1.1\r\nHost: 127.0.0.1\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n"
    "Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\nSec-WebSocket-Version: 13\r\n\r\n"
).encode()


def http_request(
    path: str, media_type: str, body: bytes, method: str = "POST", more: str = ""
) -> bytes:
    head = f"{method} {path} HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Type: {media_type}\r\n{more}"
    return f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body


def http_body(data: bytes) -> bytes | None:
    head, complete, body = data.partition(b"\r\n\r\n")
    if not complete or len(body) < int(head.partition(b"content-length: ")[2].split(b"\r")[0]):
        return None
    if not head.startswith(b"HTTP/1.1 20"):
        raise RuntimeError(f"a request failed: {data!r}")
    return body


def _many_body(data: bytes) -> bytes | None:
    if (body := http_body(data)) and not body.endswith(b"errors\x80"):  # an empty map
        raise RuntimeError(f"a stream failed: {msgspec.msgpack.decode(body)['errors']}")
    return body


def _frame(payload: bytes) -> bytes:
    return struct.pack(">BBHI", 0x82, 0x80 | 126, len(payload), 0) + payload  # masked with zeros


def _frame_body(data: bytes) -> bytes | None:
    start, size = (4, int.from_bytes(data[2:4])) if data[1] == 126 else (2, data[1])
    if len(data) < start + size:
        return None
    if data[0] != 0x82 or b"\xa5error" in data[:16]:
        raise RuntimeError(f"a step failed: {data!r}")
    return data[start:]


def tensor(array: np.ndarray) -> dict[str, object]:
    return {"shape": array.shape, "dtype": "float32", "data": array.tobytes()}


def _before_seq(**fields: object) -> bytes:
    """MessagePack that lacks only the value of its last field, `seq`."""
    return msgspec.msgpack.encode({**fields, "seq": None})[:-1]


def open_streams(port: int, groups: Groups) -> None:
    requests = [
        iter([http_request(f"{CELL}/streams/{id}", JSON, b"{}", "PUT") for id in ids])
        for ids in groups
    ]
    drive(Traffic(port, requests, http_body), float("inf"))


def binary(port: int, groups: Groups, x: np.ndarray = X) -> Traffic:
    start = _before_seq(x=tensor(x[:, 0]))

    def requests(ids: Sequence[str]) -> Iterator[bytes]:
        for seq in count(1):
            body = start + msgspec.msgpack.encode(seq)
            for id in ids:
                yield http_request(f"{CELL}/streams/{id}/step", MSGPACK, body)

    return Traffic(port, list(map(requests, groups)), http_body)


def text(port: int, groups: Groups) -> Traffic:
    x = json.dumps(X[:, 0].tolist()).encode()

    def requests(id: str) -> Iterator[bytes]:
        for seq in count(1):
            yield http_request(
                f"{CELL}/streams/{id}/step", JSON, b'{"x": %s, "seq": %d}' % (x, seq)
            )

    return Traffic(port, [requests(id) for (id,) in groups], http_body)


def websocket(port: int, groups: Groups, x: np.ndarray = X) -> Traffic:
    def requests(id: str) -> Iterator[bytes]:
        start = _before_seq(id=0, stream=id, x=tensor(x[:, 0]))
        return (_frame(start + msgspec.msgpack.encode(seq)) for seq in count(1))

    return Traffic(port, [requests(id) for (id,) in groups], _frame_body, _HANDSHAKE)


def many(port: int, groups: Groups, x: np.ndarray = X) -> Traffic:
    def requests(ids: Sequence[str]) -> Iterator[bytes]:
        start = _before_seq(streams=ids, x=tensor(x))
        for seq in count(1):
            yield http_request(
                f"{CELL}/step", MSGPACK, start + msgspec.msgpack.encode([seq] * len(ids))
            )

    return Traffic(port, list(map(requests, groups)), _many_body)


def sequences(port: int, groups: Groups) -> Traffic:
    """Steps on /v2 as tritonclient writes them, with a `seq`."""
    data = X[:, 0].tobytes()
    x = {"name": "x", "shape": (1, 1, SIZE), "datatype": "FP32"}
    inputs = [x | {"parameters": {"binary_data_size": len(data)}}]

    def requests(id: str) -> Iterator[bytes]:
        flags = {"sequence_start": False, "sequence_end": False, "binary_data_output": True}
        for seq in count(1):
            parameters = {"sequence_id": id, **flags, "seq": seq}
            text = msgspec.json.encode({"inputs": inputs, "parameters": parameters})
            length = f"Inference-Header-Content-Length: {len(text)}\r\n"
            yield http_request("/v2/models/lstm/infer", OCTET_STREAM, text + data, more=length)

    return Traffic(port, [requests(id) for (id,) in groups], http_body)


def baseline_binary(port: int, groups: Groups, x: np.ndarray = X) -> Traffic:
    body, media_type = x[:, 0].tobytes(), OCTET_STREAM
    requests = [repeat(http_request(f"/binary/{id}", media_type, body)) for (id,) in groups]
    return Traffic(port, requests, http_body)


def baseline_text(port: int, groups: Groups, route: str = "json") -> Traffic:
    body = json.dumps({"x": X[:, 0].tolist()}).encode()
    return Traffic(
        port, [repeat(http_request(f"/{route}/{id}", JSON, body)) for (id,) in groups], http_body
    )


def baseline_many(port: int, groups: Groups, x: np.ndarray = X) -> Traffic:
    bodies = (msgspec.msgpack.encode([ids, x.tobytes()]) for ids in groups)
    return Traffic(
        port, [repeat(http_request("/many", MSGPACK, body)) for body in bodies], http_body
    )


def output_in(body: bytes, size: int) -> np.ndarray:
    """The `size` numbers of y in either server's reply."""
    if body.startswith(b'{"model_name"'):
        body = body[-4 * size :]
    elif len(body) != 4 * size:
        if body.startswith(b"{"):
            return np.ravel(json.loads(body)["y"])
        reply = msgspec.msgpack.decode(body)
        body = (reply.get("out") or reply["y"])["data"]
    return np.frombuffer(body, np.float32)
