"""Each element-wise function of a slot program, through its kernel, against float64."""

import numpy as np
import pytest

from rnncell.cpu.slots.building.builder import ARITY, ProgramBuilder
from rnncell.cpu.slots.runner import SlotRunner
from tests.slots.reference import function_named

WIDTH = 64  # elements in a run
SMALLEST = float(np.finfo(np.float32).tiny)  # smaller numbers count as zero
LARGEST = float(np.finfo(np.float32).max)
SPECIAL = [0.0, -0.0, 0.5, -0.5, 1, -1, 1.5, 2, -2, 2.5, 3, -3, np.inf, -np.inf, np.nan]

# The error that each may have: a share of its result, and an amount on top of that.
ROUNDED = (2**-24, 0)
EXACT = "abs floor ceil round trunc maximum minimum less less_equal equal where"
ERRORS = {
    **dict.fromkeys(EXACT.split(), (0, 0)),
    **dict.fromkeys(["sqrt", "add", "subtract", "multiply", "divide", "prelu"], ROUNDED),
    **dict.fromkeys(["exp", "expm1", "sigmoid", "tanh", "softplus", "elu"], (3e-6, 0)),
    **dict.fromkeys(["log", "atan", "erf"], (1e-6, 0)),
    **dict.fromkeys(["sin", "cos"], (1e-6, 2e-8)),
    "power": (2e-5, 0),  # exp(y log x): log's error grows with the result's exponent
}


def through_kernel(function, operands):
    builder = ProgramBuilder()
    inputs = [builder.input(f"x{index}", (WIDTH,)) for index in range(len(operands))]
    runner = SlotRunner(builder.finish({"y": builder.apply(function, *inputs)}))
    count = len(operands[0])
    runs = -(-count // WIDTH)
    arrays = [np.resize(operand, (runs, WIDTH)) for operand in operands]
    y = np.empty((runs, WIDTH), np.float32)
    runner.run((*arrays, y), runs)
    return y.ravel()[:count]


def drawn(rng, count):
    """Half of them ordinary, and half from all of float32's range."""
    ordinary = rng.standard_normal(count) * rng.choice([0.01, 1, 5, 40], count)
    extreme = rng.choice([-1, 1], count) * 10 ** rng.uniform(-37, 38, count)
    return np.where(rng.random(count) < 0.5, ordinary, extreme).astype(np.float32)


def special(arity):
    """Every combination of the special values."""
    return [each.ravel() for each in np.meshgrid(*[np.float32(SPECIAL)] * arity)]


@pytest.mark.parametrize("kind", ["drawn", "special"])
@pytest.mark.parametrize("function", sorted(ARITY.keys() - {"multiply_add"}))
@np.errstate(all="ignore")
def test_function_is_within_its_error(function, kind):
    rng = np.random.default_rng(0)
    arity = ARITY[function]
    operands = special(arity) if kind == "special" else [drawn(rng, 20_000) for _ in range(arity)]
    if function == "elu":
        operands[1] = np.full_like(operands[1], 1.5)  # alpha is an attribute, and ordinary
    got = through_kernel(function, operands).astype(float)
    right = np.asarray(function_named(function)(*(each.astype(float) for each in operands)), float)

    share, amount = ERRORS[function]
    is_close = np.abs(got - right) <= share * np.abs(right) + amount + 2 * SMALLEST
    overflows = np.isinf(got) & (right / got == 0) & (np.sign(got) * right >= LARGEST * (1 - share))
    is_same = (got == right) | (np.isnan(got) & np.isnan(right))
    is_right = np.where(np.isfinite(right), is_close | overflows, is_same)
    cases = np.stack([*operands, got, right], -1)
    assert cases[~is_right][:5].tolist() == []


def test_multiply_add_rounds_twice_so_that_fusing_changes_no_bits():
    rng = np.random.default_rng(0)
    a, b, c = rng.standard_normal((3, 5000), np.float32)
    np.testing.assert_array_equal(through_kernel("multiply_add", [a, b, c]), a * b + c)
