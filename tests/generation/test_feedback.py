"""What is generated has the bits of a stream that is stepped by hand."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import rnncell
from tests import factories
from tests.generation import models
from tests.generation.models import RUNNERS, by_hand, forecaster, writer
from tests.graphs.models import graph_of, onnx_bytes, random
from tests.service.api import assert_same_bits
from tests.streaming.test_frames import TAGGER_STATES, tagger

X = random(4, 5, 3)
IDS = np.random.default_rng(0).integers(models.VOCABULARY, size=(3, 20))


def rows_by_hand(model, x, steps, **rules):
    return np.stack([by_hand(model, x[:, row], steps, **rules) for row in range(x.shape[1])], 1)


@pytest.mark.parametrize("steps", [1, 2, 7])
@pytest.mark.parametrize(
    "fields", [{}, {"kind": "gru", "num_layers": 2}, {"after": ["last_step"]}], ids=str
)
def test_values_of_a_cell(fields, steps):
    cell = forecaster(**fields)
    out, lengths = cell.generate(X, steps=steps)
    assert_same_bits(out, rows_by_hand(cell, X, steps))
    assert lengths.tolist() == [steps] * 5


def test_a_cell_without_a_head_on_two_threads():
    cell = factories.cell(factories.descriptor("lstm", 128, 128), threads=2)
    x = random(2, 48, 128)
    assert_same_bits(cell.generate(x, steps=4).out, rows_by_hand(cell, x, 4))


def test_a_large_graph_on_two_threads():
    data = onnx_bytes(
        """(float[n, 64] x, float[n, 64] h) => (float[n, 64] y, float[n, 64] h_n) {
            a = MatMul(x, W)
            b = Add(a, h)
            h_n = Tanh(b)
            y = MatMul(h_n, W)
        }""",
        W=random(64, 64, scale=0.2),
    )
    graph = rnncell.Graph.from_bytes(data, threads=2)
    x = random(300, 64)
    assert_same_bits(graph.generate(x, steps=3).out, rows_by_hand(graph, x[None], 3))


def test_prompts_have_states_and_lengths_as_forward_takes_them():
    cell = forecaster(num_layers=2)
    h0, c0 = random(2, 2, 5, 8)
    lengths = [4, 1, 3, 2, 4]
    out = cell.generate(X, h0, c0, lengths, steps=5).out
    for row, length in enumerate(lengths):
        states = {"h0": h0[:, row], "c0": c0[:, row]}
        assert_same_bits(out[:, row], by_hand(cell, X[:length, row], 5, states=states))


@pytest.mark.parametrize("known_steps", [5, 6])
def test_known_columns_go_beside_those_that_are_fed(known_steps):
    cell = forecaster(outputs=2)
    known = random(known_steps, 5, 1)
    out = cell.generate(X, steps=6, feedback_to=[2, 0], known=known).out
    for row in range(5):

        def feed(value, step, row=row):
            return [value[1], known[step, row, 0], value[0]]

        assert_same_bits(out[:, row], by_hand(cell, X[:, row], 6, feed=feed))


@pytest.mark.parametrize("form", ["ntc", "packed"])
def test_every_tensor_is_in_the_cells_format(form):
    known = random(5, 5, 1)
    options = {"steps": 6, "feedback_to": [0, 1]}
    expected = forecaster(outputs=2).generate(X, known=known, **options).out
    cell = forecaster(outputs=2, activation_format=form)
    if form == "ntc":
        known = known.swapaxes(0, 1)
    out = cell.generate(cell.layout("x", 4, 5).pack(X), known=known, **options).out
    assert_same_bits(cell.layout("out", 6, 5).unpack(out), expected)


def test_the_best_id_goes_back_as_an_id_or_one_hot():
    expected = rows_by_hand(writer(), IDS, 9, choose=np.argmax)
    assert_same_bits(writer().generate(IDS, steps=9, feedback="argmax").out, expected)
    assert_same_bits(writer(["argmax"]).generate(IDS, steps=9).out, expected)

    cell = forecaster()
    expected = rows_by_hand(cell, X, 9, choose=np.argmax, feed=lambda id, _: np.eye(3)[id])
    assert_same_bits(cell.generate(X, steps=9, feedback="argmax").out, expected)


@pytest.mark.parametrize("runs_on", RUNNERS)
def test_values_of_a_graph_with_states(runs_on):
    graph = models.graph_forecaster(runs_on)
    x = random(20, 3)
    h = random(20, 5)
    out = graph.generate(x, inputs={"h": h}, steps=6).out
    for row in range(20):
        expected = by_hand(graph, x[row : row + 1], 6, states={"h": h[row : row + 1]})
        assert_same_bits(out[:, row], expected)


@pytest.mark.parametrize("runs_on", RUNNERS)
def test_ids_of_a_graph_that_has_its_batch_first(runs_on):
    graph = models.graph_writer(runs_on)
    out = graph.generate(IDS.T, steps=8, feedback="argmax").out
    assert_same_bits(out.T, rows_by_hand(graph, IDS, 8, choose=np.argmax))
    assert_array_equal(out[:, 0], graph.forward(IDS.T).out[:, -1].argmax(1))


def test_a_graph_that_has_its_columns_before_its_steps():
    data = onnx_bytes(
        """(float[n, 3, t] x) => (float[n, 3, t] y) {
            a = Transpose <perm = [2, 0, 1]> (x)
            s, h = GRU <hidden_size = 3> (a, W, R)
            q = Squeeze(s, one)
            y = Transpose <perm = [1, 2, 0]> (q)
        }""",
        W=random(1, 9, 3),
        R=random(1, 9, 3, seed=1),
        one=[1],
    )
    graph = graph_of(data, {"states": {}})
    out = graph.generate(X.transpose(1, 2, 0), steps=6).out
    assert_same_bits(out.transpose(2, 0, 1), rows_by_hand(graph, X, 6))


@pytest.mark.parametrize("kind", ["cell", *RUNNERS])
def test_rows_stop_by_themselves(kind):
    model = writer() if kind == "cell" else models.graph_writer(kind)
    turn = np.asarray if kind == "cell" else np.transpose
    options = {"steps": 6, "feedback": "sample", "seed": 1}
    whole = turn(model.generate(turn(IDS), **options).out)
    out, lengths = model.generate(turn(IDS), stop=[2, 5], **options)
    is_stop = np.isin(whole, [2, 5])
    assert_array_equal(lengths, np.where(is_stop.any(0), is_stop.argmax(0) + 1, 6))
    assert len(set(lengths)) > 2
    assert_array_equal(turn(out), whole * (np.arange(6)[:, None] < lengths))


@pytest.mark.parametrize("make", [forecaster, models.graph_forecaster])
def test_a_stream_generates_and_stays_where_it_was(make):
    model = make()
    x = X[:, 0]
    stream = model.stream()
    stream.step(x[:2])[:] = 0  # the caller's array is the caller's
    stream.step(x[:0])
    assert_same_bits(stream.generate(steps=5).out, by_hand(model, x[:2], 5))
    assert_same_bits(stream.generate(x[2:], steps=5).out, by_hand(model, x, 5))
    assert_same_bits(stream.step(x[2:]), model.stream().step(x)[2:])
    with pytest.raises(rnncell.TensorError, match="no output to go on from"):
        model.stream().generate(steps=5)


def test_an_empty_batch():
    assert forecaster().generate(X[:, :0], steps=3).out.shape == (3, 0, 3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": 0}, "steps must be an integer of 1 or more"),
        ({"steps": 2.0}, "steps must be an integer"),
        ({"feedback": "best"}, "feedback must be"),
        ({"temperature": 1.0}, "need feedback='sample'"),
        ({"feedback": "sample", "temperature": np.nan}, "temperature must be"),
        ({"feedback": "sample", "top_k": 0}, "top_k must be"),
        ({"feedback": "sample", "seed": [1, 2]}, "one integer or 5"),
        ({"feedback": "sample", "seed": -1}, "seed must be from 0"),
        ({"stop": [1]}, "stop lists ids"),
        ({"feedback_to": [0, 1, 3]}, "feedback_to must be from 0 to 2"),
        ({"feedback_to": [0, 1, 1]}, "each once"),
        ({"feedback_to": [0]}, "gives 3 numbers a step"),
        ({"known": random(2, 5, 1)}, "none is left for known"),
        ({"lengths": [4, 0, 1, 1, 1]}, "from 1 to 4"),
        ({"h0": random(1, 4, 8)}, "h0 must have"),
        ({"x": X[:0]}, "at least one step"),
        ({"x": X[0]}, "x must have axes"),
        ({"x": X * np.nan, "feedback": "argmax"}, "holds NaN"),
    ],
)
def test_refusals_name_their_cause(options, message):
    with pytest.raises(rnncell.TensorError, match=message):
        forecaster().generate(**{"x": X, "steps": 3} | options)


def test_models_that_cannot_take_their_output_are_refused():
    with pytest.raises(rnncell.TensorError, match="known must hold the 1 columns"):
        forecaster(outputs=2).generate(X, steps=3, feedback_to=[0, 1])
    with pytest.raises(rnncell.TensorError, match=r"known must have shape \(2, 5, 1\)"):
        forecaster(outputs=2).generate(X, steps=3, feedback_to=[0, 1], known=random(2, 4, 1))
    with pytest.raises(rnncell.TensorError, match="takes ids"):
        writer().generate(IDS, steps=3)
    with pytest.raises(rnncell.TensorError, match="sampling needs scores"):
        writer(["argmax"]).generate(IDS, steps=3, feedback="sample")
    with pytest.raises(rnncell.UnsupportedError, match="cannot stream"):
        forecaster(direction="reverse").generate(X, steps=3)
    with pytest.raises(rnncell.UnsupportedError, match="each step also needs 'gate'"):
        graph_of(tagger("slot program"), TAGGER_STATES).generate([0], steps=3)


@pytest.mark.parametrize("kind", ["cell", *RUNNERS])
def test_an_id_that_the_model_cannot_take_is_refused(kind):
    model = writer(scores=40) if kind == "cell" else models.graph_writer(kind, scores=40)
    with pytest.raises(
        rnncell.TensorError, match=r"takes only 0 to 5|own output|out of data bounds"
    ):
        model.generate(IDS, steps=5, feedback="sample", seed=0)


def test_an_audio_model_is_refused():
    data = onnx_bytes("(float[1, 4] x) => (float[1, 4] y) { y = Tanh(x) }")
    graph = graph_of(data, {"audio": {"rate": 8000, "frame": 4, "hop": 4}})
    with pytest.raises(rnncell.UnsupportedError, match="it frames audio"):
        graph.generate(random(8), steps=3)
