"""The HTTP API as a user would call it, with none of the product's own codecs."""

import ml_dtypes  # noqa: F401  (registers the name "bfloat16")
import msgpack
import numpy as np
import safetensors.numpy

from tests import factories

JSON, MSGPACK = "application/json", "application/msgpack"
ENCODINGS = [JSON, MSGPACK]


def packed(array, **extra):
    return {"shape": array.shape, "dtype": array.dtype.name, "data": array.tobytes(), **extra}


def _unpacked(fields):
    if "data" not in fields:
        return fields
    return np.frombuffer(fields["data"], fields["dtype"]).reshape(fields["shape"])


def pack(message):
    return msgpack.packb(message, default=packed)


def unpack(body):
    return msgpack.unpackb(body, object_hook=_unpacked)


def listed(message):
    return {k: v.tolist() if isinstance(v, np.ndarray) else v for k, v in message.items()}


def ok(response):
    """The message in a successful reply."""
    assert response.is_success, response.text
    return (
        unpack(response.content) if response.headers["content-type"] == MSGPACK else response.json()
    )


def refused(response, status, code, mentioning=""):
    """The problem in a refusal, which must be this one."""
    assert response.status_code == status, response.text[:500]
    assert response.headers["content-type"] == "application/problem+json"
    problem = response.json()
    assert (problem["status"], problem["code"]) == (status, code), problem
    assert mentioning in problem["detail"], problem
    return problem


def assert_same_bits(actual, expected):
    np.testing.assert_array_equal(np.asarray(actual, expected.dtype), expected, strict=True)


class Api:
    """Wraps an httpx client whose base URL is the server's."""

    def __init__(self, http):
        self.http = http

    def send(self, method, path, message, encoding=MSGPACK):
        url = f"/v1/cells/{path}".rstrip("/")
        if encoding == JSON:
            return self.http.request(method, url, json=listed(message))
        return self.http.request(
            method, url, content=pack(message), headers={"content-type": MSGPACK}
        )

    def get(self, path, **params):
        return self.http.get(f"/v1/cells/{path}", params=params, headers={"accept": MSGPACK})

    def delete(self, path, **params):
        return self.http.delete(f"/v1/cells/{path}", params=params)

    def put_file(self, path, data):
        headers = {"content-type": "application/octet-stream"}
        return self.http.put(f"/v1/cells/{path}", content=data, headers=headers)

    def create(self, name, descriptor):
        return self.send("POST", "", {"name": name, **descriptor.model_dump(mode="json")}, JSON)

    def upload(self, name, weights):
        return self.put_file(f"{name}/weights", safetensors.numpy.save(weights))

    def serve(self, name, descriptor=None, seed=0):
        """Put a seeded cell on the server, and return the same cell in this process."""
        descriptor = descriptor or factories.descriptor()
        cell = factories.cell(descriptor, factories.weights(descriptor, seed))
        ok(self.put_file(name, cell.to_bytes()))
        return cell

    def forward(self, name, encoding=MSGPACK, **message):
        return self.send("POST", f"{name}/forward", message, encoding)

    def open(self, name, id, encoding=MSGPACK, **message):
        return self.send("PUT", f"{name}/streams/{id}", message, encoding)

    def step(self, name, id, x, seq, encoding=MSGPACK, **message):
        return self.send(
            "POST", f"{name}/streams/{id}/step", {"x": x, "seq": seq, **message}, encoding
        )

    def step_many(self, name, streams, x, seq, encoding=MSGPACK, **message):
        message = {"streams": streams, "x": x, "seq": seq, **message}
        return self.send("POST", f"{name}/step", message, encoding)
