"""What must hold across workers, connections and a stop."""

import signal
import socket
import struct
import subprocess

import pytest

from tests.service.servers import SERVE, environment, wait_until

HANDSHAKE = (
    b"GET /v1/cells/a/ws HTTP/1.1\r\nHost: localhost\r\nUpgrade: websocket\r\n"
    b"Connection: Upgrade\r\nSec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n"
    b"Sec-WebSocket-Version: 13\r\n\r\n"
)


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


@pytest.mark.slow
def test_workers_keep_the_keys_of_the_start_and_the_port_closes_at_a_stop(start_server, tmp_path):
    (keys := tmp_path / "keys").write_text("ops:admin:first-secret")
    server = start_server(workers=2, keys_file=keys)
    keys.write_text("ops:admin:second-secret")

    wait_until(lambda: server.log.read_text().count("Application startup complete") == 2)
    server.process.send_signal(signal.SIGHUP)  # replaces every worker
    wait_until(lambda: server.log.read_text().count("Finished server process") == 2)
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
