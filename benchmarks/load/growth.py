"""Time a usual request to an LSTM 128 beside one that is ten times as long."""

import argparse
import json
import socket
import time
from itertools import takewhile

import msgspec
import numpy as np

from benchmarks.load import servers, traffic
from benchmarks.load.traffic import CELL, JSON, MSGPACK, http_request, tensor
from benchmarks.table import Row, Table


def _milliseconds(port: int, route: str, media_type: str, steps: int, seconds: float) -> float:
    x = np.random.default_rng(0).standard_normal((steps, 1, servers.SIZE), np.float32)
    x, more = (x, {}) if route == "forward" else (x[:, 0], {"seq": "any"})
    if media_type == JSON:
        body = json.dumps({"x": x.tolist(), **more}).encode()
    else:
        body = msgspec.msgpack.encode({"x": tensor(x), **more})
    request, times = http_request(f"{CELL}/{route}", media_type, body), list[float]()
    with socket.create_connection(("127.0.0.1", port)) as link, link.makefile("rb") as replies:
        while len(times) < 4 or sum(times[1:]) < seconds:  # the first warms it up
            began = time.perf_counter()
            link.sendall(request)
            head = b"".join(takewhile(bytes.strip, replies))
            reply = replies.read(int(head.partition(b"content-length: ")[2].split()[0]))
            times.append(time.perf_counter() - began)
            if not head.startswith(b"HTTP/1.1 200"):
                raise RuntimeError(f"a request failed: {reply!r}")
    return 1e3 * float(np.median(times[1:]))


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.load.growth", description=__doc__)
    parser.add_argument("--seconds", type=float, default=0.5, help="of each size")
    parser.add_argument("--steps", type=int, default=20, help="of the usual request")
    options, rows = parser.parse_args(), list[Row]()
    seconds, usual = options.seconds, options.steps
    with servers.ours(servers.core_for_servers(), servers.lstm()) as port:
        traffic.open_streams(port, [["s"]])
        for route in "forward", "streams/s/step":
            for media_type in MSGPACK, JSON:
                short, long = (
                    _milliseconds(port, route, media_type, n, seconds) for n in (usual, 10 * usual)
                )
                times = {"usual ms": short, "tenfold ms": long, "ratio": long / short}
                rows.append({"route": route, "encoding": media_type} | times)
    print(Table(f"{usual} steps, and ten times as many", rows).markdown())


if __name__ == "__main__":
    main()
