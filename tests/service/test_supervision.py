"""What must hold across workers, connections and a stop."""

import json
import os
import resource
import signal
import socket
import struct
import subprocess
import time

import pytest

from rnnserve.http.server import connection_pool
from tests.service.api import Api
from tests.service.links import HANDSHAKE
from tests.service.servers import SERVE, environment, new_http, wait_until


def connect(server):
    return socket.create_connection(("127.0.0.1", server.port), timeout=30)


@pytest.mark.parametrize("setting", ["admin_key", "keys", "keys_file"])
def test_a_key_that_is_set_but_empty_stops_the_start(data_dir, setting):
    env = environment(data_dir=data_dir, port=0, **{setting: ""})
    done = subprocess.run(SERVE, env=env, capture_output=True, text=True, timeout=60)
    assert done.returncode != 0
    assert f"RNNSERVE_{setting.upper()} is empty" in done.stderr


def with_a_cell(server):
    fields = {"name": "a", "kind": "rnn", "input_size": 1, "hidden_size": 1}
    server.api.http.post("/v1/cells", json=fields).raise_for_status()
    return server


def open_socket(server):
    link = connect(server)
    link.sendall(HANDSHAKE)
    assert link.recv(4096).startswith(b"HTTP/1.1 101")
    return link


def close_code(link):
    frame = link.recv(4096)
    assert frame[0] == 0x88
    return int.from_bytes(frame[2:4])


def test_unfinished_websocket_messages_count_as_buffered(start_server):
    server = with_a_cell(start_server(max_buffered_bytes=600_000))

    def is_full():
        return (
            server.api.http.post("/v1/cells/a/forward", content=b" " * 600_000).status_code == 503
        )

    with open_socket(server) as first, open_socket(server) as second:
        first.sendall(struct.pack(">BBQI", 0x02, 0xFF, 700_000, 0) + bytes(700_000))  # a fragment
        first.sendall(struct.pack(">BBI", 0x89, 0x80, 0))
        assert first.recv(4096) == b"\x8a\x00"  # the pong shows that the fragment has been read
        assert is_full()
        second.sendall(struct.pack(">BBQI", 0x82, 0xFF, 10**7, 0) + bytes(2**19 + 100))
        assert close_code(second) == 1013
    wait_until(lambda: not is_full())


def test_a_websocket_closes_for_bad_text_and_for_a_message_past_the_limit(start_server):
    server = with_a_cell(start_server(max_body_bytes=100_000))
    frames = {
        1007: struct.pack(">BBI", 0x81, 0x81, 0) + b"\xff",
        1009: struct.pack(">BBQI", 0x82, 0xFF, 100_001, 0),
    }
    for code, frame in frames.items():
        with open_socket(server) as link:
            link.sendall(frame)
            assert close_code(link) == code
    assert "0xff" not in server.log.read_text()


def logged(server, message):
    lines = [line for line in server.log.read_text().splitlines() if message in line]
    return [json.loads(line)["pid"] for line in lines]


def started_workers(server):
    return logged(server, "Application startup complete")


@pytest.mark.slow
@pytest.mark.parametrize("workers", [1, 2])
def test_a_closed_terminal_stops_the_server_cleanly(start_server, workers):
    # The tests themselves may run under nohup, which the server would inherit.
    server = start_server(workers=workers, command=["env", "--default-signal=HUP", *SERVE])
    wait_until(lambda: len(started_workers(server)) == workers)
    os.killpg(server.process.pid, signal.SIGHUP)
    assert server.process.wait(30) == 0
    assert sorted(logged(server, "Application shutdown complete")) == sorted(
        started_workers(server)
    )


@pytest.mark.slow
@pytest.mark.parametrize("workers", [1, 2])
def test_under_nohup_a_closed_terminal_changes_nothing(start_server, workers):
    server = start_server(workers=workers, command=["nohup", *SERVE])
    wait_until(lambda: len(started_workers(server)) == workers)
    os.killpg(server.process.pid, signal.SIGHUP)
    time.sleep(1.5)  # the supervisor looks at its signals twice a second
    assert server.api.http.get("/healthz").is_success
    assert len(logged(server, "Started server process")) == workers
    assert not logged(server, "SIGHUP") + logged(server, "Shutting down")


@pytest.mark.parametrize(
    ("limits", "most", "granted"),
    [
        pytest.param((256, resource.RLIM_INFINITY), 61_440, 40_960, id="macOS"),
        pytest.param((256, resource.RLIM_INFINITY), 10_240, 10_240, id="older macOS"),
        pytest.param((1024, 4096), 4096, 4096, id="a hard limit"),
    ],
)
def test_the_limit_on_open_files_is_raised_as_far_as_it_may(monkeypatch, limits, most, granted):
    accepted = []

    def setrlimit(_, new):
        if not 0 <= new[0] <= most:
            raise ValueError("current limit exceeds maximum limit")
        accepted.append(new[0])

    monkeypatch.setattr(resource, "getrlimit", lambda _: limits)
    monkeypatch.setattr(resource, "setrlimit", setrlimit)
    pool = connection_pool(max_connections=16_384)
    assert accepted == [granted]
    for _ in range(granted):
        pool.add(Idle())
    assert granted // 4 < len(pool) < granted


class Idle:
    def evict(self):
        pass


@pytest.mark.slow
def test_workers_keep_the_keys_of_the_start_and_the_port_closes_at_a_stop(start_server, tmp_path):
    (keys := tmp_path / "keys").write_text("ops:admin:first-secret")
    (temporary := tmp_path / "temporary").mkdir()
    server = start_server(workers=2, keys_file=keys, env={"TMPDIR": str(temporary)})
    keys.write_text("ops:admin:second-secret")

    wait_until(lambda: len(started_workers(server)) == 2)
    files = [path for path in temporary.rglob("*") if path.is_file()]
    assert files  # the workers' metrics
    assert not any(b"first-secret" in file.read_bytes() for file in files)

    for pid in started_workers(server):
        os.kill(pid, signal.SIGKILL)
    wait_until(lambda: len(started_workers(server)) == 4)
    server.api.http.close()
    server.api = Api(new_http(server.url))
    headers = {"authorization": "Bearer first-secret", "connection": "close"}
    assert all(server.api.http.get("/v1/cells", headers=headers).is_success for _ in range(8))

    def is_closed():
        try:
            connect(server).close()
        except ConnectionError:
            return True

    with connect(server) as unfinished:
        head = "POST /v1/cells HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer first-secret\r\n"
        unfinished.sendall(f"{head}Expect: 100-continue\r\nContent-Length: 2\r\n\r\n".encode())
        assert unfinished.recv(4096).startswith(b"HTTP/1.1 100")
        server.process.terminate()
        wait_until(is_closed, 20)
        assert server.process.poll() is None
