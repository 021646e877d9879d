"""Streams of samples in this process: cuts, batches, lengths, the end and PCM."""

import numpy as np
import pytest

import rnncell
from tests.audio.models import graph_of, noise, smoother

FRAME = 16
HOP = 6


@pytest.fixture(scope="module")
def enhancer():
    fields = {"window": "hann", "input": "magnitude", "output": "mask"}
    return graph_of(smoother(9), frame=FRAME, hop=HOP, **fields)


@pytest.fixture(scope="module")
def detector():
    return graph_of(smoother(FRAME, 2), frame=FRAME, hop=HOP)


@pytest.fixture(params=["enhancer", "detector"])
def graph(request):
    return request.getfixturevalue(request.param)


def given_after(graph, count):
    if graph.descriptor.audio.gives_samples:
        return max(0, count // HOP * HOP - (FRAME - HOP))
    return count // HOP


@pytest.mark.parametrize("count", [0, 1, 5, 6, 9, 10, 11, 12, 60, 97])
def test_any_cut_gives_the_bits_of_forward_and_each_sample_when_it_is_due(graph, count):
    x = noise(count)
    whole = graph.forward(x).out
    assert len(whole) == (count if graph.descriptor.audio.gives_samples else -(-count // HOP))
    rng = np.random.default_rng(count)
    for _ in range(5):
        cuts = np.sort(rng.integers(0, count + 1, 8))
        *chunks, last = np.split(x, cuts)
        stream = graph.stream()
        parts = []
        for chunk, taken in zip(chunks, cuts, strict=True):
            parts.append(stream.step(chunk))
            assert sum(map(len, parts)) == given_after(graph, taken)
        parts.append(stream.step(last, end=True))
        assert np.concatenate(parts).tobytes() == whole.tobytes()


@pytest.mark.parametrize("unit", [1, HOP])
def test_streams_in_a_batch_get_their_own_bits_and_lengths(graph, unit):
    """In whole hops, they take the quick way."""
    rng = np.random.default_rng(unit)
    signature = graph.stream_signature
    states = np.zeros((7, signature.state_size), np.float32)
    alone = [graph.stream() for _ in states]
    for step in range(8):
        ends = [step == 7 and row % 2 == 0 for row in range(7)]
        chunks = [noise(unit * rng.integers(30 // unit), 7 * step + row) for row in range(7)]
        marked = list(map(rnncell.as_samples, chunks, ends, strict=True))
        x = np.full((36, 7, 1), 9, np.float32)
        for row, samples in enumerate(marked):
            x[: len(samples), row] = samples
        out = graph.step({"x": x}, states, list(map(len, marked)))
        lengths = signature.out_lengths(states)
        assert len(out) == max(lengths)
        for row, stream in enumerate(alone):
            expected = stream.step(chunks[row], end=ends[row])
            assert out[: lengths[row], row].tobytes() == expected.tobytes()
            assert not out[lengths[row] :, row].any()


def test_a_stream_that_has_ended_fails_alone(graph):
    states = np.zeros((2, graph.stream_signature.state_size), np.float32)
    graph.step({"x": rnncell.as_samples(noise(3), end=True)[:, None]}, states[:1])
    ended = states[0].copy()
    x = noise(60).reshape(30, 2, 1)
    with pytest.raises(rnncell.FrameError, match="has ended") as refusal:
        graph.step({"x": x}, states)
    assert list(refusal.value.causes) == refusal.value.ended == [0]
    assert states[0].tobytes() == ended.tobytes()
    assert refusal.value.out[:, 1].tobytes() == graph.stream().step(x[:, 1]).tobytes()


def test_unused_samples_travel_with_the_states_and_with_a_fork(graph):
    x = noise(50)
    stream = graph.stream()
    first = stream.step(x[:15])
    for other in stream.fork(), graph.stream(stream.states):
        rest = other.step(x[15:], end=True)
        assert np.concatenate([first, rest]).tobytes() == graph.forward(x).out.tobytes()


@pytest.mark.parametrize("position", [[HOP, 0, 0], [-1, 0, 0], [0, 1e9, 0], [np.nan, 0, 0]])
def test_an_impossible_position_is_refused(enhancer, position):
    with pytest.raises(rnncell.TensorError, match="audio/position"):
        enhancer.stream({"audio/position": position}).step(noise(20))


@pytest.mark.parametrize(
    ("dtype", "full_scale", "silence"),
    [
        ("int16", 2**15, 0),
        (">i2", 2**15, 0),
        ("int32", 2**31, 0),
        ("int8", 128, 0),
        ("u1", 128, 128),
    ],
)
def test_pcm_is_scaled_by_its_type_on_every_way_in(detector, dtype, full_scale, silence):
    x = np.round(noise(24) * 128) / 128
    pcm = (x.astype(np.float64) * full_scale + silence).astype(dtype)
    expected = detector.forward(x).out
    states = np.zeros((1, detector.stream_signature.state_size), np.float32)
    for out in (
        detector.forward(pcm).out,
        detector.run({"x": pcm})["out"],
        detector.run_many({"x": np.stack([pcm, pcm])})["out"][1],
        detector.stream().step(pcm),
        detector.step({"x": pcm[:, None, None]}, states)[:, 0],
    ):
        assert out.tobytes() == expected.tobytes()


@pytest.mark.parametrize(
    ("x", "cause"),
    [
        ([0.5, 12_000.0], "full scale is 1"),
        ([0.5, 1024.0], "full scale is 1"),
        ([0, 12_000], "int64, which does not tell its full scale"),
        ([0, 1, -1], "int64, which does not tell its full scale"),  # a quiet microphone's PCM
        ([0.5, np.nan], "NaN"),
        (np.zeros((8, 2)), "one channel"),
        (["a"], "real numbers"),
    ],
)
def test_what_is_not_audio_is_refused(detector, x, cause):
    for call in detector.forward, detector.stream().step:
        with pytest.raises(rnncell.TensorError, match=cause):
            call(x)


def test_only_audio_has_an_end():
    graph = rnncell.Graph.from_bytes(smoother(2).SerializeToString())
    with pytest.raises(rnncell.TensorError, match="for audio models"):
        graph.stream().step(np.zeros((1, 2)), end=True)
