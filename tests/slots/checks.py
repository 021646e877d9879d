"""Runs a computation on drawn inputs, and compares it with the oracle and with itself."""

from unittest import mock

import numpy as np

from rnncell.cpu.emit.host import LANES
from rnncell.cpu.slots.planning import planner
from rnncell.cpu.slots.runner import SlotRunner
from tests.slots.reference import evaluate


def normal(rng, *shape):
    return rng.standard_normal(shape).astype(np.float32)


def drawn_inputs(runner, runs, seed=0):
    rng = np.random.default_rng(seed)
    return [normal(rng, runs, *shape) for shape in runner.input_shapes.values()]


def run(runner, inputs, threads=1):
    """Also checks that nothing is written before or after an output."""
    runs = len(inputs[0])
    shapes = runner.output_shapes.values()
    guarded = [np.full((runs + 2, *shape), 77, np.float32) for shape in shapes]
    outputs = [output[1:-1] for output in guarded]
    runner.run((*map(np.ascontiguousarray, inputs), *outputs), runs, threads)
    assert all((output[[0, -1]] == 77).all() for output in guarded)
    return outputs


def with_both_forms(computation, states=None):
    """A runner that takes two runs or more as a group, even where that is slower."""
    with mock.patch.object(planner, "_least_wide", return_value=2):
        return SlotRunner(computation, states)


def assert_same_bits(got, expected):
    for left, right in zip(got, expected, strict=True):
        np.testing.assert_array_equal(left.view(np.int32), right.view(np.int32))


def assert_right(computation, inputs=None):
    """Alone, in a whole group and in part of one, the runs agree with the oracle and in bits."""
    runner = with_both_forms(computation)
    inputs = inputs or drawn_inputs(runner, LANES + 3)
    together = run(runner, inputs)
    for index in 0, len(inputs[0]) - 1:
        alone = run(runner, [x[index : index + 1] for x in inputs])
        assert_same_bits(alone, [y[index : index + 1] for y in together])
        named = dict(zip(computation.inputs, [x[index] for x in inputs], strict=True))
        for got, right in zip(alone, evaluate(computation, named).values(), strict=True):
            bound = 1e-5 * np.abs(right).max(initial=1)
            np.testing.assert_allclose(got[0], right, rtol=0, atol=bound, equal_nan=False)
    return [y[0] for y in together], [x[0] for x in inputs]
