"""Real servers: the command line, workers, kills, and staying responsive."""

import contextlib
import itertools
import random
import socket
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import parse_headers

import httpx
import numpy as np
import pytest
import safetensors.numpy
from websockets.exceptions import WebSocketException
from websockets.sync.client import connect

from tests import factories
from tests.service.api import JSON, MSGPACK, Api, assert_same_bits, ok, pack, refused, unpack
from tests.service.servers import SERVE, environment, wait_until
from tests.service.streamed import WIDTH, output, serve_cell, serve_graph, undisturbed

LSTM = factories.descriptor()
X = factories.inputs(LSTM)["x"]
SCRIPT = "/docs/assets/swagger-ui-bundle.js"


def refusal_to_start(data_dir, *args):
    command, env = [*SERVE, *map(str, args)], environment(data_dir=data_dir, port=0)
    process = subprocess.run(command, env=env, capture_output=True, text=True, timeout=100)
    assert process.returncode == 1
    assert "Traceback" not in process.stderr
    return process.stderr


def test_all_that_was_acknowledged_survives_kill_9(start_server):
    server = start_server()
    api, y = server.api, server.api.serve("a").forward(X).y
    ok(api.open("a", "s"))
    ok(api.step("a", "s", X[:2, 0], 1))
    server.kill()
    server.start()
    assert_same_bits(ok(api.forward("a", x=X))["y"], y)
    assert_same_bits(ok(api.step("a", "s", X[:2, 0], 1))["y"], y[:2, 0])
    with connect(f"ws://127.0.0.1:{server.port}/v1/cells/a/ws", proxy=None) as websocket:
        websocket.send(pack({"id": 1, "stream": "s", "x": X[2:, 0], "seq": 2}))
        assert_same_bits(unpack(websocket.recv())["y"], y[2:, 0])
    server.stop()
    assert "Traceback" not in server.log.read_text()


def test_replies_of_every_size_arrive_whole(start_server):
    api = start_server().api
    y = api.serve("a").forward(x := factories.inputs(LSTM, steps=2000)["x"]).y
    for connection in "keep-alive", "close":
        api.http.headers["connection"] = connection
        length = api.http.head(SCRIPT, timeout=20).headers["content-length"]
        assert len(api.http.get(SCRIPT).content) == int(length)
        assert_same_bits(ok(api.forward("a", x=x))["y"], y)
        ok(api.open("a", "s"))
        assert api.delete("a/streams/s").status_code == 204


@pytest.mark.slow
def test_a_start_that_finds_the_port_taken_changes_nothing(start_server, data_dir, tmp_path):
    old, new = (factories.cell(LSTM, factories.weights(LSTM, seed)) for seed in (0, 1))
    old.save(file := tmp_path / "a.safetensors")
    server = start_server(file)
    assert "its x is (T, N, 5)" in server.log.read_text()
    new.save(file)
    (line,) = refusal_to_start(data_dir, file, "--port", server.port).splitlines()
    assert "already in use" in line
    assert ok(server.api.get("a"))["version"] == old.version


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["--host", "192.0.2.1"], "RNNSERVE_ADMIN_KEY"),
        (["--workers", "0"], "workers"),
        (["--name", "a"], "exactly one file"),
        pytest.param(["--data-dir", __file__], "data directory", marks=pytest.mark.slow),
        pytest.param([__file__], "test_processes.py", marks=pytest.mark.slow),
    ],
)
def test_bad_flags_are_refused_in_one_line(data_dir, args, cause):
    assert cause in refusal_to_start(data_dir, *args)


@pytest.mark.slow
def test_files_never_silently_replace_uploads(start_server, data_dir, tmp_path):
    file, cells = tmp_path / "a.safetensors", []
    for seed in range(3):
        cells.append(factories.cell(LSTM, factories.weights(LSTM, seed)))

    def version_served(*args):
        server = start_server(file, *args)
        version = ok(server.api.forward("a", x=X))["version"]
        ok(server.api.upload("a", cells[1].weights()))
        server.kill()
        return version

    cells[0].save(file)
    assert version_served() == cells[0].version
    assert version_served() == cells[1].version
    cells[2].save(file)
    assert "--replace" in refusal_to_start(data_dir, file)
    assert version_served("--replace") == cells[2].version


def test_a_file_is_served_under_a_name_with_a_descriptor(start_server, tmp_path):
    descriptor = factories.descriptor("rnn", activation="relu")
    cell, weights, fields = (
        factories.cell(descriptor),
        tmp_path / "my model.safetensors",
        tmp_path / "d.json",
    )
    safetensors.numpy.save_file(cell.weights("torch"), weights)
    fields.write_text(descriptor.model_dump_json(indent=1), "utf-8-sig", newline="\r\n")
    api = start_server(weights, "--name", "b", "--descriptor", fields).api
    assert_same_bits(ok(api.forward("b", x=X))["y"], cell.forward(X).y)


def until_answered(attempt):
    deadline = time.monotonic() + 120
    while True:
        with contextlib.suppress(httpx.TransportError, WebSocketException, OSError):
            return attempt()
        assert time.monotonic() < deadline
        time.sleep(0.02)


def run_client(server, name, transport, finish, progress):
    """Step three streams until told to finish, and return what they were given and gave."""
    rng, ids, chunks, outputs = random.Random(name), [f"{name}-{i}" for i in range(3)], [], []

    def by_socket(x, seq):
        with connect(f"ws://127.0.0.1:{server.port}/v1/cells/a/ws", proxy=None) as websocket:
            for i, id in enumerate(ids):
                websocket.send(pack({"id": i, "stream": id, "x": x[:, i], "seq": seq}))
            replies = sorted((unpack(websocket.recv(60)) for _ in ids), key=lambda r: r["id"])
        return np.stack(list(map(output, replies)), 1)

    def by_many(x, seq):
        return output(ok(api.step_many("a", ids, x, [seq] * 3)))

    def by_one(x, seq):
        def one(i):
            return until_answered(lambda: output(ok(api.step("a", ids[i], x[:, i], seq))))

        return np.stack([one(i) for i in range(3)], 1)

    step = {"socket": by_socket, "many": by_many, "one": by_one}[transport]
    with httpx.Client(base_url=server.url, timeout=60, trust_env=False) as http:
        api = Api(http)
        for id in ids:
            ok(api.open("a", id))
        for seq in itertools.takewhile(lambda _: not finish.is_set(), range(1, 100_000)):
            shape = rng.choice([1, 1, 2, 3, 20]), 3, WIDTH
            chunks.append(np.random.default_rng(seq).standard_normal(shape, np.float32))
            outputs.append(until_answered(lambda seq=seq: step(chunks[-1], seq)))
            progress[name] = seq
    return np.concatenate(chunks), np.concatenate(outputs)


@pytest.mark.slow
@pytest.mark.parametrize("serve", [serve_cell, serve_graph])
def test_streams_are_undisturbed_by_kills_under_load(start_server, serve):
    server = start_server("--workers", 2)
    model = serve(server.api, 0)
    finish = threading.Event()
    transports = dict(enumerate(["socket", "many", "one"] * 3))
    progress = dict.fromkeys(transports, 0)

    def let_all_advance():
        marks = dict(progress)
        wait_until(lambda: all(progress[n] > marks[n] + 3 or c.done() for n, c in clients.items()))

    with ThreadPoolExecutor(len(transports)) as pool:
        try:
            clients = {
                n: pool.submit(run_client, server, n, t, finish, progress)
                for n, t in transports.items()
            }
            for seed in 1, 2:
                let_all_advance()
                serve(server.api, seed)
                server.kill()
                server.start()
            let_all_advance()
        finally:
            finish.set()
    for client in clients.values():
        x, y = client.result()
        assert_same_bits(y, undisturbed(model, x)[0])
    assert "Traceback" not in server.log.read_text()


@pytest.mark.slow
def test_workers_share_everything_and_end_with_their_supervisor(start_server):
    server = start_server("--workers", 2)
    api = server.api
    api.http.headers["connection"] = "close"  # so that any worker may get any request
    for seed in range(3):
        version = api.serve("a", seed=seed).version
        assert {ok(api.forward("a", x=X))["version"] for _ in range(10)} == {version}

    ok(api.open("a", "s"))
    with ThreadPoolExecutor(8) as pool:
        seqs = list(pool.map(lambda _: ok(api.step("a", "s", X[:1, 0], "any"))["seq"], range(200)))
    assert sorted(seqs) == list(range(1, 201))
    api.delete("a")
    for _ in range(10):
        refused(api.step("a", "s", X[:1, 0], "any"), 404, "cell_not_found")
    server.process.kill()
    wait_until(server.has_left_the_port)


def probes_answered_during(server, request):
    """How often a small forward is answered while `request` is under way."""
    with ThreadPoolExecutor(1) as pool:
        busy, answered = pool.submit(server.call, request), 0
        while not busy.done():
            ok(server.api.forward("small", x=X))
            answered += 1
    assert busy.result().is_success, busy.result().text
    return answered


@pytest.mark.slow
def test_compiling_and_large_work_stall_nothing(start_server, tmp_path):
    server = start_server(env={"NUMBA_CACHE_DIR": str(tmp_path / "cold")})
    api, wide = server.api, factories.descriptor("gru", 8, 512)
    api.serve("small")
    ok(api.create("wide", wide))
    x = factories.inputs(wide, 2000, 32)["x"]
    text = (
        b'{"outputs": ["h_n"], "x": [' + b",".join([b"[[0.1,0.2,0.3,0.4,0.5]]"] * 500_000) + b"]}"
    )
    for request in [
        lambda api: api.upload("wide", factories.weights(wide)),
        lambda api: api.forward("wide", MSGPACK, x=x, outputs=["h_n"]),
        lambda api: api.http.post(
            "/v1/cells/small/forward", content=text, headers={"content-type": JSON}
        ),
    ]:
        assert probes_answered_during(server, request) > 20


def test_pipelined_requests_are_answered_in_order(start_server):
    server = start_server()
    server.api.serve("a")
    ok(server.api.open("a", "s"))
    with socket.create_connection(("127.0.0.1", server.port), timeout=30) as link:
        replies = link.makefile("rb")
        for seqs in [1], [2, 3, 4], [5]:
            for seq in seqs:
                body = pack({"x": X[:1, 0], "seq": seq})
                head = f"POST /v1/cells/a/streams/s/step HTTP/1.1\r\nContent-Type: {MSGPACK}\r\n"
                link.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body)
            for seq in seqs:
                assert replies.readline() == b"HTTP/1.1 200 OK\r\n"
                headers = parse_headers(replies)
                assert {"date", "x-request-id"} < set(headers)
                assert unpack(replies.read(int(headers["content-length"])))["seq"] == seq
