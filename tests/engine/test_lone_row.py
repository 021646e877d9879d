"""A batch of one row has loops of its own, which must give the bits of the general ones."""

import pytest

from tests import factories
from tests.engine.checks import assert_same, outputs

# Every width of tile, weights of one panel with each remainder of their thirds, several tiles
# with a narrow or a wide last one, and bands whose last panel is cut short.
WIDTHS = {
    "rnn": [1, 23, 24, 25, 26, 33, 49, 64, 65, 81, 97, 113, 129, 145, 161, 200],
    "gru": [5, 16, 17, 33, 49, 65, 81, 129],
    "lstm": [3, 17, 33, 49, 65, 81],
}


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("kind", WIDTHS)
def test_a_row_alone_gives_the_bits_that_it_has_in_a_batch(kind, dtype):
    for width in WIDTHS[kind]:
        descriptor = factories.descriptor(kind=kind, input_size=3, hidden_size=width, dtype=dtype)
        cell = factories.cell(descriptor, threads=1)
        for steps in (1, 101):  # more than one time tile
            inputs = factories.inputs(descriptor, steps, 5)
            inputs.pop("lengths", None)
            in_batch = outputs(cell.forward(**inputs))
            alone = outputs(cell.forward(**{name: a[:, 2:3] for name, a in inputs.items()}))
            assert_same(alone, {name: a[:, 2:3] for name, a in in_batch.items()})
