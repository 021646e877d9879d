"""The input and output layers, as nodes."""

from dataclasses import replace

import numpy as np

from rnncell.cpu.emit.jit import Kernel
from rnncell.cpu.kernels.ops import lookups
from rnncell.cpu.kernels.pointwise import layer_math
from rnncell.cpu.kernels.pointwise.operands import Pointwise
from rnncell.cpu.planning.loop_builder import ABSENT, MOVE_WORK, TimeLoopBuilder, repeated
from rnncell.cpu.planning.nodes.node import LayerNode, gradient_rows
from rnncell.cpu.planning.packing.weight_arena import Plain, Source, WeightArena
from rnncell.cpu.runtime.alignment import padded, vectors_of
from rnncell.cpu.runtime.call_state import Rows
from rnncell.model import layers
from rnncell.model.number_types import Floats


class PointwiseNode(LayerNode):
    """A pointwise kernel over `count` values, with operands that are the same in every row."""

    def __init__(
        self,
        name: str,
        count: int,
        function: Pointwise,
        derivative: Pointwise | None = None,
        *,
        width: int | None = None,
        **constants: int,
    ) -> None:
        super().__init__(name, width or count)
        self._count = count
        self._function = function
        self._derivative = derivative
        self._constants = {operand: repeated(address) for operand, address in constants.items()}

    def forward(self, loop: TimeLoopBuilder, source: Rows, output: Rows) -> None:
        loop.map(self._function, self._count, x=source, y=output, **self._constants)

    def backward(
        self, loop: TimeLoopBuilder, source: Rows, output: Rows, gradient: Rows, pass_on: bool
    ) -> Rows:
        if pass_on:
            assert self._derivative
            operands = {"y": output, "dy": gradient, "dx": gradient}
            loop.map(self._derivative, self.width, **operands, **self._constants)
        return gradient


class ScaleNode(PointwiseNode):
    def __init__(self, name: str, width: int, layer: layers.Scale, weights: WeightArena) -> None:
        scale = weights.row(f"{name}.scale", row_source(layer.scale, width), width)
        shift = weights.row(f"{name}.shift", row_source(layer.shift, width), width)
        super().__init__(
            name, width, layer_math.affine, layer_math.affine_backward, scale=scale, shift=shift
        )
        self._layer = layer
        self.has_weights = isinstance(layer.scale, str) or isinstance(layer.shift, str)

    def backward(
        self, loop: TimeLoopBuilder, source: Rows, output: Rows, gradient: Rows, pass_on: bool
    ) -> Rows:
        for role, weight in (("scale", self._layer.scale), ("shift", self._layer.shift)):
            if loop.context.wants_weights and isinstance(weight, str):
                terms = gradient
                if role == "scale":
                    terms = loop.rows("terms*", self.width)
                    loop.map(layer_math.multiply, self.width, left=gradient, right=source, y=terms)
                total = gradient_rows(loop, f"{self.name}.{role}", weight, 1, 1, self.width)
                loop.column_sums(terms, self.width, total.address)
        return super().backward(loop, source, output, gradient, pass_on)


class LinearNode(LayerNode):
    """A product with each of the `windows` that lie one after another in a row."""

    def __init__(
        self,
        name: str,
        layer: layers.Dense | layers.Conv1d,
        dtype: str,
        weights: WeightArena,
        values: Source,
        shape: tuple[int, int],
        windows: int = 1,
    ) -> None:
        depth, units = shape
        super().__init__(name, windows * padded(units) if windows > 1 else units)
        self._windows = windows
        self.matrices = (weights.matrix(name, dtype, values, depth=depth, units=units),)
        self._bias = weights.row(f"{name}.bias", row_source(layer.bias or 0.0, units), units)

    @property
    def work(self) -> int:
        return self._windows * super().work

    def output(self, loop: TimeLoopBuilder, source: Rows) -> Rows:
        if self._windows == 1:
            return super().output(loop, source)
        return _unspaced(loop, self.name, self.width)

    def forward(self, loop: TimeLoopBuilder, source: Rows, output: Rows) -> None:
        if self._windows > 1:
            source = replace(source, stride=source.stride // self._windows)
            output = replace(output, stride=output.stride // self._windows)
        loop.multiply(self.matrices[0], source, output, self._bias, self._windows)


class DenseNode(LinearNode):
    has_weights = True

    def __init__(
        self,
        name: str,
        layer: layers.Dense,
        dtype: str,
        weights: WeightArena,
        transposed: WeightArena,
    ) -> None:
        def values(plain: Plain) -> Floats:
            return plain[layer.weight] if layer.transposed else plain[layer.weight].T

        super().__init__(name, layer, dtype, weights, values, (layer.input_size, layer.output_size))
        self._layer = layer
        self._transposed = transposed.matrix(
            name, dtype, lambda w: values(w).T, depth=layer.output_size, units=layer.input_size
        )

    def backward(
        self, loop: TimeLoopBuilder, source: Rows, output: Rows, gradient: Rows, pass_on: bool
    ) -> Rows:
        layer = self._layer
        name = self.name
        if loop.context.wants_weights:
            shape = (layer.input_size, 1, self.width)
            total = gradient_rows(loop, name, layer.weight, *shape, flip=not layer.transposed)
            bias = 0
            if layer.bias:
                bias = gradient_rows(loop, f"{name}.bias", layer.bias, 1, 1, self.width).address
            loop.weight_gradient(source, layer.input_size, gradient, self.width, total, bias)
        if not pass_on:
            return ABSENT
        return loop.multiply(
            self._transposed, gradient, loop.rows(f"d{name}.input", layer.input_size)
        )


class PickingNode(LayerNode):
    """One of the kernels that pick values by a table."""

    def __init__(self, name: str, width: int, kernel: Kernel, table: int, entries: int) -> None:
        super().__init__(name, width)
        self._kernel = kernel
        self._table = table
        self._entries = entries

    def output(self, loop: TimeLoopBuilder, source: Rows) -> Rows:
        return _unspaced(loop, self.name, self.width)

    def forward(self, loop: TimeLoopBuilder, source: Rows, output: Rows) -> None:
        op = lookups.Lookup(
            loop=loop.struct,
            source=source,
            target=output,
            table=self._table,
            entries=self._entries,
            vectors=vectors_of(self.width),
        )
        loop.add(self._kernel, op, MOVE_WORK * self.width)


def _unspaced(loop: TimeLoopBuilder, name: str, width: int) -> Rows:
    """Rows without a gap between them, so that they can be cut into equal windows."""
    stride = 4 * padded(width)
    return Rows(address=loop.reserve(name, loop.capacity * stride), stride=stride)


def row_source(given: str | float | tuple[float, ...], width: int) -> Source:
    if isinstance(given, str):
        return lambda plain: plain[given]
    return lambda _: np.broadcast_to(np.array(given, np.float32), width)
