"""Computations give what numpy gives, in both forms."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from rnncell.cpu.slots.building import fourier, recurrence
from rnncell.cpu.slots.building.builder import ProgramBuilder
from rnncell.cpu.slots.building.nodes import SlotProduct
from rnncell.cpu.slots.building.recording import ProgramTooLargeError
from rnncell.cpu.slots.kernels.functions import FUNCTIONS, FUSED
from rnncell.cpu.slots.optimising import optimise
from rnncell.cpu.slots.runner import SlotRunner
from tests.slots.checks import assert_right, normal, run, with_both_forms


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def builder():
    return ProgramBuilder()


def assert_close(got, right):
    np.testing.assert_allclose(got, right, rtol=0, atol=1e-5 * np.abs(right).max(initial=1))


@pytest.mark.parametrize("rows", [*range(1, 10), 33])
def test_products_of_every_size_of_tile(builder, rng, rows):
    a = builder.input("a", (rows, 7))
    b = builder.input("b", (7, 21))
    widths = [1, 2, 4, 6, 8, 12, 16, 17, 32, 48, 64, 128, 257]
    weights = [normal(rng, 7, width) for width in widths]
    products = [builder.matmul(a, w, w[0]) for w in weights]
    products += [builder.matmul(a, b[:, :width]) for width in (3, 4, 21)]
    results, (a, b) = assert_right(builder.finish(dict(enumerate(products))))
    expected = [a @ w + w[0] for w in weights] + [a @ b[:, :width] for width in (3, 4, 21)]
    for got, right in zip(results, expected, strict=True):
        assert_close(got, right)


@pytest.mark.parametrize("known", ["a", "b", "neither"])
@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((2, 3, 4, 5), (3, 5, 6)),
        ((4, 5), (2, 1, 5, 6)),
        ((2, 1, 4, 5), (3, 5, 1)),
        ((70, 2, 3), (70, 3, 2)),
        ((1, 700), (700, 1)),
        ((3, 0), (0, 2)),
        ((0, 3), (3, 2)),
    ],
)
def test_leading_axes_broadcast(builder, rng, left, right, known):
    a = normal(rng, *left) if known == "a" else builder.input("a", left)
    b = normal(rng, *right) if known == "b" else builder.input("b", right)
    computation = builder.finish({"y": builder.matmul(a, b)})
    [got], inputs = assert_right(computation)
    values = {"a": a, "b": b} | dict(zip(computation.inputs, inputs, strict=True))
    assert_close(got, values["a"] @ values["b"])


@pytest.mark.parametrize(("length", "taps"), [(4, 3), (40, 5), (90, 81)])
def test_a_padded_convolution_over_two_sources(builder, rng, length, taps):
    def windows(x, y, zero):
        padded = np.pad(np.concatenate([x, y.T]), [(0, 0), (taps // 2,) * 2], constant_values=zero)
        return sliding_window_view(padded, taps, axis=1).swapaxes(0, 1).reshape(length, -1)

    x = builder.input("x", (3, length))
    y = builder.input("y", (length, 2))
    weights = normal(rng, 5 * taps, 9)
    product = builder.matmul(builder.move(windows, x, y, 0.0), weights)
    [got], inputs = assert_right(builder.finish({"y": product}))
    assert_close(got, windows(*inputs, 0) @ weights)


@pytest.mark.parametrize("function", ["add", "multiply", "maximum", "minimum"])
@pytest.mark.parametrize("shape", [(1, 1), (5, 40), (131, 3), (600, 17), (9000, 1)])
def test_reductions(builder, function, shape):
    x = builder.input("x", shape)
    y = builder.reduce(function, x * 0.001 + 1, [0])
    [got], [x] = assert_right(builder.finish({"y": y}))
    assert_close(got, getattr(np, function).reduce(x.astype(float) * 0.001 + 1))


@pytest.mark.parametrize("inverse", [False, True])
@pytest.mark.parametrize(("n", "parts"), [(1, 1), (12, 2), (37, 1), (320, 2), (512, 1)])
def test_the_fourier_transform(builder, n, parts, inverse):
    x = builder.input("x", (2, n, parts))
    [got], [x] = assert_right(builder.finish({"y": fourier.dft(x, inverse)}))
    right = (np.fft.ifft if inverse else np.fft.fft)(x @ [1, 1j][:parts])
    assert_close(got @ [1, 1j], right)


def test_fused_cells_agree_with_the_equations(builder, rng):
    plain = recurrence.CellFunctions(gate=lambda x: builder.apply("sigmoid", x))
    sums = builder.input("sums", (5, 2, 3, 4 * 6))
    h = builder.input("h", (2, 3, 6))
    weights = normal(rng, 2, 6, 4 * 6)
    bias = normal(rng, 2, 1, 6)
    outputs = []
    for functions in recurrence.USUAL, plain:
        outputs += recurrence.lstm(sums, weights, h, -h, functions=functions)
        outputs.append(recurrence.gru(sums[..., :18], weights[..., :18], h, True, bias, functions))
    results, _ = assert_right(builder.finish(dict(enumerate(outputs))))
    assert_close(np.array(results[:3]), np.array(results[3:]))


@pytest.mark.parametrize(("outer", "inner"), FUSED)
def test_fusing_two_maps_keeps_their_bits(builder, rng, outer, inner):
    x = builder.input("x", (5, 50))
    first = builder.apply(inner, *(x[n] for n in range(FUNCTIONS[inner].arity)))
    second = builder.apply(outer, first, *(x[n + 2] for n in range(1, FUNCTIONS[outer].arity)))
    fused = builder.finish({"y": second})
    apart = builder.finish({"y": second, "kept": first})
    assert [len(optimise(each).nodes) for each in (fused, apart)] == [1, 2]
    inputs = [normal(rng, 1, 5, 50)]
    results = [run(SlotRunner(each), inputs)[0] for each in (fused, apart)]
    np.testing.assert_array_equal(*results)


def test_a_batch_norm_goes_into_the_weights_and_unused_columns_go(builder, rng):
    x = builder.input("x", (2, 7, 5))
    scale, shift = normal(rng, 2, 2, 1, 9)
    y = (builder.matmul(x, normal(rng, 2, 5, 9))[..., :4] - 1) * scale[..., :4] + shift[..., :4]
    computation = builder.finish({"y": y})
    nodes = optimise(computation).nodes
    assert [(type(node), node.out.shape) for node in nodes] == [(SlotProduct, (7, 4))] * 2
    assert_right(computation)


def test_an_id_outside_the_table_spoils_only_its_own_run(builder, rng):
    table = normal(rng, 10, 3, 7)
    runner = with_both_forms(builder.finish({"y": builder.lookup(table, builder.input("id", ()))}))
    good = [0, 9, -1, -10, 4]
    ids = np.array([*good, 10, -11, np.nan, np.inf, -3e38], np.float32)
    [together] = run(runner, [ids])
    alone = np.concatenate([run(runner, [ids[n : n + 1]])[0] for n in range(len(ids))])
    for rows in together, alone:
        np.testing.assert_array_equal(rows[:5], table[good])
        assert np.isnan(rows[5:]).all()


def random_step(builder, rng, values):
    """One more matrix, from the earlier ones."""
    x, other = (values[index] for index in rng.integers(len(values), size=2))
    rows, columns = x.shape
    like_x = builder.move(lambda slots: np.resize(slots, x.shape), other)
    match rng.integers(10):
        case 0:
            return x.transpose()
        case 1:
            return x[rng.integers(rows) :: rng.integers(1, 3), rng.integers(columns) :]
        case 2:
            return builder.move(lambda *slots: np.concatenate(slots, axis=1), x, like_x)
        case 3:
            fill = rng.choice([0.0, 0.5])
            return builder.move(lambda slots, k: np.pad(slots, 1, constant_values=k), x, fill)
        case 4:
            return builder.matmul(x, normal(rng, columns, rng.integers(1, 50)) / columns**0.5)
        case 5:
            return builder.apply("tanh", builder.matmul(x, like_x.transpose()) / columns)
        case 6:
            axis = rng.integers(2)
            total = builder.reduce(rng.choice(["add", "maximum"]), x, [axis], keepdims=True)
            return x - total / x.shape[axis]
        case 7:
            return x * normal(rng, columns) + normal(rng, rng.choice([1, rows]), 1)
        case 8:
            return builder.apply("sigmoid", x) * like_x
    return builder.apply(rng.choice(["add", "subtract", "maximum"]), x, like_x)


@pytest.mark.parametrize("seed", range(100))
def test_random_computations(builder, seed):
    rng = np.random.default_rng(seed)
    values = [builder.input(name, rng.integers(1, 40, 2).tolist()) for name in "ab"]
    for _ in range(25):
        values.append(random_step(builder, rng, values[-5:]))
    outputs = [*values[-3:], values[rng.integers(len(values))], normal(rng, 3)]
    assert_right(builder.finish(dict(enumerate(outputs))))


@pytest.mark.parametrize("use", [np.asarray, np.tanh, bool, lambda x: np.concatenate([x, x])])
def test_numpy_refuses_a_tensor(builder, use):
    with pytest.raises(TypeError):
        use(builder.input("x", (3,)))


@pytest.mark.parametrize(
    "grow",
    [
        lambda builder, x: builder.input("y", (10**6, 10**6)),
        lambda builder, x: x[:, None] + x,
        lambda builder, x: builder.tensor(np.broadcast_to(1.0, (10**6, 10**6))),
        lambda builder, x: builder.matmul(x[None], np.broadcast_to(1.0, (10**5, 10**6))),
        lambda builder, x: builder.matmul(x[:, None], x[None]),
        lambda builder, x: builder.lookup(np.broadcast_to(1.0, (10**6, 10**6)), x[0]),
        lambda builder, x: fourier.dft(x[:99991, None]),
        lambda builder, x: [x[n] + 1 for n in range(10**5)],
        lambda builder, x: builder.tensor(np.arange(10**6)),
    ],
)
def test_what_is_too_large_is_refused_before_it_is_allocated(builder, grow):
    with pytest.raises(ProgramTooLargeError):
        grow(builder, builder.input("x", (10**5,)))


@pytest.mark.parametrize("shape", [(3, 40), (16, 16), (5, 70), (37, 21)])
def test_transposed_tensors_with_constants_among_them(builder, shape):
    x = builder.input("x", shape)
    padded = builder.move(lambda x, fill: np.pad(x, 1, constant_values=fill), x, 2.0)
    outputs = {"turned": padded.swapaxes(0, 1), "sums": builder.reduce("add", padded, [1])}
    (turned, sums), (x,) = assert_right(builder.finish(outputs))
    padded = np.pad(x, 1, constant_values=2)
    np.testing.assert_array_equal(turned, padded.T)
    assert_close(sums, padded.sum(1))


def test_a_map_over_repeats_is_computed_once(builder):
    repeated = builder.move(lambda x: np.broadcast_to(x, (50, 3)), builder.input("x", (3,)))
    computation = builder.finish({"y": builder.apply("tanh", repeated)})
    assert [node.out.size for node in computation.nodes] == [3]
    (y,), (x,) = assert_right(computation)
    assert_close(y, np.tile(np.tanh(x), (50, 1)))
