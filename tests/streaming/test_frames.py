"""Graphs that carry their own states, and the in-process stream."""

import pickle

import numpy as np
import pytest

import rnncell
from tests.graphs.models import STEP, STEP_DESCRIPTOR, graph_of, onnx_bytes, oracle, random
from tests.streaming.checks import (
    assert_bits_do_not_depend_on_cuts,
    assert_close,
    assert_same_bits,
)

# Slots hold no float64, so a detour through it sends a graph to ONNX Runtime.
DETOURS = {
    "slot program": "level_n = Identity(mixed)",
    "ONNX Runtime": "wide = Cast<to=11>(mixed) level_n = Cast<to=1>(wide)",
}


def tagger(runs_on):
    """Its main input is an id. It also takes a gate and a mask, and gives an id."""
    return onnx_bytes(
        f"""(int64[1] id, float[1, 3] level, float[1, 1] gate, bool[1, 3] keep)
            => (float[1, 3] scores, float[1, 3] level_n, int64[1] best) {{
            row = Gather(table, id)
            gated = Mul(level, gate)
            sum = Add(row, gated)
            mixed = Where(keep, sum, level)
            {DETOURS[runs_on]}
            scores = Tanh(level_n)
            best = ArgMax<axis=1, keepdims=0>(scores)
        }}""",
        table=random(5, 3),
    )


TAGGER_STATES = {"states": {"level": "level_n"}}
IDS = np.array([1, 4, 0, 2, 2, 3, 1, 0, 4])
FURTHER = {"gate": random(9, 1), "keep": (random(9, 3) > -0.5).astype(np.float32)}


@pytest.fixture(params=DETOURS)
def runs_on(request):
    return request.param


def test_several_inputs_and_outputs_of_several_types(runs_on):
    graph = graph_of(tagger(runs_on), TAGGER_STATES)
    assert graph.description.stream.runs_on == runs_on
    outputs = assert_bits_do_not_depend_on_cuts(graph, IDS, FURTHER)

    run = oracle(tagger(runs_on))
    level = np.zeros((1, 3), np.float32)
    for step in range(len(IDS)):
        frame = slice(step, step + 1)
        further = {"gate": FURTHER["gate"][frame], "keep": FURTHER["keep"][frame] > 0}
        expected = run({"id": IDS[frame], "level": level, **further})
        level = expected["level_n"]
        assert_close(outputs["scores"][frame], expected["scores"])
        assert_same_bits(outputs["best"][frame], expected["best"])

    stream = graph.stream()
    out = stream.step(IDS, {"gate": FURTHER["gate"][:, 0], "keep": FURTHER["keep"] > 0})
    assert_same_bits(out, outputs["scores"])
    assert stream.out is out
    assert list(stream.outputs) == ["best"]
    assert_same_bits(stream.outputs["best"], outputs["best"])
    assert_close(stream.states["level"], level)


def test_a_bad_frame_holds_back_only_its_own_stream(runs_on):
    graph = graph_of(tagger(runs_on), TAGGER_STATES)
    inputs = {name: np.repeat(x[:3, None], 4, 1) for name, x in {"id": IDS, **FURTHER}.items()}
    good = random(4, 3)
    before = good.copy()
    expected = graph.step(inputs, good, [3, 3, 3, 2])

    inputs["id"][2, 0] = 5
    inputs["keep"][1, 2] = 0.5
    inputs["id"][2, 3] = 99  # padding
    states = before.copy()
    with pytest.raises(rnncell.FrameError, match="stream 0: ") as raised:
        graph.step(inputs, states, [3, 3, 3, 2])
    error = pickle.loads(pickle.dumps(raised.value))
    assert list(error.causes) == [0, 2]
    assert error.causes[2] == "'keep' must hold whole numbers from 0 to 1"
    assert_same_bits(states[[0, 2]], before[[0, 2]])
    assert_same_bits(states[[1, 3]], good[[1, 3]])
    assert_same_bits(error.out[:, [1, 3]], expected[:, [1, 3]])
    assert not error.out[:, [0, 2]].any()


def test_a_cancelled_step_moves_no_stream():
    graph = graph_of(STEP, STEP_DESCRIPTOR)
    stream = graph.stream({"h": random(2, 3)})
    cancellation = rnncell.Cancellation()
    cancellation.cancel()
    with pytest.raises(rnncell.CancelledError), cancellation:
        stream.step(random(1000, 8))
    assert stream.seq == 0
    assert_same_bits(stream.states["h"], random(2, 3))


def test_the_stream_signature_follows_from_the_stored_description(runs_on):
    graph = graph_of(tagger(runs_on), TAGGER_STATES)
    stored = rnncell.GraphDescription.model_validate_json(graph.description.model_dump_json())
    assert stored.stream_signature == graph.stream_signature
    frames = stored.stream_signature.frames
    assert [(name, spec.dtype, spec.shape) for name, spec in frames.inputs.items()] == [
        ("id", "int64", ()),
        ("gate", "float32", (1,)),
        ("keep", "float32", (3,)),
    ]


def test_states_are_read_set_and_forked():
    graph = graph_of(STEP, {"constants": {"gain": 2.0}})  # its open axis is the states' batch
    x = random(6, 4)
    expected = graph.stream().step(x)
    stream = graph.stream()
    stream.step(x[:2])
    saved = stream.states
    assert saved["h"].shape == (1, 3)
    for other in stream.fork(), graph.stream(saved), stream:
        assert_same_bits(other.step(x[2:]), expected[2:])
    assert stream.step(x[:0]).shape == (0, 3)
    stream.states = {}
    assert_same_bits(stream.step(x), expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda s: s.step(random(2, 3)), r"x must be \(T, 4\), got shape \(2, 3\)"),
        (lambda s: s.step(random(4)), r"x must be \(T, 4\)"),
        (lambda s: s.step(random(2, 4), {"gain": [1, 1]}), "there is no input 'gain'"),
        (lambda s: s.step(random(2, 4), {"x": random(2, 4)}), "give it as x"),
        (lambda s: setattr(s, "states", {"c": [1.0]}), "there is no state 'c', only 'h'"),
        (lambda s: setattr(s, "states", {"h": random(3)}), r"must have shape \(1, 3\)"),
    ],
)
def test_a_refusal_changes_nothing(call, message):
    stream = graph_of(STEP, {"constants": {"gain": 2.0}}).stream({"h": random(1, 3)})
    with pytest.raises(rnncell.TensorError, match=message):
        call(stream)
    assert stream.seq == 0
    assert_same_bits(stream.states["h"], random(1, 3))


@pytest.mark.parametrize(
    ("states", "lengths"),
    [
        (np.zeros((2, 5), np.float32), None),
        (np.zeros((3, 6), np.float32), None),
        (np.zeros((2, 6)), None),
        (np.zeros((2, 12), np.float32)[:, ::2], None),
        (np.broadcast_to(np.zeros(6, np.float32), (2, 6)), None),
        (np.zeros((2, 6), np.float32), [1]),
        (np.zeros((2, 6), np.float32), [1, 4]),
        (np.zeros((2, 6), np.float32), [-1, 1]),
    ],
)
def test_compiled_code_gets_only_arrays_that_fit(states, lengths):
    with pytest.raises(rnncell.TensorError):
        graph_of(STEP, STEP_DESCRIPTOR).step({"x": random(3, 2, 8)}, states, lengths)


def test_a_graph_whose_only_output_is_its_state_gives_that_out():
    data = onnx_bytes("(float[2] x, float[2] sum) => (float[2] total) { total = Add(x, sum) }")
    stream = graph_of(data, {"states": {"sum": "total"}}).stream()
    assert stream.step([[1, 2], [10, 20]]).tolist() == [[1, 2], [11, 22]]


@pytest.mark.parametrize(
    ("text", "descriptor", "cause"),
    [
        (
            """(float[2] x, float[2] h) => (float[2] y, float[2] h_n) {
                [noise] y = RandomNormalLike(x) h_n = Add(h, y) }""",
            None,
            r"node 'noise' \(RandomNormalLike\) draws random numbers",
        ),
        (
            """(float[2] x, float[2] h) => (float[2] y, float[2] h_n) {
                on = Constant<value=bool {1}>() [drop] y = Dropout(x, "", on) h_n = Add(h, y) }""",
            None,
            r"node 'drop' \(Dropout\) draws random numbers",
        ),
        (
            """(float[1, n] x, float[1, 1] h) => (float[1, 1] y, float[1, 1] h_n) {
                y = ReduceMean(x) h_n = Add(h, y) }""",
            None,
            "'x' has open sizes .* `shapes`",
        ),
        (
            """(float[1] x, float[n] seen) => (float[1] y, float[m] seen_n) {
                seen_n = Concat<axis=0>(seen, x) y = ReduceSum(seen_n) }""",
            {"shapes": {"seen": [3]}},
            r"its state 'seen' goes in as \(3,\) and comes out as \(4,\)",
        ),
        (
            """(float[2] x, float[2] h, float[3] extra) => (float[2] y, float[2] h_n) {
                y = Add(x, h) h_n = Tanh(y) }""",
            None,
            """no output continues 'extra'.*{"states": {"h": "h_n"}}""",
        ),
        (
            """(double[1] x, double[1] sum) => (double[1] y, double[1] sum_n) {
                y = Add(x, sum) sum_n = Identity(y) }""",
            None,
            "its state 'sum' is float64",
        ),
        ("(float[n, 2] x) => (float[n, 2] y) { y = Tanh(x) }", None, "no recurrent node runs"),
    ],
)
def test_graphs_that_cannot_stream_say_why(text, descriptor, cause):
    graph = graph_of(onnx_bytes(text), descriptor)
    with pytest.raises(rnncell.UnsupportedError, match=f"this graph cannot stream: .*{cause}"):
        graph.stream()
    with pytest.raises(rnncell.UnsupportedError, match=cause):
        graph.step({}, np.zeros((1, 1), np.float32))
