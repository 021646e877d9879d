"""One recurrent layer in one direction: its packed weights, and its ops in both passes."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from rnncell.cpu.kernels.ops import row_ops, selections
from rnncell.cpu.kernels.ops.phase import EARLIER, LATER, SAME
from rnncell.cpu.kernels.pointwise import cell_gates
from rnncell.cpu.kernels.product.panels import Matrix, pad
from rnncell.cpu.planning.loop_builder import ABSENT, TimeLoopBuilder, from_column, repeated
from rnncell.cpu.planning.nodes.node import LayerNode, gradient_rows
from rnncell.cpu.planning.packing.weight_arena import WeightArena
from rnncell.cpu.planning.scheduling.pipeline_cut import Section
from rnncell.cpu.planning.slices import TensorSlice, caller_tensor, state_slice
from rnncell.cpu.runtime.alignment import padded
from rnncell.cpu.runtime.call_state import Rows
from rnncell.model.descriptor import Descriptor, Scan
from rnncell.model.products import Product, gate_biases, scan_products
from rnncell.model.tensors import step_tensors

_ACTIVATION_WORK = 32  # multiply-adds that take as long as one


class _PhaseKernels(NamedTuple):
    forward: cell_gates.Specializer  # follows the product
    backward: cell_gates.Specializer  # gives the gradient of the product's sums ...
    gradient: str  # ... in this operand


# By the name of each product that a step can take.
_KERNELS = {
    "rnn": _PhaseKernels(cell_gates.rnn, cell_gates.rnn_backward, "dz"),
    "lstm": _PhaseKernels(cell_gates.lstm, cell_gates.lstm_backward, "dz"),
    "projection": _PhaseKernels(cell_gates.projection, cell_gates.projection_backward, "dh"),
    "linear_gru": _PhaseKernels(cell_gates.linear_gru, cell_gates.linear_gru_backward, "dsums"),
    "gru_reset": _PhaseKernels(cell_gates.gru_reset, cell_gates.gru_reset_backward, "dz"),
    "gru_update": _PhaseKernels(cell_gates.gru_update, cell_gates.gru_update_backward, "dz"),
}
_RESET_H_PLANE = 3  # of `gates`, where `cell_gates.gru_reset` puts it

Operands = dict[str, Rows]  # by the names that the kernels in `cell_gates` use


class ScanNode(LayerNode):
    """`matrices` and their transposes are those of the input product, and then of a step's."""

    has_weights = True

    def __init__(
        self, descriptor: Descriptor, scan: Scan, weights: WeightArena, transposed: WeightArena
    ) -> None:
        super().__init__("h" + scan.suffix, descriptor.state_size)
        self.scan = scan
        self._descriptor = descriptor
        self._units = descriptor.hidden_size
        self._gates = len(descriptor.gates)
        self._plane = padded(self._units)  # the columns of one gate
        self._form = cell_gates.Form(
            descriptor.activation,
            descriptor.gate_activation,
            clip=descriptor.clip is not None,
            peephole=descriptor.peephole,
            projection=descriptor.projection_size is not None,
            attention=descriptor.attention,
        )
        self._attention = caller_tensor(descriptor, "attention") if descriptor.attention else None
        self._step_tensors = {
            name: caller_tensor(descriptor, name + scan.suffix) for name in step_tensors(descriptor)
        }
        self._gate_planes = [name for name in self._step_tensors if name not in ("h", "c")]

        products = scan_products(descriptor, scan)
        self._step_products = products[1:]
        self.matrices = tuple(self._pack(weights, product) for product in products)
        self._transposed = [self._pack_transposed(transposed, product) for product in products]
        self._bias = weights.row(
            "b" + scan.suffix, lambda w: gate_biases(descriptor, w, scan), self._units, self._gates
        )
        self._constants = self._pack_constants(weights)
        if descriptor.attention:
            ones = np.ones(self._units, np.float32)
            self._summing = transposed.matrix(
                "ones", "float32", lambda _: ones, depth=self._units, units=1
            )

    def _region(self, product: Product) -> str:
        return f"{product.weight}{self.scan.suffix}:{product.gates.start}"

    def _pack(self, weights: WeightArena, product: Product) -> Matrix:
        scan = self.scan
        return weights.matrix(
            self._region(product),
            product.dtype,
            lambda plain: product.matrix(plain, scan),
            depth=product.depth,
            gates=len(product.gates),
            units=product.units,
        )

    def _pack_transposed(self, transposed: WeightArena, product: Product) -> Matrix:
        scan = self.scan
        return transposed.matrix(
            self._region(product),
            product.dtype,
            lambda plain: pad(product.matrix(plain, scan)).reshape(product.depth, -1).T,
            depth=len(product.gates) * padded(product.units),
            units=product.depth,
        )

    def _pack_constants(self, weights: WeightArena) -> Operands:
        """The operands that are the same in every row."""
        descriptor = self._descriptor
        numbers = {
            "activation_alpha": descriptor.candidate_function.alpha,
            "activation_beta": descriptor.candidate_function.beta,
            "gate_alpha": descriptor.gate_function.alpha,
            "gate_beta": descriptor.gate_function.beta,
            "clip": descriptor.clip or 0,
        }
        in_order = [numbers[name] for name in cell_gates.CONSTANTS]
        addresses = {"constants": weights.numbers("constants", *in_order)}
        if descriptor.kind == "gru" and descriptor.linear_before_reset:
            b_x = "b_x" + self.scan.suffix
            addresses["b_x"] = weights.row(b_x, lambda w: w[b_x], self._units)
        if descriptor.peephole:
            p = "p" + self.scan.suffix
            nbytes = 3 * 4 * self._plane
            addresses["peephole"] = weights.array(p, nbytes, lambda w: pad(w[p].reshape(3, -1)))
        return {name: repeated(address) for name, address in addresses.items()}

    @property
    def work(self) -> int:
        return super().work + self._gates_work

    @property
    def _gates_work(self) -> int:
        return _ACTIVATION_WORK * self._gates * self._plane

    @property
    def sections(self) -> list[Section]:
        inputs, *recurrent = (matrix.cost for matrix in self.matrices)
        return [Section(inputs), Section(sum(recurrent) + self._gates_work, is_recurrence=True)]

    def output(self, loop: TimeLoopBuilder, source: Rows) -> Rows:
        return loop.kept(self.name, self.width, initial=True)

    def _operands(self, loop: TimeLoopBuilder, h: Rows) -> Operands:
        """What the kernels of both passes see."""
        context = loop.context
        suffix = self.scan.suffix
        rows = {**self._constants, "h": h, "unprojected": h}
        if self._descriptor.kind == "lstm":
            rows["c"] = loop.kept("c" + suffix, self._units, initial=True)
        if self._form.projection:
            rows["unprojected"] = loop.kept("unprojected" + suffix, self._units)
        multiplies_gates = any(product.operand == "reset_h" for product in self._step_products)
        if self._gate_planes and (context.workspace or context.observe or multiplies_gates):
            rows["gates"] = loop.kept("gates" + suffix, len(self._gate_planes) * self._plane)
        if multiplies_gates:
            rows["reset_h"] = from_column(rows["gates"], _RESET_H_PLANE * self._plane)
        if self._attention:
            rows["attention"] = loop.read(self._attention, loop.rows("attention*", 1))
        return rows

    def _state(self, name: str | None, width: int, selection: int) -> TensorSlice:
        return state_slice(name, width, self.scan.state, selection)

    def forward(self, loop: TimeLoopBuilder, source: Rows, output: Rows) -> None:
        inputs, *recurrent = self.matrices
        z = loop.multiply(inputs, source, loop.rows("z*", inputs.columns), self._bias)

        z = loop.begin_section(z)
        rows = self._operands(loop, output) | {"z": z}
        states = {"h": self.width}
        if "c" in rows:
            states["c"] = self._units
        for name, width in states.items():
            loop.read(self._state(f"{name}0", width, selections.INITIAL), rows[name])
            if loop.context.workspace is None and loop.context.schedule.has_many_time_tiles:
                loop.copy(row_ops.run_carry, rows[name], rows[name], width)

        phases = [
            loop.step_phase(
                recurrent[number],
                rows[product.operand],
                SAME if number else EARLIER,
                _KERNELS[product.name].forward(self._form),
                rows,
                banded=len(recurrent) == 1,
            )
            for number, product in enumerate(self._step_products)
        ]
        loop.recur(phases)

        if loop.context.observe:
            for number, name in enumerate(self._gate_planes):
                rows[name] = from_column(rows["gates"], number * self._plane)
            for name, tensor in self._step_tensors.items():
                loop.write(tensor, rows[name])
        for name, width in states.items():
            loop.write(self._state(f"{name}_n", width, selections.LAST_OR_INITIAL), rows[name])

    def backward(
        self, loop: TimeLoopBuilder, source: Rows, output: Rows, gradient: Rows, pass_on: bool
    ) -> Rows:
        suffix = self.scan.suffix
        rows = self._operands(loop, output) | self._gradient_operands(loop) | {"dy": gradient}

        # What flows back through the first product, and what bypasses it: c's, or a GRU's h's.
        dh = loop.carried("dstate" + suffix, self.width)
        loop.read(self._state("dh_n", self.width, selections.OPENING), dh)
        if self._descriptor.kind != "rnn":
            rows["carry"] = loop.carried("dcarry" + suffix, self._units)
            final = "dc_n" if "c" in rows else None
            loop.read(self._state(final, self._units, selections.OPENING), rows["carry"])

        # Each product's gradient feeds the derivative of the product before it, round the step.
        phases = [
            loop.step_phase(
                self._transposed[1 + number],
                self._gradient_of(product, rows),
                SAME if number else LATER,
                _KERNELS[self._step_products[number - 1].name].backward(self._form),
                rows,
                sums=None if number else dh,
            )
            for number, product in enumerate(self._step_products)
        ]
        loop.recur(phases)

        dh0 = self._state("dh0", self.width, selections.CLOSING)
        loop.write(dh0, dh)
        if "c" in rows:
            loop.write(self._state("dc0", self._units, selections.CLOSING), rows["carry"])
        elif "carry" in rows:
            loop.write(replace(dh0, adds=True), rows["carry"])
        if self._attention and loop.context.wants_data:
            is_top = self.scan.layer == self._descriptor.num_layers - 1
            comes_first = is_top and self.scan.direction == 0
            total = loop.multiply(self._summing, rows["dattention"], loop.rows("dtotal*", 1))
            loop.write(replace(self._attention.gradient, adds=not comes_first), total)
        if loop.context.wants_weights:
            self._weight_gradients(loop, source, rows)
        if not pass_on:
            return ABSENT
        dsource = loop.rows(f"dinput{self.scan.layer % 2}*", self.scan.input_size)
        return loop.multiply(self._transposed[0], rows["dz"], dsource)

    def _gradient_operands(self, loop: TimeLoopBuilder) -> Operands:
        """The rows that only the backward kernels write."""
        widths = {
            _KERNELS[product.name].gradient: product.gates.stop * padded(product.units)
            for product in self._step_products
        }
        widths["dz"] = self._gates * self._plane
        if self._form.peephole and loop.context.wants_weights:
            widths["dpeephole"] = 3 * self._plane
        if self._attention and loop.context.wants_data:
            widths["dattention"] = self._units
        return {name: loop.rows(f"{name}*", width) for name, width in widths.items()}

    def _gradient_of(self, product: Product, rows: Operands) -> Rows:
        """The gradient of a product's sums."""
        whole = rows[_KERNELS[product.name].gradient]
        return from_column(whole, product.gates.start * self._plane)

    def _weight_gradients(self, loop: TimeLoopBuilder, source: Rows, rows: Operands) -> None:
        def sums(weight: str, depth: int, gates: int, units: int) -> Rows:
            name = weight + self.scan.suffix
            return gradient_rows(loop, name, name, depth, gates, units)

        inputs, *recurrent = self.matrices
        dw = sums("w", inputs.depth, self._gates, self._units)
        db = sums("b", 1, self._gates, self._units)
        loop.weight_gradient(source, inputs.depth, rows["dz"], inputs.columns, dw, db.address)

        earlier = loop.rows("earlier*", self.width)
        rows = rows | {"h": loop.copy(row_ops.run_delay, rows["h"], earlier, self.width)}
        # Products may share a weight. The last of them then ends at its last gate.
        shapes = {p.weight: (p.depth, p.gates.stop, p.units) for p in self._step_products}
        totals = {weight: sums(weight, *shape) for weight, shape in shapes.items()}
        for product, matrix in zip(self._step_products, recurrent, strict=True):
            out = from_column(totals[product.weight], product.gates.start * self._plane)
            dsums = self._gradient_of(product, rows)
            loop.weight_gradient(rows[product.operand], matrix.depth, dsums, matrix.columns, out)

        if "b_x" in rows:
            candidate = from_column(rows["dsums"], 2 * self._plane)
            loop.column_sums(candidate, self._units, sums("b_x", 1, 1, self._units).address)
        if self._form.peephole:
            dp = sums("p", 1, 3, self._units)
            loop.column_sums(rows["dpeephole"], 3 * self._plane, dp.address)
