"""Live sockets of models that take frames: their results, their limits and their end."""

import gc
import re
import socket as sockets
from contextlib import ExitStack

import numpy as np
import pytest
from starlette.testclient import TestClient

from rnnserve.http.app import create_app
from rnnserve.streams.live import batcher
from rnnserve.streams.live.stream import MAX_WAITING_BYTES, LiveStream
from rnnserve.support.settings import Settings
from tests import factories
from tests.service import test_graph_streams as graph_streams
from tests.service.api import Api, ok, refused
from tests.service.live.sockets import END, denial, open_socket, read_to_close, through
from tests.service.servers import wait_until
from tests.service.test_access import KEYS, using
from tests.streaming.test_frames import FURTHER, IDS, TAGGER_STATES, tagger

X = np.random.default_rng(0).normal(size=(600, 8, 5)).astype(np.float32)


def expected(cell, x):
    return cell.forward(x[:, None]).out.tobytes()


def service_of(api):
    return api.http.app_state["service"]


def metric(api, name):
    return float(
        re.search(rf"(?m)^rnnserve_{re.escape(name)} (.*)", api.http.get("/metrics").text)[1]
    )


@pytest.mark.parametrize("longest", [3, 100, 20_000])
def test_any_cutting_gives_the_bits_of_forward(api, longest):
    cell = api.serve("a")
    x = X[: 20 * longest, 0]
    assert through(api, "a/live?format=f32&rate=", x.tobytes(), longest=longest) == expected(
        cell, x
    )
    assert through(api, "a/live", b"") == b""


def test_ids_and_further_inputs_come_as_float32(api):
    embedding = {"type": "embedding", "vocabulary_size": 9, "output_size": 5, "weight": "table"}
    cell = api.serve("text", factories.descriptor(input_layers=[embedding]))
    ids = np.arange(9)
    assert through(api, "text/live", ids.astype("f").tobytes()) == expected(cell, ids)
    for bad in -1, 9, 0.5:
        with open_socket(api, "text/live") as socket:
            socket.send(np.float32(bad).tobytes())
            assert "whole ids from 0 to 8" in read_to_close(socket)[1]["detail"]

    cell = api.serve("attending", factories.descriptor(kind="gru", attention=True))
    x, attention = X[:9, :1], X[:9, 1:2, :1]
    out = cell.forward(x, attention=attention).out
    assert through(api, "attending/live", np.dstack([x, attention]).tobytes()) == out.tobytes()


@pytest.mark.parametrize("runs_on", ["slot program", "ONNX Runtime"])
def test_a_graph_gives_its_main_output_and_names_a_bad_frame(api, runs_on):
    graph = graph_streams.serve(api, tagger(runs_on), TAGGER_STATES)
    names = list(graph.stream_signature.frames.inputs)[1:]
    frames = np.column_stack([IDS, *(FURTHER[name] for name in names)]).astype(np.float32)
    out = graph.stream().step(IDS, FURTHER)
    assert through(api, "m/live", frames.tobytes()) == np.float32(out).tobytes()
    frames[0, 0] = 99
    with open_socket(api, "m/live") as socket:
        socket.send(frames.tobytes())
        assert read_to_close(socket)[1]["code"] == "invalid_tensor"


def test_sockets_share_a_batch_and_a_bad_one_fails_alone(api):
    cell = api.serve("a")
    chunks = [X[: 1 + row, row].copy() for row in range(8)]
    chunks[3][2, 1] = np.nan
    with ExitStack() as stack:
        calls = [stack.enter_context(open_socket(api, "a/live")) for _ in chunks]

        def send_all():  # on the server's loop, which therefore finds them all at once
            for call, chunk in zip(calls, chunks, strict=True):
                call.send(chunk.tobytes())
                call.send(END)

        assert metric(api, 'live_streams{cell="a"}') == 8
        api.http.portal.call(send_all)
        results = list(map(read_to_close, calls))
    output, problem, code = results.pop(3)
    assert (output, problem["code"], code) == (b"", "invalid_tensor", 1008)
    del chunks[3]
    assert results == [(expected(cell, chunk), None, 1000) for chunk in chunks]
    assert metric(api, 'batch_size_count{cell="a"}') == 1
    assert metric(api, 'requests_total{cell="a",route="live_step",status="200"}') == 7
    assert metric(api, 'requests_total{cell="a",route="live_step",status="422"}') == 1


def test_large_batches_run_beside_the_loop(api, monkeypatch):
    monkeypatch.setattr(batcher, "LOOP_COST", 1)
    monkeypatch.setattr("rnnserve.support.resources.offload.LOOP_COST", 1)
    cell = api.serve("a")
    assert through(api, "a/live", X[:, 0].tobytes()) == expected(cell, X[:, 0])


@pytest.mark.parametrize(
    ("last", "cause"),
    [(b"123", "3 bytes into a frame"), ("hello", "only text"), ('{"end": false}', "only text")],
)
def test_a_bad_ending_is_named_after_the_output_so_far(api, last, cause):
    cell = api.serve("a")
    with open_socket(api, "a/live") as socket:

        def send_all():
            for message in X[:, 0].tobytes(), last, END:
                socket.send(message)

        api.http.portal.call(send_all)
        output, problem, code = read_to_close(socket)
    assert (output, code) == (expected(cell, X[:, 0]), 1008)
    assert cause in problem["detail"]


def test_a_refused_handshake_says_why_and_so_does_a_get(api):
    api.serve("a")
    api.serve("both", factories.descriptor(direction="bidirectional"))
    for path, code in {
        "absent/live": "cell_not_found",
        "both/live": "unsupported",
        "a/live?format=s16": "invalid_request",
        "a/live?format=mp3": "invalid_request",
        "a/live?rate=16000": "invalid_request",
        "a/live?sample_rate=8000": "invalid_request",
    }.items():
        problem = denial(api, path)
        assert problem["code"] == code
        assert api.http.get(f"/v1/cells/{path}").json() == problem
    assert ok(api.get("a/live")).items() >= {"input_size": 5, "rate": None}.items()


def test_nothing_is_stored_or_left_behind(api):
    api.serve("a")
    service = service_of(api)
    gc.collect()
    gc.disable()
    try:
        with open_socket(api, "a/live") as ended, open_socket(api, "a/live") as cut:
            assert service.budget.used > 0
            ended.send(X.tobytes())
            ended.send(END)
            read_to_close(ended)
            cut.send(X.tobytes())
            assert ok(api.get("a/streams"))["streams"] == []
            cut.socket.shutdown(sockets.SHUT_RDWR)
        wait_until(lambda: service.budget.used == 0)
        wait_until(lambda: not any(type(each) is LiveStream for each in gc.get_objects()), 5)
    finally:
        gc.enable()
    assert not service.live.by_cell()


@pytest.mark.slow
def test_a_client_that_does_not_read_is_bounded_and_loses_nothing(api):
    descriptor = factories.descriptor(hidden_size=256)
    cell = api.serve("a", descriptor)
    x = np.tile(X[:, 0], (40, 1))  # 25 MB of output
    with open_socket(api, "a/live", max_queue=1) as slow:
        slow.send(x.tobytes())
        slow.send(END)
        (version,) = service_of(api).live._versions.values()
        (stream,) = version.streams
        wait_until(lambda: stream._is_paused and not stream.listener._connection.is_writable)
        assert through(api, "a/live", X[:, 1].tobytes()) == expected(cell, X[:, 1])
        assert stream._frames  # which wait for it
        assert service_of(api).budget.used < 2 * MAX_WAITING_BYTES
        assert read_to_close(slow) == (expected(cell, x), None, 1000)


@pytest.mark.slow
def test_a_client_that_never_reads_is_dropped(start_app):
    api = start_app(client_timeout=0.3)
    api.serve("a", factories.descriptor(hidden_size=256))
    with open_socket(api, "a/live", max_queue=1) as deaf:
        deaf.send(np.tile(X[:, 0], (40, 1)).tobytes())
        wait_until(lambda: service_of(api).budget.used == 0)
        assert read_to_close(deaf)[1:] == (None, None)


def test_more_input_than_may_wait_is_read_as_it_is_used(api):
    cell = api.serve("a", factories.descriptor(input_size=1000))
    x = np.random.default_rng(0).normal(size=(1000, 1000)).astype("f")
    assert x.nbytes > 3 * MAX_WAITING_BYTES
    assert through(api, "a/live", x.tobytes(), longest=2**21) == expected(cell, x)


def test_they_count_against_max_streams_and_their_keys_share(start_app):
    api = using(start_app(keys=KEYS, max_streams=8), "root-1")
    api.serve("a")
    ok(api.open("a", "stored"))
    token = ok(using(api, "ann-1").http.post("/v1/tokens", json={"model": "a"}))["token"]
    with ExitStack() as stack:
        for key in ["ann-1", token] * 2 + ["ann-1"]:
            stack.enter_context(open_socket(using(api, key), "a/live"))
        assert "over its share" in denial(using(api, token), "a/live")["detail"]
        refused(using(api, "ann-1").open("a", "more"), 429, "too_many_streams", "over its share")
        for _ in range(2):
            stack.enter_context(open_socket(using(api, "bob-1"), "a/live"))
        refused(api.get("a/live"), 429, "too_many_streams", "8 streams")
        refused(api.open("a", "more"), 429, "too_many_streams", "8 streams")
        ok(using(api, "root-1").open("a", "stored", resume=True))  # which needs no new place
    wait_until(lambda: api.get("a/live").is_success)
    ok(api.open("a", "more"))


def test_they_count_in_the_memory_budget(start_app):
    api = start_app(max_memory_bytes=400_000)
    api.serve("a")
    with ExitStack() as stack:
        while service_of(api).budget.used < 350_000:
            stack.enter_context(open_socket(api, "a/live"))
        assert denial(api, "a/live")["code"] == "overloaded"


def test_a_stream_keeps_its_version_until_its_model_is_deleted(api):
    first = api.serve("a")
    service = service_of(api)
    with open_socket(api, "a/live") as socket:
        assert socket.response.headers["rnnserve-version"] == first.version
        held = service.budget.used
        second = api.serve("a", seed=1)
        api.http.portal.call(service.expire)
        wait_until(lambda: service.budget.used > held)  # by the weights that only it keeps
        assert through(api, "a/live", X[:3, 0].tobytes()) == expected(second, X[:3, 0])
        socket.send(X[:3, 0].tobytes())
        assert socket.recv(60) == expected(first, X[:3, 0])
        api.delete("a")
        api.http.portal.call(service.refresh)
        api.http.portal.call(service.expire)
        assert read_to_close(socket)[1]["code"] == "cell_not_found"
    wait_until(lambda: service.budget.used == 0)


def test_a_silent_client_expires(start_app):
    api = start_app(stream_ttl=1e-6)
    api.serve("a")
    with open_socket(api, "a/live") as socket:
        api.http.portal.call(service_of(api).expire)
        assert read_to_close(socket)[1]["code"] == "stream_expired"


def test_under_another_asgi_server(data_dir):
    with TestClient(create_app(Settings(data_dir=data_dir)), "http://127.0.0.1") as http:
        cell = Api(http).serve("a")
        with http.websocket_connect("ws://127.0.0.1/v1/cells/a/live") as socket:
            socket.send_bytes(X[:3, 0].tobytes())
            socket.send_text(END)
            assert socket.receive_bytes() == expected(cell, X[:3, 0])
            assert socket.receive()["code"] == 1000


@pytest.mark.slow
def test_a_stop_answers_what_was_taken_and_closes(start_server):
    server = start_server()
    cell = server.api.serve("a")
    x = np.tile(X[:, 0], (20, 1))
    with open_socket(server.api, "a/live", max_queue=None) as socket:
        socket.send(x.tobytes() + b"12")
        first = socket.recv(60)
        server.stop()
        rest, problem, code = read_to_close(socket)
    assert (first + rest, problem, code) == (expected(cell, x), None, 1012)
    assert server.process.returncode == 0
    assert '"error"' not in server.log.read_text()
