"""Saved graphs, uploads, and the choice between a cell and a graph."""

import pickle
import re
from pathlib import Path

import numpy as np
import pytest

import rnncell
from tests.engine.processes import ROOT, python
from tests.graphs.models import STEP, STEP_DESCRIPTOR, assert_same, graph_of, onnx_bytes, random

FILES = Path(__file__).parents[1] / "importers" / "user_files"
CHAIN = FILES / "onnx-if-same-initializer-name" / "model.onnx"
NO_CHAIN = FILES / "onnx-layernorm-between-legacy" / "model.onnx"
EXTERNAL = FILES / "onnx-lstmcell-step-dynamo" / "model.onnx"
X = {"x": random(2, 4)}


@pytest.fixture(scope="module")
def step():
    return graph_of(STEP, STEP_DESCRIPTOR)


def test_a_saved_graph_is_the_same_graph(tmp_path, step):
    path = tmp_path / "saved"
    step.save(path)
    assert rnncell.is_saved_graph(path)
    assert not rnncell.is_saved_cell(path)
    assert rnncell.inspect(path).graph == step.description
    copies = [rnncell.load(path), rnncell.Graph(path), pickle.loads(pickle.dumps(step))]
    for copy in [*copies, rnncell.Graph.from_bytes(step.to_bytes())]:
        assert copy.description == step.description
        assert_same(copy.run(X), step.run(X), 0)


def test_a_descriptor_changes_a_saved_graphs_field_and_its_version(step):
    changed = graph_of(step.to_bytes(), {"constants": {"gain": 3}})
    assert changed.descriptor == step.descriptor.replace(constants={"gain": 3})
    assert changed.version != step.version


def test_damage_to_a_saved_graph_is_found(step):
    data = step.to_bytes()
    with pytest.raises(rnncell.ModelFileError, match="checksum"):
        graph_of(data[:-60] + bytes([data[-60] ^ 1]) + data[-59:])
    with pytest.raises(rnncell.ModelFileError, match="checksum"):
        graph_of(data.replace(b"2.0", b"3.0", 1))
    with pytest.raises(rnncell.ModelFileError, match="damaged"):
        graph_of(data[:-1])
    with pytest.raises(rnncell.ModelFileError, match="format '2'"):
        graph_of(data.replace(b'graph_format":"1"', b'graph_format":"2"'))


def test_the_description_gives_the_signature_without_the_file(step):
    stored = rnncell.GraphDescription.model_validate_json(step.description.model_dump_json())
    assert stored == step.description
    assert stored.signature == step.signature


def test_external_data_is_read_beside_a_file_and_never_for_bytes(monkeypatch):
    monkeypatch.chdir(EXTERNAL.parent)
    with pytest.raises(rnncell.ModelFileError, match="is external data"):
        graph_of(EXTERNAL.read_bytes())
    graph = rnncell.Graph(EXTERNAL)
    assert graph_of(graph.to_bytes()).version == graph.version


def test_a_chain_is_a_cell_unless_a_graph_is_asked_for():
    assert rnncell.load(CHAIN).type == "cell"
    assert rnncell.load(CHAIN, graph=True).type == "graph"
    assert rnncell.load(CHAIN, descriptor={"states": {}}).type == "graph"
    assert rnncell.load(CHAIN, descriptor=rnncell.GraphDescriptor()).type == "graph"


def test_inspect_and_read_agree_with_load():
    graph = rnncell.load(NO_CHAIN)
    report = rnncell.inspect(NO_CHAIN)
    assert (report.graph, report.descriptor, report.refusal) == (graph.description, None, None)
    assert "stands" in report.why_no_cell
    assert "`shapes`" in report.graph.why
    advised = rnncell.inspect(NO_CHAIN, descriptor={"shapes": {"x": [1, 5, 4]}})
    assert advised.graph.runs_on == "slot program"
    descriptor, data = rnncell.read(NO_CHAIN)
    assert graph_of(data, descriptor).version == graph.version


@pytest.mark.parametrize(
    ("wish", "cause"),
    [
        ({"prefix": "absent"}, "Without a prefix"),
        ({"descriptor": {"max_batch": 4}}, "Without a cell's descriptor"),
        ({"device": "cuda"}, "Without the device 'cuda'"),
        ({"graph": True, "device": "cuda"}, "'cuda' is for cells"),
        ({"descriptor": {"shapes": {}}, "prefix": "lstm"}, "a prefix is for cells"),
    ],
)
def test_asking_for_a_cell_never_gives_a_graph(wish, cause):
    with pytest.raises(rnncell.Error, match=cause):
        rnncell.load(NO_CHAIN, **wish)


def test_weights_alone_are_no_graph(tmp_path):
    np.savez(tmp_path / "weights.npz", w=random(2, 2))
    with pytest.raises(rnncell.ModelFileError, match="needs an architecture"):
        rnncell.Graph(tmp_path / "weights.npz")


@pytest.mark.slow
def test_an_upload_is_read_as_load_reads_a_file(step):
    cell = rnncell.read_upload(CHAIN.read_bytes())
    assert (cell.data, cell.description) == (rnncell.load(CHAIN).to_bytes(), None)
    graph = rnncell.read_upload(STEP, STEP_DESCRIPTOR)
    assert graph.description == step.description == graph_of(graph.data).description
    with pytest.raises(rnncell.ModelFileError, match="is external data"):
        rnncell.read_upload(EXTERNAL.read_bytes())
    with pytest.raises(rnncell.DescriptorError, match="must map fields"):
        rnncell.read_upload(STEP, "descriptor.json")


@pytest.mark.slow
def test_reading_an_upload_has_a_deadline():
    nodes = "  ".join(f"t{index + 1} = Neg(t{index})" for index in range(50_000))
    data = onnx_bytes(f"(float[n] t0) => (float[n] t50000) {{ {nodes} }}")
    with pytest.raises(rnncell.LimitError, match="deadline"):
        rnncell.read_upload(data, limits=rnncell.GraphLimits(seconds=1))


def test_importing_the_engine_leaves_onnx_for_later():
    code = "import sys, rnncell; print(sorted({'onnx', 'onnxruntime'} & sys.modules.keys()))"
    assert python("-c", code) == "[]"


def test_the_manuals_examples_run(tmp_path, monkeypatch):
    examples = re.findall(
        r"```python\n(.*?)```", (ROOT / "docs/graphs.md").read_text("utf-8"), re.S
    )
    assert examples
    monkeypatch.chdir(tmp_path)
    exec("\n".join(examples), {})
