"""The project as users install it: in an environment of its own, serving outside the checkout."""

import contextlib
import os
import subprocess
import sys
import time
from pathlib import Path

import httpx
import numpy as np
import pytest
from safetensors.numpy import save

from benchmarks.real_models import DTLN, G2P_ENCODER, SILERO
from tests import optional
from tests.service.servers import free_port

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
PINS = ROOT / "constraints.txt"
# Nothing may lead the installed copy to the checkout.
ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}


def pip(*arguments):
    subprocess.run([sys.executable, "-m", "pip", "-q", *arguments], env=ENVIRONMENT, check=True)


@contextlib.contextmanager
def serving(requirement, folder):
    """Install with no extras, and give a client of `rnnserve serve`."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder / "venv"], check=True)
    pip("--python", folder / "venv", "install", "--no-compile", "-c", PINS, requirement)
    port = free_port()
    command = [folder / "venv/bin/rnnserve", "serve", f"--port={port}", "--data-dir=data"]
    with (
        subprocess.Popen(command, cwd=folder, env=ENVIRONMENT) as server,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120) as client,
    ):
        try:
            wait_until_ready(server, client)
            yield client
        finally:
            server.terminate()


def wait_until_ready(server, client):
    for _ in range(600):
        assert server.poll() is None, "the server ended"
        with contextlib.suppress(httpx.ConnectError):
            if client.get("/readyz").is_success:
                return
        time.sleep(0.2)
    pytest.fail("the server never got ready")


def forward(client, name, fields, weights, **inputs):
    client.post("/v1/cells", json={"name": name, **fields}).raise_for_status()
    binary = {"content-type": "application/octet-stream"}
    cell = f"/v1/cells/{name}"
    client.put(f"{cell}/weights", content=save(weights), headers=binary).raise_for_status()
    message = {key: array.tolist() for key, array in inputs.items() if array is not None}
    return client.post(f"{cell}/forward", json=message).raise_for_status().json()["y"]


@pytest.fixture(scope="module")
def wheel_server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    pip("wheel", "--no-deps", "--build-constraint", PINS, "--wheel-dir", folder, ROOT)
    (wheel,) = folder.glob("rnnserve-*-py3-none-any.whl")
    with serving(wheel, folder) as client:
        yield client


@pytest.mark.parametrize("model", [SILERO, DTLN, G2P_ENCODER], ids=str)
def test_the_wheel_reproduces_real_models(shared, wheel_server, model):
    optional.module("onnx")
    problem = model.recurrent_part()
    fields = problem.shape.descriptor.model_dump(mode="json")
    inputs = {"x": problem.x, "lengths": problem.lengths}
    y = forward(wheel_server, model.folder_name, fields, problem.weights, **inputs)
    np.testing.assert_allclose(y, model.case()["y"], rtol=0, atol=2e-5)


def test_the_wheel_holds_the_api_pages(wheel_server):
    assert "<html" in wheel_server.get("/docs").raise_for_status().text.lower()


def test_an_install_from_git_serves(tmp_path):
    optional.program("git")
    fields = {"kind": "rnn", "input_size": 1, "hidden_size": 1}
    weights = {"w": np.float32([[0.5]]), "r": np.float32([[0]]), "b": np.float32([0])}
    with serving(f"git+{ROOT.as_uri()}", tmp_path) as client:
        y = forward(client, "one", fields, weights, x=np.ones((1, 1, 1)))
    np.testing.assert_allclose(y, [[[np.tanh(0.5)]]], atol=1e-6)
