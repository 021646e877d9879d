"""The makers' own files and PyTorch's exports, against what their own runtimes computed."""

import json
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from safetensors.numpy import load_file

import rnncell
from tests import optional
from tests.engine.checks import assert_close, only, outputs
from tests.importers.graphs import load_cell

EXAMPLES = Path(__file__).parents[2] / "examples"
EXPORTS = [
    f"{name}.{exporter}"
    for name in ("lstm_bi_seq", "gru_bi_seq", "lstm_uni_state", "gru_uni_last")
    for exporter in ("legacy", "dynamo")
] + ["rnn_bi_seq.legacy", "gru_bi_packed.legacy"]


def model(shared, name):
    folder = shared / "models" / name
    return folder, load_file(folder / "case.safetensors")


def frames_of(pcm):
    samples = np.pad(pcm, (64, 0)) / 32768
    return np.lib.stride_tricks.sliding_window_view(samples, 576)[::512, None]


def test_silero_from_safetensors(shared):
    folder, case = model(shared, "silero_vad")
    path = folder / "silero_vad_16k.safetensors"
    cell = rnncell.load(path, descriptor=EXAMPLES / "silero_vad.json")
    assert_close(
        outputs(cell.forward(frames_of(case["pcm"]))), only(case, "y", "out", "h_n", "c_n"), 2e-5
    )
    assert_allclose(rnncell.load(path, "lstm_cell").forward(case["x"]).y, case["y"], atol=2e-5)


def test_silero_from_onnx_with_no_descriptor(shared):
    folder, case = model(shared, "silero_vad")
    cell = rnncell.load(folder / "silero_vad_16k_sequence.onnx")
    found = outputs(cell.forward(frames_of(case["pcm"])))
    assert_close(found, {name: case[f"sequence_onnx.{name}"] for name in found}, 2e-5)


def test_silero_unrolled_onnx_gives_its_parts_only(shared):
    folder, case = model(shared, "silero_vad")
    with pytest.raises(rnncell.ModelFileError, match=r"no recurrent node.*'16k/decoder\.rnn'"):
        load_cell(folder / "silero_vad.onnx")
    y = rnncell.load(folder / "silero_vad.onnx", "16k").forward(case["sequence_onnx.x"]).y
    assert_allclose(y, case["sequence_onnx.y"], atol=2e-5)


def test_dtln_from_keras_weights(shared):
    folder, case = model(shared, "dtln")
    cell = rnncell.load(folder / "model.h5", descriptor=EXAMPLES / "dtln_stage1.json")
    assert_close(outputs(cell.forward(case["x"])), only(case, "y", "out", "h_n", "c_n"), 2e-5)


def test_dtln_from_onnx_takes_any_steps_and_batch(shared):
    folder, case = model(shared, "dtln")
    cell = rnncell.load(folder / "model_1.onnx")
    assert cell.descriptor.activation_format == "ntc"
    result = cell.forward(case["x"].swapaxes(0, 1).repeat(3, axis=0))
    assert_allclose(result.out, case["out"].swapaxes(0, 1).repeat(3, axis=0), atol=2e-5)
    assert_close(
        {"h_n": result.h_n[:, 2:], "c_n": result.c_n[:, 2:]}, only(case, "h_n", "c_n"), 2e-5
    )


def test_rnnoise_from_keras_with_no_descriptor(shared):
    """The case holds random features, and what tf_keras 2.22 made of them."""
    graph = rnncell.load(shared / "models" / "rnnoise" / "weights.hdf5")
    with np.load(Path(__file__).parent / "tensorflow_files" / "rnnoise_case.npz") as case:
        found = graph.run({"main_input": case["x"]})
        assert list(found) == ["denoise_output", "vad_output"]
        for name, values in found.items():
            assert_allclose(values, case[name], atol=2e-5, strict=True)


def test_noaa_from_raw_inputs_to_runoff(shared):
    optional.module("torch")
    folder, case = model(shared, "noaa_streamflow")
    cell = rnncell.load(folder / "model_epoch009.pt", descriptor=EXAMPLES / "noaa_streamflow.json")
    assert_close(
        outputs(cell.forward(case["raw"])),
        only(case, "y", "h_n", "c_n") | {"out": case["runoff"]},
        2e-5,
    )


def test_g2p_from_words_to_phonemes(shared):
    folder, case = model(shared, "g2p_en")
    symbols = json.loads((folder / "symbols.json").read_text())
    encoder, decoder = (
        rnncell.load(folder / "checkpoint20.npz", descriptor=EXAMPLES / f"g2p_{part}.json")
        for part in ("encoder", "decoder")
    )
    h_n = encoder.forward(case["ids"], lengths=case["lengths"]).h_n
    logits = decoder.forward(case["dec.ids"], h_n, lengths=case["dec.lengths"]).out
    assert_close({"h_n": h_n, "dec.logits": logits}, only(case, "h_n", "dec.logits"), 2e-5)
    for row, (word, expected) in enumerate(symbols["words"].items()):
        tokens = logits[: case["dec.lengths"][row] - 1, row].argmax(-1)
        assert [symbols["phonemes"][token] for token in tokens] == expected, word


@pytest.mark.parametrize("name", EXPORTS)
def test_pytorch_exports(shared, name):
    folder = shared / "onnx-exports"
    case = load_file(folder / f"{name.partition('.')[0]}.case.safetensors")
    given = {key: case[key] for key in ("h0", "c0", "lengths") if key in case}
    found = outputs(rnncell.load(folder / f"{name}.onnx").forward(case["ids"], **given))
    names = [key for key in ("out", "h_n", "c_n") if key in case]
    assert_close(only(found, *names), only(case, *names))


@pytest.mark.parametrize(
    "path", ["onnx-exports/rnn_bi_static.dynamo.onnx", "models/dtln/model_2.onnx"]
)
def test_unrolled_graphs_are_no_cells(shared, path):
    with pytest.raises(rnncell.ModelFileError, match=r"no recurrent node.*unrolled"):
        load_cell(shared / path)
