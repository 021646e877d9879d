"""Watch a server's memory while streams, connections and weights come and go at a steady rate."""

import argparse
import time
from collections import deque
from itertools import count
from pathlib import Path

import httpx
import msgspec
from websockets.sync.client import connect

from benchmarks.load import servers
from benchmarks.load.traffic import CELL, MSGPACK, X, tensor
from benchmarks.table import Row, Table

LIVE = 64  # streams at a time
TTL = 30  # seconds, after which the abandoned ones expire


def _round(http: httpx.Client, live: deque[str], number: int) -> None:
    """Replace four streams, step them all in every way, and make two mistakes."""

    def send(method: str, path: str, status: int, **message: object) -> None:
        body, headers = msgspec.msgpack.encode(message), {"content-type": MSGPACK}
        reply = http.request(method, path, content=body, headers=headers)
        is_partial = reply.status_code == 200 and msgspec.msgpack.decode(reply.content).get(
            "errors"
        )
        if reply.status_code != status or is_partial:
            raise RuntimeError(f"{method} {path}: {reply.status_code} {reply.text[-400:]}")

    for i in range(4):
        origin = {"fork_of": live[-1]} if i == 1 else {}
        live.append(id := f"s{number}-{i}")
        send("PUT", f"{CELL}/streams/{id}", 201, ttl=TTL, **origin)
        send("POST", f"{CELL}/streams/{id}/step", 200, x=tensor(X[:, 0]), seq=1)
        if len(live) > LIVE:
            oldest = live.popleft()
            if i % 2:  # the others are abandoned
                send("DELETE", f"{CELL}/streams/{oldest}", 204)
    send("POST", f"{CELL}/step", 200, streams=list(live), x=tensor(X[:, : len(live)]), seq="any")
    send("POST", f"{CELL}/forward", 200, x=tensor(X[:, : 1 + number % LIVE]))
    send("POST", f"{CELL}/streams/{live[0]}/step", 409, x=tensor(X[:, 0]), seq=0)
    send("POST", f"/v1/cells/unknown-{number}/forward", 404, x=[])
    with connect(f"ws://127.0.0.1:{http.base_url.port}{CELL}/ws", proxy=None) as socket:
        for id in list(live)[:8]:
            socket.send(msgspec.msgpack.encode({"stream": id, "x": tensor(X[:, 0]), "seq": "any"}))
            if "error" in (reply := msgspec.msgpack.decode(socket.recv(60))):
                raise RuntimeError(reply)


def _memory(pid: int, folder: Path) -> Row:
    """The file of streams is mapped, so its pages count as resident too."""
    status = dict(line.split(":") for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    return {
        "heap MiB": int(status["RssAnon"].split()[0]) / 2**10,
        "resident MiB": int(status["VmRSS"].split()[0]) / 2**10,
        "streams' file MiB": next(folder.glob("streams-*/data.mdb")).stat().st_size / 2**20,
        "open files": len(list(Path(f"/proc/{pid}/fd").iterdir())),
    }


def _soak(port: int, pid: int, folder: Path, seconds: float, rate: float) -> list[Row]:
    cell, live, rows = servers.lstm(), deque[str](), []
    servers.upload(port, cell)
    with httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60) as http:
        start = time.monotonic()
        for number in count(1):
            _round(http, live, number)
            if number % 50 == 0:
                cell.set_weights({name: 0.999 * array for name, array in cell.weights().items()})
                http.put(CELL, content=cell.to_bytes()).raise_for_status()
                http.get("/metrics").raise_for_status()
            if (elapsed := time.monotonic() - start) >= seconds * (len(rows) + 1) / 10:
                rows.append({"seconds": round(elapsed), "opened": 4 * number})
                rows[-1] |= _memory(pid, folder)
            if elapsed >= seconds:
                break
            time.sleep(max(0, number / rate - elapsed))
    return rows


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.load.soak", description=__doc__)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--rate", type=float, default=10, help="rounds of 24 requests a second")
    options = parser.parse_args()
    with servers.process(servers.core_for_servers()) as (port, pid, folder):
        rows = _soak(port, pid, folder, options.seconds, options.rate)
    print(Table("A server's memory while streams come and go", rows).markdown())


if __name__ == "__main__":
    main()
