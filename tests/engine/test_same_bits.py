"""A row's result does not depend on its neighbours, the chunking or the thread count."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests import factories
from tests.engine.cases import DTYPES, FORMS, STACKS, VARIANTS, dense, each, layer
from tests.engine.checks import assert_same, outputs
from tests.engine.workers import until_workers_help

CELLS = FORMS | {
    "lstm_everything": VARIANTS["lstm_everything"] | {"projection_size": 20},
    "layers": {
        "kind": "gru",
        "input_layers": [dense(50, 37, "front"), layer("layer_norm")],
        "output_layers": [dense(70, 45), layer("softmax")],
    },
}
pytestmark = [
    pytest.mark.usefixtures("eager_threads"),
    pytest.mark.parametrize("dtype", DTYPES),
    each("fields", CELLS),
]


def describe(fields, dtype, **more):
    return factories.descriptor(input_size=37, hidden_size=70, dtype=dtype, **fields, **more)


def rows(arrays, chosen):
    return {name: a[chosen] if name == "lengths" else a[:, chosen] for name, a in arrays.items()}


def test_batching(fields, dtype):
    descriptor = describe(fields, dtype, **STACKS["joined_sum"])
    cell, inputs = factories.cell(descriptor), factories.inputs(descriptor, 9, 29, ragged=True)
    inputs["x"][:, ::3] *= 50  # loud neighbours must not set a quiet row's scale
    whole = outputs(cell.forward(**inputs))
    order = np.random.default_rng(0).permutation(29)
    for chosen in np.split(order, np.cumsum([1, 1, 2, 3, 4, 5])):
        assert_same(outputs(cell.forward(**rows(inputs, chosen))), rows(whole, chosen))


@pytest.mark.parametrize("batch", [1, 7])
def test_chunking(fields, dtype, batch):
    descriptor = describe(fields, dtype, num_layers=2)
    cell, x = factories.cell(descriptor), factories.inputs(descriptor, 90, batch)["x"]
    whole, chunks, states = cell.forward(x), [], (None, None)
    for chunk in np.split(x, np.cumsum([1, 1, 0, 2, 3, 17])):
        result = cell.forward(chunk, *states)
        chunks.append(result.out)
        states = result.h_n, result.c_n
    assert_array_equal(np.concatenate(chunks), whole.out)
    assert_array_equal(result.h_n, whole.h_n)
    assert_array_equal(result.c_n, whole.c_n)


@pytest.mark.parametrize("stack", ["deep", "joined_sum"])
def test_threads(fields, dtype, stack):
    descriptor = describe(fields, dtype, **STACKS[stack])
    alone, *threaded = (factories.cell(descriptor, threads=count) for count in (1, 2, 3))
    for batch in (1, 3, 40):
        inputs = factories.inputs(descriptor, 12, batch, ragged=True)
        expected = outputs(alone.forward(**inputs))
        for cell in threaded:
            for _ in until_workers_help():
                assert_same(outputs(cell.forward(**inputs)), expected)
