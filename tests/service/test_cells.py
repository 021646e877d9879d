import io
import json
import zipfile

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import rnncell
from tests import factories
from tests.service.api import JSON, MSGPACK, assert_same_bits, ok, refused
from tests.service.servers import wait_until

LSTM = factories.descriptor()
WEIGHTS = factories.weights(LSTM)


def npz(arrays):
    file = io.BytesIO()
    np.savez_compressed(file, **arrays)
    return file.getvalue()


def test_create_list_show_destroy(api):
    created = api.create("a", LSTM)
    assert (created.status_code, created.headers["location"]) == (201, "/v1/cells/a")
    assert rnncell.Descriptor(**created.json()["descriptor"]) == LSTM
    assert created.json()["version"] is None
    refused(api.create("a", LSTM), 409, "cell_exists")
    unnamed = ok(api.send("POST", "", {"kind": "gru", "input_size": 1, "hidden_size": 1}))["name"]
    ok(api.create("A", LSTM))

    assert [cell["name"] for cell in ok(api.http.get("/v1/cells"))["cells"]] == ["A", "a", unnamed]
    assert ok(api.get("a")) == created.json()
    assert api.delete("a").status_code == 204
    refused(api.get("a"), 404, "cell_not_found")
    refused(api.delete("a"), 404, "cell_not_found")
    ok(api.get("A"))


@pytest.mark.parametrize(
    ("fields", "code", "cause"),
    [
        ({"kind": "transformer"}, "invalid_descriptor", "kind"),
        ({"hidden_size": 0}, "invalid_descriptor", "hidden_size"),
        ({"hiden_size": 3}, "invalid_descriptor", "hiden_size"),
        ({"kind": "gru", "peephole": True}, "invalid_descriptor", "peephole is for lstm"),
        ({"name": "../up"}, "invalid_request", "name"),
        ({"name": "a\n"}, "invalid_request", "name"),
        ({"hidden_size": 65536, "num_layers": 64}, "limit_exceeded", "max_weight_bytes"),
        (
            {"output_layers": [{"type": "layer_norm", "weight": "w"}]},
            "invalid_descriptor",
            "cannot call its tensor 'w'",
        ),
    ],
)
def test_bad_descriptors_are_refused_by_name(api, fields, code, cause):
    message = {"kind": "lstm", "input_size": 2, "hidden_size": 3} | fields
    refused(api.send("POST", "", message, JSON), 422, code, cause)
    assert ok(api.http.get("/v1/cells")) == {"cells": []}


def test_every_upload_format_gives_the_engines_version(api):
    ok(api.create("a", LSTM))
    refused(api.forward("a", **factories.inputs(LSTM)), 409, "no_weights")
    uploads = [
        lambda weights: api.upload("a", weights),
        lambda weights: api.put_file("a/weights", npz(weights)),
        lambda weights: api.send("PUT", "a/weights", weights, JSON),
        lambda weights: api.send("PUT", "a/weights", weights, MSGPACK),
        lambda weights: api.put_file("a", factories.cell(LSTM, weights).to_bytes()),
    ]
    for seed, upload in enumerate(uploads):
        weights = factories.weights(LSTM, seed)
        info = ok(upload(weights))
        assert info["version"] == factories.cell(LSTM, weights).version
        assert info["version"] in info["versions"]


def test_weights_come_back_in_every_format_and_naming(api):
    cell = api.serve("a")
    url = "/v1/cells/a/weights"
    downloads = [
        safetensors.numpy.load(api.http.get(url).content),
        dict(np.load(io.BytesIO(api.http.get(url, params={"format": "npz"}).content))),
        ok(api.http.get(url, headers={"accept": JSON})),
        ok(api.get("a/weights")),
    ]
    for arrays in downloads:
        assert arrays.keys() == WEIGHTS.keys()
        for name, array in WEIGHTS.items():
            assert_same_bits(arrays[name], array)
    torch = ok(api.get("a/weights", naming="torch"))
    assert_same_bits(torch["weight_hh_l0"], cell.weights("torch")["weight_hh_l0"])
    assert cell.version in api.http.get(url).headers["etag"]


def test_bfloat16_safetensors_are_read(api):
    narrow = {name: array.astype(ml_dtypes.bfloat16) for name, array in WEIGHTS.items()}
    ok(api.create("a", LSTM))
    ok(api.upload("a", narrow))
    assert_same_bits(ok(api.get("a/weights"))["r"], narrow["r"].astype(np.float32))


def test_a_failed_upload_leaves_the_old_weights_serving(api):
    cell, inputs = api.serve("a"), factories.inputs(LSTM)
    other = factories.cell(LSTM, factories.weights(LSTM, 1))
    file = safetensors.numpy.save(other.weights())
    pickled = npz({"w": np.array([{}], object)})
    for response, code, cause in [
        (api.upload("a", {"w": WEIGHTS["w"]}), "invalid_tensor", "missing 'r', 'b'"),
        (api.upload("a", WEIGHTS | {"b": WEIGHTS["b"][1:]}), "invalid_tensor", "b must have shape"),
        (api.upload("a", WEIGHTS | {"b": WEIGHTS["b"] * np.nan}), "invalid_tensor", "NaN"),
        (api.upload("a", WEIGHTS | {"b": np.zeros(28, bool)}), "invalid_tensor", "BOOL"),
        (api.put_file("a/weights", file[:-1]), "invalid_file", "safetensors"),
        (api.put_file("a/weights", npz(WEIGHTS)[:-30]), "invalid_file", "npz"),
        (api.put_file("a/weights", pickled), "invalid_file", "pickle"),
        (api.put_file("a", file), "invalid_file", "not a saved cell"),
        (api.put_file("a", b"\x89HDF\r\n\x1a\n"), "invalid_file", "rnnserve push"),
        (api.put_file("a", other.to_bytes()[:-1] + b"\1"), "invalid_file", "checksum"),
    ]:
        refused(response, 422, code, cause)
    assert_same_bits(ok(api.forward("a", **inputs))["y"], cell.forward(**inputs).y)


def test_a_compressed_file_cannot_grow_past_what_its_cell_needs(api):
    ok(api.create("a", LSTM))
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("w.npy", bytes(2**21))
    refused(api.put_file("a/weights", file.getvalue()), 413, "body_too_large", "2097152 bytes")
    refused(api.put_file("a/weights", bytes(2**21)), 413, "body_too_large")
    refused(api.send("PUT", "a/weights", {"w": np.zeros(2**18)}), 413, "body_too_large")


def test_the_longest_forms_of_weights_fit_and_need_no_content_type(api):
    cell = api.serve("a", factories.descriptor(input_size=128, hidden_size=256))
    weights = {name: array.astype(np.float64) for name, array in cell.weights().items()}
    np.savez(file := io.BytesIO(), **weights)
    text = json.dumps({name: array.tolist() for name, array in weights.items()}, indent=8)
    for body in text, file.getvalue(), safetensors.numpy.save(weights):
        assert ok(api.http.put("/v1/cells/a/weights", content=body))["version"] == cell.version
    refused(api.put_file("a/weights", b'{"w": [1]}'), 422, "invalid_file", "application/json")


def test_put_creates_and_then_replaces_with_any_descriptor(api):
    gru = factories.cell(factories.descriptor("gru", 2, 3))
    assert api.put_file("a", factories.cell(LSTM).to_bytes()).status_code == 201
    assert api.put_file("a", gru.to_bytes()).status_code == 200
    inputs = factories.inputs(gru.descriptor)
    assert_same_bits(ok(api.forward("a", **inputs))["y"], gru.forward(**inputs).y)
    assert ok(api.put_file("a", rnncell.Cell(LSTM).to_bytes()))["version"] is None
    refused(api.forward("a", **inputs), 409, "no_weights")


def test_cells_survive_a_restart(start_app):
    api = start_app()
    cell, inputs = api.serve("a"), factories.inputs(LSTM)
    ok(api.create("bare", LSTM))
    before = ok(api.http.get("/v1/cells"))
    api = start_app()
    assert ok(api.http.get("/v1/cells")) == before
    assert_same_bits(ok(api.forward("a", **inputs))["y"], cell.forward(**inputs).y)


@pytest.mark.parametrize(
    ("pattern", "damage", "cause"),
    [
        ("*.safetensors", lambda data: data[:-1] + b"\1", "checksum"),
        ("cell.json", lambda data: data[:20], "record"),
        ("cell.json", lambda data: data.replace(b"lstm", b"lstn"), "checksum"),
        (
            "cell.json",
            lambda data: json.dumps(json.loads(data) | {"format": 9}).encode(),
            "format 9",
        ),
    ],
)
def test_a_damaged_cell_is_reported_and_can_be_replaced(
    start_app, data_dir, caplog, pattern, damage, cause
):
    api = start_app()
    api.serve("bad"), api.serve("good")
    (path,) = data_dir.glob(f"cells/bad-*/{pattern}")
    path.write_bytes(damage(path.read_bytes()))
    api, inputs = start_app(), factories.inputs(LSTM)
    wait_until(lambda: api.http.get("/readyz").is_success)
    assert "'bad'" in caplog.text
    refused(api.forward("bad", **inputs), 500, "cell_damaged", cause)
    ok(api.forward("good", **inputs))
    api.serve("bad")
    ok(start_app().forward("bad", **inputs))


@pytest.mark.filterwarnings("ignore::rnncell.BlockingWarning")
def test_layouts_are_the_engines(api):
    descriptor = factories.descriptor(
        "lstm", 8, 6, activation_format="packed", weight_format="packed", block_c=4, block_k=4
    )
    cell = rnncell.Cell(descriptor)
    assert ok(api.create("a", descriptor))["warnings"] == [
        "block_k=4 does not divide 6, so 6 is used"
    ]

    assert "x" not in ok(api.get("a/layouts"))["layouts"]
    reply = ok(api.get("a/layouts", steps=3, batch=128))
    assert reply["layouts"].keys() == cell.layouts(3, 128).keys()
    assert reply["workspace_size"] == cell.workspace_size(3, 128)
    assert reply["scratch_size"]["backward_data"] == cell.scratch_size("backward_data", 3, 128)
    x = ok(api.get("a/layouts/x", steps=3, batch=128))
    assert x == reply["layouts"]["x"]
    assert (x["shape"], x["format"], x["nbytes"]) == ([3, 2, 2, 64, 4], "packed", 3 * 128 * 8 * 4)
    assert ok(api.get("a/layouts/w"))["gates"] == ["i", "g", "f", "o"]

    refused(api.get("a/layouts/x"), 422, "invalid_tensor", "steps and batch")
    refused(api.get("a/layouts/q"), 404, "tensor_not_found", "'q'")
    refused(api.get("a/layouts", steps=-1), 422, "invalid_request", "steps")
