"""A refused request's tensors go with its reply. The budget would not count them if they stayed."""

import gc
import json
import tracemalloc

import numpy as np
import pytest

from tests import factories
from tests.service.api import ok, pack, unpack
from tests.service.test_v2 import LENGTH, in_bytes, post

WIDTH = 512
X = np.zeros((1000, 1, WIDTH), np.float32)  # too large for the event loop
WITH_NAN = np.where(np.arange(WIDTH) == 7, np.nan, X).astype(np.float32)


def sequence_step(api, x, **parameters):
    message = {"inputs": [in_bytes(x.nbytes, shape=x.shape)], "parameters": parameters}
    text = json.dumps(message).encode()
    return post(api, text + x.tobytes(), **{LENGTH: str(len(text))})


REFUSED = {
    "forward of NaN": lambda api: api.forward("m", x=WITH_NAN),
    "forward of another width": lambda api: api.forward("m", x=X[..., 1:]),
    "forward with a strange field": lambda api: api.forward("m", x=X, z=1),
    "forward of no model": lambda api: api.forward("n", x=X),
    "generate from NaN": lambda api: api.send("POST", "m/generate", {"x": WITH_NAN, "steps": 1}),
    "step of NaN": lambda api: api.step("m", "s", WITH_NAN[:, 0], 1),
    "step out of order": lambda api: api.step("m", "s", X[:, 0], 5),
    "step of another width": lambda api: api.step("m", "s", X[:, 0, 1:], 1),
    "step of no stream": lambda api: api.step("m", "t", X[:, 0], 1),
    "sequence that is not open": lambda api: sequence_step(api, X, sequence_id=1),
    "sequence of NaN": lambda api: sequence_step(api, WITH_NAN, sequence_id=1, sequence_start=True),
    "upload of no model": lambda api: api.put_file("n", X.tobytes()),
    "upload of other weights": lambda api: api.upload("m", {"w": X}),
}


@pytest.fixture
def api(api):
    api.serve("m", factories.descriptor(input_size=WIDTH))
    ok(api.open("m", "s"))
    return api


def bytes_kept_by(refuse):
    """After five calls, with no collection of cycles."""
    refuse()
    gc.disable()
    tracemalloc.start()
    try:
        for _ in range(5):
            refuse()
        return tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
        gc.enable()


@pytest.mark.parametrize("send", REFUSED.values(), ids=REFUSED)
def test_a_refused_request_leaves_no_tensors(api, send):
    def refuse():
        reply = send(api)
        assert reply.is_client_error, reply.text
        reply.stream = reply.request = None  # httpx's own cycle holds the request's body

    assert bytes_kept_by(refuse) < 3 * X.nbytes  # the last may still be on its way out


@pytest.mark.parametrize(("x", "seq"), [(X, 5), (WITH_NAN, 1)], ids=["out of order", "NaN"])
def test_a_step_refused_on_a_socket_leaves_no_tensors(api, x, seq):
    message = pack({"stream": "s", "x": x[:, 0], "seq": seq})

    def refuse():
        socket.send_bytes(message)
        assert "error" in unpack(socket.receive_bytes())

    with api.http.websocket_connect("/v1/cells/m/ws") as socket:
        assert bytes_kept_by(refuse) < 3 * X.nbytes
