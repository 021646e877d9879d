"""Graphs in real servers: the operator's files, several workers, Redis, and callers who leave."""

import re

import httpx
import pytest

import rnncell
from rnnserve import startup
from rnnserve.models.capacity import check_servable
from rnnserve.models.kinds import outline_of
from rnnserve.service import Service
from rnnserve.stores import open_store
from rnnserve.support.settings import Settings
from rnnserve.wire.problems import Problem
from tests.service import graphs
from tests.service.api import ok
from tests.service.graphs import FEEDS, SMOOTHER, assert_outputs_close, on_runtime
from tests.service.servers import wait_until
from tests.service.stores.test_serving_files import in_a_worker, serve


@pytest.mark.slow
@pytest.mark.parametrize("store", ["embedded", "redis"])
def test_every_worker_serves_a_file_and_then_its_replacement(
    start_server, request, tmp_path, store
):
    if store == "redis":
        store = request.getfixturevalue("redis").url
    (path := tmp_path / "smoother.onnx").write_bytes(SMOOTHER)
    server = start_server(path, workers=2, store=store)

    def check_serves(file):
        for _ in range(10):  # each on a new connection, and so on any worker
            reply = ok(server.call(lambda api: api.forward("smoother", inputs=FEEDS)))
            assert_outputs_close(reply["outputs"], on_runtime(file, FEEDS))

    check_serves(SMOOTHER)
    ok(server.api.put_file("smoother", graphs.smoother(0.25)))
    check_serves(graphs.smoother(0.25))
    server.kill()
    server.start()  # with the same file, which must not undo the upload
    check_serves(graphs.smoother(0.25))


def test_the_rules_for_files_hold_for_graphs(data_dir):
    settings = Settings(data_dir=data_dir)
    first, second = (rnncell.Graph.from_bytes(graphs.smoother(rate)) for rate in (0.1, 0.2))
    assert [serve(settings, each) for each in (first, second)] == [first.version, second.version]

    (stored,) = data_dir.glob(f"cells/*/{second.version}.safetensors")
    stored.write_bytes(stored.read_bytes()[:-4] + b"oops")
    with pytest.raises(Problem, match="checksum"):
        in_a_worker(settings, lambda worker: worker.catalogue.current("a"))
    assert serve(settings, second) == second.version

    with startup.prepared(settings, {}):  # another server
        assert serve(settings, first) == second.version
        with pytest.raises(Problem, match="other servers share"):
            serve(settings, rnncell.Graph.from_bytes(SMOOTHER))


def test_the_gpu_and_the_limit_on_weights_refuse_a_graph_by_name():
    outline = outline_of(rnncell.Graph.from_bytes(graphs.gru_chain()))
    with pytest.raises(rnncell.UnsupportedError, match="'cuda' does not run graphs"):
        check_servable(outline, Settings(device="cuda"))
    with pytest.raises(Problem, match=r"graph's weights.*max_weight_bytes"):
        check_servable(outline, Settings(max_weight_bytes=100))


@pytest.mark.anyio
async def test_a_version_that_is_not_current_loads_without_its_description(data_dir, monkeypatch):
    graph = rnncell.Graph.from_bytes(SMOOTHER)
    async with open_store(settings := Settings(data_dir=data_dir)) as store:
        worker = Service(settings, store)
        await worker.releases.put("a", graphs.smoother(0.25))

        async def read_version(*_):
            return graph.to_bytes()

        monkeypatch.setattr(store, "read_version", read_version)
        served = await worker.catalogue.model("a", graph.version)
        assert served.model.description == graph.description


@pytest.mark.slow
def test_a_call_stops_when_its_caller_hangs_up(start_server):
    server = start_server(graph_timeout=600)
    http = server.api.http
    ok(server.api.put_file("a", graphs.COUNTER))
    assert ok(server.api.forward("a", x=2))["out"] == 2
    with pytest.raises(httpx.ReadTimeout):
        http.post("/v1/cells/a/forward", json={"x": 10**15}, timeout=0.5)
    wait_until(lambda: re.search(r"(?m)^rnnserve_queued_jobs\S* 0", http.get("/metrics").text), 20)
    assert ok(server.api.forward("a", x=3))["out"] == 3
