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


def test_unfinished_websocket_messages_count_as_buffered(start_server):
    server = start_server(max_buffered_bytes=600_000)
    fields = {"name": "a", "kind": "rnn", "input_size": 1, "hidden_size": 1}
    server.api.http.post("/v1/cells", json=fields).raise_for_status()

    def is_full():
        return (
            server.api.http.post("/v1/cells/a/forward", content=b" " * 600_000).status_code == 503
        )

    def begin_message(link):
        link.sendall(HANDSHAKE)
        assert link.recv(4096).startswith(b"HTTP/1.1 101")
        link.sendall(struct.pack(">BBQI", 0x82, 0xFF, 10**7, 0) + bytes(2**19))

    with connect(server) as first, connect(server) as second:
        begin_message(first)
        first.sendall(bytes(2**18))
        wait_until(is_full)
        begin_message(second)
        second.sendall(bytes(100))
        closing = second.recv(4096)
        assert (closing[0], int.from_bytes(closing[2:4])) == (0x88, 1013)
    wait_until(lambda: not is_full())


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
