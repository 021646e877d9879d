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
from tests.service import graphs
from tests.service.servers import free_port

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
PINS = ROOT / "constraints.txt"
# Nothing may lead the installed copy to the checkout.
ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}


def pip(*arguments):
    subprocess.run([sys.executable, "-m", "pip", "-q", *arguments], env=ENVIRONMENT, check=True)


def install(requirement, folder):
    """With no extras."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder / "venv"], check=True)
    pip("--python", folder / "venv", "install", "--no-compile", "-c", PINS, requirement)


@contextlib.contextmanager
def serving(folder, *files):
    """A client of the `rnnserve serve` that is installed in the folder."""
    port = free_port()
    options = [f"--port={port}", f"--data-dir=data-{port}"]
    command = [folder / "venv/bin/rnnserve", "serve", *files, *options]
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
def wheel_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    pip("wheel", "--no-deps", "--build-constraint", PINS, "--wheel-dir", folder, ROOT)
    (wheel,) = folder.glob("rnnserve-*-py3-none-any.whl")
    install(wheel, folder)
    return folder


@pytest.fixture(scope="module")
def wheel_server(wheel_folder):
    with serving(wheel_folder) as client:
        yield client


@pytest.mark.parametrize("model", [SILERO, DTLN, G2P_ENCODER], ids=str)
def test_the_wheel_reproduces_real_models(shared, wheel_server, model):
    optional.module("onnx")
    problem = model.recurrent_part()
    fields = problem.shape.descriptor.model_dump(mode="json")
    inputs = {"x": problem.x, "lengths": problem.lengths}
    y = forward(wheel_server, model.folder_name, fields, problem.weights, **inputs)
    np.testing.assert_allclose(y, model.case()["y"], rtol=0, atol=2e-5)


def test_the_wheel_serves_gtcrn_as_it_is(shared, wheel_folder):
    triton = optional.module("tritonclient.http")
    file = shared / "models/gtcrn/gtcrn.onnx"
    rng = np.random.default_rng(0)
    with (
        serving(wheel_folder, file) as client,
        triton.InferenceServerClient(f"127.0.0.1:{client.base_url.port}") as theirs,
    ):
        signature = client.get("/v1/cells/gtcrn").json()["signature"]
        feeds = {name: np.zeros(spec["shape"], "f") for name, spec in signature["inputs"].items()}
        for _ in range(3):
            feeds["mix"] = rng.standard_normal((1, 257, 1, 2), np.float32)
            expected = graphs.on_runtime(file.read_bytes(), feeds)

            message = {"inputs": {name: array.tolist() for name, array in feeds.items()}}
            reply = client.post("/v1/cells/gtcrn/forward", json=message).raise_for_status()
            graphs.assert_outputs_close(reply.json()["outputs"], expected)

            inputs = [
                triton.InferInput(name, array.shape, "FP32").set_data_from_numpy(array)
                for name, array in feeds.items()
            ]
            result = theirs.infer("gtcrn", inputs)
            graphs.assert_outputs_close({n: result.as_numpy(n) for n in expected}, expected)
            feeds |= {name: expected[output] for name, output in signature["states"].items()}
    assert len(signature["states"]) == 3


def test_the_wheel_holds_the_api_pages(wheel_server):
    assert "<html" in wheel_server.get("/docs").raise_for_status().text.lower()


def test_the_wheel_holds_the_console(wheel_server):
    static = ROOT / "service/rnnserve/http/console/static"
    assert wheel_server.get("/").content == (static / "index.html").read_bytes()
    for path in static.rglob("*.*"):
        assert wheel_server.get(f"/console/{path.relative_to(static)}").content == path.read_bytes()


def test_an_install_from_git_serves(tmp_path):
    optional.program("git")
    fields = {"kind": "rnn", "input_size": 1, "hidden_size": 1}
    weights = {"w": np.float32([[0.5]]), "r": np.float32([[0]]), "b": np.float32([0])}
    install(f"git+{ROOT.as_uri()}", tmp_path)
    with serving(tmp_path) as client:
        y = forward(client, "one", fields, weights, x=np.ones((1, 1, 1)))
    np.testing.assert_allclose(y, [[[np.tanh(0.5)]]], atol=1e-6)
