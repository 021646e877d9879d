"""The client's methods and the commands that look after a server's models."""

import re
from importlib.metadata import version as release_of

import numpy as np
import pytest
from typer.testing import CliRunner

from rnnserve.cli import app
from rnnserve.client import Conflict, NotFound
from tests import factories

LSTM = factories.descriptor()
OLD, NEW = (factories.cell(LSTM, factories.weights(LSTM, seed)) for seed in range(2))
X = factories.inputs(LSTM)["x"]


@pytest.fixture
def released(client, server, name, monkeypatch):
    """The name of a model that has OLD and then NEW, on the server that commands reach."""
    monkeypatch.setenv("RNNSERVE_URL", server.url)
    for cell in OLD, NEW:
        client.push(name, cell)
    return name


def test_the_client_compares_versions_and_rolls_back(client, released):
    assert [each["version"] for each in client.versions(released)] == [NEW.version, OLD.version]
    result = client.forward(released, X, use_version=OLD.version)
    np.testing.assert_array_equal(result.y, OLD.forward(X).y)
    assert client.rollback(released)["version"] == OLD.version
    with pytest.raises(Conflict, match="no earlier version"):
        client.rollback(released)
    assert client.rollback(released, NEW.version)["version"] == NEW.version


def test_rollback_and_versions(run, client, released):
    with client.stream(released):
        text = run("rollback", released)
        assert OLD.version in text
        assert "rnnserve migrate" in text
        _, newer, older = run("versions", released).splitlines()
    assert re.fullmatch(rf"{NEW.version} .* UTC +upload +rolled back, has streams", newer)
    assert re.fullmatch(rf"{OLD.version} .* current", older)
    assert "no earlier version" in run("rollback", released, fails=True)
    for unknown in "", "xyz":
        assert "no stored version" in run("rollback", released, "--version", unknown, fails=True)
    assert NEW.version in run("rollback", released, "--version", NEW.version[:6])


def test_push_warns_of_a_new_signature(released, tmp_path):
    factories.cell(LSTM.replace(input_size=2)).save(file := tmp_path / "narrow.safetensors")
    result = CliRunner().invoke(app, ["push", str(file), "--name", released])
    assert "warning: the signature has changed" in result.stderr


def test_status_and_streams(run, client, released):
    with client.stream(released, "sensor-1") as stream:
        stream.step(X[:, 0])
        assert re.search(rf"(?m)^sensor-1 +1 +{NEW.version} ", run("streams", released))
        text = run("status")
    assert f"rnnserve {release_of('rnnserve')}, ready" in text
    assert re.search(rf"(?m)^{released} +{NEW.version} +2 +1$", text)
    assert "no cell named" in run("streams", "absent", fails=True)


def test_delete_asks_before_it_ends_streams(run, client, released):
    client.stream(released)
    assert CliRunner().invoke(app, ["delete", released], input="").exit_code == 1
    assert len(client.list_streams(released)) == 1
    run("delete", released, "--yes")
    with pytest.raises(NotFound):
        client.cell(released)
    client.push(released, OLD)
    run("delete", released)
    assert "no cell named" in run("delete", released, fails=True)


def test_the_release_is_shown(run):
    assert run("--version") == f"rnnserve {release_of('rnnserve')}\n"


def test_migrate_moves_one_stream_or_all(run, client, released):
    def versions():
        return [stream["version"] for stream in client.list_streams(released)]

    for id in "abc":
        client.stream(released, id)
    run("migrate", released, "--stream", "b", "--version", OLD.version[:6])
    assert "needs --stream" in run("migrate", released, "--owner", "ann", fails=True)
    run("migrate", released, "--stream", "b", "--owner", "ann", fails=True)
    assert versions() == [NEW.version, OLD.version, NEW.version]
    client.rollback(released)
    assert "moved 2 streams" in run("migrate", released)
    client.push(released, factories.cell(LSTM.replace(hidden_size=2)))
    run("migrate", released, fails=True)
    assert versions() == [OLD.version] * 3
