"""Heads on the last step: row t of a stream is `forward` over all frames up to t."""

from pathlib import Path

import numpy as np
import pytest

import rnncell
from tests import factories
from tests.graphs.models import oracle, random
from tests.streaming.checks import (
    assert_bits_do_not_depend_on_cuts,
    assert_close,
    assert_same_bits,
)

FILES = Path(__file__).parents[1] / "importers" / "user_files"
HEAD = {"type": "dense", "input_size": 7, "output_size": 3, "weight": "head", "bias": "bias"}


@pytest.mark.parametrize(
    ("kind", "layers"),
    [
        ("lstm", [{"type": "last_step"}]),
        ("lstm", [{"type": "last_step"}, HEAD, {"type": "softmax"}]),
        ("gru", [{"type": "final_states"}, {"type": "layer_norm"}, HEAD]),
        ("gru", [HEAD, {"type": "last_step"}, {"type": "argmax"}]),
    ],
)
def test_a_cells_stream_has_the_bits_of_its_forward(kind, layers):
    descriptor = factories.descriptor(kind, num_layers=2, output_layers=layers)
    cell = rnncell.Cell(descriptor, threads=1)
    cell.set_weights(factories.weights(descriptor))
    x = random(9, descriptor.input_size)
    expected = np.concatenate([cell.forward(x[: t + 1, None]).out for t in range(len(x))])
    assert_same_bits(assert_bits_do_not_depend_on_cuts(cell, x)["out"], expected)

    stream = cell.stream()
    assert_same_bits(stream.step(x), expected)
    assert_same_bits(stream.states["h0"], cell.forward(x[:, None]).h_n[:, 0])


@pytest.mark.parametrize("as_graph", [False, True])
@pytest.mark.parametrize("name", ["k2-stateful", "k3-stateful"])
def test_a_stateful_keras_model(name, as_graph):
    [path] = (FILES / name).glob("model.*")
    model = rnncell.load(path, threads=1, graph=as_graph)
    assert model.type == ("graph" if as_graph else "cell")
    with np.load(FILES / name / "case.npz") as case:
        assert_close(model.stream().step(case["in_stream"]), case["out_stream"])
        assert_bits_do_not_depend_on_cuts(model, case["in_stream"])


@pytest.mark.parametrize("as_graph", [False, True])
@pytest.mark.parametrize("exporter", ["legacy", "dynamo"])
def test_an_export_of_a_fixed_length_with_states(exporter, as_graph):
    path = FILES / f"onnx-states-last-step-{exporter}" / "model.onnx"
    model = rnncell.load(path, threads=1, graph=as_graph)
    x = random(15, 4)
    out = model.stream().step(x)
    assert out.shape == (15, 2)

    run = oracle(path)
    states = dict.fromkeys(["h0", "c0"], np.zeros((2, 1, 8), np.float32))
    for start in range(0, 15, 5):
        expected = run({"x": x[None, start : start + 5], **states})
        states = {"h0": expected["h_n"], "c0": expected["c_n"]}
        assert_close(out[None, start + 4], expected["out"])
