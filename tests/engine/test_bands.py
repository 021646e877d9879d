"""Cells that are wide enough for bands, where steps of few rows share a reading of R."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests import factories
from tests.engine.cases import VARIANTS, each
from tests.engine.checks import (
    assert_backward_matches,
    assert_forward_matches,
    assert_same,
    outputs,
)
from tests.engine.workers import until_workers_help

# The last band is cut short in each. Two threads can divide the bands of the wider ones.
CELLS = {
    "lstm": VARIANTS["lstm_peephole"] | {"hidden_size": 113},
    "wide_lstm": {"kind": "lstm", "hidden_size": 343},
    "gru": VARIANTS["augru"] | {"hidden_size": 150},
    "wide_gru": {"kind": "gru", "hidden_size": 411},
    "deep_rnn": {"kind": "rnn", "hidden_size": 701},  # a piece is longer than a depth tile
    "narrow_rnn": {"kind": "rnn", "hidden_size": 53},
}
pytestmark = [pytest.mark.usefixtures("eager_threads"), each("fields", CELLS)]


@pytest.mark.parametrize("threads", [1, 2])
def test_both_passes_match_the_reference(fields, threads):
    descriptor = factories.descriptor(input_size=5, direction="bidirectional", **fields)
    assert_forward_matches(descriptor, steps=7, batch=1, threads=threads, ragged=False)
    assert_backward_matches(descriptor, steps=5, batch=2, threads=threads, ragged=False)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_paired_steps_give_the_bits_of_a_large_batch(fields, dtype):
    descriptor = factories.descriptor(input_size=5, num_layers=2, dtype=dtype, **fields)
    inputs = factories.inputs(descriptor, 103, 12)
    inputs["lengths"] = np.array([103, 102, 50, 49, 1, 0, 2, 3, 97, 8, 8, 8])
    whole = outputs(factories.cell(descriptor, threads=1).forward(**inputs))

    def check_few_rows(cell):
        for rows in ([0], [1], [2, 3], [4, 5, 6], [7, 8], [9, 10, 11]):
            chosen = {n: a[rows] if n == "lengths" else a[:, rows] for n, a in inputs.items()}
            assert_same(outputs(cell.forward(**chosen)), {n: a[:, rows] for n, a in whole.items()})

    check_few_rows(factories.cell(descriptor, threads=1))
    for threads in (2, 3):
        cell = factories.cell(descriptor, threads=threads)
        for _ in until_workers_help():
            check_few_rows(cell)


def test_paired_steps_give_the_bits_of_single_ones(fields):
    descriptor = factories.descriptor(input_size=5, **fields | {"attention": False})
    cell, x = factories.cell(descriptor), factories.inputs(descriptor, 9, 1)["x"]
    states = None, None
    for step, expected in zip(x, cell.forward(x).y, strict=True):
        result = cell.forward(step[None], *states)
        states = result.h_n, result.c_n
        assert_array_equal(result.y[0], expected)
