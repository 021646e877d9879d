"""Published models' recurrent parts, uploaded over HTTP, on their real inputs."""

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests import factories, optional
from tests.service.api import ENCODINGS, assert_same_bits, ok

TORCH_NAMES = "weight_ih", "weight_hh", "bias_ih", "bias_hh"


def silero_vad(folder):
    file = load_file(folder / "silero_vad_16k.safetensors")
    return factories.descriptor("lstm", 128, 128), {n: file[f"lstm_cell.{n}"] for n in TORCH_NAMES}


def dtln(folder):
    weights = {}
    with optional.module("h5py").File(folder / "model.h5") as file:
        for layer, name in enumerate(["lstm", "lstm_1"]):  # Keras's gate order is PyTorch's
            group = file[name][name]
            weights[f"weight_ih_l{layer}"] = group["kernel:0"][:].T.copy()
            weights[f"weight_hh_l{layer}"] = group["recurrent_kernel:0"][:].T.copy()
            weights[f"bias_ih_l{layer}"] = group["bias:0"][:]
            weights[f"bias_hh_l{layer}"] = np.zeros(512, np.float32)
    return factories.descriptor("lstm", 257, 128, num_layers=2), weights


def g2p_en(folder):
    with np.load(folder / "checkpoint20.npz") as file:
        weights = {name: file[f"enc_{name[0]}_{name[-2:]}"] for name in TORCH_NAMES}
    return factories.descriptor("gru", 256, 256), weights


@pytest.mark.parametrize("model", [silero_vad, dtln, g2p_en])
def test_forward_and_a_stream_reproduce_the_makers_output(api, shared, model):
    folder = shared / "models" / model.__name__
    (descriptor, weights), case = model(folder), load_file(folder / "case.safetensors")
    ok(api.create("a", descriptor))
    ok(api.upload("a", weights))
    inputs = {name: case[name] for name in ("x", "lengths") if name in case}
    for encoding in ENCODINGS:
        y = np.float32(ok(api.forward("a", encoding, **inputs))["y"])
        np.testing.assert_allclose(y, case["y"], rtol=0, atol=2e-5)

    ok(api.open("a", "s"))
    length = case["lengths"][0] if "lengths" in case else len(y)
    for t in range(length):
        assert_same_bits(ok(api.step("a", "s", case["x"][t, :1], t + 1))["y"], y[t, :1])
