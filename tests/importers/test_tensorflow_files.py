"""Keras 2's files, and Keras's ONNX export by way of TensorFlow, against Keras's own outputs."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import rnncell
from tests import optional
from tests.importers.graphs import load_cell

FOLDER = Path(__file__).parent / "tensorflow_files"
FILES = ["keras2_lstm.h5", "keras2_gru.keras", "keras2_gru.onnx", "keras3_lstm.onnx"]
h5py = optional.module("h5py")
optional.module("onnx")


@pytest.mark.parametrize("name", FILES)
def test_served_as_keras_computed(name):
    with np.load(FOLDER / "cases.npz") as cases:
        out = rnncell.load(FOLDER / name).forward(cases["x"]).out
        assert_allclose(out, cases[Path(name).stem], atol=1e-5, strict=True)


def test_a_loop_is_no_cell():
    with pytest.raises(rnncell.ModelFileError, match="written as a Loop"):
        load_cell(FOLDER / "keras3_loop.onnx")


@pytest.mark.parametrize("name", FILES)
def test_a_download_cut_short(tmp_path, name):
    data = (FOLDER / name).read_bytes()
    (tmp_path / name).write_bytes(data[: len(data) // 2])
    with pytest.raises(rnncell.ModelFileError, match="damaged"):
        rnncell.load(tmp_path / name)


def test_weights_without_an_architecture_are_asked_about(tmp_path):
    path = shutil.copy(FOLDER / "keras2_lstm.h5", tmp_path)
    with h5py.File(path, "r+") as file:
        del file.attrs["model_config"]
    with pytest.raises(rnncell.ModelFileError, match="dense/kernel"):
        rnncell.load(path)
    with pytest.raises(rnncell.ModelFileError, match="activations"):
        rnncell.load(path, "lstm")
    head = {"type": "dense", "weight": "dense/dense/kernel:0", "bias": "dense/dense/bias:0"}
    fields = {"activation": "tanh", "gate_activation": "hard_sigmoid", "activation_format": "ntc"}
    cell = rnncell.load(path, descriptor=fields | {"output_layers": [head, {"type": "sigmoid"}]})
    with np.load(FOLDER / "cases.npz") as cases:
        assert_allclose(cell.forward(cases["x"]).out, cases["keras2_lstm"], atol=1e-5)


def test_hdf5_cannot_bring_in_another_file(tmp_path):
    (tmp_path / "other").write_bytes(bytes(16))
    with h5py.File(tmp_path / "model.h5", "w") as file:
        file.create_dataset("kernel", (4,), "f4", external=[(tmp_path / "other", 0, 16)])
    with pytest.raises(rnncell.ModelFileError, match="another file"):
        rnncell.load(tmp_path / "model.h5")
