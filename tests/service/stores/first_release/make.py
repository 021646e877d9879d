"""Writes the files beside it. Run it on the code of commit 779160c, with redis-server at hand:

    PYTHONPATH=RELEASE/engine:RELEASE/service python make.py

In each store, cell `a` has two versions, and the second came from a file. Stream `old` is on the
first, `new` is on the second and was never stepped, and `brief` has expired.
"""

import asyncio
import json
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import msgpack
import numpy as np
import redis
from rnnserve.settings import Settings
from starlette.testclient import TestClient

import rnncell
from rnnserve import startup
from rnnserve.http.app import create_app

HERE = Path(__file__).parent
DESCRIPTOR = rnncell.Descriptor(kind="lstm", input_size=3, hidden_size=8)
X = [[0.5, -1.0, 0.25], [1.0, 0.0, -0.5]]


def seeded_cell(seed):
    rng = np.random.default_rng(seed)
    shapes = rnncell.weight_shapes(DESCRIPTOR)
    arrays = {name: rng.uniform(-1, 1, shape).astype(np.float32) for name, shape in shapes.items()}
    return rnncell.Cell(DESCRIPTOR).with_weights(arrays)


def fill(settings):
    """Returns what the release answered."""
    asyncio.run(startup.prepare(settings, {"a": seeded_cell(0)}))
    with TestClient(create_app(settings), "http://127.0.0.1/v1/cells/a/") as http:
        http.put("streams/old", json={"ttl": 1e9, "epoch": "first"})
        http.put("streams/brief", json={"ttl": 0.001})
        step = http.post("streams/old/step", json={"x": X, "seq": 1}).json()
        http.put("streams/fork", json={"fork_of": "old"})
        next_step = http.post("streams/fork/step", json={"x": X, "seq": 1}).json()
        http.delete("streams/fork")
    asyncio.run(startup.prepare(settings, {"a": seeded_cell(1)}))
    with TestClient(create_app(settings), "http://127.0.0.1/v1/cells/a/") as http:
        http.put("streams/new", json={"ttl": 1e9})
        time.sleep(3)  # for expiry to run
        streams = {id: http.get(f"streams/{id}").json() for id in ("old", "new")}
    return {"time": time.time(), "x": X, "step": step, "next": next_step} | streams


def commands_that_restore(client):
    for key in client.scan_iter():
        match client.type(key):
            case b"string":
                yield "SET", key, client.get(key)
            case b"list":
                yield "RPUSH", key, *client.lrange(key, 0, -1)
            case b"hash":
                yield from (("HSET", key, *item) for item in client.hgetall(key).items())
            case b"zset":
                members = client.zrange(key, 0, -1, withscores=True)
                yield from (("ZADD", key, score, member) for member, score in members)


def main(folder):
    answers = {"embedded": fill(Settings(data_dir=folder / "data"))}
    shutil.make_archive(str(HERE / "data"), "xztar", folder / "data")

    socket = folder / "socket"
    command = ["redis-server", "--port", "0", "--unixsocket", socket, "--save", ""]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL) as server:
        try:
            time.sleep(1)
            answers["redis"] = fill(Settings(store=f"unix://{socket}", allow_lossy_store=True))
            commands = list(commands_that_restore(redis.Redis(unix_socket_path=str(socket))))
        finally:
            server.terminate()
    (HERE / "redis.msgpack").write_bytes(msgpack.packb(commands))
    (HERE / "answers.json").write_text(json.dumps(answers) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
