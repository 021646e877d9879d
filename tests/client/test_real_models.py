"""The makers' own files behind `rnnserve serve FILE`, against what their own runtimes computed."""

import json

import numpy as np
import pytest

from rnnserve.client import Client
from tests import optional
from tests.engine.checks import assert_close
from tests.importers.test_real_models import EXAMPLES, frames_of, model
from tests.service.api import assert_same_bits

pytestmark = pytest.mark.slow

TOLERANCE = 2e-5


@pytest.fixture
def serve(start_server):
    """`serve(file, descriptor)` gives a client of a server that has that model as "m"."""

    def serve(file, descriptor=None):
        options = ["--descriptor", EXAMPLES / descriptor] if descriptor else []
        serve.url = start_server(file, "--name", "m", *options).url
        return Client(serve.url)

    return serve


def assert_forward_and_streams_match(client, x, case):
    """`x` and `case` are time-major, with one row; the cell gets that row three times."""
    is_batch_first = client.cell("m")["descriptor"]["activation_format"] == "ntc"
    order = (1, 0, 2) if is_batch_first else (0, 1, 2)
    x = x.repeat(3, axis=1)
    result = client.forward("m", x.transpose(order))
    found = {"out": result.out.transpose(order), "h_n": result.h_n, "c_n": result.c_n}
    assert_close(found, {name: case[name].repeat(3, axis=1) for name in found}, TOLERANCE)

    with client.stream("m") as stream:
        out = np.concatenate([stream.step(frame[:1]) for frame in x])
        assert_same_bits(out, found["out"][:, 0])
        assert_same_bits(stream.state().c, result.c_n[:, 0])
    with client.streams("m", 3) as streams:
        chunks = [client.step(streams, chunk) for chunk in np.split(x, [1, 8, 100])]
        assert_same_bits(np.concatenate(chunks), found["out"])


def test_silero_from_audio_to_speech_probability(serve, shared):
    folder, case = model(shared, "silero_vad")
    with serve(folder / "silero_vad_16k.safetensors", "silero_vad.json") as client:
        assert_forward_and_streams_match(client, frames_of(case["pcm"]), case)


@pytest.mark.parametrize("files", [["model_1.onnx"], ["model.h5", "dtln_stage1.json"]])
def test_dtln_from_spectra_to_masks(serve, shared, files):
    folder, case = model(shared, "dtln")
    with serve(folder / files[0], *files[1:]) as client:
        assert_forward_and_streams_match(client, case["x"], case)


def test_noaa_from_raw_inputs_to_runoff(serve, shared):
    optional.module("torch")
    folder, case = model(shared, "noaa_streamflow")
    with serve(folder / "model_epoch009.pt", "noaa_streamflow.json") as client:
        assert_forward_and_streams_match(client, case["raw"], case | {"out": case["runoff"]})


def test_g2p_from_words_to_phonemes(serve, run, shared):
    folder, case = model(shared, "g2p_en")
    symbols = json.loads((folder / "symbols.json").read_text())
    file, phonemes = folder / "checkpoint20.npz", symbols["phonemes"]

    def decoded(step):
        token, found = phonemes.index("<s>"), []
        while len(found) < 20 and phonemes[token := step(token).argmax()] != "</s>":
            found.append(phonemes[token])
        return found

    def by_forward(h):
        def step(token):
            result = client.forward("decoder", [[token]], h)
            h[:] = result.h_n
            return result.out

        return decoded(step)

    def by_streams(word):
        with client.stream("m") as encoder:
            for letter in [*word, "</s>"]:
                encoder.step([symbols["graphemes"].index(letter)])
            with client.stream("decoder", h0=encoder.state().h) as decoder:
                return decoded(lambda token: decoder.step([token]))

    with serve(file, "g2p_encoder.json") as client:
        options = ["--name", "decoder", "--descriptor", EXAMPLES / "g2p_decoder.json"]
        run("push", file, *options, "--url", serve.url)
        h_n = client.forward("m", case["ids"], lengths=case["lengths"]).h_n
        assert_close({"h_n": h_n}, {"h_n": case["h_n"]}, TOLERANCE)
        for row, (word, expected) in enumerate(symbols["words"].items()):
            assert by_forward(h_n[:, [row]]) == by_streams(word) == expected


@pytest.mark.parametrize("dtype", ["bfloat16", "int8"])
@pytest.mark.parametrize(
    ("name", "file", "descriptor", "x"),
    [
        ("dtln", "model.h5", "dtln_stage1.json", "x"),
        ("noaa_streamflow", "model_epoch009.pt", "noaa_streamflow.json", "raw"),
    ],
)
def test_check_blames_the_first_input_product(
    run, shared, tmp_path, name, file, descriptor, x, dtype
):
    optional.module("torch")
    folder, case = model(shared, name)
    np.save(sample := tmp_path / "x.npy", case[x])
    options = ["--descriptor", EXAMPLES / descriptor, "--dtype", dtype, "--check", sample]
    assert "lost in the first input product" in run("convert", folder / file, *options)
