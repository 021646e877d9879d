"""Keras files that are stored or edited, and so need no Keras."""

import json
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest
from numpy.testing import assert_allclose

import rnncell
from rnncell.importers.keras import to_onnx

FOLDER = Path(__file__).parent


def earlier_models():
    """The release and the name of each."""
    for path in sorted(FOLDER.glob("earlier_keras/*.zip")):
        with zipfile.ZipFile(path) as archive:
            yield from ((path.stem, name) for name in archive.namelist() if ".npz" not in name)


def extracted(release, name, folder):
    with zipfile.ZipFile(FOLDER / "earlier_keras" / f"{release}.zip") as archive:
        return Path(archive.extract(name, folder))


def arrays_in(path):
    with np.load(path) as arrays:
        return list(arrays.values())


def config_of(path):
    with h5py.File(path) as file:
        return json.loads(file.attrs["model_config"])


def with_config(path, config):
    with h5py.File(path, "r+") as file:
        file.attrs["model_config"] = json.dumps(config)
    return path


@pytest.mark.parametrize(("release", "name"), list(earlier_models()))
def test_a_model_runs_as_in_the_release_that_wrote_it(tmp_path, release, name):
    graph = rnncell.Graph(extracted(release, name, tmp_path))
    inputs = arrays_in(extracted(release, f"{name}.inputs.npz", tmp_path))
    expected = arrays_in(extracted(release, f"{name}.outputs.npz", tmp_path))
    found = graph.run(dict(zip(graph.inputs, inputs, strict=True)))
    for ours, theirs in zip(found.values(), expected, strict=True):
        tolerance = 2e-5 * max(1, np.nanmax(np.abs(theirs)))
        assert_allclose(ours, theirs, rtol=0, atol=tolerance, strict=True)


@pytest.mark.parametrize(
    ("name", "version"),
    [
        ("tensorflow_files/keras2_lstm.h5", "c0fca2d6f62bbfb34a4a9d1779a406ed"),
        ("tensorflow_files/keras2_gru.keras", "cfff058935930fe6e31a4eeb93ce564f"),
        ("user_files/k3-stateful/model.keras", "f5171b2bca31297e117b34cf972e410a"),
    ],
)
def test_a_cell_keeps_the_version_that_the_first_release_gave_it(name, version):
    """A server that restarts with the same file must not take it for a new version."""
    assert rnncell.load(FOLDER / name).version == version


def all_settings(value):
    """Those of the model, of each layer, and of each layer or cell within one."""
    if isinstance(value, dict):
        if "class_name" in value and "name" in value.get("config", ()):
            yield value["config"]
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from all_settings(item)


@pytest.mark.parametrize("name", ["bidirectional.h5", "hierarchy.h5", "encoder_and_decoder.h5"])
def test_no_layer_ignores_a_setting_that_it_does_not_know(tmp_path, name):
    path = extracted("2.22", name, tmp_path)
    config = config_of(path)
    places = list(all_settings(config))
    assert len(places) > 7
    for settings in places:
        settings["novelty"] = 0
        with pytest.raises(rnncell.ModelFileError, match="setting 'novelty' is not understood"):
            to_onnx(with_config(path, config))
        del settings["novelty"]


@pytest.mark.parametrize("name", ["encoder_and_decoder.h5", "nested.h5"])
def test_no_layer_ignores_an_argument_that_it_does_not_know(tmp_path, name):
    path = extracted("2.22", name, tmp_path)
    config = config_of(path)
    calls = [call for layer in config["config"]["layers"] for call in layer["inbound_nodes"]]
    assert len(calls) > 5
    for call in calls:
        keywords = call[0][-1]
        keywords["novelty"] = 0
        with pytest.raises(rnncell.ModelFileError, match="unexpected keyword argument 'novelty'"):
            to_onnx(with_config(path, config))
        del keywords["novelty"]


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        ({"use_bias": False}, "nothing would use its weights .*bias"),
        ({"units": 10**9}, r"should be \(3, 1000000000\), and is \(3, 2\)"),
        ({"dtype": "int8_from_float32"}, "its dtype is 'int8_from_float32'"),
        ({"activation": "mine"}, "'mine' is a custom function"),
    ],
)
def test_settings_that_do_not_fit_the_weights(tmp_path, edit, cause):
    path = tmp_path / "model.h5"
    path.write_bytes((FOLDER / "tensorflow_files" / "keras2_lstm.h5").read_bytes())
    config = config_of(path)
    config["config"]["layers"][-1]["config"] |= edit
    with pytest.raises(rnncell.ModelFileError, match=rf"layer 'dense' \(Dense\): .*{cause}"):
        rnncell.load(with_config(path, config))


def test_the_earliest_form_of_a_sequential(tmp_path):
    path = extracted("2.22", "cudnn.h5", tmp_path)
    expected = rnncell.Graph(path).forward(x := np.ones((2, 3, 4), np.float32)).out
    input_layer, first, second = config_of(path)["config"]["layers"]
    first["config"]["batch_input_shape"] = input_layer["config"]["batch_input_shape"]
    graph = rnncell.load(with_config(path, {"class_name": "Sequential", "config": [first, second]}))
    assert np.array_equal(graph.forward(x).out, expected)


def calling_twice(layer):
    name = layer["config"]["name"]
    x = {"name": "x", "batch_input_shape": [None, 4], "dtype": "float32"}
    layers = [
        {"class_name": "InputLayer", "config": x, "inbound_nodes": []},
        layer | {"inbound_nodes": [[["x", 0, 0, {}]], [[name, 0, 0, {}]]]},
    ]
    ends = {"input_layers": [["x", 0, 0]], "output_layers": [[name, 1, 0]]}
    return {"class_name": "Functional", "config": {"name": "model", "layers": layers} | ends}


def test_nested_models_that_would_take_forever_are_refused(tmp_path):
    model = {"class_name": "Dropout", "config": {"name": "dropout"}}
    for _ in range(40):
        model = calling_twice(model)
    path = with_config(extracted("2.22", "cudnn.h5", tmp_path), model)
    with pytest.raises(rnncell.ModelFileError, match="the limit for a file"):
        to_onnx(path)
