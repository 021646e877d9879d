"""Each cell's arithmetic and its derivative, free of loads and stores.

Values may be CPU vectors or GPU scalars. The forward equations use no literals, which numba
would widen to float64.

- `gate` and `candidate` are the cell's two activations, each with the clip before it.
- `squash` is the candidate's activation without the clip.
- A `*_slope` takes an activation's result, and gives its derivative there.
- A variable such as `i` holds the gate's weighted sum at first, and its activation after that.
"""

from collections.abc import Callable
from typing import Protocol, Self


class Number(Protocol):
    def __add__(self, other: Self, /) -> Self: ...
    def __sub__(self, other: Self, /) -> Self: ...
    def __mul__(self, other: Self, /) -> Self: ...
    def __neg__(self) -> Self: ...


type Function[V] = Callable[[V], V]


def rnn[V: Number](candidate: Function[V], h: V) -> V:
    return candidate(h)


def rnn_backward[V: Number](candidate_slope: Function[V], h: V, dh: V) -> V:
    return dh * candidate_slope(h)


def lstm[V: Number](
    gate: Function[V],
    candidate: Function[V],
    squash: Function[V],
    sums: tuple[V, V, V, V],
    c: V,
    peephole: tuple[V, V, V] | None,
) -> tuple[V, V, tuple[V, V, V, V, V]]:
    """The new h (before any projection), the new c, and (i, g, f, o, squash(c))."""
    i, g, f, o = sums
    if peephole is not None:
        i, f = i + peephole[0] * c, f + peephole[1] * c
    i, g, f = gate(i), candidate(g), gate(f)
    c = f * c + i * g
    if peephole is not None:
        o = o + peephole[2] * c
    o, squashed = gate(o), squash(c)
    return o * squashed, c, (i, g, f, o, squashed)


def lstm_backward[V: Number](
    gate_slope: Function[V],
    candidate_slope: Function[V],
    squash_slope: Function[V],
    gates: tuple[V, ...],
    c_before: V,
    peephole: tuple[V, V, V] | None,
    dh: V,
    dc: V,
) -> tuple[tuple[V, V, V, V], V]:
    """The gradients of the sums, and of the earlier c."""
    i, g, f, o, squashed = gates
    do = dh * squashed * gate_slope(o)
    dc = dc + dh * o * squash_slope(squashed)
    if peephole is not None:
        dc = dc + do * peephole[2]
    di = dc * g * gate_slope(i)
    dg = dc * i * candidate_slope(g)
    df = dc * c_before * gate_slope(f)
    dc = dc * f
    if peephole is not None:
        dc = dc + di * peephole[0] + df * peephole[1]
    return (di, dg, df, do), dc


def gru_gates[V: Number](gate: Function[V], r: V, u: V, resettable: V) -> tuple[V, V, V]:
    """r, u, and what r lets through: h or, with linear_before_reset, h @ R_n + b_x."""
    r = gate(r)
    return r, gate(u), r * resettable


def gru_gates_backward[V: Number](
    gate_slope: Function[V], r: V, resettable: V, dreset: V
) -> tuple[V, V]:
    """The gradients of r's sum and of `resettable`."""
    return dreset * resettable * gate_slope(r), dreset * r


def gru_update[V: Number](
    candidate: Function[V], n: V, u: V, h: V, attention: V | None
) -> tuple[V, V]:
    """The new h, and n."""
    n = candidate(n)
    if attention is not None:
        u = u - attention * u
    return u * h + (n - u * n), n


def gru_update_backward[V: Number](
    gate_slope: Function[V],
    candidate_slope: Function[V],
    n: V,
    u: V,
    h_before: V,
    attention: V | None,
    dh: V,
) -> tuple[V, V, V, V]:
    """The gradients of u's and n's sums, of the earlier h, and this unit's share of attention's."""
    du = dh * (h_before - n)
    dattention = -(du * u)
    kept = dh * u
    if attention is not None:
        du, kept = du - attention * du, kept - attention * kept
    return du * gate_slope(u), (dh - kept) * candidate_slope(n), kept, dattention
