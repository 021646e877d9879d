"""`rnnserve serve` on a file that lists several models."""

import json

import pytest
from typer.testing import CliRunner

import rnncell
from rnnserve.cli import app
from tests import factories
from tests.service import graphs
from tests.service.api import ok
from tests.service.servers import Server

TOML = """
[models.first]
file = "files/cell.safetensors"
dtype = "bfloat16"

[models."v1.second"]
file = "files/smoother.onnx"
descriptor = "files/smoother.json"

[models.third]
file = "files/smoother.onnx"
descriptor = { states = {} }
"""


@pytest.fixture
def folder(tmp_path):
    files = tmp_path / "models/files"
    files.mkdir(parents=True)
    factories.cell(factories.descriptor()).save(files / "cell.safetensors")
    (files / "smoother.onnx").write_bytes(graphs.smoother(0.25))
    states = rnncell.Graph(files / "smoother.onnx").states
    (files / "smoother.json").write_text(json.dumps({"states": dict(states)}))
    return files.parent


@pytest.mark.slow
def test_each_model_is_read_as_its_entry_says(folder, tmp_path):
    (folder / "list.toml").write_text(TOML, "utf-8-sig", newline="\r\n")
    (folder / "list.json").write_text('{"models": {"fourth": {"file": "files/cell.safetensors"}}}')
    server = Server(tmp_path / "data", folder / "list.toml", folder / "list.json")
    try:
        api = server.start().api
        assert ok(api.get("first"))["descriptor"]["dtype"] == "bfloat16"
        assert ok(api.get("fourth"))["descriptor"]["dtype"] == "float32"
        assert ok(api.get("v1.second"))["descriptor"]["states"]
        assert ok(api.get("third"))["signature"]["states"] == {}
    finally:
        server.api.http.close()
        server.kill()


@pytest.mark.parametrize(
    ("file", "text", "cause"),
    [
        ("a.toml", "", "models: Field required"),
        ("a.toml", "[models.a]\nfile = a.onnx", "line 2"),
        ("a.toml", '[models.a]\nfile = "a.onnx"\ndescriptr = {}', "descriptr"),
        ("a.toml", '[models."a b"]\nfile = "a.onnx"', "a b"),
        ("a.toml", '[models.a]\nfile = "absent.onnx"', "absent.onnx"),
        ("a.json", '{"models": {"a": {"file": "a"}, "a": {"file": "b"}}}', "'a' stands twice"),
        ("a.json", '{"kind": "lstm"}', "is no list of models"),
    ],
)
def test_a_faulty_list_is_refused_with_its_cause(tmp_path, monkeypatch, file, text, cause):
    monkeypatch.setattr("logging.config.dictConfig", lambda _: None)
    (tmp_path / file).write_text(text)
    result = CliRunner().invoke(app, ["serve", str(tmp_path / file)])
    assert (result.exit_code, cause in result.output) == (1, True), result.output
