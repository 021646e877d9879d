"""The makers' weights on real inputs. Reading their files whole is the importers' matter."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.numpy import load_file

import rnncell
from tests import factories, optional
from tests.engine.cases import DTYPES, conv, dense, layer
from tests.engine.checks import assert_close, only, outputs


def cell_with(weights, *sizes, **fields):
    cell = rnncell.Cell(factories.descriptor(*sizes, **fields))
    cell.set_weights(weights)
    return cell


def under(prefix, arrays):
    return {name.removeprefix(prefix): a for name, a in arrays.items() if name.startswith(prefix)}


def silero(folder, dtype="float32"):
    arrays = load_file(folder / "silero_vad_16k.safetensors")
    weights = under("lstm_cell.", arrays) | {n: a for n, a in arrays.items() if "conv" in n}
    before = [
        layer("reflect_pad", right=64),
        conv(1, 258, 256, "stft_conv", stride=128, bias=None),
        layer("magnitude"),
    ]
    for index, (*channels, stride) in enumerate(
        [(129, 128, 1), (128, 64, 2), (64, 64, 2), (64, 128, 1)]
    ):
        before += [conv(*channels, 3, f"conv{index + 1}", stride=stride, padding=1), layer("relu")]
    after = [layer("relu"), conv(128, 1, 1, "final_conv"), layer("sigmoid")]
    layers = {"frame_size": 576, "input_layers": before, "output_layers": after}
    return cell_with(weights, "lstm", 128, 128, dtype=dtype, **layers)


@pytest.fixture(scope="module")
def speech(shared):
    """Silero's folder, its case, and the case's audio as frames with their context."""
    folder = shared / "models/silero_vad"
    case = load_file(folder / "case.safetensors")
    samples = np.pad(case["pcm"], (64, 0)) / 32768
    return folder, case, np.lib.stride_tricks.sliding_window_view(samples, 576)[::512, None]


def test_silero_cell(speech):
    folder, case, _ = speech
    weights = under("lstm_cell.", load_file(folder / "silero_vad_16k.safetensors"))
    y = cell_with(weights, "lstm", 128, 128).forward(case["x"]).y
    assert_allclose(y, case["y"], rtol=0, atol=2e-5)


def test_silero_from_audio(speech):
    folder, case, frames = speech
    assert_close(
        outputs(silero(folder).forward(frames)), only(case, "y", "out", "h_n", "c_n"), 2e-5
    )


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_silero_decides_alike_in_every_type(speech, dtype):
    folder, case, frames = speech
    out = silero(folder, dtype).forward(frames).out
    assert np.mean((out > 0.5) == (case["out"] > 0.5)) >= 0.99


def test_int16_has_under_a_fifth_of_bfloat16s_error_on_silero(speech):
    folder, case, frames = speech
    int16, bfloat16 = (
        np.abs(silero(folder, dtype).forward(frames).y - case["y"]).mean()
        for dtype in ("int16", "bfloat16")
    )
    assert int16 < bfloat16 / 5


def test_dtln(shared):
    folder, weights = shared / "models/dtln", {}
    with optional.module("h5py").File(folder / "model.h5") as file:
        for suffix, group in (("", "lstm/lstm"), ("_l1", "lstm_1/lstm_1")):
            for name, theirs in (("w", "kernel"), ("r", "recurrent_kernel"), ("b", "bias")):
                i, f, g, o = np.split(file[f"{group}/{theirs}:0"][()], 4, axis=-1)
                weights[name + suffix] = np.concatenate([i, g, f, o], axis=-1)
        weights["fc.weight"] = file["dense/dense/kernel:0"][()]
        weights["fc.bias"] = file["dense/dense/bias:0"][()]
    after = [dense(128, 257, transposed=True), layer("sigmoid")]
    cell = cell_with(weights, "lstm", 257, 128, num_layers=2, output_layers=after)
    case = load_file(folder / "case.safetensors")
    assert_close(outputs(cell.forward(case["x"])), only(case, "y", "out", "h_n", "c_n"), 2e-5)


def g2p(folder, part, dtype, output_layers=()):
    arrays = dict(np.load(folder / "checkpoint20.npz"))
    own = under(part, arrays)
    weights = {"table": own["emb"]}
    for side in ("ih", "hh"):
        weights |= {f"weight_{side}": own[f"w_{side}"], f"bias_{side}": own[f"b_{side}"]}
    if output_layers:
        weights |= {"fc.weight": arrays["fc_w"], "fc.bias": arrays["fc_b"]}
    before = [layer("embedding", vocabulary_size=len(own["emb"]), output_size=256, weight="table")]
    layers = {"input_layers": before, "output_layers": output_layers}
    return cell_with(weights, "gru", 256, 256, dtype=dtype, **layers)


def test_g2p_encoder(shared):
    folder = shared / "models/g2p_en"
    case = load_file(folder / "case.safetensors")
    result = g2p(folder, "enc_", "float32").forward(case["ids"], lengths=case["lengths"])
    assert_close({"y": result.y, "h_n": result.h_n}, only(case, "y", "h_n"), 2e-5)


@pytest.mark.parametrize("dtype", DTYPES)
def test_g2p_keeps_its_phonemes_in_every_type(shared, dtype):
    folder = shared / "models/g2p_en"
    case = load_file(folder / "case.safetensors")
    result = g2p(folder, "enc_", dtype).forward(case["ids"], lengths=case["lengths"])
    decoder = g2p(folder, "dec_", dtype, [dense(256, 74), layer("argmax")])
    tokens = np.full((1, 8), 2)
    for step, expected in enumerate(case["dec.tokens"]):
        result = decoder.forward(tokens, result.h_n)
        tokens, live = result.out, step < case["dec.lengths"]
        assert_array_equal(tokens[0, live], expected[live])


def test_noaa_forward_and_its_gradients_through_720_steps(shared):
    folder = shared / "models/noaa_streamflow"
    case = load_file(folder / "case.safetensors")
    arrays = optional.module("torch").load(folder / "model_epoch009.pt", "cpu", weights_only=True)
    weights = under("lstm.", arrays) | under("head.net.", arrays)
    cell = cell_with(weights, "lstm", 4, 126, output_layers=[dense(126, 1, "0")])
    result = cell.forward(case["x"], train=True)
    assert_close(outputs(result), only(case, "y", "out", "h_n", "c_n"), 2e-5)
    dout = np.zeros_like(result.out)
    dout[-1] = 1
    found = cell.backward(result, dout=dout)
    actual = found.weights("torch") | {"x": found.dx}
    for name, expected in (under("grad.lstm.", case) | {"x": case["grad.x"]}).items():
        assert np.abs(actual[name] - expected).max() <= 1e-4 * np.abs(expected).max(), name
