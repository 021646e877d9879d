"""What every stream promises."""

import numpy as np

from tests.graphs.models import assert_same


def assert_close(actual, expected, tolerance=2e-5):
    assert_same({"out": actual}, {"out": expected}, tolerance)


def assert_same_bits(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert actual.tobytes() == expected.tobytes()


def assert_bits_do_not_depend_on_cuts(model, x, inputs=None, others=20):
    """Returns the outputs by name. The chunks are ragged, and other streams share their batches."""
    signature = model.stream_signature
    chunks = {signature.frames.main_input: x, **(inputs or {})}
    alone = np.zeros((1, signature.state_size), np.float32)
    expected = model.step({name: chunk[:, None] for name, chunk in chunks.items()}, alone)[:, 0]

    random = np.random.default_rng(0)
    streams = 1 + others
    # As in a store's records, the rows lie apart.
    states = np.zeros((streams, signature.state_size + 3), np.float32)[:, 3:]
    reached = np.zeros(streams, int)
    pieces = [[] for _ in range(streams)]
    while (reached < len(x)).any():
        lengths = np.minimum(random.integers(0, 6, streams), len(x) - reached)
        steps = np.minimum(reached + np.arange(5)[:, None], len(x) - 1)
        batch = {name: chunk[steps] for name, chunk in chunks.items()}
        out = model.step(batch, states, lengths.tolist())
        for row, length in enumerate(lengths):
            pieces[row].append(out[:length, row])
        reached += lengths
    for row in range(streams):
        assert_same_bits(np.concatenate(pieces[row]), expected)
        assert_same_bits(states[row], alone[0])
    return signature.named_outputs(expected)
