"""The HAProxy configuration of deploy/, on the real program."""

import os
import re
import shutil
import signal
import socket
import socketserver
import struct
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from rnnserve.client.transports.base import KEPT_SECONDS
from rnnserve.support.settings import Settings
from tests import factories
from tests.service.api import Api, assert_same_bits, ok, pack, refused, unpack
from tests.service.cluster import DEPLOY, Haproxy, serving
from tests.service.servers import free_port, new_http, wait_until
from tests.service.test_operations import held_until, scrape

HURRY = 10  # how much faster the clock of `hurried` runs


@pytest.fixture
def hurried(tmp_path):
    """A copy of deploy/ with shorter time-outs for checks and idle connections."""
    folder = shutil.copytree(DEPLOY, tmp_path / "deploy")
    config = folder / "haproxy.cfg"
    timeout = re.compile(r"(timeout (?:check|client|http-[a-z-]+)) (\d+)s")
    config.write_text(
        timeout.sub(lambda m: f"{m[1]} {int(m[2]) * 1000 // HURRY}ms", config.read_text())
    )
    return folder


def proxy_for(port, folder, deploy=DEPLOY):
    addresses = {"REPLICA_1": f"127.0.0.1:{port}", "REPLICA_2": f"127.0.0.1:{free_port()}"}
    return Haproxy(folder, deploy, **addresses)


@contextmanager
def work_under_way(replica, proxy):
    """A forward and a WebSocket's step, which both wait in the replica's engine."""
    wide = factories.descriptor("lstm", 1, 512)
    x = factories.inputs(wide, 2000, 1)["x"]
    expected = replica.api.serve("a", wide).forward(x)
    ok(replica.api.open("a", "s"))
    url = proxy.url.replace("http", "ws") + "/v1/cells/a/ws"
    with (
        new_http(proxy.url) as http,
        connect(url, proxy=None, max_size=None) as websocket,
        ThreadPoolExecutor(1) as pool,
    ):
        forward = pool.submit(Api(http).forward, "a", x=x, outputs=["h_n"])
        websocket.send(pack({"stream": "s", "x": x[:, 0], "seq": 1}))
        wait_until(lambda: scrape(replica.api)["queued_jobs",] == 2)
        yield forward, websocket, expected


@pytest.mark.slow
def test_a_stopping_replica_finishes_its_work(start_server, tmp_path):
    release = tmp_path / "release"
    replica = start_server(command=held_until(release))
    with (
        proxy_for(replica.port, tmp_path) as proxy,
        work_under_way(replica, proxy) as (forward, websocket, expected),
    ):
        replica.process.terminate()
        wait_until(lambda: "replica1 is DOWN" in proxy.log.read_text())
        time.sleep(1.2)  # for haproxy.lua to look twice
        release.touch()
        assert_same_bits(ok(forward.result())["h_n"], expected.h_n)
        assert_same_bits(unpack(websocket.recv(60))["y"], expected.y[:, 0])
        with pytest.raises(ConnectionClosed, match="1012"):
            websocket.recv(60)


@pytest.mark.slow
def test_the_callers_of_a_hung_replica_are_cut_off(start_server, tmp_path, hurried):
    replica = start_server(command=held_until(tmp_path / "never"))
    with (
        proxy_for(replica.port, tmp_path, hurried) as proxy,
        work_under_way(replica, proxy) as (forward, websocket, _),
    ):
        os.kill(replica.process.pid, signal.SIGSTOP)
        refused(forward.result(), 502, "outcome_unknown")
        with pytest.raises(ConnectionClosed):
            websocket.recv(30)


@pytest.mark.slow
def test_the_longest_heads_that_a_replica_takes_pass(start_server, tmp_path):
    size = Settings.model_fields["max_head_bytes"].default - 256  # room for httpx's own headers
    replica = start_server()
    with proxy_for(replica.port, tmp_path) as proxy, new_http(proxy.url) as http:
        ok(http.get("/v1/cells", headers={"cookie": "c" * size}))
        ok(
            http.get(
                "/v1/cells", headers={f"x-{i:03}": "v" * (size // 1000 - 9) for i in range(1000)}
            )
        )
        ok(http.get("/v1/cells?" + "q" * size))
        refused(
            http.get("/v1/cells", headers={"cookie": "c" * (size + 512)}), 431, "head_too_large"
        )


class Nameserver(socketserver.BaseRequestHandler):
    """Every name is 127.0.0.1."""

    def handle(self):
        query, link = self.request
        question = query[12 : query.index(0, 12) + 5]
        answer = struct.pack(">HHHIH4B", 0xC00C, 1, 1, 5, 4, 127, 0, 0, 1)
        answers = [answer] * question.endswith(b"\0\1\0\1")  # of type A
        header = query[:2] + struct.pack(">5H", 0x8180, 1, len(answers), 0, 0)
        link.sendto(b"".join([header, question, *answers]), self.client_address)


class Replica(BaseHTTPRequestHandler):
    """Ready, but dies on any step."""

    protocol_version = "HTTP/1.1"

    def do_GET(self):
        self.send_response(200)
        self.send_header("content-length", "0")
        self.end_headers()

    def do_POST(self):
        self.server.steps += 1
        self.close_connection = True


def test_haproxy_finds_replicas_by_name_and_never_repeats_a_step(tmp_path):
    with (
        serving(socketserver.UDPServer(("127.0.0.1", 0), Nameserver)) as names,
        serving(ThreadingHTTPServer(("127.0.0.1", 0), Replica)) as replica,
        Haproxy(
            tmp_path,
            REPLICAS=f"replica.test:{replica.server_port}",
            NAMESERVER=f"127.0.0.1:{names.server_address[1]}",
        ) as proxy,
    ):
        replica.steps = 0
        refused(httpx.post(f"{proxy.url}/step", trust_env=False), 502, "outcome_unknown")
        assert replica.steps == 1


@pytest.mark.slow
def test_an_idle_connection_lasts_as_long_as_the_client_keeps_it(tmp_path, hurried):
    with (
        serving(ThreadingHTTPServer(("127.0.0.1", 0), Replica)) as replica,
        proxy_for(replica.server_port, tmp_path, hurried) as proxy,
        socket.create_connection(("127.0.0.1", httpx.URL(proxy.url).port), 60) as connection,
    ):
        start = time.monotonic()
        connection.sendall(b"GET / HTTP/1.1\r\nhost: localhost\r\n\r\n")
        assert b" 200 " in connection.makefile("rb").read()  # until the proxy closes it
        assert (time.monotonic() - start) * HURRY > KEPT_SECONDS
