"""Metrics, logs, readiness, stopping, and the manual's table of settings."""

import asyncio
import gc
import json
import re
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from socket import create_connection

import pytest
from prometheus_client.parser import text_string_to_metric_families
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from rnnserve.models.compiler import Compiler
from rnnserve.service import Service
from rnnserve.stores import open_store
from rnnserve.support import metrics
from rnnserve.support.settings import Settings
from rnnserve.wire.problems import STATUS_OF_CODE
from tests import factories
from tests.service.api import assert_same_bits, ok, pack, refused, unpack
from tests.service.servers import wait_until

DOCS = Path(__file__).parents[2] / "docs"
UNITS = {"": 1, "s": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30}
X = factories.inputs(factories.descriptor(), steps=2, batch=3)["x"]


def samples(text):
    return {
        (sample.name.removeprefix("rnnserve_"), *dict(sorted(sample.labels.items())).values()): (
            sample.value
        )
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }


def scrape(api):
    return samples(api.http.get("/metrics").raise_for_status().text)


def test_metrics_count_what_happened(api):
    api.serve("a"), api.serve("b")
    for id in "rstu":
        ok(api.open("a", id))
    api.delete("a/streams/u")
    ok(api.step_many("a", list("rst"), X, "any"))
    ok(api.step("a", "s", X[:, 0], 2))
    api.step("a", "s", X[:, 0], 9)
    with api.http.websocket_connect("ws://127.0.0.1/v1/cells/a/ws") as socket:
        socket.send_bytes(pack({"stream": "s", "x": X[:, 0], "seq": 3}))
        socket.receive_bytes()
    found = scrape(api)
    expected = {
        ("requests_total", "a", "step", "200"): 1,
        ("requests_total", "a", "step", "409"): 1,
        ("requests_total", "a", "socket_step", "200"): 1,
        ("requests_total", "a", "close_stream", "204"): 1,
        ("requests_total", "b", "put_cell", "201"): 1,
        ("request_duration_seconds_count", "a", "step"): 2,
        ("batch_size_bucket", "a", "1.0"): 2,
        ("batch_size_bucket", "a", "4.0"): 3,
        ("batch_size_sum", "a"): 5,
        ("streams", "a"): 3,
        ("streams", "b"): 0,
        ("queued_steps", "a"): 0,
        ("queued_jobs",): 0,
    }
    assert {key: found.get(key) for key in expected} == expected
    assert found["request_duration_seconds_sum", "a", "step"] > 0


def test_only_routes_that_run_a_model_are_timed_by_cell(api):
    version = api.serve("a").version
    api.serve("b")
    ok(api.open("a", "s"))
    ok(api.step("a", "s", X[:, 0], 1))
    ok(api.step_many("a", ["s"], X[:, :1], "any"))
    ok(api.forward("a", x=X))
    api.http.post("/v1/cells/a/backward", json={"x": X.tolist(), "version": version})
    api.http.post("/v2/models/a/infer", json={})
    with api.http.websocket_connect("ws://127.0.0.1/v1/cells/a/ws") as socket:
        socket.send_bytes(pack({"stream": "s", "x": X[:, 0], "seq": 3}))
        socket.receive_bytes()
    found, name = scrape(api), "request_duration_seconds_count"
    by_cell = {key[1:] for key in found if key[0] == name and key[1]}
    routes = "forward", "backward", "step", "step_many", "socket_step", "infer"
    assert by_cell == {("a", route) for route in routes}
    assert (found[name, "", "put_cell"], found[name, "", "open_stream"]) == (2, 1)


def test_callers_cannot_make_up_series(api):
    def stray(name):
        api.forward(name, x=X), api.get(name), api.get(f"{name}/{name}"), api.get(f"{name} é")
        api.step(name, name, X[:, 0], 1)

    stray("first"), scrape(api)
    before = {key for key in scrape(api) if "metrics" not in key}
    stray("second")
    assert {key for key in scrape(api) if "metrics" not in key} == before


def test_workers_figures_add_up_outlive_them_and_stay_bounded(tmp_path):
    cells = {f"cell-{i}".ljust(128, "x") for i in range(10_000)} | {"a"}
    one, other = metrics.Metrics(tmp_path, cells), metrics.Metrics(tmp_path, cells)
    for worker in one, other:
        worker.batch("a", 2)
        worker.queues({"a": 5}, 1, {})
    one.close()
    successor = metrics.Metrics(tmp_path, cells)
    successor.batch("a", 2)
    successor.queues({}, 0, {})
    found = samples(other.text(metrics.StoreFigures({"a": 0})).decode())
    assert (found["batch_size_sum", "a"], found["queued_steps", "a"]) == (6, 5)
    assert len(list(tmp_path.iterdir())) == 2

    for cell in cells - {"a"}:
        other.request(cell, "download_weights", 200, 0.1)
    text = other.text(metrics.StoreFigures({})).decode()
    assert sum(map(float, re.findall(r"^rnnserve_requests_total.* (.*)", text, re.M))) == 10_000
    other.close(), successor.close()


def test_it_is_ready_only_once_the_stored_cells_are_compiled(start_app, monkeypatch):
    start_app().serve("a")
    compiling, compiled = threading.Event(), threading.Event()

    async def prepare(*_):
        compiling.set()
        await asyncio.to_thread(compiled.wait, 30)

    monkeypatch.setattr("rnncell.is_compiled", lambda *_, **__: False)
    monkeypatch.setattr(Compiler, "prepare", prepare)
    api = start_app()
    assert compiling.wait(30)
    ok(api.http.get("/healthz"))
    refused(api.http.get("/readyz"), 503, "not_ready")
    compiled.set()
    wait_until(lambda: api.http.get("/readyz").is_success)


def test_a_cell_without_weights_is_compiled_ahead_but_does_not_delay_readiness(
    start_app, monkeypatch
):
    ok(start_app().create("a", factories.descriptor()))
    compiling = threading.Event()

    async def endless(*_):
        compiling.set()
        await asyncio.Future()

    monkeypatch.setattr(Compiler, "prepare", endless)
    api = start_app()
    assert compiling.wait(30)
    assert api.http.get("/readyz").is_success


def test_logs_are_json_lines_with_ids_and_without_keys(start_server):
    server = start_server(admin_key="hush-1", log_level="debug")
    http, forged = server.api.http, '\n{"level": "forged"}\x1b[0m'
    refused(http.get("/v1/cells", headers={"authorization": "Bearer hush-2"}), 401, "unauthorized")
    http.headers["authorization"] = "Bearer hush-1"
    server.api.serve("a")
    url = f"ws://127.0.0.1:{server.port}/v1/cells/a/ws?key=hush-1"
    with connect(url, additional_headers={"authorization": "Bearer hush-1"}, proxy=None) as link:
        socket_id = link.response.headers["x-request-id"]
    given = http.post("/v1/cells/a/forward", json={forged: 1}, headers={"x-request-id": "mine-1"})
    made = http.get("/%0A%22?key=hush-1", headers={"x-request-id": '" "'})
    server.stop()

    assert server.process.returncode == 0
    text = server.log.read_text()
    assert "hush" not in text
    assert "\x1b" not in text
    by_id = {entry.get("request_id"): entry for entry in map(json.loads, text.splitlines())}
    assert socket_id in by_id
    assert given.headers["x-request-id"] == "mine-1"
    assert (by_id["mine-1"]["caller"], by_id["mine-1"]["status"]) == ("admin", 422)
    assert "forged" not in text
    assert re.fullmatch(r"[\w-]+", made.headers["x-request-id"])
    assert by_id[made.headers["x-request-id"]]["path"] == '/\n"'


@pytest.mark.slow
def test_any_worker_reports_for_all(start_server):
    api = start_server("--workers", 2).api
    api.http.headers["connection"] = "close"  # so that any worker may get any request
    api.serve("a")
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda i: ok(api.open("a", f"s{i}")), range(100)))
    for _ in range(10):
        found = scrape(api)
        assert found["requests_total", "a", "open_stream", "201"] == found["streams", "a"] == 100


@pytest.mark.parametrize("kind", ["embedded", "redis"])
def test_metrics_and_status_show_versions_memory_and_the_stores_size(start_app, request, kind):
    store = request.getfixturevalue("redis").url if kind == "redis" else kind
    api = start_app(store=store, max_memory_bytes=2**30)
    wide = factories.descriptor("lstm", 256, 256)
    weight_bytes = 4 * (256 + 256 + 1) * 4 * 256
    empty = scrape(api)
    spare, in_use = (api.serve("a", wide, seed=seed).version for seed in range(2))
    ok(api.open("a", "s"))
    current = api.serve("a", wide, seed=2).version

    found = scrape(api)
    roles = {key[2]: key[3] for key in found if key[:2] == ("version_info", "a")}
    assert roles == {"spare": spare, "in_use": in_use, "current": current}
    assert 3 <= (found["store_bytes",] - empty["store_bytes",]) / weight_bytes < 6
    assert round(found["memory_weights_bytes",] / weight_bytes) == 4  # two versions, in two forms
    assert (found["memory_limit_bytes",], found["memory_requests_bytes",]) == (2**30, 0)

    status = ok(api.http.get("/v1/status"))
    parts = "limit", "weights", "requests", "states"
    assert status["memory"] == {part: found[f"memory_{part}_bytes",] for part in parts}
    assert (status["store"]["kind"], status["streams"]) == (kind, {"a": 1})
    assert status["memory"]["states"] >= 2 * 4 * 256  # the stream's h and c


@pytest.mark.slow
def test_memory_and_connections_add_up_over_workers_and_are_logged(start_server):
    server = start_server("--workers", 2, max_memory_bytes=2**30)
    api = server.api
    version = api.serve("a").version
    with ExitStack() as connections:
        for _ in range(10):
            connections.enter_context(create_connection(("127.0.0.1", server.port)))
        wait_until(lambda: (now := scrape(api))["connections",] == 11 and now["workers",] == 2)
    wait_until(lambda: scrape(api)["connections",] == 1)
    assert scrape(api)["memory_limit_bytes",] == 2**31
    server.stop()

    lines = {
        entry["message"]: entry for entry in map(json.loads, server.log.read_text().splitlines())
    }
    assert lines["made a version current"]["version"] == version
    assert lines["usage"]["memory_limit"] == 2**30
    assert lines["usage"]["store_bytes"] > 0


def held_until(release):
    return [sys.executable, "-P", Path(__file__).with_name("held.py"), release, "serve"]


@pytest.mark.slow
def test_sigterm_finishes_accepted_work(start_server, tmp_path):
    server = start_server(command=held_until(release := tmp_path / "release"))
    wide = factories.descriptor("lstm", 1, 512)
    api, x = server.api, factories.inputs(wide, 20_000, 1)["x"]
    expected = api.serve("a", wide).forward(x)
    ok(api.open("a", "s"))
    with (
        connect(f"ws://127.0.0.1:{server.port}/v1/cells/a/ws", proxy=None, max_size=None) as socket,
        ThreadPoolExecutor(1) as pool,
    ):
        forward = pool.submit(server.call, lambda api: api.forward("a", x=x, outputs=["h_n"]))
        socket.send(pack({"stream": "s", "x": x[:, 0], "seq": 1}))
        wait_until(lambda: scrape(api)["queued_jobs",] == 2)
        assert scrape(api)["queued_steps", "a"] == 1
        server.process.terminate()
        wait_until(server.has_left_the_port)
        release.touch()
        assert_same_bits(ok(forward.result())["h_n"], expected.h_n)
        assert_same_bits(unpack(socket.recv(60))["y"], expected.y[:, 0])
        with pytest.raises(ConnectionClosed, match="1012"):
            socket.recv(60)
    assert server.process.wait(30) == 0
    assert "Traceback" not in server.log.read_text()
    assert ok(server.start().api.get("a/streams/s"))["seq"] == 1


@pytest.mark.slow
def test_work_that_outlasts_the_shutdown_timeout_gets_a_503(start_server, tmp_path):
    server = start_server(command=held_until(release := tmp_path / "release"), shutdown_timeout=1)
    api, wide = server.api, factories.descriptor("lstm", 1, 512)
    api.serve("a", wide), ok(api.open("a", "s")), ok(api.open("a", "t"))
    x = factories.inputs(wide, 5000, 1)["x"]
    head = b"PUT /v1/cells/a/weights HTTP/1.1\r\nExpect: 100-continue\r\nContent-Length: 9\r\n\r\n"
    with (
        connect(f"ws://127.0.0.1:{server.port}/v1/cells/a/ws", proxy=None) as socket,
        create_connection(("127.0.0.1", server.port), timeout=60) as upload,
        ThreadPoolExecutor(2) as pool,
    ):
        upload.sendall(head)
        assert upload.recv(4096).startswith(b"HTTP/1.1 100")  # so it waits for the body
        forward = pool.submit(server.call, lambda api: api.forward("a", x=x, outputs=["h_n"]))
        step = pool.submit(server.call, lambda api: api.step("a", "s", x[:, 0], 1))
        socket.send(pack({"stream": "t", "x": x[:, 0], "seq": 1}))
        wait_until(lambda: (now := scrape(api))["queued_steps", "a"] == 2 <= now["queued_jobs",])
        server.process.terminate()
        refused(forward.result(), 503, "not_ready", "shutdown_timeout")
        refused(step.result(), 503, "outcome_unknown", "shutdown_timeout")
        assert upload.recv(12) == b"HTTP/1.1 503"
        with pytest.raises(ConnectionClosed, match="1012"):
            socket.recv(60)
        release.touch()
    assert server.process.wait(60) == 0
    assert "Traceback" not in server.log.read_text()


def test_the_manual_lists_every_setting_with_its_default():
    section = (DOCS / "deployment.md").read_text().partition("## Settings")[2].partition("\n## ")[0]
    listed = dict(re.findall(r"^\| `(\w+)` \| (.*?) \|", section, re.M))
    assert list(listed) == list(Settings.model_fields)
    for name, field in Settings.model_fields.items():
        if type(default := field.default) is bool:
            assert listed[name] == ("on" if default else "off")
        elif isinstance(default, str):
            assert listed[name] == f"`{default}`"
        elif isinstance(default, int | float):
            number, _, unit = listed[name].replace(",", "").partition(" ")
            assert float(number) * UNITS[unit] == default


def test_the_manual_lists_every_error_code():
    text = (DOCS / "http-api.md").read_text()
    for code, status in STATUS_OF_CODE.items():
        assert re.search(rf"^\|[^|]*{status}.*`{code}`", text, re.M), code


@pytest.mark.anyio
async def test_replacing_weights_leaves_nothing_behind(data_dir):
    lstm = factories.descriptor()
    files = [factories.cell(lstm, factories.weights(lstm, seed)).to_bytes() for seed in range(6)]
    async with open_store(settings := Settings(data_dir=data_dir)) as store:
        worker, held = Service(settings, store), []
        gc.disable()
        tracemalloc.start()
        try:
            for file in files:
                await worker.releases.put("a", file)
                for batch in range(1, 20):
                    (await worker.catalogue.current("a")).model.forward(X[:, [0] * batch])
                held.append(tracemalloc.get_traced_memory()[0])
        finally:
            tracemalloc.stop()
            gc.enable()
    assert held[-1] - held[1] < held[1] / 2
