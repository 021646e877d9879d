"""The layers around the cell, as nodes."""

from dataclasses import replace

import numpy as np

from rnncell.cpu.emit.jit import Kernel
from rnncell.cpu.kernels.ops import lookups
from rnncell.cpu.kernels.pointwise import layer_math as frames
from rnncell.cpu.kernels.pointwise.operands import Pointwise
from rnncell.cpu.planning.loop_builder import ABSENT, MOVE_WORK, ChainBuilder, repeated
from rnncell.cpu.planning.memory import padded, vectors_of
from rnncell.cpu.planning.nodes.node import Node, gradient_rows
from rnncell.cpu.planning.weight_arena import Plain, Source, Store
from rnncell.cpu.runtime.call_state import Rows
from rnncell.model import layers
from rnncell.model.number_types import Floats


class Mapped(Node):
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
        self._count, self._function, self._derivative = count, function, derivative
        self._constants = {operand: repeated(address) for operand, address in constants.items()}

    def forward(self, chain: ChainBuilder, source: Rows, output: Rows) -> None:
        chain.map(self._function, self._count, x=source, y=output, **self._constants)

    def backward(
        self, chain: ChainBuilder, source: Rows, output: Rows, gradient: Rows, pass_on: bool
    ) -> Rows:
        if pass_on:
            assert self._derivative
            operands = {"y": output, "dy": gradient, "dx": gradient}
            chain.map(self._derivative, self.width, **operands, **self._constants)
        return gradient


class Scale(Mapped):
    def __init__(self, name: str, width: int, layer: layers.Scale, store: Store) -> None:
        scale = store.row(f"{name}.scale", row_source(layer.scale, width), width)
        shift = store.row(f"{name}.shift", row_source(layer.shift, width), width)
        super().__init__(
            name, width, frames.affine, frames.affine_backward, scale=scale, shift=shift
        )
        self._layer = layer
        self.has_weights = isinstance(layer.scale, str) or isinstance(layer.shift, str)

    def backward(
        self, chain: ChainBuilder, source: Rows, output: Rows, gradient: Rows, pass_on: bool
    ) -> Rows:
        for role, weight in (("scale", self._layer.scale), ("shift", self._layer.shift)):
            if chain.context.wants_weights and isinstance(weight, str):
                terms = gradient
                if role == "scale":
                    terms = chain.rows("terms*", self.width)
                    chain.map(frames.multiply, self.width, left=gradient, right=source, y=terms)
                total = gradient_rows(chain, f"{self.name}.{role}", weight, 1, 1, self.width)
                chain.column_sums(terms, self.width, total.address)
        return super().backward(chain, source, output, gradient, pass_on)


class Linear(Node):
    """A product with each of the `fan` windows that lie one after another in a row."""

    def __init__(
        self,
        name: str,
        layer: layers.Dense | layers.Conv1d,
        dtype: str,
        store: Store,
        values: Source,
        shape: tuple[int, int],
        fan: int = 1,
    ) -> None:
        depth, units = shape
        super().__init__(name, fan * padded(units) if fan > 1 else units)
        self._fan = fan
        self.matrices = (store.matrix(name, dtype, values, depth=depth, units=units),)
        self._bias = store.row(f"{name}.bias", row_source(layer.bias or 0.0, units), units)

    @property
    def work(self) -> int:
        return self._fan * super().work

    def output(self, chain: ChainBuilder, source: Rows) -> Rows:
        if self._fan == 1:
            return super().output(chain, source)
        return _unspaced(chain, self.name, self.width)

    def forward(self, chain: ChainBuilder, source: Rows, output: Rows) -> None:
        if self._fan > 1:
            source, output = (
                replace(rows, stride=rows.stride // self._fan) for rows in (source, output)
            )
        chain.multiply(self.matrices[0], source, output, self._bias, self._fan)


class Dense(Linear):
    has_weights = True

    def __init__(
        self, name: str, layer: layers.Dense, dtype: str, store: Store, transposed: Store
    ) -> None:
        def values(plain: Plain) -> Floats:
            return plain[layer.weight] if layer.transposed else plain[layer.weight].T

        super().__init__(name, layer, dtype, store, values, (layer.input_size, layer.output_size))
        self._layer = layer
        self._transposed = transposed.matrix(
            name, dtype, lambda w: values(w).T, depth=layer.output_size, units=layer.input_size
        )

    def backward(
        self, chain: ChainBuilder, source: Rows, output: Rows, gradient: Rows, pass_on: bool
    ) -> Rows:
        layer, name = self._layer, self.name
        if chain.context.wants_weights:
            shape = (layer.input_size, 1, self.width)
            total = gradient_rows(chain, name, layer.weight, *shape, flip=not layer.transposed)
            bias = 0
            if layer.bias:
                bias = gradient_rows(chain, f"{name}.bias", layer.bias, 1, 1, self.width).address
            chain.outer(source, layer.input_size, gradient, self.width, total, bias)
        if not pass_on:
            return ABSENT
        return chain.multiply(
            self._transposed, gradient, chain.rows(f"d{name}.input", layer.input_size)
        )


class Lookup(Node):
    """One of the kernels that pick values by a table."""

    def __init__(self, name: str, width: int, kernel: Kernel, table: int, entries: int) -> None:
        super().__init__(name, width)
        self._kernel, self._table, self._entries = kernel, table, entries

    def output(self, chain: ChainBuilder, source: Rows) -> Rows:
        return _unspaced(chain, self.name, self.width)

    def forward(self, chain: ChainBuilder, source: Rows, output: Rows) -> None:
        op = lookups.Lookup(
            chain=chain.struct,
            source=source,
            target=output,
            table=self._table,
            entries=self._entries,
            vectors=vectors_of(self.width),
        )
        chain.add(self._kernel, op, MOVE_WORK * self.width)


def _unspaced(chain: ChainBuilder, name: str, width: int) -> Rows:
    """Rows without a gap between them, so that they can be cut into equal windows."""
    stride = 4 * padded(width)
    return Rows(address=chain.reserve(name, chain.capacity * stride), stride=stride)


def row_source(given: str | float | tuple[float, ...], width: int) -> Source:
    if isinstance(given, str):
        return lambda plain: plain[given]
    return lambda _: np.broadcast_to(np.array(given, np.float32), width)
