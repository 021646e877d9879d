"""Files of the kinds that users bring, against their frameworks' outputs in `case.npz`."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import rnncell
from tests import optional
from tests.importers.graphs import load_cell
from tests.service.api import ok, refused
from tests.service.conftest import api, data_dir, start_app  # noqa: F401

FILES = Path(__file__).parent / "user_files"
h5py = optional.module("h5py")
optional.module("onnx")


def model_file(name):
    (path,) = (FILES / name).glob("model.*")
    return path


def load(name, **fields):
    """With the descriptor that the user passed, if any, and these fields besides."""
    path = FILES / name / "descriptor.json"
    given = json.loads(path.read_text()) if path.exists() else {}
    return rnncell.load(model_file(name), descriptor=given | fields)


def case(name):
    with np.load(FILES / name / "case.npz") as arrays:
        return arrays["in_x"], arrays["out_out"]


NO_INPUTS_OF_THE_MODEL = ("in_stream", "in_lengths")
NOT_SERVED_WHOLE = ("custom-class", "weights-only", "tflite", "text-vectorization")
SERVED_WHOLE = [
    folder.name
    for folder in sorted(FILES.glob("k*"))
    if not any(words in folder.name for words in NOT_SERVED_WHOLE)
]


@pytest.mark.parametrize("name", [*SERVED_WHOLE, "onnx-if-same-initializer-name"])
def test_served_as_the_framework_computed(name):
    with np.load(FILES / name / "case.npz") as arrays:
        inputs = [
            arrays[key]
            for key in arrays
            if key.startswith("in_") and key not in NO_INPUTS_OF_THE_MODEL
        ]
        expected = arrays["out_out"]
    model = rnncell.load(model_file(name))
    if len(inputs) == 1:
        out = model.forward(*inputs).out
    else:
        (out,) = model.run(dict(zip(model.inputs, inputs, strict=True))).values()
    assert_allclose(out, expected, atol=1e-5, strict=True)


def test_a_masking_tagger_as_a_cell_agrees_at_the_real_steps():
    x, expected = case("k3tf-mask-zero-tagger")
    out = load("k3tf-mask-zero-tagger").forward(x, lengths=np.count_nonzero(x, axis=1)).out
    assert_allclose(out, expected * (x != 0)[..., None], atol=1e-5)


@pytest.mark.parametrize(
    ("name", "ignore"),
    [
        ("k3-advice-drops-input-layers", []),
        ("k3-advice-flips-axes", []),
        ("onnx-advice-drops-input-layers-legacy", ["v.*"]),
    ],
)
def test_a_replaced_head_leaves_the_input_layers_and_axes_as_they_are(name, ignore):
    with pytest.raises(rnncell.ModelFileError, match="output_layers can replace"):
        load_cell(model_file(name))
    x, expected = case(name)
    out = load(name, ignore=ignore).forward(x).out
    # The Keras models end in a Reshape, which the descriptors leave out.
    assert_allclose(out.reshape(expected.shape), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("onnx-advice-drops-input-layers-legacy", r"nothing would use 'v\.bias', 'v\.weight'"),
        ("k2-tflite", "TFLite"),
        ("k3tf-text-vectorization", r"\(TextVectorization\) takes text"),
        ("k3-custom-class-named-dense", "'Dense' is a custom class"),
        ("k3-weights-only-nested", "2 recurrent parts"),
        ("k3-weights-only-stacked-cells", "2 recurrent parts"),
    ],
)
def test_refused_with_the_cause(name, cause):
    with pytest.raises(rnncell.ModelFileError, match=cause):
        load(name)


@pytest.mark.parametrize("name", ["pt-argparse", "pt-numpy-loss", "pt-lightning-loss-hparam"])
def test_a_checkpoint_loads_without_the_object_beside_its_weights(name, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)  # which reading it does not need
    x, expected = case(name)
    assert_allclose(load(name).forward(x).out, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("pt-widths", "differ in hidden_size"),
        ("pt-forgot-layer", "batch_norm"),
        ("pt-weight-norm", r"weight_hh_l0\.original0.*weight normalization"),
        ("pt-quantized", "weights are quantized"),
        ("pt-state-dict-bare", r"nothing would use 'fc\.weight', 'fc\.bias'"),
    ],
)
def test_a_refused_checkpoint_shows_how_to_serve_its_module(name, cause):
    with pytest.raises(rnncell.Error, match=rf"{cause}.*`rnncell\.from_torch\(module, example\)"):
        load(name)


def test_a_batch_first_checkpoint_with_the_descriptor_that_the_commands_advise():
    x, expected = case("pt-batch-first-as-sent")
    out = load("pt-batch-first-as-sent", activation_format="ntc").forward(x).out
    assert_allclose(out, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "parts"),
    [
        ("k3-weights-only-nested", ["sequential/gru", "sequential/gru_1"]),
        ("k3-weights-only-stacked-cells", [f"rnn/cell/cells/lstm_cell{n}" for n in ("", "_1")]),
    ],
)
def test_stacked_layers_are_not_taken_for_two_directions(name, parts):
    assert list(rnncell.inspect(model_file(name)).parts) == parts
    descriptor = load(name, recurrent=parts).descriptor
    assert (descriptor.num_layers, descriptor.direction) == (2, "forward")


def test_frozen_directions_are_told_apart_without_an_architecture_too(tmp_path):
    whole = model_file("k3-frozen-forward-half")
    weights_only = shutil.copy(whole, tmp_path)
    with h5py.File(weights_only, "r+") as file:
        del file.attrs["model_config"]
    activations = {"activation": "tanh", "gate_activation": "sigmoid"}
    found = rnncell.load(weights_only, "bidirectional_1", activations).weights()
    expected = rnncell.load(whole).weights()
    for name in ("w", "w_reverse", "r", "r_reverse", "b", "b_reverse"):
        assert np.array_equal(found[name], expected[name])


def test_a_masking_model_refuses_a_call_without_lengths(tmp_path, api):  # noqa: F811
    x, expected = case("k3tf-mask-zero-no-lengths")
    lengths = np.count_nonzero(x, axis=1)
    load("k3tf-mask-zero-no-lengths").save(tmp_path / "cell")
    cell = rnncell.load(tmp_path / "cell")
    assert_allclose(cell.forward(x, lengths=lengths).out, expected, atol=1e-5)
    with pytest.raises(rnncell.Error, match="lengths"):
        cell.forward(x)
    with pytest.raises(rnncell.DescriptorError, match="needs_lengths"):
        rnncell.load(tmp_path / "cell", descriptor={"needs_lengths": False})

    assert api.put_file("masked", cell.to_bytes()).is_success
    assert_allclose(ok(api.forward("masked", x=x, lengths=lengths))["out"], expected, atol=1e-5)
    refused(api.forward("masked", x=x), 422, "invalid_tensor", "lengths")


def test_a_masking_models_binding_needs_lengths_too():
    x, expected = case("k3tf-mask-zero-no-lengths")
    batch, steps = x.shape
    cell = load("k3tf-mask-zero-no-lengths")
    binding = cell.binding(batch, steps, train=False)
    binding.bind("x", x.astype(binding.layout("x").dtype))
    binding.bind("out", np.empty_like(expected))
    with pytest.raises(rnncell.Error, match="lengths"):
        binding.execute("forward")
    binding.bind("lengths", np.count_nonzero(x, axis=1).astype(binding.layout("lengths").dtype))
    binding.execute("forward")
    assert_allclose(binding.get("out"), expected, atol=1e-5)
