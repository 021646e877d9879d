"""Turns a list of layers into nodes, following where each value of the frame lies.

Padding and reshaping only change that map. Values are moved when a layer needs them in order.
"""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from rnncell.cpu.kernels.ops import lookups
from rnncell.cpu.kernels.pointwise import layer_math as frames
from rnncell.cpu.planning.memory import padded
from rnncell.cpu.planning.nodes.layer_nodes import Dense, Linear, Lookup, Mapped, Scale, row_source
from rnncell.cpu.planning.nodes.node import Node
from rnncell.cpu.planning.slices import ID_WIDTH
from rnncell.cpu.planning.weight_arena import Store, pad
from rnncell.cpu.targets import LANES
from rnncell.model import layers
from rnncell.model.descriptor import Descriptor

Places = NDArray[np.int64]  # where in a row each value lies; -1 for a zero

_ROW_WISE = {
    "softmax": (frames.softmax, frames.softmax_backward),
    "log_softmax": (frames.log_softmax, frames.log_softmax_backward),
}


def lower_layers(
    descriptor: Descriptor,
    store: Store,
    transposed: Store,
    frame: layers.Frame,
    named_layers: Iterable[tuple[str, layers.Layer]],
) -> list[Node]:
    lowering = _Lowering(descriptor, store, transposed, frame)
    for name, layer in named_layers:
        lowering.add(name, layer)
        frame = layer.output(frame)
        assert lowering.places.shape == frame or layer.type == "argmax"
    lowering.flatten("flat")
    return lowering.nodes


class _Lowering:
    def __init__(
        self, descriptor: Descriptor, store: Store, transposed: Store, frame: layers.Frame
    ) -> None:
        self.descriptor, self.store, self.transposed = descriptor, store, transposed
        self.nodes: list[Node] = []
        self.name = ""
        self.width = frame.width  # of the rows
        self.places: Places = np.arange(frame.width).reshape(frame)

    def push(self, node: Node, places: Places | None = None) -> None:
        self.nodes.append(node)
        self.width = node.width
        self.places = np.arange(node.width)[:, None] if places is None else places

    def rearrange(self, purpose: str, places: Places) -> None:
        """Move the values to lie in the order of `places`."""
        order = places.ravel()
        follows = np.where(order[1:] < 0, order[:-1] < 0, (order[:-1] >= 0) & (np.diff(order) == 1))
        begins = np.flatnonzero(np.r_[True, ~follows])
        table = np.stack([begins, order[begins], np.diff(begins, append=order.size)], axis=1)
        name = f"{self.name}.{purpose}"
        address = self.store.array(name, table.nbytes, lambda _: table)
        self.push(Lookup(name, order.size, lookups.run_rearrange, address, len(table)))

    def flatten(self, purpose: str) -> Places:
        """Put the frame in order, and return its places."""
        places = np.arange(self.places.size).reshape(self.places.shape)
        if not np.array_equal(self.places, places):
            self.rearrange(purpose, self.places)
        return places

    def add(self, name: str, layer: layers.Layer) -> None:
        self.name, store = name, self.store
        match layer:
            case layers.ReflectPad():
                places = self.places.reshape(layer.view(layers.Frame(*self.places.shape)))
                self.places = np.pad(places, [(0, 0), (layer.left, layer.right)], "reflect")
            case layers.Conv1d():
                self.convolve(layer)
            case layers.Magnitude():
                halves = self.places.reshape(2, -1, self.places.shape[1]).swapaxes(1, 2)
                self.rearrange("parts", _windows(halves.reshape(2, -1)))
                places = np.arange(halves[0].size).reshape(halves[0].shape).T
                self.push(Mapped(name, places.size, frames.magnitude), places)
            case layers.Activation() if layer.type not in _ROW_WISE:
                functions = frames.activation(layer.type), frames.activation_backward(layer.type)
                alpha = store.numbers(f"{name}.alpha", layer.parameter)
                self.push(Mapped(name, self.width, *functions, constants=alpha), self.places)
            case layers.Embedding():
                size, entries = layer.output_size, layer.vocabulary_size
                table = store.array(
                    name, 4 * entries * padded(size), lambda w: pad(w[layer.weight])
                )
                self.push(Lookup(name, size, lookups.run_embedding, table, entries))
            case layers.Dense():
                self.flatten("input")
                dtype = self.descriptor.dtype_of(layer)
                self.push(Dense(name, layer, dtype, store, self.transposed))
            case layers.Argmax():
                self.push(Mapped(name, self.flatten("input").size, frames.argmax, width=ID_WIDTH))
            case _:
                places = self.flatten("input")
                self.push(self.same_shape(layer, places.size), places)

    def same_shape(self, layer: layers.Layer, width: int) -> Node:
        name, store = self.name, self.store
        if isinstance(layer, layers.Scale):
            return Scale(name, width, layer, store)
        if not isinstance(layer, layers.LayerNorm | layers.L2Norm):
            return Mapped(name, width, *_ROW_WISE[layer.type])
        epsilon = store.numbers(f"{name}.epsilon", layer.epsilon)
        if isinstance(layer, layers.L2Norm):
            return Mapped(name, width, frames.l2_norm, constants=epsilon)
        scale = store.row(f"{name}.scale", row_source(layer.weight or 1.0, width), width)
        shift = store.row(f"{name}.shift", row_source(layer.bias or 0.0, width), width)
        return Mapped(name, width, frames.layer_norm, constants=epsilon, scale=scale, shift=shift)

    def convolve(self, layer: layers.Conv1d) -> None:
        """Lay each position's window out as a row of a product."""
        places = self.places.reshape(layer.in_channels, -1)
        places = np.pad(places, [(0, 0), (layer.padding,) * 2], constant_values=-1)
        windows = np.lib.stride_tricks.sliding_window_view(places, layer.kernel_size, axis=1)
        windows = windows[:, :: layer.stride].transpose(1, 2, 0)  # position, tap, channel
        taps = np.flatnonzero((windows >= 0).any(axis=(0, 2)))  # the rest only ever meet padding
        fan, depth, units = len(windows), len(taps) * layer.in_channels, layer.out_channels
        self.rearrange("windows", _windows(windows[:, taps].reshape(fan, depth)))
        node = Linear(
            self.name,
            layer,
            self.descriptor.dtype_of(layer),
            self.store,
            lambda plain: plain[layer.weight][:, :, taps].transpose(2, 1, 0),
            (depth, units),
            fan,
        )
        self.push(node, np.arange(units)[:, None] + padded(units) * np.arange(fan))


def _windows(places: Places) -> Places:
    """Each row of `places`, filled up to whole vectors."""
    return np.pad(places, [(0, 0), (0, -places.shape[1] % LANES)], constant_values=-1)
