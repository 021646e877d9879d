"""Graphs through the Python client, tritonclient and the command line."""

import json
import re

import numpy as np
import pytest

import rnncell
from rnnserve.client import Invalid
from tests import optional
from tests.graphs.test_dtypes import X, residual
from tests.service import graphs
from tests.service.graphs import FEEDS, FRAME, SMOOTHER, assert_identical, assert_outputs_close
from tests.streaming.test_sequences import ENCODER

triton = optional.module("tritonclient.http")
utils = optional.module("tritonclient.utils")


@pytest.fixture
def smoother(tmp_path):
    (path := tmp_path / "smoother.onnx").write_bytes(SMOOTHER)
    return path


@pytest.fixture
def chain(tmp_path):
    (path := tmp_path / "chain.onnx").write_bytes(graphs.gru_chain())
    return path


def infer(server, name, feeds, binary):
    inputs = [
        triton.InferInput(key, list(array.shape), utils.np_to_triton_dtype(array.dtype))
        for key, array in feeds.items()
    ]
    for each, array in zip(inputs, feeds.values(), strict=True):
        each.set_data_from_numpy(array, binary)
    with triton.InferenceServerClient(f"127.0.0.1:{server.port}") as client:
        names = [output["name"] for output in client.get_model_metadata(name)["outputs"]]
        outputs = [triton.InferRequestedOutput(key, binary) for key in names]
        result = client.infer(name, inputs, outputs=outputs)
    return {key: result.as_numpy(key) for key in names}


def test_the_client_pushes_a_file_and_runs_it(client, name, smoother):
    info = client.push(name, smoother, descriptor={"shapes": {"frame": [1, 4]}})
    assert info["descriptor"] == {"shapes": {"frame": [1, 4]}}
    assert_outputs_close(
        client.forward(name, inputs=FEEDS).outputs, graphs.on_runtime(SMOOTHER, FEEDS)
    )
    assert client.forward(name, FRAME.tolist()).out.tolist() == FRAME.tolist()
    with pytest.raises(Invalid, match="a graph has no layouts"):
        client.layouts(name)


def test_every_type_passes_through_both_clients(server, client, name):
    tensors, expected = graphs.ODD_TENSORS, graphs.ODD_RESULTS
    client.push(name, rnncell.Graph.from_bytes(graphs.echo(tensors, expected), {"states": {}}))
    assert_identical(client.forward(name, inputs=tensors | {"x": 16000}).outputs, expected)
    for binary in True, False:
        assert_identical(infer(server, name, tensors, binary), expected)
    with triton.InferenceServerClient(f"127.0.0.1:{server.port}") as theirs:
        config = {each["name"]: each for each in theirs.get_model_config(name)["input"]}
    assert config["seq"] == {"name": "seq", "data_type": "TYPE_BOOL", "dims": []}


def test_a_large_float64_is_not_rounded_and_an_output_may_be_named_version(server, client, name):
    x = np.random.default_rng(0).random(2**18)
    client.push(name, graphs.echo({"a": x}, ["version"]))
    assert np.array_equal(client.forward(name, x).out, x)
    assert_identical(client.forward(name, inputs={"a": x}).outputs, {"version": x})
    assert_identical(infer(server, name, {"a": x}, binary=True), {"version": x})


def test_inspect_says_how_a_graph_runs(run, smoother, chain):
    text = run("inspect", smoother)
    description = rnncell.Graph(smoother).description
    assert re.search(r"Would serve: a graph.*\n +takes +frame +float32 +\(batch, 4\)", text)
    assert "states: level <- next_level" in text
    why = description.why.replace("a descriptor", "a --descriptor file")
    assert f"runs on: {description.runs_on}, since {why}" in text
    assert "Would serve: 1 x forward gru" in run("inspect", chain)
    assert "Would serve: a graph" in run("inspect", chain, "--graph")


def test_convert_writes_a_saved_graph(run, smoother, chain, tmp_path):
    output = tmp_path / "saved"
    for file, flags in (smoother, []), (chain, ["--graph"]):
        run("convert", file, output, *flags)
        assert rnncell.load(output).version == rnncell.Graph(file).version
    assert "is not replaced" in run("convert", smoother, chain, fails=True)
    assert "apply to none" in run("convert", chain, output, "--graph", "--dtype=int8", fails=True)
    assert "pass --dtype" in run("convert", smoother, "--check", output, fails=True)
    assert "this is a graph" in run("convert", smoother, output, "--keep=input", fails=True)
    (wrong := tmp_path / "wrong.json").write_text(json.dumps({"constants": {"sr": 1}}))
    assert "no input 'sr'" in run("convert", smoother, output, "--descriptor", wrong, fails=True)


@pytest.fixture
def large(tmp_path):
    (path := tmp_path / "large.onnx").write_bytes(residual())
    return path


def test_inspect_says_which_nodes_take_the_dtype(run, large, chain):
    text = run("inspect", large, "--dtype=int16")
    assert re.search(r"in int16:\n +node 'large' \(LSTM\) +yes\n +node 'z' \(LSTM\) +no, ", text)
    assert re.search(r'dtype +"int16"', run("inspect", chain, "--dtype=int16"))


@pytest.mark.parametrize("suffix", ["npy", "npz", "json"])
def test_convert_checks_a_graphs_dtype(run, large, tmp_path, suffix):
    np.save(tmp_path / "x.npy", X)
    np.savez(tmp_path / "x.npz", x=X)
    (tmp_path / "x.json").write_text(json.dumps({"x": X.tolist()}))
    output = tmp_path / "saved"
    text = run("convert", large, output, "--dtype=int16", "--check", tmp_path / f"x.{suffix}")

    error = np.abs(
        rnncell.load(output).forward(X).out - graphs.on_runtime(residual(), {"x": X})["y"]
    )
    mean, largest = map(float, re.search(r"\ny +\S+ +(\S+) +(\S+)", text).groups())
    assert (mean, largest) == pytest.approx((error.mean(), error.max()), rel=0.02)
    assert re.search(r"\nconverted .*\dx", text)


@pytest.mark.slow
def test_a_server_runs_a_graph_in_its_dtype(run, server, client, name, large):
    expected = rnncell.load(large, dtype="int16").forward(X).out
    text = run("push", large, "--dtype=int16", "--name", name, "--url", server.url)
    assert "It is a graph" in text
    assert np.array_equal(client.forward(name, X).out, expected)
    assert re.search(rf"{name} +graph.* int16 ", run("list", "--url", server.url))

    info = client.push(name, large, descriptor={"dtype": "int16"})
    assert info["descriptor"] == {"dtype": "int16"}
    assert any("int16 does not apply to node 'z'" in warning for warning in info["warnings"])
    assert np.array_equal(client.forward(name, X).out, expected)


def test_bench_times_runs(run, smoother):
    text = run("bench", smoother, "--seconds=0")
    assert re.search(r"frame \(1, 4\).*\n\nruns +per call.*\n1 .*\n64 ", text)
    assert "`shapes`" in run("bench", smoother, "--steps=2", fails=True)
    assert "GiB" in run("bench", smoother, "--batch=1000000000", fails=True)


def test_push_and_list(run, server, name, chain):
    text = run("push", chain, "--graph", "--name", name, "--url", server.url)
    assert rnncell.Graph(chain).version in text
    listing = run("list", "--url", server.url)
    assert re.search(rf"{name} +graph .* float32 +frames \(T, N, 2\)", listing)


def test_streams_of_a_graph(client, server, name):
    graph = rnncell.Graph.from_bytes(ENCODER)
    server.api.put_file(name, graph.to_bytes())
    x = np.random.default_rng(0).normal(size=(6, 4)).astype(np.float32)
    local = graph.stream()
    expected = local.step(x, {"side": -x})

    with client.stream(name) as stream:
        assert np.array_equal(stream.step(x[:2], {"side": -x[:2]}), expected[:2])
        assert np.array_equal(stream.outputs["skip"], local.outputs["skip"][:2])
        with client.stream(name, states=stream.states()) as twin:
            both = np.stack([x[2:], x[2:]], 1)
            out = client.step([stream, twin], both, inputs={"side": -both})
            assert np.array_equal(out[:, 0], expected[2:])
            assert np.array_equal(twin.out, expected[2:])
            assert np.array_equal(twin.outputs["skip"], local.outputs["skip"][2:])
