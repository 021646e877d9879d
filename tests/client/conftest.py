import contextlib
import secrets

import pytest
from typer.testing import CliRunner

from rnnserve.cli import app
from rnnserve.client import Client
from tests.service.conftest import anyio_backend, data_dir, redis, start_server  # noqa: F401
from tests.service.servers import Server


@pytest.fixture(autouse=True)
def _own_settings(monkeypatch):
    for name in "URL", "KEY", "PREFIX", "DESCRIPTOR", "DTYPE", "GRAPH":
        monkeypatch.delenv(f"RNNSERVE_{name}", raising=False)


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    """One for all the tests that do not stop it."""
    server = Server(tmp_path_factory.mktemp("server") / "data")
    with contextlib.closing(server.api.http):
        try:
            yield server.start()
        finally:
            server.kill()


@pytest.fixture
def client(server):
    with Client(server.url) as client:
        yield client


@pytest.fixture
def name():
    return f"cell-{secrets.token_hex(4)}"


@pytest.fixture
def cell(server, name):
    """An LSTM that the server has under `name`."""
    return server.api.serve(name)


def _is_progress(line):
    return "━" in line or " 0% " in line or line.startswith("compiling kernels")


@pytest.fixture
def run():
    """`run(*arguments)` gives a command's output, and `run(..., fails=True)` its one line."""

    def run(*arguments, fails=False):
        result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == int(fails), result.output
        if not fails:
            return result.stdout
        (line,) = (line for line in result.stderr.splitlines() if not _is_progress(line))
        assert line.startswith("error: ")
        return line

    return run
