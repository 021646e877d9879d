"""Both clients against the ways in which a server or a proxy may end a reply or a connection."""

import asyncio
import socket
import socketserver
import ssl
import subprocess

import msgpack
import numpy as np
import pytest

from rnnserve.client import AsyncClient, Client, Error, Unavailable
from tests import optional
from tests.service.cluster import serving
from tests.service.servers import wait_until

BODY = msgpack.packb({"cells": ["a" * 100_000]})
HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: application/msgpack\r\n"
WHOLE = HEAD + b"Content-Length: %d\r\n\r\n" % len(BODY) + BODY
CHUNKS = b"".join(b"%x\r\n%s\r\n" % (len(part), part) for part in (BODY[:9], BODY[9:], b""))


class Canned(socketserver.ThreadingTCPServer):
    """Gives each connection these replies, one for each request, and closes it."""

    daemon_threads = True

    def __init__(self, *replies):
        super().__init__(("127.0.0.1", 0), None)
        self.replies, self.requests, self.closed = replies, [], 0
        self.url = f"http://127.0.0.1:{self.server_address[1]}"

    def finish_request(self, connection, _):
        connection.settimeout(30)
        for reply in self.replies:
            self.requests.append(connection.recv(4096).partition(b"\r\n")[0])
            connection.sendall(reply)

    def close_request(self, connection):
        super().close_request(connection)
        self.closed += 1


@pytest.fixture(params=["blocking", "async"])
def connect(request):
    """`connect(url, **options)` gives what calls a method, by default `cells`."""
    clients = []

    def connect(url, **options):
        kind = Client if request.param == "blocking" else AsyncClient
        clients.append(client := kind(url, **{"retry_for": 0} | options))
        return lambda method="cells", *args: result(getattr(client, method)(*args))

    def result(value):
        return runner.run(value) if asyncio.iscoroutine(value) else value

    with asyncio.Runner() as runner:
        yield connect
        for client in clients:
            result(client.close())


@pytest.mark.parametrize(
    "reply",
    [
        WHOLE,
        HEAD + b"Transfer-Encoding: chunked\r\n\r\n" + CHUNKS,
        HEAD + b"\r\n" + BODY,
    ],
    ids=["by length", "in chunks", "until the end"],
)
def test_a_reply_is_read_whole_and_a_closed_connection_is_not_used(connect, reply):
    with serving(Canned(reply)) as server:
        cells = connect(server.url + "/under here/")
        assert cells() == ["a" * 100_000]
        wait_until(lambda: server.closed)
        assert cells() == ["a" * 100_000]
    assert server.requests == [b"GET /under%20here/v1/cells HTTP/1.1"] * 2


def test_a_connection_is_kept(connect):
    with serving(Canned(WHOLE, WHOLE.replace(b"aaaa", b"bbbb"))) as server:
        cells = connect(server.url)
        assert [cells()[0][0], cells()[0][0]] == ["a", "b"]


@pytest.mark.parametrize(
    ("replies", "cause"),
    [
        ([WHOLE[:-1]], "(?i)incomplete|not completed"),
        (
            [HEAD + b"Transfer-Encoding: chunked\r\n\r\n" + CHUNKS[:-5]],
            "(?i)incomplete|not completed",
        ),
        ([b"SSH-2.0\r\n"], "SSH"),
        ([HEAD, b""], "(?i)time"),
    ],
    ids=["cut short", "without its last chunk", "another protocol", "stalled"],
)
def test_a_broken_reply_is_no_reply(connect, replies, cause):
    with serving(Canned(*replies)) as server, pytest.raises(Unavailable, match=cause):
        connect(server.url, timeout=0.3 if len(replies) > 1 else 30)()


def test_a_delete_that_may_have_arrived_is_not_repeated(connect):
    with serving(Canned(WHOLE, b"")) as server:
        call = connect(server.url, retry_for=30)
        call()
        with pytest.raises(Unavailable, match="no reply"):
            call("delete", "a")
    assert server.requests.count(b"DELETE /v1/cells/a HTTP/1.1") == 1


def test_an_upload_that_stalls_times_out(connect):
    with socket.create_server(("127.0.0.1", 0)) as deaf:
        call = connect(f"http://127.0.0.1:{deaf.getsockname()[1]}", timeout=0.3)
        with pytest.raises(Unavailable, match=r"(?i)time"):
            call("set_weights", "a", {"w": np.zeros(2**23, np.float32)})


def test_a_refusal_that_cuts_an_upload_short_is_reported(connect, server):
    call = connect(server.url)
    with pytest.raises(Error, match="no cell named"):
        call("set_weights", "unknown", {"w": np.zeros(2**23, np.float32)})


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_an_async_client_outlives_an_event_loop(server):
    client = AsyncClient(server.url, retry_for=0)
    assert asyncio.run(client.cells()) == asyncio.run(client.cells())
    asyncio.run(client.close())


def test_a_certificate_must_be_trusted(connect, tmp_path, monkeypatch):
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    request = "req -x509 -newkey ed25519 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    command = [optional.program("openssl"), *request.split(), "-out", certificate, "-keyout", key]
    subprocess.run(command, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    server = Canned(WHOLE, WHOLE)
    server.socket = context.wrap_socket(server.socket, server_side=True)
    with serving(server):
        url = server.url.replace("http", "https")
        with pytest.raises(Unavailable, match="CERTIFICATE_VERIFY_FAILED"):
            connect(url)()
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        cells = connect(url)
        assert cells() == cells() == ["a" * 100_000]
