"""Turns a list of layers into nodes, following where each value of the frame lies.

Padding and reshaping only change that map. Values are moved when a layer needs them in order.
"""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from rnncell.cpu.emit.host import LANES
from rnncell.cpu.kernels.ops import lookups
from rnncell.cpu.kernels.pointwise import layer_math
from rnncell.cpu.kernels.product.panels import pad
from rnncell.cpu.planning.nodes.layer_nodes import (
    DenseNode,
    LinearNode,
    PickingNode,
    PointwiseNode,
    ScaleNode,
    row_source,
)
from rnncell.cpu.planning.nodes.node import LayerNode
from rnncell.cpu.planning.packing.weight_arena import WeightArena
from rnncell.cpu.planning.slices import ID_WIDTH
from rnncell.cpu.runtime.alignment import padded
from rnncell.model import layers
from rnncell.model.descriptor import Descriptor

Places = NDArray[np.int64]  # where in a row each value lies; -1 for a zero

_ROW_WISE = {
    "softmax": (layer_math.softmax, layer_math.softmax_backward),
    "log_softmax": (layer_math.log_softmax, layer_math.log_softmax_backward),
}


def lower_layers(
    descriptor: Descriptor,
    weights: WeightArena,
    transposed: WeightArena,
    frame: layers.Frame,
    named_layers: Iterable[tuple[str, layers.Layer]],
) -> list[LayerNode]:
    lowering = _Lowering(descriptor, weights, transposed, frame)
    for name, layer in named_layers:
        lowering.add(name, layer)
        frame = layer.output(frame)
        assert lowering.places.shape == frame or layer.type == "argmax"
    lowering.flatten("flat")
    return lowering.nodes


class _Lowering:
    def __init__(
        self,
        descriptor: Descriptor,
        weights: WeightArena,
        transposed: WeightArena,
        frame: layers.Frame,
    ) -> None:
        self.descriptor = descriptor
        self.weights = weights
        self.transposed = transposed
        self.nodes: list[LayerNode] = []
        self.name = ""
        self.width = frame.width  # of the rows
        self.places: Places = np.arange(frame.width).reshape(frame)

    def push(self, node: LayerNode, places: Places | None = None) -> None:
        self.nodes.append(node)
        self.width = node.width
        self.places = np.arange(node.width)[:, None] if places is None else places

    def rearrange(self, purpose: str, places: Places) -> None:
        """Move the values to lie in the order of `places`."""
        order = places.ravel()
        before, after = order[:-1], order[1:]
        both_zero = (before < 0) & (after < 0)
        neighbours = (before >= 0) & (after == before + 1)
        begins = np.flatnonzero(np.r_[True, ~(both_zero | neighbours)])
        counts = np.diff(begins, append=order.size)
        table = np.stack([begins, order[begins], counts], axis=1)  # a `Stretch` in each row
        name = f"{self.name}.{purpose}"
        address = self.weights.array(name, table.nbytes, lambda _: table)
        self.push(PickingNode(name, order.size, lookups.run_rearrange, address, len(table)))

    def flatten(self, purpose: str) -> Places:
        """Put the frame in order, and return its places."""
        places = np.arange(self.places.size).reshape(self.places.shape)
        if not np.array_equal(self.places, places):
            self.rearrange(purpose, self.places)
        return places

    def add(self, name: str, layer: layers.Layer) -> None:
        self.name = name
        weights = self.weights
        match layer:
            case layers.ReflectPad():
                places = self.places.reshape(layer.view(layers.Frame(*self.places.shape)))
                self.places = np.pad(places, [(0, 0), (layer.left, layer.right)], "reflect")
            case layers.Conv1d():
                self.convolve(layer)
            case layers.Magnitude():
                halves = self.places.reshape(2, -1, self.places.shape[1]).swapaxes(1, 2)
                self.rearrange("parts", _padded_rows(halves.reshape(2, -1)))
                places = np.arange(halves[0].size).reshape(halves[0].shape).T
                self.push(PointwiseNode(name, places.size, layer_math.magnitude), places)
            case layers.Activation() if layer.type not in _ROW_WISE:
                functions = (
                    layer_math.activation(layer.type),
                    layer_math.activation_backward(layer.type),
                )
                alpha = weights.numbers(f"{name}.alpha", layer.parameter)
                self.push(PointwiseNode(name, self.width, *functions, constants=alpha), self.places)
            case layers.Embedding():
                size = layer.output_size
                entries = layer.vocabulary_size
                table = weights.array(
                    name, 4 * entries * padded(size), lambda w: pad(w[layer.weight])
                )
                self.push(PickingNode(name, size, lookups.run_embedding, table, entries))
            case layers.Dense():
                self.flatten("input")
                dtype = self.descriptor.dtype_of(layer)
                self.push(DenseNode(name, layer, dtype, weights, self.transposed))
            case layers.Argmax():
                self.push(
                    PointwiseNode(
                        name, self.flatten("input").size, layer_math.argmax, width=ID_WIDTH
                    )
                )
            case _:
                places = self.flatten("input")
                self.push(self.same_shape(layer, places.size), places)

    def same_shape(self, layer: layers.Layer, width: int) -> LayerNode:
        name = self.name
        weights = self.weights
        if isinstance(layer, layers.Scale):
            return ScaleNode(name, width, layer, weights)
        if not isinstance(layer, layers.LayerNorm | layers.L2Norm):
            return PointwiseNode(name, width, *_ROW_WISE[layer.type])
        epsilon = weights.numbers(f"{name}.epsilon", layer.epsilon)
        if isinstance(layer, layers.L2Norm):
            return PointwiseNode(name, width, layer_math.l2_norm, constants=epsilon)
        scale = weights.row(f"{name}.scale", row_source(layer.weight or 1.0, width), width)
        shift = weights.row(f"{name}.shift", row_source(layer.bias or 0.0, width), width)
        return PointwiseNode(
            name, width, layer_math.layer_norm, constants=epsilon, scale=scale, shift=shift
        )

    def convolve(self, layer: layers.Conv1d) -> None:
        """Lay each position's window out as a row of a product."""
        places = self.places.reshape(layer.in_channels, -1)
        places = np.pad(places, [(0, 0), (layer.padding,) * 2], constant_values=-1)
        views = np.lib.stride_tricks.sliding_window_view(places, layer.kernel_size, axis=1)
        views = views[:, :: layer.stride].transpose(1, 2, 0)  # position, tap, channel
        taps = np.flatnonzero((views >= 0).any(axis=(0, 2)))  # the rest only ever meet padding
        windows = len(views)
        depth = len(taps) * layer.in_channels
        units = layer.out_channels
        self.rearrange("windows", _padded_rows(views[:, taps].reshape(windows, depth)))
        node = LinearNode(
            self.name,
            layer,
            self.descriptor.dtype_of(layer),
            self.weights,
            lambda plain: plain[layer.weight][:, :, taps].transpose(2, 1, 0),
            (depth, units),
            windows,
        )
        self.push(node, np.arange(units)[:, None] + padded(units) * np.arange(windows))


def _padded_rows(places: Places) -> Places:
    """Each row of `places`, filled up to whole vectors."""
    return np.pad(places, [(0, 0), (0, -places.shape[1] % LANES)], constant_values=-1)
