"""The client against lost replies, refusals, a key, and a server that is killed."""

import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest

from rnnserve.client import AsyncClient, Client, Error, NotFound, Unauthorized, Unavailable
from tests import factories
from tests.service.api import assert_same_bits, ok
from tests.service.cluster import Wire, serving
from tests.service.servers import free_port, wait_until

X = factories.inputs(factories.descriptor())["x"]
LOSE, PASS = "lose the reply", "pass"


@pytest.fixture
def proxy(server):
    """Follows `proxy.script`: LOSE, PASS, or a status and headers to answer with."""

    class Handler(BaseHTTPRequestHandler):
        def relay(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            action = proxy.script.pop(0) if proxy.script else PASS
            if action in (LOSE, PASS):
                sent = {name: self.headers[name] for name in ("content-type", "accept")}
                reply = server.api.http.request(self.command, self.path, content=body, headers=sent)
                status, headers, body = reply.status_code, reply.headers, reply.content
            else:
                (status, headers), body = action, b"<html>"
            if action != LOSE:
                self.send_response_only(status)
                for header in headers.items():
                    self.send_header(*header)
                self.end_headers()
                self.wfile.write(body)

        do_GET = do_PUT = do_POST = do_DELETE = relay

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as proxy:
        proxy.script, proxy.url = [], f"http://127.0.0.1:{proxy.server_port}"
        threading.Thread(target=proxy.serve_forever, args=[0.01]).start()
        yield proxy
        proxy.shutdown()


def test_whatever_is_repeated_counts_once(proxy, server, name, cell):
    y = cell.forward(X).y
    proxy.script += [LOSE, (502, {}), LOSE, PASS] * 100
    with Client(proxy.url) as client:
        assert client.push(name, cell)["version"] == cell.version
        with client.stream(name) as stream:
            assert_same_bits(stream.step(X[:2, 0]), y[:2, 0])
            with stream.fork() as fork:
                out = client.step([stream, fork], X[2:, [0, 0]])
                assert_same_bits(out, y[2:, [0, 0]])
    assert len(proxy.script) == 400 - 4 * 7
    assert ok(server.api.get(f"{name}/streams"))["streams"] == []


@pytest.mark.anyio
async def test_the_async_client_repeats_too(proxy, name, cell):
    proxy.script += [LOSE, (503, {}), PASS] * 3
    async with AsyncClient(proxy.url) as client, client.stream(name) as stream:
        assert_same_bits(await stream.step(X[:, 0]), cell.forward(X).y[:, 0])
    assert proxy.script == []


def test_a_step_that_was_given_up_can_be_taken_again(proxy, name, cell):
    y = cell.forward(X).y[:, 0]
    with Client(proxy.url, retry_for=0) as client, client.stream(name) as stream:
        proxy.script.append(LOSE)
        with pytest.raises(Unavailable, match="no reply"):
            stream.step(X[:2, 0])
        assert_same_bits(stream.step(X[:2, 0]), y[:2])
        assert_same_bits(stream.step(X[2:, 0]), y[2:])


def test_what_is_unsafe_to_repeat_is_repeated_only_after_a_refusal(proxy, name, cell):
    proxy.script += [(429, {}), LOSE]
    with Client(proxy.url) as client:
        with pytest.raises(Unavailable, match="no reply"):
            client.delete(name)
        with pytest.raises(NotFound):
            client.cell(name)


@pytest.mark.slow
def test_what_a_shared_store_left_unconfirmed_is_repeated_only_if_safe(start_server, redis):
    with serving(Wire(redis)) as wire:
        server = start_server(store=wire.url)
        y = server.api.serve("a").forward(X).y[:, 0]
        with Client(server.url) as client:
            with client.stream("a") as stream:
                wire.break_once(b"commit_streams", delivers=True)
                assert_same_bits(stream.step(X[:2, 0]), y[:2])
                assert_same_bits(stream.step(X[2:, 0]), y[2:])
            wire.break_once(b"delete_cell", delivers=True)
            with pytest.raises(Unavailable, match="may or may not"):
                client.delete("a")


def test_retry_after_is_obeyed_within_the_time_allowed(proxy, monkeypatch):
    waits = []
    monkeypatch.setattr(time, "sleep", waits.append)
    proxy.script += [(429, {"Retry-After": "7"}), (503, {"Retry-After": "60"})]
    with Client(proxy.url, retry_for=30) as client, pytest.raises(Unavailable, match="503"):
        client.cells()
    assert list(map(round, waits)) == [7]


@pytest.mark.parametrize("status", [200, 301, 500])
def test_another_kind_of_server_is_reported(proxy, status):
    proxy.script.append((status, {}))
    with Client(proxy.url) as client, pytest.raises(Error, match=f"{status}.*not as rnnserve"):
        client.cells()


def test_a_failure_to_close_hides_no_error(proxy, name, cell):
    with Client(proxy.url, retry_for=0) as client:
        for opening in client.stream, lambda name: client.streams(name, 1):
            proxy.script += [PASS, LOSE]
            with pytest.raises(KeyError), opening(name):
                raise KeyError
            proxy.script += [PASS, LOSE]
            with pytest.raises(Unavailable), opening(name):
                pass


def test_streams_open_all_or_none(proxy, name, cell):
    proxy.script += [PASS, PASS, (429, {})]
    with Client(proxy.url, retry_for=0) as client:
        with pytest.raises(Unavailable), client.streams(name, 3):
            pass
        assert client.list_streams(name) == []


def test_no_server():
    url = f"http://127.0.0.1:{free_port()}"
    with Client(url, retry_for=0.1) as client, pytest.raises(Unavailable, match=url):
        client.cells()


@pytest.mark.slow
def test_a_stream_goes_on_through_kill_9_with_its_key(start_server, monkeypatch):
    key = "0123456789abcdef0123456789abcdef"
    server, cell = start_server(admin_key=key), factories.cell(factories.descriptor())
    for wrong in None, "wrong":
        with Client(server.url, wrong) as client, pytest.raises(Unauthorized):
            client.push("m", bytes(2**24))  # refused while it is still being sent
    monkeypatch.setenv("RNNSERVE_URL", server.url + "/")
    monkeypatch.setenv("RNNSERVE_KEY", key + "\r\n")
    x = factories.inputs(cell.descriptor, steps=1000, batch=1)["x"]

    with Client(retry_for=120) as client, ThreadPoolExecutor(1) as thread:
        client.push("m", cell)
        with contextlib.closing(client.stream("m")) as stream:
            restarted = threading.Event()

            def step_all():
                out = [stream.step(frame) for frame in x[:-1]]
                restarted.wait(120)
                return [*out, stream.step(x[-1])]

            steps = thread.submit(step_all)
            wait_until(lambda: stream.seq > 10)
            server.kill()
            server.start()
            restarted.set()
            assert_same_bits(np.stack(steps.result()), cell.forward(x).y)
