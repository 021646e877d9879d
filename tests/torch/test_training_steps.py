"""The engine's short cuts for training loops change no bit."""

import numpy as np
import pytest

import rnncell
from rnncell.cpu.kernels.product.arithmetic import arithmetic_for
from rnncell.cpu.kernels.product.panels import Matrix
from rnncell.cpu.planning.packing import transposing
from rnncell.cpu.planning.planner import Planner

SIZES = [1, 3, 16, 17, 47]


@pytest.fixture
def rng():
    for kernel in transposing.KERNELS:
        kernel.compile()
    return np.random.default_rng(0)


@pytest.mark.parametrize("rows", SIZES)
def test_a_transposition_fills_its_target_and_nothing_else(rng, rows):
    for columns in SIZES:
        source = rng.standard_normal((rows, columns + 2), np.float32)[:, 1:-1]
        framed = np.zeros((columns + 2, rows + 2), np.float32)
        transposing.transpose(source, framed[1:-1, 1:-1])
        assert np.array_equal(framed, np.pad(source.T, 1))


@pytest.mark.parametrize("gates", [1, 3, 4])
@pytest.mark.parametrize("depth", SIZES)
def test_compiled_packing_equals_numpys(rng, depth, gates):
    for units in SIZES:
        matrix = Matrix(arithmetic_for("float32"), depth, gates, units)
        by_unit = rng.standard_normal((gates, units, depth), np.float32).transpose(2, 0, 1)
        expected = np.zeros(matrix.nbytes + 64, np.uint8)
        matrix.pack(by_unit, expected)
        for values in by_unit, by_unit.copy():
            found = np.zeros_like(expected)
            transposing.pack(matrix, values, found)
            assert np.array_equal(found, expected)


@pytest.mark.parametrize("threads", [1, 2, 3])
def test_a_shared_plan_gives_the_bits_of_an_exact_one(rng, monkeypatch, threads):
    descriptor = rnncell.Descriptor(
        kind="lstm", input_size=20, hidden_size=40, direction="bidirectional"
    )
    weights = {n: rng.uniform(-0.3, 0.3, s) for n, s in rnncell.weight_shapes(descriptor).items()}
    sizes = [(1, 5), (5, 5), (9, 11), (13, 7), (37, 1), (41, 19), (7, 70), (5, 101), (5, 210)]
    calls = [
        (rng.standard_normal((steps, batch, 20)), rng.integers(steps + 1, size=batch))
        for steps, batch in sizes
    ]

    def all_gradients():
        cell = rnncell.Cell(descriptor, threads).with_weights(weights)
        for x, lengths in calls:
            result = cell.forward(x, lengths=lengths, train=True)
            gradients = cell.backward(result, result.y, result.h_n)
            yield gradients.data | gradients.weights()

    shared = list(all_gradients())
    monkeypatch.setattr("rnncell.cpu.planning.planner._LARGEST_SHARED_TRAINING", 0)
    np.testing.assert_equal(shared, list(all_gradients()))


def test_similar_sizes_share_a_plan():
    planner = Planner(rnncell.Descriptor(kind="gru", input_size=8, hidden_size=8))
    assert planner.training(33, 25, 1, False) is planner.training(48, 31, 1, False)
