"""The `audio` descriptor, against numpy's FFT and ONNX Runtime."""

import pickle

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import rnncell
from tests.audio import pipelines
from tests.audio.models import graph_of, noise, parsed, smoother
from tests.audio.pipelines import Stepper, frames_of, hann, overlap_added, pairs

TAKES = {
    "samples": lambda samples: samples,
    "magnitude": lambda samples: np.abs(np.fft.rfft(samples)),
    "spectrum": lambda samples: pairs(np.fft.rfft(samples)),
}
GIVES = {
    "samples": lambda out, samples: out,
    "mask": lambda out, samples: np.fft.irfft(np.fft.rfft(samples) * out, len(samples)),
    "spectrum": lambda out, samples: np.fft.irfft(out[0::2] + 1j * out[1::2], len(samples)),
}


def window_of(name, frame):
    return {"none": None, "hann": hann(frame), "sqrt_hann": np.sqrt(hann(frame))}[name]


def close(actual, expected):
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("frame", "hop", "window", "takes", "gives", "opset"),
    [
        (16, 16, "none", "samples", "samples", 11),
        (16, 4, "none", "samples", "samples", 21),
        (16, 6, "hann", "samples", "samples", 13),
        (16, 8, "sqrt_hann", "spectrum", "spectrum", 11),
        (15, 5, "hann", "spectrum", "spectrum", 21),
        (64, 16, "none", "magnitude", "mask", 17),
        (320, 160, "sqrt_hann", "magnitude", "mask", 13),
        (400, 160, "hann", "spectrum", "mask", 13),
        (960, 480, "sqrt_hann", "spectrum", "spectrum", 13),
        (16, 8, "hann", "spectrum", "samples", 13),
    ],
)
def test_audio_comes_out_by_overlap_add(frame, hop, window, takes, gives, opset):
    bins = frame // 2 + 1
    sizes = {"samples": frame, "magnitude": bins, "mask": bins, "spectrum": 2 * bins}
    model = smoother(sizes[takes], sizes[gives], opset)
    graph = graph_of(model, frame=frame, hop=hop, window=window, input=takes, output=gives)
    assert graph.description.runs_on == "slot program", graph.description.why
    reference = Stepper(model.SerializeToString())

    def change(samples):
        return GIVES[gives](reference(TAKES[takes](samples)), samples)

    x = noise(5 * frame + 3)
    close(graph.forward(x).out, overlap_added(x, frame, hop, change, window_of(window, frame)))


@pytest.mark.parametrize("count", [1, 7, 8, 9, 50])
def test_values_have_a_row_for_each_frame(count):
    model = smoother(7, 3)
    graph = graph_of(model, frame=12, hop=8, window="hann", input="magnitude")
    reference = Stepper(model.SerializeToString())
    x = noise(count)
    rows = [reference(TAKES["magnitude"](each * hann(12))) for each in frames_of(x, 12, 8)]
    close(graph.forward(x).out, np.array(rows))


@pytest.mark.parametrize(("delay", "dropped"), [(None, 8), (0, 0), (3, 3), (21, 21)])
def test_finished_hops_are_joined_and_the_delay_is_dropped(delay, dropped):
    model = smoother(12, 4)
    graph = graph_of(model, frame=12, hop=4, output="samples", delay=delay)
    reference = Stepper(model.SerializeToString())
    x = noise(30)
    hops = [reference(each) for each in frames_of(x, 12, 4, extra=dropped)]
    close(graph.forward(x).out, np.concatenate(hops)[dropped : dropped + 30])


@pytest.mark.parametrize("shape", ["1, 9, 1, 2", "1, 2, 1, 9"])
def test_a_model_without_states_that_changes_nothing_gives_the_audio_back(shape):
    model = parsed(f"same (float[{shape}] x) => (float[{shape}] y) {{ y = Identity(x) }}")
    graph = graph_of(model, frame=16, hop=4, window="hann", input="spectrum", output="spectrum")
    x = noise(77)
    close(graph.forward(x).out, x)


def test_a_spectrum_may_have_its_parts_as_channels():
    model = parsed("same (float[1, 2, 9] x) => (float[1, 2, 9] y) { y = Identity(x) }")
    x = noise(16)
    out = graph_of(model, frame=16, hop=16, input="spectrum").forward(x).out
    close(out.reshape(2, 9), pairs(np.fft.rfft(x)).T)


def test_a_model_of_whole_sequences_keeps_its_memory_between_frames():
    model = parsed(
        """masks (float[steps, 1, 9] x) => (float[steps, 1, 1, 9] y) {
            h = GRU<hidden_size = 9>(x, w, r)
            y = Sigmoid(h)
        }"""
    )
    for seed, name in enumerate("wr"):
        weights = noise(27 * 9, seed).reshape(1, 27, 9)
        model.graph.initializer.append(numpy_helper.from_array(weights, name))
    x = noise(100)
    frames = frames_of(x, 16, 8, extra=8)
    magnitudes = np.float32([TAKES["magnitude"](each * hann(16)) for each in frames])
    session = pipelines.onnxruntime.InferenceSession(model.SerializeToString())
    masks = iter(session.run(None, {"x": magnitudes[:, None]})[0].reshape(-1, 9))
    expected = overlap_added(x, 16, 8, lambda each: GIVES["mask"](next(masks), each), hann(16))
    graph = graph_of(model, frame=16, hop=8, window="hann", input="magnitude", output="mask")
    close(graph.forward(x).out, expected)


def test_a_model_on_onnx_runtime_takes_audio_too():
    model = smoother(8)
    tanh = next(node for node in model.graph.node if node.op_type == "Tanh")
    nodes = [
        helper.make_node("Cast", ["sum"], ["wide"], to=onnx.TensorProto.DOUBLE),
        helper.make_node("Cast", ["wide"], ["narrow"], to=onnx.TensorProto.FLOAT),
    ]
    tanh.input[0] = "narrow"
    model.graph.node.extend(nodes)
    fields = {"frame": 8, "hop": 4, "window": "hann", "output": "samples"}
    graph = graph_of(model, **fields)
    assert graph.description.runs_on == "ONNX Runtime"
    x = noise(41)
    close(graph.forward(x).out, graph_of(smoother(8), **fields).forward(x).out)


def test_it_shows_x_and_out_and_survives_saving():
    graph = graph_of(smoother(8, 3), frame=8, hop=4)
    assert graph.inputs["x"] == rnncell.TensorSpec("float32", ("samples",), sample_rate=8000)
    assert dict(graph.outputs) == {"out": rnncell.TensorSpec("float32", ("frames", 3))}
    stored = rnncell.GraphDescription.model_validate_json(graph.description.model_dump_json())
    assert stored.stream_signature.frames == graph.stream_signature.frames
    assert stored.stream_signature.state_size == graph.stream_signature.state_size
    assert stored.stream_signature.audio.hop == 4
    copy = pickle.loads(pickle.dumps(graph))
    assert copy.version == graph.version != graph_of(smoother(8, 3), frame=8, hop=2).version
    x = noise(30)
    assert copy.forward(x).out.tobytes() == graph.forward(x).out.tobytes()
    assert graph.cost({"x": (30,)}).values >= graph.forward(x).out.size


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"frame": 4, "hop": 8}, "longer than the frame"),
        ({"frame": 10, "hop": 5}, r"is 10 real numbers, but 'x' is float32 \(1, 8\)"),
        ({"frame": 8, "hop": 4, "output": "mask"}, "is 5 numbers, but the output 'y'"),
        ({"frame": 8, "hop": 8, "window": "hann", "output": "samples"}, "leave gaps"),
        ({"frame": 8, "hop": 4, "delay": 2}, "this output is values"),
        ({"frame": 8, "hop": 4, "window": "hamming"}, "window"),
        ({"frame": 8, "hop": 4, "between": [{"output": "mask", "input": "samples"}]}, "--join"),
    ],
)
def test_a_descriptor_that_does_not_fit_is_refused(fields, cause):
    with pytest.raises(rnncell.DescriptorError, match=cause):
        graph_of(smoother(8), **fields)


def test_an_input_that_nothing_feeds_is_named():
    model = parsed("gain (float[4] x, float[1] gain) => (float[4] y) { y = Mul(x, gain) }")
    with pytest.raises(rnncell.DescriptorError, match=r"nothing feeds 'gain'.*constants"):
        graph_of(model, frame=4, hop=4)
