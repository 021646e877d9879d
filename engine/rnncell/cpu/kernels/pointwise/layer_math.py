"""The pointwise kernels of the layers around the cell. Each makes `y` of `x`, or `dx` of `dy`."""

import functools
import math
import operator
from collections.abc import Callable

from rnncell.cpu.emit.vector import F32, I64, Variable, Vec
from rnncell.cpu.kernels.activations import ACTIVATIONS, exp
from rnncell.cpu.kernels.pointwise.operands import Pointwise, Row, Strip, pointwise


def _kernel(operands: str) -> Callable[[Callable[[Row], None]], Pointwise]:
    return lambda body: pointwise(body.__name__, operands, body)


def _fold(
    row: Row, term: Callable[[Strip], Vec], combine: Callable[[Vec, Vec], Vec], neutral: float
) -> Vec:
    """A term of each real value in the row, combined; the result is in every lane."""
    total = Variable(row.emit.vec(neutral))
    for at in row.strips():
        total.set(combine(total.get(), at.real.select(term(at), neutral)))
    return total.get().across(combine)


def _sum(row: Row, term: Callable[[Strip], Vec]) -> Vec:
    return _fold(row, term, operator.add, 0)


def _largest(row: Row) -> Vec:
    return _fold(row, lambda at: at["x"], Vec.at_least, -math.inf)


@functools.cache
def activation(name: str) -> Pointwise:
    def body(row: Row) -> None:
        alpha = row.scalar("constants")
        for at in row.strips():
            at["y"] = ACTIVATIONS[name].value(at["x"], alpha, alpha)

    return pointwise(name, "x y constants", body)


@functools.cache
def activation_backward(name: str) -> Pointwise:
    def body(row: Row) -> None:
        alpha = row.scalar("constants")
        for at in row.strips():
            at["dx"] = at["dy"] * ACTIVATIONS[name].slope(at["y"], alpha)

    return pointwise(f"{name}_backward", "y dy dx constants", body)


@_kernel("x y")
def softmax(row: Row) -> None:
    largest = _largest(row)
    for at in row.strips():
        at["y"] = at.real.select(exp(at["x"] - largest), 0)
    total = _sum(row, lambda at: at["y"])
    for at in row.strips():
        at["y"] = at["y"] / total


@_kernel("y dy dx")
def softmax_backward(row: Row) -> None:
    shared = _sum(row, lambda at: at["dy"] * at["y"])
    for at in row.strips():
        at["dx"] = at["y"] * (at["dy"] - shared)


@_kernel("x y")
def log_softmax(row: Row) -> None:
    emit = row.emit
    largest = _largest(row)
    total = _sum(row, lambda at: exp(at["x"] - largest))
    logarithm = Vec(emit, emit.broadcast(emit.call("llvm.log.f32", F32, total.first)))
    for at in row.strips():
        at["y"] = at.real.select(at["x"] - largest - logarithm, 0)


@_kernel("y dy dx")
def log_softmax_backward(row: Row) -> None:
    shared = _sum(row, lambda at: at["dy"])
    for at in row.strips():
        at["dx"] = at.real.select(at["dy"] - exp(at["y"]) * shared, 0)


@_kernel("x y scale shift")
def affine(row: Row) -> None:
    for at in row.strips():
        at["y"] = at["x"].fma(at["scale"], at["shift"])


@_kernel("dy dx scale")
def affine_backward(row: Row) -> None:
    for at in row.strips():
        at["dx"] = at["dy"] * at["scale"]


@_kernel("left right y")
def multiply(row: Row) -> None:
    for at in row.strips():
        at["y"] = at["left"] * at["right"]


@_kernel("x y scale shift constants")
def layer_norm(row: Row) -> None:
    count = row.emit.real(row.width)
    mean = _sum(row, lambda at: at["x"]) / count
    variance = _sum(row, lambda at: (at["x"] - mean) * (at["x"] - mean)) / count
    deviation = _finite((variance + row.scalar("constants")).sqrt())
    for at in row.strips():
        at["y"] = ((at["x"] - mean) / deviation).fma(at["scale"], at["shift"])


@_kernel("x y constants")
def l2_norm(row: Row) -> None:
    norm = _finite(_sum(row, lambda at: at["x"] * at["x"]).sqrt()).at_least(row.scalar("constants"))
    for at in row.strips():
        at["y"] = at["x"] / norm


def _finite(divisor: Vec) -> Vec:
    """NaN in place of infinity, which would turn an overflow into plausible zeros."""
    return divisor + (divisor - divisor)


@_kernel("x y")
def magnitude(row: Row) -> None:
    for at in row.strips():
        real, imaginary = at.planes("x", 2)
        at["y"] = real.fma(real, imaginary * imaginary).sqrt()


@_kernel("x y")
def argmax(row: Row) -> None:
    emit = row.emit
    largest = _largest(row)
    lanes = Vec(emit, emit.floats([float(lane) for lane in range(emit.cpu.lanes)]))

    def candidate(at: Strip) -> Vec:
        first = emit.real(at.index * emit.cpu.lanes)
        index = at["x"].equals(largest).select(lanes + first, math.inf)
        return at["x"].equals(at["x"]).select(index, -1)

    winner = _fold(row, candidate, Vec.at_most, math.inf)
    row.pointer("y", "now").write(emit.builder.fptosi(winner.first, I64))
