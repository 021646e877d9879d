import base64

import ml_dtypes
import msgpack
import numpy as np
import pytest

import rnncell
from tests import factories, reference
from tests.service.api import ENCODINGS, JSON, MSGPACK, assert_same_bits, ok, pack, packed, refused

LSTM = factories.descriptor()
INPUTS = factories.inputs(LSTM)
X = INPUTS["x"]
TAGGER = factories.descriptor(
    "gru",
    input_layers=[{"type": "embedding", "vocabulary_size": 9, "output_size": 5, "weight": "e"}],
    output_layers=[
        {"type": "dense", "input_size": 7, "output_size": 4, "weight": "head"},
        {"type": "argmax"},
    ],
)
FORECASTER = factories.descriptor(
    output_layers=[
        {"type": "last_step"},
        {"type": "dense", "input_size": 7, "output_size": 2, "weight": "head"},
    ]
)
AUGRU = factories.descriptor("gru", attention=True)


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize(
    ("descriptor", "names"),
    [
        (LSTM.replace(num_layers=2, direction="bidirectional"), ["y", "h_n", "c_n"]),
        (AUGRU, ["y", "h_n"]),
        (TAGGER, ["out", "h_n"]),
        (FORECASTER, ["out", "h_n", "c_n"]),
    ],
)
def test_forward_matches_the_reference(api, descriptor, names, encoding):
    cell, inputs = api.serve("a", descriptor), factories.inputs(descriptor, ragged=True)
    reply = ok(api.forward("a", encoding, **inputs))
    expected = reference.forward(descriptor, factories.weights(descriptor), **inputs)
    assert list(reply) == [*names, "version"]
    assert reply["version"] == cell.version
    for name in names:
        np.testing.assert_allclose(reply[name], getattr(expected, name), atol=1e-5)
        assert_same_bits(reply[name], getattr(cell.forward(**inputs), name))


@pytest.mark.parametrize("format", ["ntc", "packed"])
def test_sequences_travel_in_the_cells_format(api, format):
    descriptor = factories.descriptor(
        "lstm", 4, 6, activation_format=format, block_n=2, block_c=2, block_k=3
    )
    cell, plain = api.serve("a", descriptor), factories.inputs(descriptor, 3, 4, ragged=True)
    reply = ok(api.forward("a", **plain | {"x": cell.layout("x", 3, 4).pack(plain["x"])}))
    expected = reference.forward(descriptor, factories.weights(descriptor), **plain)
    np.testing.assert_allclose(cell.layout("y", 3, 4).unpack(reply["y"]), expected.y, atol=1e-5)


def test_outputs_choose_what_comes_back(api):
    cell = api.serve("a")
    reply = ok(api.forward("a", **INPUTS, outputs=["gate_f", "h_n"]))
    assert list(reply) == ["gate_f", "h_n", "version"]
    assert_same_bits(reply["gate_f"], cell.forward(**INPUTS, gates=True).gates["gate_f"])
    refused(api.forward("a", **INPUTS, outputs=["gate_u"]), 422, "invalid_request", "gate_i")


def test_no_steps_return_the_initial_state(api):
    api.serve("a")
    reply = ok(api.forward("a", **INPUTS | {"x": X[:0]}))
    assert reply["y"].shape == (0, 3, 7)
    assert_same_bits(reply["c_n"], INPUTS["c0"])


def test_accept_overrides_the_requests_encoding(api):
    api.serve("a")
    headers = {"content-type": MSGPACK, "accept": "text/html, application/json;q=0.9"}
    response = api.http.post("/v1/cells/a/forward", content=pack({"x": X}), headers=headers)
    assert response.headers["content-type"] == JSON
    assert_same_bits(response.json()["y"], ok(api.forward("a", x=X))["y"])


def test_json_as_editors_save_it(api):
    api.serve("a")
    clean = '{\n"x": [[[1, 2, 3, 4, 0.5]]]\n}\n'
    replies = [
        ok(api.http.post("/v1/cells/a/forward", content=body, headers={"content-type": JSON}))
        for body in (clean.encode(), clean.replace("\n", "\r\n").encode("utf-8-sig"))
    ]
    assert replies[0] == replies[1] == ok(api.forward("a", JSON, x=[[[1.0, 2.0, 3.0, 4.0, 0.5]]]))


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_narrow_floats_are_sent_and_asked_for(api, dtype):
    cell, x = api.serve("a"), X.astype(dtype)
    expected, name = cell.forward(x.astype(np.float32)), np.dtype(dtype).name
    reply = ok(api.forward("a", x=x, output_dtype=name))
    assert (reply["y"].dtype, reply["y"].tobytes()) == (dtype, expected.y.astype(dtype).tobytes())
    assert_same_bits(reply["h_n"], expected.h_n)
    in_json = packed(x) | {"data": base64.b64encode(x.tobytes()).decode()}
    reply = ok(api.forward("a", JSON, x=in_json, output_dtype=name))
    assert_same_bits(reply["y"], expected.y.astype(dtype).astype(np.float32))


@pytest.mark.parametrize(("dtype", "shift"), [("uint8", 128.0), ("int8", 0.0)])
def test_eight_bit_codes_are_sent_and_asked_for(api, dtype, shift):
    cell, codes = api.serve("a"), np.rint(X * 20 + shift).astype(dtype)
    y = cell.forward((codes.astype(np.float32) - np.float32(shift)) / np.float32(20)).y
    limits = np.iinfo(dtype)
    expected = np.rint(y * np.float32(900) + np.float32(shift)).clip(limits.min, limits.max)
    assert expected.max() == limits.max
    asked = {"dtype": dtype, "scale": 900, "shift": shift}
    response = api.forward("a", x=packed(codes, scale=20, shift=shift), output_dtype=asked)
    assert_same_bits(ok(response)["y"], expected.astype(dtype))
    assert msgpack.unpackb(response.content)["y"].items() >= asked.items()


@pytest.mark.parametrize(
    ("change", "code", "cause"),
    [
        ({"x": X[..., :4]}, "invalid_tensor", "x must have shape (6, 3, 5)"),
        ({"x": X[0]}, "invalid_tensor", "x must have shape"),
        ({"x": X * np.nan}, "invalid_tensor", "x holds NaN"),
        ({"c0": np.full((1, 3, 7), 1e300)}, "invalid_tensor", "c0 holds NaN, infinity"),
        ({"h0": INPUTS["h0"][:, :2]}, "invalid_tensor", "h0 must have shape"),
        ({"lengths": [1, 2, 7]}, "invalid_tensor", "length"),
        ({"lengths": [1, 2, 2.5]}, "invalid_tensor", "integers"),
        ({"attention": X[..., 0]}, "invalid_tensor", "attention"),
        ({"x": packed(X, scale=2)}, "invalid_tensor", "uint8 or int8"),
        ({"x": packed(X) | {"data": b"1234"}}, "invalid_request", "takes 360 bytes"),
        ({"x": None}, "invalid_request", "x: expected nested lists"),
        ({"h_0": X}, "invalid_request", "h_0"),
        ({"x": np.empty((0, 2**30, 5), np.float32)}, "limit_exceeded", "max_batch"),
        ({"x": np.empty((2**25, 0, 5), np.float32)}, "limit_exceeded", "max_steps"),
    ],
)
def test_bad_input_is_refused_by_name(api, change, code, cause):
    api.serve("a")
    refused(api.forward("a", **INPUTS | change), 422, code, cause)


def test_ids_are_checked(api):
    api.serve("a", TAGGER)
    refused(api.forward("a", JSON, x=[[1], [9]]), 422, "invalid_tensor")
    refused(api.forward("a", JSON, x=[[1.5]]), 422, "invalid_tensor", "integers")


def test_a_result_that_overflowed_is_an_error(api):
    ok(api.create("a", factories.descriptor("rnn", 1, 1, activation="relu")))
    ok(api.send("PUT", "a/weights", {"w": [[1]], "r": [[1e30]], "b": [0]}, JSON))
    refused(api.forward("a", JSON, x=[[[1]]] * 3), 422, "result_not_finite", "y overflowed")
    refused(
        api.forward("a", x=[[[1e6]]], output_dtype="float16"), 422, "result_not_finite", "float16"
    )


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_large_requests_give_the_same_answers(api, encoding):
    cell, x = api.serve("a"), factories.inputs(LSTM, 3000, 10)["x"]
    assert_same_bits(ok(api.forward("a", encoding, x=x))["y"], cell.forward(x).y)
    assert_same_bits(ok(api.forward("a", encoding, x=x.tolist()))["y"], cell.forward(x).y)
    refused(api.forward("a", encoding, x=[*x.tolist(), []]), 422, "invalid_request", "differ")


@pytest.mark.parametrize("descriptor", [LSTM, AUGRU, FORECASTER])
def test_backward_matches_finite_differences(api, descriptor):
    cell, inputs = api.serve("a", descriptor), factories.inputs(descriptor, 3, 2)
    upstream = factories.upstream(cell.forward(**inputs))
    message = inputs | upstream | {"version": cell.version}
    if descriptor.output_layers:
        message["dout"] = message.pop("dy")
    reply = ok(api.send("POST", "a/backward", message))
    found = {name: reply["d" + name] for name in inputs} | reply["weights"]
    weights = factories.weights(descriptor)
    for name in [*inputs, "r"]:
        expected = reference.gradient(descriptor, weights, inputs, upstream, name)
        np.testing.assert_allclose(found[name], expected, atol=2e-5)


def test_backward_kinds_namings_and_versions(api):
    cell = api.serve("a")
    message = INPUTS | factories.upstream(cell.forward(**INPUTS)) | {"version": cell.version}

    def backward(**changes):
        return api.send("POST", "a/backward", message | changes, JSON)

    assert list(ok(backward(kind="data"))) == ["dx", "dh0", "dc0", "version"]
    reply = ok(backward(kind="weights", naming="torch"))
    assert list(reply) == ["weights", "version"]
    assert reply["weights"].keys() == cell.weights("torch").keys()
    refused(backward(version=None), 422, "invalid_request", "version")
    newer = api.serve("a", seed=1)
    assert refused(backward(), 409, "version_conflict")["version"] == newer.version
    refused(api.forward("a", x=X, version=cell.version), 409, "version_conflict")


def test_a_cell_without_a_backward_says_why(api):
    version = api.serve("a", TAGGER).version
    with pytest.raises(rnncell.UnsupportedError) as engines:
        rnncell.precompile(TAGGER, backward=True)
    response = api.send("POST", "a/backward", {"x": [[1]], "version": version})
    refused(response, 422, "unsupported", str(engines.value))
    assert list(ok(api.get("a/layouts", steps=1, batch=1))["scratch_size"]) == ["forward"]


def test_one_callers_repeated_outputs_do_not_raise_anothers_cost(start_app):
    api = start_app(max_memory_bytes=2**27)
    api.serve("a")
    x = np.zeros((100, 50, 5), np.float32)
    refused(api.forward("a", x=x, outputs=["gate_f"] * 1000), 422, "limit_exceeded")
    ok(api.forward("a", x=x, outputs=["gate_f"]))
