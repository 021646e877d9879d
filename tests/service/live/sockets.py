"""Live sockets as a user of the `websockets` library would open them."""

import json

import numpy as np
import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

END = '{"end": true}'


def open_socket(api, path, **options):
    """`path` follows /v1/cells/. The API's key goes with it, unless `options` offer a token."""
    headers = options.pop("headers", {})
    if "authorization" in api.http.headers and "subprotocols" not in options:
        headers["authorization"] = api.http.headers["authorization"]
    url = f"ws://127.0.0.1:{api.http.base_url.port}/v1/cells/{path}"
    return connect(url, additional_headers=headers, proxy=None, max_size=None, **options)


def assert_opens(api, path, **options):
    with open_socket(api, path, **options) as socket:
        assert socket.response.status_code == 101


def denial(api, path, **options):
    """The problem with which the handshake is refused."""
    with pytest.raises(InvalidStatus) as refusal:
        assert_opens(api, path, **options)
    return json.loads(refusal.value.response.body)


def read_to_close(socket):
    """The output's bytes, the problem if one came, and the close code."""
    output, problem = b"", None
    try:
        while True:
            message = socket.recv(60)
            assert problem is None
            if isinstance(message, str):
                problem = json.loads(message)["error"]
            else:
                output += message
    except ConnectionClosed as closed:
        return output, problem, closed.rcvd and closed.rcvd.code


def send_cut(socket, data, seed=0, longest=100):
    """In packets of random lengths, empty ones too."""
    rng = np.random.default_rng(seed)
    while data:
        size = rng.integers(longest + 1)
        socket.send(data[:size])
        data = data[size:]


def through(api, path, data, **cuts):
    """All the output for this input."""
    with open_socket(api, path, max_queue=None) as socket:
        send_cut(socket, data, **cuts)
        socket.send(END)
        output, *ending = read_to_close(socket)
    assert ending == [None, 1000]
    return output
