"""The layers around the cell, forward and backward."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from rnncell import TensorError, UnsupportedError
from tests import factories, reference
from tests.engine import checks
from tests.engine.cases import STACKS, conv, dense, each, layer
from tests.engine.checks import assert_backward_matches, assert_close, assert_forward_matches

pytestmark = pytest.mark.usefixtures("eager_threads")

WIDTH = 18  # of what each list below takes and gives, so that it can stand on either side
TRAINABLE = {
    "dense": [dense(WIDTH, WIDTH)],
    "dense_keras": [dense(WIDTH, 67, transposed=True), dense(67, WIDTH, "top", bias=None)],
    "dense_tied": [dense(WIDTH, WIDTH), layer("tanh"), dense(WIDTH, WIDTH, transposed=True)],
    "scale_tensors": [layer("scale", scale="gain", shift="offset")],
    "scale_numbers": [layer("scale", scale=np.linspace(-2, 2, WIDTH).tolist(), shift=0.5)],
    **{name: [layer(name)] for name in ("relu", "leaky_relu", "elu", "sigmoid", "tanh")},
    "alphas": [layer("elu", alpha=1.7), layer("leaky_relu", alpha=0.2)],
    "softmax": [layer("softmax")],
    "log_softmax": [layer("log_softmax")],
}
FORWARD_ONLY = {
    "layer_norm": [layer("layer_norm", weight="gain", bias="offset", epsilon=0.01)],
    "layer_norm_bare": [layer("layer_norm")],
    "l2_norm": [layer("l2_norm")],
    "conv1d": [conv(3, 6, 3, stride=2, padding=1)],
    "conv1d_pointwise": [conv(WIDTH, WIDTH, 1, bias=None)],
    "conv1d_chain": [conv(2, 19, 4, padding=2), layer("relu"), conv(19, 9, 5, "top", stride=4)],
    "reflect_pad": [conv(1, 2, 13), layer("reflect_pad", left=2, right=1)],
    "magnitude": [layer("reflect_pad", right=6), conv(1, 12, 8, stride=8), layer("magnitude")],
}
EMBEDDING = layer("embedding", vocabulary_size=11, output_size=WIDTH, weight="table")
POOLS = ["last_step", "mean", "final_states"]
FORMATS = ["tnc", "ntc", "packed"]


def around(before=(), after=(), kind="lstm", **fields):
    frame_size = WIDTH if before and before[0] != EMBEDDING else None
    layers = {"input_layers": before, "output_layers": after, "frame_size": frame_size}
    return factories.descriptor(
        kind, WIDTH, WIDTH, block_n=2, block_c=6, block_k=3, **layers, **fields
    )


@pytest.mark.parametrize("side", ["before", "after"])
@each("layers", TRAINABLE | FORWARD_ONLY)
def test_forward(layers, side):
    descriptor = around(**{side: layers})
    assert_forward_matches(descriptor, steps=1, batch=1, threads=1)
    assert_forward_matches(descriptor, steps=9, batch=7, threads=2)


@pytest.mark.parametrize("side", ["before", "after"])
@each("layers", TRAINABLE)
def test_backward(layers, side):
    assert_backward_matches(around(**{side: layers}), steps=4, batch=5, threads=2)


@pytest.mark.parametrize("activation_format", FORMATS)
@pytest.mark.parametrize("pool", [[], [layer("last_step")]], ids=["every_step", "last_step"])
@pytest.mark.parametrize("stack", ["forward", "joined_sum"])
def test_a_forecaster_trains_whole(stack, pool, activation_format):
    before = [*TRAINABLE["scale_numbers"], dense(WIDTH, WIDTH, "front"), layer("relu")]
    after = [layer("tanh"), *pool, dense(WIDTH, 3), layer("scale", scale="std", shift="mean")]
    descriptor = around(before, after, activation_format=activation_format, **STACKS[stack])
    assert_forward_matches(descriptor, batch=4)
    assert_backward_matches(descriptor, batch=4)


@pytest.mark.parametrize("steps", [0, 1, 70])
@pytest.mark.parametrize("stack", ["forward", "reverse", "joined", "independent_sum"])
@pytest.mark.parametrize("pool", POOLS)
def test_pooling(pool, stack, steps):
    width = around(**STACKS[stack]).y_size
    assert_forward_matches(around(after=[layer(pool)], **STACKS[stack]), steps, 5)
    assert_forward_matches(around(after=[layer(pool), dense(width, 4)], **STACKS[stack]), steps, 5)


@pytest.mark.parametrize("activation_format", FORMATS)
@pytest.mark.parametrize("pool", [[], [layer("mean")]], ids=["every_step", "mean"])
def test_ids_in_and_ids_out(pool, activation_format):
    after = [dense(WIDTH, 37), *pool, layer("argmax")]
    descriptor = around([EMBEDDING], after, "gru", activation_format=activation_format)
    assert_forward_matches(descriptor, batch=4)
    out = checks.forward(factories.cell(descriptor), factories.inputs(descriptor)).out
    assert out.dtype == np.int64


def test_layers_over_many_steps_and_rows():
    descriptor = around(FORWARD_ONLY["magnitude"], [dense(WIDTH, 300), layer("log_softmax")])
    assert_forward_matches(descriptor, steps=200, batch=13, threads=2)
    assert_forward_matches(descriptor, steps=2, batch=700, threads=1)


@pytest.mark.parametrize("wrong", [-1, 11, 2**40, 1.0])
def test_ids_are_checked(wrong):
    cell = factories.cell(around([EMBEDDING]))
    with pytest.raises(TensorError, match=r"x .*(1[01]|integers)"):
        cell.forward([[0, 10], [wrong, 3]])


def test_ids_in_the_padding_are_not_looked_at():
    cell = factories.cell(around([EMBEDDING]))
    padded = cell.forward([[1, 2], [3, -(2**40)]], lengths=[2, 1])
    assert_array_equal(padded.y, cell.forward([[1, 2], [3, 0]], lengths=[2, 1]).y)


def passing_through(after):
    """A cell whose y is its x, where that is not negative."""
    descriptor = around(after=after, kind="rnn", activation="relu")
    weights = {"w": np.eye(WIDTH), "r": np.zeros((WIDTH, WIDTH)), "b": np.zeros(WIDTH)}
    return descriptor, factories.weights(descriptor) | weights


def test_argmax_takes_the_first_of_equals_and_marks_nan():
    x = np.zeros((1, 4, WIDTH))
    x[0, 1, [5, 17]], x[0, 2, 17], x[0, 3, 2] = 1, 1, np.nan
    cell = factories.cell(*passing_through([layer("scale", shift=-9.0), layer("argmax")]))
    assert cell.forward(x).out.tolist() == [[0, 5, 17, -1]]


@pytest.mark.parametrize(
    "name", ["softmax", "log_softmax", "sigmoid", "elu", "l2_norm", "layer_norm"]
)
@pytest.mark.parametrize(("scale", "shift"), [(0.0, 0.0), (1e4, -5e3), (-1e4, 0.0), (1e-3, 0.0)])
def test_extreme_frames(name, scale, shift):
    descriptor, weights = passing_through([layer("scale", scale=scale, shift=shift), layer(name)])
    x = np.random.default_rng(0).integers(0, 64, (2, 3, WIDTH)) / 64
    found = factories.cell(descriptor, weights).forward(x)
    assert_close({"out": found.out}, {"out": reference.forward(descriptor, weights, x).out})


def test_layer_norm_of_values_far_from_zero():
    descriptor, weights = passing_through([layer("layer_norm")])
    x = np.random.default_rng(0).integers(1000, 1008, (2, 3, WIDTH))
    found = factories.cell(descriptor, weights).forward(x)
    # The mean itself is rounded, by 3e-5 at this size; E[x²] - E[x]² would be wrong by 1e-2.
    assert_close({"out": found.out}, {"out": reference.forward(descriptor, weights, x).out}, 3e-5)


@each("layers", TRAINABLE | FORWARD_ONLY)
def test_nan_shows_in_its_own_row_only(layers):
    descriptor = around(layers, layers)
    cell, x = factories.cell(descriptor), factories.inputs(descriptor, batch=5)["x"]
    expected = cell.forward(x).out
    expected[2:, 3] = x[2, 3] = np.nan
    assert_array_equal(cell.forward(x).out, expected)


@pytest.mark.parametrize(
    ("name", "before", "after"),
    [
        ("embedding", [EMBEDDING], []),
        ("conv1d", FORWARD_ONLY["conv1d"], []),
        *((name, [], [layer(name)]) for name in ("layer_norm", "l2_norm", "argmax", "magnitude")),
        *((name, [], [layer(name)]) for name in ("reflect_pad", "mean", "final_states")),
    ],
)
def test_other_layers_refuse_backward_by_name(name, before, after):
    descriptor = around(before, after)
    with pytest.raises(UnsupportedError, match=name):
        checks.backward(factories.cell(descriptor), factories.inputs(descriptor), {})
