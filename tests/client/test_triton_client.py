"""The unmodified tritonclient against a real server."""

import ml_dtypes
import numpy as np
import pytest

from tests import factories, optional
from tests.service.api import assert_same_bits, ok

triton = optional.module("tritonclient.http")
utils = optional.module("tritonclient.utils")

GIVEN = factories.inputs(factories.descriptor(), ragged=True)
ROW = GIVEN["x"][:, :1]


@pytest.fixture(scope="module")
def cell(server):
    ok(server.api.create("empty", factories.descriptor(direction="reverse")))
    return server.api.serve("lstm")


@pytest.fixture
def client(server, cell):
    with triton.InferenceServerClient(f"127.0.0.1:{server.port}") as client:
        yield client


def inputs(binary=True, **arrays):
    return [
        triton.InferInput(name, a.shape, utils.np_to_triton_dtype(a.dtype)).set_data_from_numpy(
            a, binary
        )
        for name, a in arrays.items()
    ]


def test_health_metadata_config_and_index(client):
    assert client.is_server_live()
    assert client.is_server_ready()
    assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
    names = ["lstm"], ["lstm", "1"], ["lstm", "2"], ["empty"], ["other"]
    assert [client.is_model_ready(*name) for name in names] == [True, True, False, False, False]

    metadata = client.get_model_metadata("lstm")
    assert [tuple(each.values()) for each in metadata["inputs"] + metadata["outputs"]] == [
        ("x", "FP32", [-1, -1, 5]),
        ("h0", "FP32", [1, -1, 7]),
        ("c0", "FP32", [1, -1, 7]),
        ("lengths", "INT64", [-1]),
        ("y", "FP32", [-1, -1, 7]),
        ("h_n", "FP32", [1, -1, 7]),
        ("c_n", "FP32", [1, -1, 7]),
    ]
    config = client.get_model_config("lstm", "1")
    assert config["input"][0] == {"name": "x", "data_type": "TYPE_FP32", "dims": [-1, -1, 5]}
    assert config["input"][1]["optional"]
    assert "sequence_batching" in config
    assert "sequence_batching" not in client.get_model_config("empty")

    states = {each["name"]: each["state"] for each in client.get_model_repository_index()}
    assert (states["lstm"], states["empty"]) == ("READY", "UNAVAILABLE")


@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
@pytest.mark.parametrize("binary", [True, False])
def test_infer(client, cell, binary, compression):
    result = client.infer(
        "lstm",
        inputs(binary, x=GIVEN["x"], lengths=GIVEN["lengths"].astype(np.int32))
        + inputs(not binary, h0=GIVEN["h0"], c0=GIVEN["c0"]),
        outputs=[
            triton.InferRequestedOutput(name, binary_data=is_binary)
            for name, is_binary in {"c_n": binary, "gate_i": not binary, "y": binary}.items()
        ],
        request_id="mine",
        request_compression_algorithm=compression,
        response_compression_algorithm=compression,
    )
    expected = cell.forward(**GIVEN, gates=True)
    assert_same_bits(result.as_numpy("y"), expected.y)
    assert_same_bits(result.as_numpy("c_n"), expected.c_n)
    assert_same_bits(result.as_numpy("gate_i"), expected.gates["gate_i"])
    assert ("data" in result.get_output("y")) is not binary
    assert result.get_output("h_n") is None
    assert result.get_response()["id"] == "mine"
    assert result.get_response()["parameters"] == {"version": cell.version}


@pytest.mark.parametrize(
    ("dtype", "binary"), [(np.float16, True), (np.float16, False), (ml_dtypes.bfloat16, True)]
)
@pytest.mark.parametrize("sequence", [0, 9])
def test_narrow_types(client, cell, dtype, binary, sequence):
    x = ROW.astype(dtype)
    result = client.infer(
        "lstm",
        inputs(binary, x=x),
        outputs=[triton.InferRequestedOutput("y", binary)],
        parameters={"output_dtype": x.dtype.name},
        sequence_id=sequence,
        sequence_start=True,
    )
    expected = cell.forward(x, output_dtype=dtype).y
    np.testing.assert_array_equal(result.as_numpy("y"), expected, strict=True)


def test_interleaved_sequences_are_streams(client, cell, server):
    ids = [2**64 - 1, "caller-1", "room 7/mic:ü"]
    y = cell.forward(GIVEN["x"]).y
    for start, stop in (0, 1), (1, 4), (4, 6):
        if start == 4:
            assert ok(server.api.get("lstm/streams/caller-1"))["seq"] == 2
        for row, id in enumerate(ids):
            chunk = np.s_[start:stop, row : row + 1]
            flags = {"sequence_start": start == 0, "sequence_end": stop == 6}
            result = client.infer("lstm", inputs(x=GIVEN["x"][chunk]), sequence_id=id, **flags)
            assert_same_bits(result.as_numpy("y"), y[chunk])
    for id in ids:
        with pytest.raises(utils.InferenceServerException, match=r"\[400\].*START"):
            client.infer("lstm", inputs(x=ROW), sequence_id=id)


def test_a_start_on_a_live_sequence_begins_it_again(client, cell):
    for _ in range(2):
        result = client.infer("lstm", inputs(x=ROW), sequence_id=5, sequence_start=True)
        assert_same_bits(result.as_numpy("y"), cell.forward(ROW).y)


def test_ids_in_and_out(client, server):
    descriptor = factories.descriptor(
        input_layers=[{"type": "embedding", "vocabulary_size": 9, "output_size": 5, "weight": "e"}],
        output_layers=[{"type": "argmax"}],
    )
    ids = factories.inputs(descriptor, batch=1)["x"]
    expected = server.api.serve("ids", descriptor).forward(ids).out
    for sequence in 0, 1:
        result = client.infer("ids", inputs(x=ids), sequence_id=sequence, sequence_start=True)
        np.testing.assert_array_equal(result.as_numpy("out"), expected, strict=True)


def test_errors_reach_the_caller(client):
    with pytest.raises(utils.InferenceServerException, match=r"\[404\] there is no cell named"):
        client.infer("other", inputs(x=ROW))
    with pytest.raises(utils.InferenceServerException, match=r"\[400\] x must have shape"):
        client.infer("lstm", inputs(x=ROW[..., :4]))
    with pytest.raises(utils.InferenceServerException, match="classification"):
        client.infer("lstm", inputs(x=ROW), outputs=[triton.InferRequestedOutput("y", True, 2)])
