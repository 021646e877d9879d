"""Graphs under /v1: uploads, forward, and limits."""

import json
import threading

import numpy as np
import onnx
import pytest

import rnncell
from rnnserve.service import Service
from rnnserve.stores import open_store
from rnnserve.support.settings import MIB, Settings
from rnnserve.wire.requests import Forward
from tests import factories
from tests.engine.processes import python
from tests.service import graphs
from tests.service.api import ENCODINGS, JSON, assert_same_bits, ok, packed, refused
from tests.service.direct import requester
from tests.service.graphs import FEEDS, FRAME, SMOOTHER, assert_outputs_close, on_runtime


def put(api, name, file, **query):
    return api.http.put(f"/v1/cells/{name}", content=file, params=query)


def forward_map(api, name, encoding, inputs, **message):
    if encoding == JSON:
        inputs = {key: np.asarray(value).tolist() for key, value in inputs.items()}
    return api.forward(name, encoding, inputs=inputs, **message)


def test_an_onnx_file_is_described_served_and_kept(start_app):
    api = start_app()
    info = ok(put(api, "a", SMOOTHER))
    local = rnncell.Graph.from_bytes(SMOOTHER)
    spec = {"dtype": "float32", "shape": ["batch", 4]}
    assert (info["type"], info["version"]) == ("graph", local.version)
    assert (info["runs_on"], info["why"]) == (local.description.runs_on, local.description.why)
    assert info["signature"] == {
        "inputs": {"frame": spec, "level": spec | {"optional": True}},
        "outputs": {"change": spec, "next_level": spec},
        "states": {"level": "next_level"},
    }

    api = start_app()
    assert ok(api.http.get("/v1/cells")) == {"cells": [info]}
    expected = on_runtime(SMOOTHER, FEEDS)
    for encoding in ENCODINGS:
        reply = ok(forward_map(api, "a", encoding, FEEDS))
        assert reply.keys() == {"outputs", "version"}
        assert_outputs_close(reply["outputs"], expected)

        reply = ok(api.forward("a", encoding, x=FRAME))
        assert reply.keys() == {"out", "version"}
        assert_same_bits(reply["out"], FRAME)

        reply = ok(forward_map(api, "a", encoding, {"level": FEEDS["level"]}, x=FRAME))
        assert_outputs_close({"change": reply["out"], **reply["outputs"]}, expected)

    assert ok(api.forward("a", x=FRAME, outputs=["next_level"]))["outputs"].keys() == {"next_level"}
    refused(api.forward("a", x=FRAME, inputs=FEEDS), 422, "invalid_request", "'frame' is given tw")
    refused(api.forward("a", inputs={"x": FRAME}), 422, "invalid_request", "no input 'x'")
    refused(api.forward("a", inputs={}), 422, "invalid_tensor", "needs frame")
    refused(api.forward("a"), 422, "invalid_request", "unless `inputs`")
    refused(api.forward("a", x=FRAME[0]), 422, "invalid_tensor", "must have shape (batch, 4)")

    backward = {"x": FRAME, "version": info["version"]}
    for feature, response in [
        ("backward", api.send("POST", "a/backward", backward)),
        ("weights", api.get("a/weights")),
        ("weights", api.upload("a", {"w": FRAME})),
        ("layouts", api.get("a/layouts")),
        ("layouts", api.get("a/layouts/x")),
    ]:
        refused(response, 422, "unsupported", f"a graph has no {feature}")


def test_every_type_and_name_passes_unchanged(api):
    tensors, expected = graphs.ODD_TENSORS, graphs.ODD_RESULTS
    ok(put(api, "a", graphs.echo(tensors, expected), descriptor='{"states": {}}'))
    graphs.assert_identical(ok(api.forward("a", inputs=tensors))["outputs"], expected)
    in_json = ok(forward_map(api, "a", JSON, tensors))["outputs"]
    assert in_json["x'"] == 16000
    assert in_json["seq'"] is False
    typed = {name: np.array(in_json[name], array.dtype) for name, array in expected.items()}
    graphs.assert_identical(typed, expected)

    others = {name: array for name, array in tensors.items() if name != "inputs"}
    reply = ok(forward_map(api, "a", JSON, others, x=tensors["inputs"]))
    assert reply["out"] == tensors["inputs"].tolist()

    codes = {"dtype": "uint8", "scale": 100}
    wanted = ["double'", "uint64'", "version'"]
    narrowed = ok(forward_map(api, "a", JSON, tensors, outputs=wanted, output_dtype=codes))
    assert list(narrowed["outputs"].values()) == [10, [0, 2**64 - 1], [[True, False]]]

    odd_bytes = packed(tensors["version"]) | {"data": b"\x07\0"}
    reply = ok(api.forward("a", inputs=tensors | {"version": odd_bytes}))
    assert reply["outputs"]["version'"].tobytes() == b"\1\0"

    for name, value, cause in [
        ("a/b:0", [1e6, 0], "beyond float16"),
        ("double", True, "real numbers"),
        ("double", np.array(np.inf), "NaN, infinity"),
        ("x", 0.5, "must hold integers"),
        ("int8", [0, 128], "do not fit int8"),
        ("seq", 2, "do not fit bool"),
    ]:
        refused(api.forward("a", inputs=tensors | {name: value}), 422, "invalid_tensor", cause)
    refused(api.forward("a", inputs={"Text": "1"}), 422, "invalid_request", "inputs.Text")


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_a_cell_takes_a_map_too_and_no_more_than_before(api, encoding):
    cell = api.serve("a")
    inputs = factories.inputs(cell.descriptor, ragged=True)
    outputs = ok(forward_map(api, "a", encoding, inputs))["outputs"]
    assert outputs.keys() == {"y", "h_n", "c_n"}
    for name, array in cell.run(inputs).items():
        assert_same_bits(outputs[name], array)
    assert ok(api.get("a"))["type"] == "cell"

    for name, array in inputs.items():
        for wrong in np.ones_like(array, bool), np.ones((), array.dtype):
            response = forward_map(api, "a", encoding, inputs | {name: wrong})
            refused(response, 422, "invalid_tensor", name)
    refused(api.forward("a", encoding, x=inputs["x"] > 0), 422, "invalid_tensor", "real numbers")


@pytest.mark.slow
def test_an_upload_chooses_the_kind_as_load_does(api, tmp_path):
    (path := tmp_path / "chain.onnx").write_bytes(chain := graphs.gru_chain())
    for descriptor, graph, kind in [
        (None, False, "cell"),
        ({"dtype": "bfloat16"}, False, "cell"),
        (None, True, "graph"),
        ({"shapes": {"frames": [5, 1, 2]}}, False, "graph"),
    ]:
        query = {"graph": graph} | ({"descriptor": json.dumps(descriptor)} if descriptor else {})
        info = ok(put(api, "a", chain, **query))
        local = rnncell.load(path, descriptor=descriptor, graph=graph)
        assert (info["type"], info["version"]) == (kind, local.version)
    assert ok(put(api, "a", local.to_bytes())) == info


@pytest.mark.slow
def test_a_bad_upload_is_refused_and_changes_nothing(api, tmp_path):
    info = ok(put(api, "a", SMOOTHER))
    (secret := tmp_path / "secret").write_text("{}" + " " * 100)
    external = onnx.load_from_string(graphs.gru_chain())
    onnx.external_data_helper.set_external_data(external.graph.initializer[-1], str(secret))
    external.graph.initializer[-1].ClearField("raw_data")
    huge = graphs.onnx_file("""
        huge (float[1] x) => (float[1] y) <int64[2] shape = {1000000, 1000000}> {
            all = Expand(x, shape)
            y = ReduceSum(all)
        }""")
    endless = onnx.load_from_string(graphs.COUNTER)
    endless.graph.node[-1].input[0] = ""
    saved = rnncell.Graph.from_bytes(SMOOTHER).to_bytes()
    for file, cause in [
        (SMOOTHER[:-9], "damaged"),
        (saved[:-1] + b"?", "checksum"),
        (external.SerializeToString(), "external"),
        (huge, "bytes"),
        (endless.SerializeToString(), "never end"),
        (b"\x80\x02}.", "rnnserve push"),
    ]:
        refused(put(api, "a", file), 422, "invalid_file", cause)
    for descriptor in str(secret), json.dumps(str(secret)), '{"constants": {"sr": 1}}':
        refused(put(api, "a", SMOOTHER, descriptor=descriptor), 422, "invalid_descriptor")
    cell = factories.cell(factories.descriptor()).to_bytes()
    refused(put(api, "a", cell, graph=True), 422, "invalid_descriptor", "saved cell")
    assert ok(api.get("a")) == info
    assert_same_bits(ok(api.forward("a", x=FRAME))["out"], FRAME)


@pytest.mark.slow
def test_a_call_ends_at_its_deadline_and_the_graph_serves_on(start_app):
    api = start_app(graph_timeout=1.0)
    ok(put(api, "a", graphs.COUNTER))
    refused(api.forward("a", x=10**15), 422, "limit_exceeded", "graph_timeout")
    assert ok(api.forward("a", JSON, x=3))["out"] == 3


@pytest.fixture
async def service(data_dir):
    settings = Settings(data_dir=data_dir, max_memory_bytes=256 * MIB)
    async with open_store(settings) as store:
        service = Service(settings, store)
        await service.releases.put("a", SMOOTHER)
        yield service


@pytest.mark.anyio
async def test_new_shapes_are_costed_off_the_loop_and_the_arena_is_counted(service, monkeypatch):
    graph = (await service.catalogue.current("a")).model
    threads, cost = [], graph.cost

    def spied(*arguments):
        threads.append(threading.get_ident())
        return cost(*arguments)

    monkeypatch.setattr(graph, "cost", spied)
    room = service.budget.largest
    assert room < Service(service.settings, service.store).budget.largest
    x = np.ones((2**16, 4), np.float32)
    for _ in range(2):
        await service.inference.forward("a", Forward(x=x), requester(service))
    assert len(threads) == 1
    assert threads != [threading.get_ident()]
    assert service.budget.largest < room - x.nbytes


UPLOAD_TO_AN_EMPTY_WORKER = """
import asyncio, sys
from rnnserve.service import running
from rnnserve.support.settings import Settings

def libraries():
    modules = list(sys.modules.items())
    return {n for n, m in modules if str(getattr(m, "__file__", "")).endswith(".so")}

async def main():
    async with running(Settings(data_dir=sys.argv[1])) as service:
        assert {"numba", "onnx", "onnxruntime"} <= sys.modules.keys()
        before = libraries()
        for graph in True, False:
            await service.releases.put("a", bytes.fromhex(sys.argv[2]), graph=graph)
        print([n for n in libraries() - before if n.startswith(("numba", "onnx", "llvm"))])

asyncio.run(main())
"""


@pytest.mark.slow
def test_an_empty_worker_has_already_loaded_the_engines_libraries(data_dir):
    assert python("-c", UPLOAD_TO_AN_EMPTY_WORKER, str(data_dir), graphs.gru_chain().hex()) == "[]"
