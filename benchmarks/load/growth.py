"""Time a usual request to an LSTM 128 beside one that is ten times as long."""

import argparse
import json
from itertools import repeat

import msgspec
import numpy as np

from benchmarks.load import servers, traffic
from benchmarks.load.driver import Traffic, drive
from benchmarks.load.traffic import CELL, JSON, MSGPACK, http_body, http_request, tensor
from benchmarks.table import Row, Table


def _milliseconds(port: int, route: str, media_type: str, steps: int, seconds: float) -> float:
    x = np.random.default_rng(0).standard_normal((steps, 1, servers.SIZE), np.float32)
    x, more = (x, {}) if route == "forward" else (x[:, 0], {"seq": "any"})
    if media_type == JSON:
        body = json.dumps({"x": x.tolist(), **more}).encode()
    else:
        body = msgspec.msgpack.encode({"x": tensor(x), **more})
    calls = Traffic(port, [repeat(http_request(f"{CELL}/{route}", media_type, body))], http_body)
    drive(calls, 0)  # warms it up
    return 1e3 * float(np.median(drive(calls, seconds).latencies))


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
