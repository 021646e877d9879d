"""The pointwise kernels of the cells: loads and stores around the equations.

Forward, `z` holds the input's products with the bias, and `sums` the phase's own product. `gates`
takes the activations that backward needs. Backward, `dy` is what reaches h from outside the
recurrence, `sums` what the phase's product brings, `carry` what bypasses the product, and `dz` the
gradient of z. `constants` holds the numbers of `CONSTANTS`.
"""

import functools
from collections.abc import Callable
from dataclasses import astuple, dataclass

from rnncell.cpu.emit.vector import Vec
from rnncell.cpu.kernels.activations import ACTIVATIONS
from rnncell.cpu.kernels.pointwise.operands import Pointwise, Row, Strip, pointwise
from rnncell.model import equations

CONSTANTS = ("activation_alpha", "activation_beta", "gate_alpha", "gate_beta", "clip")


@dataclass(frozen=True)
class Form:
    """The options that change a cell's instructions. Their numbers are run-time values."""

    activation: str
    gate_activation: str
    clip: bool
    peephole: bool
    projection: bool
    attention: bool


Specializer = Callable[[Form], Pointwise]


def _constant(row: Row, name: str) -> Vec:
    return row.scalar("constants", CONSTANTS.index(name))


class _Activation:
    """An activation with its parameters, and perhaps a clip before it."""

    def __init__(self, row: Row, name: str, role: str, clip: bool) -> None:
        self._activation = ACTIVATIONS[name]
        self._alpha = _constant(row, f"{role}_alpha")
        self._beta = _constant(row, f"{role}_beta")
        bound = _constant(row, "clip")
        self._bounds = (-bound, bound) if clip else None
        self._ends = [self._unclipped(end) for end in self._bounds or ()]

    def _unclipped(self, x: Vec) -> Vec:
        return self._activation.value(x, self._alpha, self._beta)

    def __call__(self, x: Vec) -> Vec:
        if self._bounds:
            x = x.at_least(self._bounds[0]).at_most(self._bounds[1])
        return self._unclipped(x)

    def slope(self, y: Vec) -> Vec:
        slope = self._activation.slope(y, self._alpha)
        if self._ends:  # a clipped sum gave exactly the value of one end
            return (y.equals(self._ends[0]) | y.equals(self._ends[1])).select(0, slope)
        return slope


class _CellMath:
    def __init__(self, form: Form, row: Row) -> None:
        self.form = form
        self.gate = _Activation(row, form.gate_activation, "gate", form.clip)
        self.candidate = _Activation(row, form.activation, "activation", form.clip)
        self.squash = _Activation(row, form.activation, "activation", clip=False)
        self.attention = row.scalar("attention") if form.attention else None

    def peephole(self, at: Strip) -> tuple[Vec, Vec, Vec] | None:
        if not self.form.peephole:
            return None
        i, f, o = at.planes("peephole", 3)
        return i, f, o


def _phase(operands: str) -> Callable[[Callable[[_CellMath, Strip], None]], Specializer]:
    def define(body: Callable[[_CellMath, Strip], None]) -> Specializer:
        @functools.cache
        def specialize(form: Form) -> Pointwise:
            def each_strip(row: Row) -> None:
                cell = _CellMath(form, row)
                for strip in row.strips():
                    body(cell, strip)

            options = (int(o) if isinstance(o, bool) else o for o in astuple(form))
            name = "_".join(map(str, (body.__name__, *options)))
            return pointwise(name, f"constants attention sums {operands}", each_strip)

        return specialize

    return define


@_phase("z h")
def rnn(cell: _CellMath, at: Strip) -> None:
    at["h"] = equations.rnn(cell.candidate, at["z"] + at.carried["sums"])


@_phase("h dy dz")
def rnn_backward(cell: _CellMath, at: Strip) -> None:
    dh = at["dy"] + at.carried["sums"]
    at.set_real_planes("dz", equations.rnn_backward(cell.candidate.slope, at["h"], dh))


@_phase("z unprojected c peephole gates")
def lstm(cell: _CellMath, at: Strip) -> None:
    pairs = zip(at.interleaved("z", 4), at.carried.interleaved("sums", 4), strict=True)
    i, g, f, o = (z + recurrent for z, recurrent in pairs)
    at["unprojected"], at["c"], gates = equations.lstm(
        cell.gate, cell.candidate, cell.squash, (i, g, f, o), at.before["c"], cell.peephole(at)
    )
    at.offer_planes("gates", *gates)


@_phase("c peephole gates dy carry dz dpeephole")
def lstm_backward(cell: _CellMath, at: Strip) -> None:
    dh = at.carried["sums"] if cell.form.projection else at["dy"] + at.carried["sums"]
    c_before = at.before["c"]
    (di, dg, df, do), dc = equations.lstm_backward(
        cell.gate.slope,
        cell.candidate.slope,
        cell.squash.slope,
        at.planes("gates", 5),
        c_before,
        cell.peephole(at),
        dh,
        at.carried["carry"],
    )
    at.carried["carry"] = dc
    at.set_real_planes("dz", di, dg, df, do)
    if cell.form.peephole:
        at.offer_planes("dpeephole", di * c_before, df * c_before, do * at["c"])


@_phase("h")
def projection(cell: _CellMath, at: Strip) -> None:
    at["h"] = at.carried["sums"]


@_phase("dy dh")
def projection_backward(cell: _CellMath, at: Strip) -> None:
    at.set_real_planes("dh", at["dy"] + at.carried["sums"])


@_phase("z h b_x gates")
def linear_gru(cell: _CellMath, at: Strip) -> None:
    z_r, z_u, z_n = at.interleaved("z", 3)
    r, u, recurrent_n = at.carried.interleaved("sums", 3)
    recurrent_n += at["b_x"]
    r, u, reset = equations.gru_gates(cell.gate, z_r + r, z_u + u, recurrent_n)
    at["h"], n = equations.gru_update(
        cell.candidate, z_n + reset, u, at.before["h"], cell.attention
    )
    at.offer_planes("gates", r, u, n, recurrent_n)


def _gru_update_backward(cell: _CellMath, at: Strip, u: Vec, n: Vec) -> tuple[Vec, Vec]:
    dh = at["dy"] + at.carried["sums"] + at.carried["carry"]
    du, dn, at.carried["carry"], dattention = equations.gru_update_backward(
        cell.gate.slope, cell.candidate.slope, n, u, at.before["h"], cell.attention, dh
    )
    if cell.form.attention:
        at.offer_planes("dattention", dattention)
    return du, dn


@_phase("h gates dy carry dz dsums dattention")
def linear_gru_backward(cell: _CellMath, at: Strip) -> None:
    r, u, n, recurrent_n = at.planes("gates", 4)
    du, dn = _gru_update_backward(cell, at, u, n)
    dr, drecurrent_n = equations.gru_gates_backward(cell.gate.slope, r, recurrent_n, dn)
    at.set_real_planes("dz", dr, du, dn)
    at.set_real_planes("dsums", dr, du, drecurrent_n)


@_phase("z h gates")
def gru_reset(cell: _CellMath, at: Strip) -> None:
    z_r, z_u, _ = at.interleaved("z", 3)
    r, u = at.carried.interleaved("sums", 2)
    r, u, reset_h = equations.gru_gates(cell.gate, z_r + r, z_u + u, at.before["h"])
    at.set_planes("gates", r, u, None, reset_h)


@_phase("z h gates")
def gru_update(cell: _CellMath, at: Strip) -> None:
    _, _, z_n = at.interleaved("z", 3)
    _, u = at.planes("gates", 2)
    n = z_n + at.carried["sums"]
    at["h"], n = equations.gru_update(cell.candidate, n, u, at.before["h"], cell.attention)
    at.set_planes("gates", None, None, n)


@_phase("h gates dy carry dz dattention")
def gru_update_backward(cell: _CellMath, at: Strip) -> None:
    _, u, n = at.planes("gates", 3)
    at.set_real_planes("dz", None, *_gru_update_backward(cell, at, u, n))


@_phase("h gates carry dz")
def gru_reset_backward(cell: _CellMath, at: Strip) -> None:
    dr, dh = equations.gru_gates_backward(
        cell.gate.slope, at["gates"], at.before["h"], at.carried["sums"]
    )
    at.set_real_planes("dz", dr)
    at.carried["carry"] = at.carried["carry"] + dh
