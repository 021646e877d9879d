"""The client as it is installed alone, and beside the whole project."""

import subprocess
import sys

import pytest

from tests import optional
from tests.service.conftest import data_dir, start_server  # noqa: F401
from tests.test_installed import ENVIRONMENT, PINS, ROOT, pip

pytestmark = pytest.mark.slow

USE_THE_CLIENT = """
import importlib.util, sys
import numpy as np
from rnnserve.client import AsyncClient, Client, Invalid

assert importlib.util.find_spec("rnncell") is None
with Client(sys.argv[1], websocket=True) as client:
    client.create("one", {"kind": "rnn", "input_size": 1, "hidden_size": 1})
    client.set_weights("one", {"w": [[0.5]], "r": [[0.0]], "b": [0.0]})
    assert np.allclose(client.forward("one", np.ones((1, 1, 1))).y, np.tanh(0.5))
    with client.stream("one") as stream:
        assert np.allclose(stream.step(np.ones((1, 1))), np.tanh(0.5))
        for call in (
            lambda: stream.step(np.ones((1, 1)), output_dtype="bfloat16"),
            lambda: client.push("one", object(), example=1),
            AsyncClient,
        ):
            try:
                call()
            except (ImportError, Invalid) as error:
                print(error)
        assert stream.seq == 1
"""


def python(venv, code, *arguments):
    command = [venv / "bin/python", "-c", code, *arguments]
    return subprocess.check_output(command, cwd=venv, env=ENVIRONMENT, text=True)


@pytest.fixture(scope="module")
def venv(tmp_path_factory):
    optional.program("git")
    folder = tmp_path_factory.mktemp("client")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    pip("--python", folder, "install", "-c", PINS, f"git+{ROOT.as_uri()}#subdirectory=client")
    return folder


def test_it_takes_under_100_mb(venv):
    files = [path for path in (venv / "lib").rglob("*") if path.is_file()]
    assert any(path.suffix == ".pyc" for path in files)
    assert sum(path.stat().st_size for path in files) < 100e6


def test_it_works_and_names_what_it_lacks(venv, start_server):  # noqa: F811
    bfloat16, module, awaited = python(venv, USE_THE_CLIENT, start_server().url).splitlines()
    assert "pip install ml-dtypes" in bfloat16
    assert "`pip install .` in a clone" in module
    assert "pip install aiohttp" in awaited


def test_it_and_the_whole_project_come_and_go_freely(venv):
    def uses_whole_project():
        return "rnnserve_client" not in python(venv, "import rnnserve.client as c; print(c)")

    pip("--python", venv, "install", "--no-deps", ROOT)
    assert uses_whole_project()
    pip("--python", venv, "uninstall", "--yes", "rnnserve-client")
    assert uses_whole_project()
    pip("--python", venv, "install", "--no-deps", ROOT / "client")
    assert uses_whole_project()
    pip("--python", venv, "uninstall", "--yes", "rnnserve")
    assert not uses_whole_project()
