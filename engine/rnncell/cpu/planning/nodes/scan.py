"""One layer in one direction: its packed weights, and its ops in both passes."""

from dataclasses import dataclass, replace

import numpy as np

from rnncell.cpu.kernels.ops import transfer
from rnncell.cpu.kernels.ops.phase import EARLIER, LATER, SAME
from rnncell.cpu.kernels.pointwise import cell_gates as gates
from rnncell.cpu.kernels.pointwise.cell_gates import Specializer
from rnncell.cpu.planning.loop_builder import ABSENT, ChainBuilder, from_column, repeated
from rnncell.cpu.planning.memory import padded
from rnncell.cpu.planning.nodes.node import Node, gradient_rows
from rnncell.cpu.planning.scheduling.pipeline_cut import Piece
from rnncell.cpu.planning.slices import caller_port, state_port
from rnncell.cpu.planning.weight_arena import Matrix, Plain, Store, pad
from rnncell.cpu.runtime.call_state import Rows
from rnncell.model.descriptor import Descriptor, Scan
from rnncell.model.number_types import Floats
from rnncell.model.tensors import step_tensors


@dataclass(frozen=True)
class _Product:
    """A product that each step takes, with some gates of one weight, and the kernels around it.

    `operand` and `gradient` name the rows that it multiplies going forward and going backward, and
    `plane` says where in the operand it starts. `after` follows it going forward, and `derivative`
    yields its gradient going backward.
    """

    weight: str
    gates: range
    operand: str
    gradient: str
    after: Specializer
    derivative: Specializer
    plane: int = 0


def _products(descriptor: Descriptor) -> list[_Product]:
    if descriptor.kind == "rnn":
        return [_Product("r", range(1), "h", "dz", gates.rnn, gates.rnn_backward)]
    if descriptor.kind == "lstm":
        lstm = _Product("r", range(4), "h", "dz", gates.lstm, gates.lstm_backward)
        projection = _Product(
            "wp", range(1), "unprojected", "dh", gates.projection, gates.projection_backward
        )
        return [lstm, projection] if descriptor.projection_size else [lstm]
    if descriptor.linear_before_reset:
        return [_Product("r", range(3), "h", "dsums", gates.linear_gru, gates.linear_gru_backward)]
    return [
        _Product("r", range(2), "h", "dz", gates.gru_reset, gates.gru_reset_backward),
        _Product("r", range(2, 3), "gates", "dz", gates.gru_update, gates.gru_update_backward, 3),
    ]


class Recurrent(Node):
    has_weights = True

    def __init__(self, descriptor: Descriptor, scan: Scan, store: Store, transposed: Store) -> None:
        super().__init__("h" + scan.suffix, descriptor.state_size)
        self._descriptor, self._scan = descriptor, scan
        self._units, self._gates = descriptor.hidden_size, len(descriptor.gates)
        self._plane = padded(self._units)
        self._products = _products(descriptor)
        self._planes = [name for name in step_tensors(descriptor) if name not in ("h", "c")]
        self._form = gates.Form(
            descriptor.activation,
            descriptor.gate_activation,
            clip=descriptor.clip is not None,
            peephole=descriptor.peephole,
            projection=descriptor.projection_size is not None,
            attention=descriptor.attention,
        )
        self._attention = caller_port(descriptor, "attention") if descriptor.attention else None
        self._step_ports = {
            name: caller_port(descriptor, name + scan.suffix) for name in step_tensors(descriptor)
        }

        first_dtype = descriptor.input_product_dtype if scan.layer == 0 else None
        wanted = [("w", range(self._gates), first_dtype or descriptor.dtype)]
        wanted += [(product.weight, product.gates, descriptor.dtype) for product in self._products]
        pairs = [self._matrices(store, transposed, *each) for each in wanted]
        self.matrices, self._transposed = zip(*pairs, strict=True)

        self._bias = store.row("b" + scan.suffix, self._full_bias, self._units, self._gates)
        self._constants = {"constants": repeated(store.numbers("constants", *_numbers(descriptor)))}
        if descriptor.kind == "gru" and descriptor.linear_before_reset:
            b_x = "b_x" + scan.suffix
            self._constants["b_x"] = repeated(store.row(b_x, lambda w: w[b_x], self._units))
        if descriptor.peephole:
            name = "p" + scan.suffix
            address = store.array(name, 12 * self._plane, lambda w: pad(w[name].reshape(3, -1)))
            self._constants["peephole"] = repeated(address)
        if descriptor.attention:
            ones = np.ones(self._units, np.float32)
            self._summing = transposed.matrix(
                "ones", "float32", lambda _: ones, depth=self._units, units=1
            )

    def _shape(self, weight: str) -> tuple[int, int, int]:
        """Rows, gates and units."""
        if weight == "wp":
            return self._units, 1, self.width
        return self._scan.input_size if weight == "w" else self.width, self._gates, self._units

    def _matrices(
        self, store: Store, transposed: Store, weight: str, chosen: range, dtype: str
    ) -> tuple[Matrix, Matrix]:
        name, (rows, count, units) = weight + self._scan.suffix, self._shape(weight)

        def values(plain: Plain) -> Floats:
            return plain[name].reshape(rows, count, units)[:, chosen.start : chosen.stop]

        region = f"{name}:{chosen.start}"
        forward = store.matrix(region, dtype, values, depth=rows, gates=len(chosen), units=units)
        return forward, transposed.matrix(
            region,
            dtype,
            lambda plain: pad(values(plain)).reshape(rows, -1).T,
            depth=forward.columns,
            units=rows,
        )

    def _full_bias(self, plain: Plain) -> Floats:
        bias = plain["b" + self._scan.suffix].reshape(self._gates, -1).copy()
        if self._descriptor.forget_bias:
            bias[self._descriptor.gates.index("f")] += np.float32(self._descriptor.forget_bias)
        return bias

    @property
    def work(self) -> int:
        return super().work + self._gates_work

    @property
    def _gates_work(self) -> int:
        return 32 * self._gates * self._plane  # an activation takes as long as 32 multiply-adds

    @property
    def pieces(self) -> list[Piece]:
        inputs, *recurrent = (matrix.cost for matrix in self.matrices)
        return [Piece(inputs), Piece(sum(recurrent) + self._gates_work, is_recurrence=True)]

    def output(self, chain: ChainBuilder, source: Rows) -> Rows:
        return chain.kept(self.name, self.width, initial=True)

    def _operands(self, chain: ChainBuilder, h: Rows) -> dict[str, Rows]:
        """What the kernels of both passes see."""
        context, suffix = chain.context, self._scan.suffix
        rows = {**self._constants, "h": h, "unprojected": h}
        if self._descriptor.kind == "lstm":
            rows["c"] = chain.kept("c" + suffix, self._units, initial=True)
        if self._form.projection:
            rows["unprojected"] = chain.kept("unprojected" + suffix, self._units)
        passed_on = any(product.operand == "gates" for product in self._products)
        if self._planes and (context.workspace or context.observe or passed_on):
            rows["gates"] = chain.kept("gates" + suffix, len(self._planes) * self._plane)
        if self._attention:
            rows["attention"] = chain.read(self._attention, chain.rows("attention*", 1))
        return rows

    def _operand(self, product: _Product, rows: dict[str, Rows]) -> Rows:
        return from_column(rows[product.operand], product.plane * self._plane)

    def forward(self, chain: ChainBuilder, source: Rows, output: Rows) -> None:
        inputs, *recurrent = self.matrices
        z = chain.multiply(inputs, source, chain.rows("z*", inputs.columns), self._bias)

        rows, index = {"z": chain.next_piece(z)}, self._scan.state
        rows |= self._operands(chain, output)
        states = {"h": self.width} | ({"c": self._units} if "c" in rows else {})
        for name, width in states.items():
            chain.read(state_port(f"{name}0", width, index, transfer.INITIAL), rows[name])
            if chain.context.workspace is None and chain.context.schedule.has_many_runs:
                chain.shift(transfer.run_carry, rows[name], rows[name], width)

        chain.recur(
            [
                chain.step(
                    matrix,
                    self._operand(product, rows),
                    SAME if number else EARLIER,
                    product.after(self._form),
                    rows,
                    banded=len(recurrent) == 1,
                )
                for number, (product, matrix) in enumerate(
                    zip(self._products, recurrent, strict=True)
                )
            ]
        )

        if chain.context.observe:
            for number, name in enumerate(self._planes):
                rows[name] = from_column(rows["gates"], number * self._plane)
            for name, port in self._step_ports.items():
                chain.write(port, rows[name])
        for name, width in states.items():
            chain.write(state_port(f"{name}_n", width, index, transfer.LAST_OR_INITIAL), rows[name])

    def backward(
        self, chain: ChainBuilder, source: Rows, output: Rows, gradient: Rows, pass_on: bool
    ) -> Rows:
        context, suffix, index = chain.context, self._scan.suffix, self._scan.state
        rows = self._operands(chain, output) | {"dy": gradient}
        for product in self._products:
            _, count, units = self._shape(product.weight)
            rows[product.gradient] = chain.rows(f"{product.gradient}*", count * padded(units))
        rows["dz"] = chain.rows("dz*", self._gates * self._plane)
        if self._form.peephole and context.wants_weights:
            rows["dpeephole"] = chain.rows("dpeephole*", 3 * self._plane)
        if self._attention and context.wants_data:
            rows["dattention"] = chain.rows("dattention*", self._units)

        # What flows back through the first product, and what bypasses it: c's, or a GRU's h's.
        dh = chain.carried("dstate" + suffix, self.width)
        chain.read(state_port("dh_n", self.width, index, transfer.OPENING), dh)
        if self._descriptor.kind != "rnn":
            rows["carry"] = chain.carried("dcarry" + suffix, self._units)
            final = "dc_n" if "c" in rows else None
            chain.read(state_port(final, self._units, index, transfer.OPENING), rows["carry"])

        # Each product's gradient feeds the derivative of the product before it, round the step.
        chain.recur(
            [
                chain.step(
                    self._transposed[1 + number],
                    self._gradient(product, rows),
                    SAME if number else LATER,
                    self._products[number - 1].derivative(self._form),
                    rows,
                    sums=None if number else dh,
                )
                for number, product in enumerate(self._products)
            ]
        )

        dh0 = state_port("dh0", self.width, index, transfer.CLOSING)
        chain.write(dh0, dh)
        if "carry" in rows:
            dc0 = state_port("dc0", self._units, index, transfer.CLOSING)
            chain.write(dc0 if "c" in rows else replace(dh0, adds=True), rows["carry"])
        if self._attention and context.wants_data:
            first = self._scan.layer + 1 == self._descriptor.num_layers and not self._scan.direction
            total = chain.multiply(self._summing, rows["dattention"], chain.rows("dtotal*", 1))
            chain.write(replace(self._attention.gradient, adds=not first), total)
        if context.wants_weights:
            self._weight_gradients(chain, source, rows)
        if not pass_on:
            return ABSENT
        dsource = chain.rows(f"dinput{self._scan.layer % 2}*", self._scan.input_size)
        return chain.multiply(self._transposed[0], rows["dz"], dsource)

    def _gradient(self, product: _Product, rows: dict[str, Rows]) -> Rows:
        return from_column(rows[product.gradient], product.gates.start * self._plane)

    def _weight_gradients(self, chain: ChainBuilder, source: Rows, rows: dict[str, Rows]) -> None:
        def sums(weight: str, rows: int, count: int, units: int) -> Rows:
            name = weight + self._scan.suffix
            return gradient_rows(chain, name, name, rows, count, units)

        inputs, *recurrent = self.matrices
        dw, db = sums("w", *self._shape("w")), sums("b", 1, self._gates, self._units)
        chain.outer(source, inputs.depth, rows["dz"], inputs.columns, dw, db.address)

        earlier = chain.rows("earlier*", self.width)
        rows = rows | {"h": chain.shift(transfer.run_delay, rows["h"], earlier, self.width)}
        names = dict.fromkeys(product.weight for product in self._products)
        totals = {weight: sums(weight, *self._shape(weight)) for weight in names}
        for product, matrix in zip(self._products, recurrent, strict=True):
            out = from_column(totals[product.weight], product.gates.start * self._plane)
            left, right = self._operand(product, rows), self._gradient(product, rows)
            chain.outer(left, matrix.depth, right, matrix.columns, out)

        if "b_x" in rows:
            candidate = from_column(rows["dsums"], 2 * self._plane)
            chain.column_sums(candidate, self._units, sums("b_x", 1, 1, self._units).address)
        if self._form.peephole:
            dp = sums("p", 1, 3, self._units)
            chain.column_sums(rows["dpeephole"], 3 * self._plane, dp.address)


def _numbers(descriptor: Descriptor) -> list[float]:
    """In the order of `gates.CONSTANTS`."""
    return [
        descriptor.candidate_function.alpha,
        descriptor.candidate_function.beta,
        descriptor.gate_function.alpha,
        descriptor.gate_function.beta,
        descriptor.clip or 0,
    ]
