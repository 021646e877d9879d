"""The shipped descriptors on the published files, against their makers' ways of using them."""

from functools import partial

import numpy as np
import pytest
import safetensors.numpy
import soundfile

import rnncell
from rnncell.graphs.audio.shipped import SHIPPED_DESCRIPTORS
from tests.audio import pipelines
from tests.audio.models import smoother
from tests.engine.processes import ROOT

CASES = [
    ("silero", ["silero_vad/silero_vad.onnx"], partial(pipelines.silero, sr=16_000)),
    (
        "silero-8k",
        ["silero_vad/silero_vad.onnx"],
        partial(pipelines.silero, hop=256, context=32, sr=8_000),
    ),
    ("silero-sequence", ["silero_vad/silero_vad_16k_sequence.onnx"], pipelines.silero),
    (
        "silero-v4",
        ["silero_vad/silero_vad_v4.onnx"],
        partial(pipelines.silero, context=0, sr=16_000),
    ),
    ("gtcrn", ["gtcrn/gtcrn.onnx"], pipelines.gtcrn),
    ("gtcrn", ["gtcrn/gtcrn_simple.onnx"], pipelines.gtcrn),
    ("dtln", ["dtln/model_1.onnx", "dtln/model_2.onnx"], pipelines.dtln),
    ("fastenhancer", ["fastenhancer/fastenhancer_b.onnx"], pipelines.fastenhancer),
    ("fastenhancer-spec", ["fastenhancer/fspen.spec.onnx"], pipelines.fastenhancer_spec),
    ("fastenhancer-spec", ["fastenhancer/bsrnn_xxt.spec.onnx"], pipelines.fastenhancer_spec),
]


def test_every_one_has_a_case():
    assert {name for name, _, _ in CASES} == set(SHIPPED_DESCRIPTORS)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "files", "pipeline"), CASES, ids=[case[0] for case in CASES])
def test_it_is_suggested_and_gives_what_the_model_s_own_pipeline_gives(
    shared, name, files, pipeline
):
    files = [shared / "models" / file for file in files]
    assert rnncell.suggested_descriptor(*files) == name.removesuffix("-8k")
    graph = rnncell.join(files, name) if files[1:] else rnncell.load(*files, descriptor=name)
    assert graph.description.runs_on == "slot program"

    pcm = safetensors.numpy.load_file(shared / "models/silero_vad/case.safetensors")["pcm"][:-77]
    expected = pipeline(files, pcm / 32768)
    out = graph.forward(pcm).out
    assert out.shape == expected.shape
    np.testing.assert_allclose(out, expected, atol=1e-4, rtol=0)

    if graph.descriptor.audio.gives_samples:
        speech = soundfile.read(ROOT / "examples/speech.wav")[0][:28_000]  # its first sentence
        noise = np.random.default_rng(0).normal(0, speech.std(), len(speech))

        def decibels_removed(cleaned):
            return 10 * np.log10(noise.var() / (cleaned - speech).var())

        reference = decibels_removed(pipeline(files, speech + noise))
        assert reference > 5  # which silence, or a shift in time, would fail
        assert decibels_removed(graph.forward(speech + noise).out) == pytest.approx(
            reference, abs=0.01
        )


def test_an_unknown_name_lists_the_known_ones_and_a_file_of_that_name_wins(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = smoother(4).SerializeToString()
    with pytest.raises(rnncell.DescriptorError, match=r"no such file.*'gtcrn', 'dtln'"):
        rnncell.Graph.from_bytes(data, "gtrcn")
    (tmp_path / "gtcrn").write_text('{"audio": {"rate": 100, "frame": 4, "hop": 2}}')
    assert rnncell.Graph.from_bytes(data, "gtcrn").descriptor.audio.rate == 100
