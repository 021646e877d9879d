"""Files as users export them, and published models over real audio."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper
from safetensors.numpy import load_file

import rnncell
from tests.graphs.models import assert_same, oracle

FILES = Path(__file__).parents[1] / "importers" / "user_files"
EXPORTS = sorted(path.parent.name for path in FILES.glob("onnx-*/model.onnx"))
# Against the framework's float32 results, from which the file itself has moved away.
TOLERANCES = {"onnx-fp16-legacy": 2e-3, "onnx-quantize-dynamic-legacy": 1e-2}


def case(name):
    with np.load(FILES / name / "case.npz") as arrays:
        kept = {key: array for key, array in arrays.items() if "stream" not in key}
    inputs = [array for key, array in kept.items() if key.startswith("in_")]
    return inputs, [array for key, array in kept.items() if key.startswith("out_")]


@pytest.mark.parametrize("with_shapes", [False, True])
@pytest.mark.parametrize("name", EXPORTS)
def test_an_export_as_a_graph(name, with_shapes):
    path = FILES / name / "model.onnx"
    arrays, expected = case(name)
    graph = rnncell.Graph(path, threads=1)
    inputs = dict(zip(graph.inputs, arrays, strict=True))
    if with_shapes:
        shapes = {key: array.shape for key, array in inputs.items()}
        graph = rnncell.Graph(path, {"shapes": shapes}, threads=1)
        has_own_operators = name in ("onnx-ort-all-legacy", "onnx-quantize-dynamic-legacy")
        assert has_own_operators or graph.description.runs_on == "slot program"
    outputs = graph.run(inputs)
    assert_same(outputs, dict(zip(outputs, expected, strict=True)), TOLERANCES.get(name, 2e-5))
    assert_same(outputs, oracle(path)(inputs), 2e-3 if "fp16" in name else 2e-5)
    cost = graph.cost({key: array.shape for key, array in inputs.items()})
    assert cost.values == sum(array.size for array in expected)


@pytest.mark.parametrize("name", EXPORTS)
def test_an_export_loads_with_no_descriptor(name):
    arrays, expected = case(name)
    model = rnncell.load(FILES / name / "model.onnx", threads=1)
    if model.type == "graph":
        out = model.run(dict(zip(model.inputs, arrays, strict=True)))[model.signature.main_output]
    elif "lengths" in rnncell.Graph(FILES / name / "model.onnx").inputs:
        x, lengths = arrays
        out = model.forward(x, lengths=lengths).out
        if out.ndim == 3:  # a cell gives zeros at padded steps
            expected[0][np.arange(x.shape[1]) >= lengths[:, None]] = 0
    else:
        out = model.forward(*arrays).out
    assert_same({"out": out}, {"out": expected[0]}, TOLERANCES.get(name, 2e-5))


def test_onnx_runtimes_own_format_is_named():
    with pytest.raises(rnncell.ModelFileError, match=r"\.ort format; serve the \.onnx"):
        rnncell.load(FILES / "onnx-ort-format-legacy" / "model.ort")


def frames(samples, size, hop):
    return np.lib.stride_tricks.sliding_window_view(samples, size)[::hop]


def spectra(samples):
    spectrum = np.fft.rfft(frames(samples, 512, 256) * np.sqrt(np.hanning(513)[:-1]))
    return np.stack([spectrum.real, spectrum.imag], -1)[:, None, :, None]


def silero(size):
    return {"constants": {"sr": 16000}, "shapes": {"input": [1, size]}}


STREAMING = {
    "silero_vad/silero_vad.onnx": (silero(576), lambda x: frames(x, 576, 512)[:, None]),
    "silero_vad/silero_vad_v4.onnx": (silero(512), lambda x: frames(x, 512, 512)[:, None]),
    "dtln/model_1.onnx": (None, lambda x: abs(np.fft.rfft(frames(x, 512, 128)))[:, None, None]),
    "dtln/model_2.onnx": (None, lambda x: frames(x, 512, 128)[:, None, None]),
    "gtcrn/gtcrn.onnx": (None, spectra),
    "gtcrn/gtcrn_simple.onnx": (None, spectra),
    "fastenhancer/bsrnn_xxt.spec.onnx": (None, spectra),
    "fastenhancer/fspen.spec.onnx": (None, spectra),
    "fastenhancer/fastenhancer_b.onnx": (None, lambda x: frames(x, 512, 256)[:, None]),
}
# These take logarithms or roots of a spectrum, whose emptiest bins are mostly rounding error. So no
# float32 run is within 2e-5 of a float64 one, ONNX Runtime's included. They are cut at this tensor.
SPECTRA = {
    "silero_vad/silero_vad_v4.onnx": "forward_transform",
    "fastenhancer/fastenhancer_b.onnx": "_fft_r2c",
}


def published(shared, file):
    """The graph, and its inputs for each frame of some speech, apart from the states."""
    descriptor, framed = STREAMING[file]
    graph = rnncell.Graph(shared / "models" / file, descriptor, threads=1)
    assert graph.description.runs_on == "slot program", graph.description.why
    constants = {name: np.array(value) for name, value in graph.descriptor.constants.items()}
    assert len(graph.states) == len(graph.inputs) - len(constants) - 1
    samples = load_file(shared / "models/silero_vad/case.safetensors")["pcm"] / 32768
    inputs = framed(samples)[:300].astype(np.float32)
    return graph, [{graph.signature.main_input: x} | constants for x in inputs]


@pytest.mark.slow
@pytest.mark.parametrize("file", sorted(STREAMING.keys() - SPECTRA.keys()))
def test_a_published_model_over_speech_with_its_states_carried(shared, file):
    graph, calls = published(shared, file)
    theirs = carried(graph, oracle(shared / "models" / file), calls)
    assert_same(carried(graph, graph.run, calls), theirs)


@pytest.mark.slow
@pytest.mark.parametrize(("file", "spectrum"), SPECTRA.items())
def test_an_ill_conditioned_model_up_to_its_spectrum_and_from_there_on(shared, file, spectrum):
    graph, calls = published(shared, file)
    showing, taking = cut(onnx.load(shared / "models" / file), spectrum)
    probe = rnncell.Graph.from_bytes(showing, graph.descriptor, threads=1)
    assert probe.description.runs_on == "slot program"
    probed = carried(graph, probe.run, calls)
    our_spectra = probed.pop(spectrum)
    ours = carried(graph, graph.run, calls)
    assert_same(probed, ours, tolerance=0)  # so these are the spectra of the file as it is

    their_spectra = carried(graph, oracle(showing), calls)[spectrum]
    assert_same({spectrum: our_spectra}, {spectrum: their_spectra})
    calls = [call | {spectrum: each} for call, each in zip(calls, our_spectra, strict=True)]
    assert_same(ours, carried(graph, oracle(taking), calls))


def cut(model, name):
    """The model with a tensor as a further output, and with that tensor as an input instead."""
    graph = model.graph
    last = graph.node[-1]
    if last.op_type == "If":  # Silero's choice of a rate, where 16 kHz is the first branch
        branch = helper.get_node_attr_value(last, "then_branch")
        graph.ClearField("node")
        graph.node.extend(branch.node)
        graph.initializer.extend(branch.initializer)
        for inner, outer in zip(branch.output, graph.output, strict=True):
            graph.node.append(helper.make_node("Identity", [inner.name], [outer.name]))
    tensor = helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None)
    graph.output.append(tensor)
    showing = model.SerializeToString()
    graph.output.pop()
    graph.input.append(tensor)
    graph.node.remove(next(node for node in graph.node if name in node.output))
    return showing, model.SerializeToString()


def carried(graph, run, calls):
    """Each output over all frames, with the states carried from zero."""
    first = graph.forward(calls[0][graph.signature.main_input])
    outputs = {name: np.zeros_like(array) for name, array in first.outputs.items()}
    history = []
    for inputs in calls:
        outputs = run(inputs | {name: outputs[last] for name, last in graph.states.items()})
        history.append(outputs)
    return {name: np.stack([each[name] for each in history]) for name in outputs}


def test_silero_with_no_descriptor_and_at_another_rate(shared):
    path = shared / "models/silero_vad/silero_vad.onnx"
    x = np.random.default_rng(0).uniform(-0.3, 0.3, (3, 288)).astype(np.float32)
    inputs = {"input": x, "sr": np.array(8000), "state": np.zeros((2, 3, 128), np.float32)}
    expected = oracle(path)(inputs)
    assert_same(rnncell.load(path).run(inputs), expected)
    assert_same(rnncell.load(path, descriptor=silero(576)).run({"input": x, "sr": 8000}), expected)
