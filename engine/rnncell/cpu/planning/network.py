"""A descriptor as levels of time loops, with the layout of its packed weights."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from rnncell.cpu.kernels.ops import selections
from rnncell.cpu.planning.loop_plan import TimeLoopPlan
from rnncell.cpu.planning.memory import BASES
from rnncell.cpu.planning.nodes.lowering import lower_layers
from rnncell.cpu.planning.nodes.node import LayerNode, TapNode
from rnncell.cpu.planning.nodes.scan import ScanNode
from rnncell.cpu.planning.packing.weight_arena import WeightArena
from rnncell.cpu.planning.scheduling.schedule import Workload
from rnncell.cpu.planning.slices import TensorSlice, caller_tensor, private_tensor
from rnncell.cpu.runtime.alignment import padded
from rnncell.model import layers
from rnncell.model.descriptor import Descriptor
from rnncell.model.tensors import step_tensors

_POOLING = {
    "last_step": selections.LAST,
    "mean": selections.EACH_TO_ONE,
    "final_states": selections.LAST_OR_INITIAL,
}


class Network:
    """A *level* is one time loop, or one for each direction. It ends before the next begins.

    Levels meet in whole tensors. A network with one direction and no pooling has one level, so its
    scratch does not grow with the sequence. Two directions need a new level after the input layers
    and wherever they join.
    """

    def __init__(self, descriptor: Descriptor) -> None:
        self.descriptor = descriptor
        self.weights = WeightArena("weights")
        self.transposed = WeightArena("transposed")
        per_step = step_tensors(descriptor)
        self.bases = (*BASES, *(name + s.suffix for s in descriptor.scans for name in per_step))
        self._scans = [
            ScanNode(descriptor, scan, self.weights, self.transposed) for scan in descriptor.scans
        ]

        self.levels: list[list[TimeLoopPlan]] = []
        top = self._up_to_y()
        if descriptor.output_layers:
            self._add_output_layers(top)
        else:
            self.levels.append(top)

        self.load = self._workload()
        zeros = np.zeros(padded(self.load.row_bytes // 4), np.float32)
        self.zeros = self.weights.array("zeros", zeros.nbytes, lambda _: zeros)
        self.one = self.weights.numbers("one", 1)

    def _workload(self) -> Workload:
        nodes = [node for level in self.levels for loop in level for node in loop.nodes]
        matrices = [matrix for node in nodes for matrix in node.matrices]
        _, *recurrent = self._scans[0].matrices
        widths = [self.descriptor.y_size]
        widths += [node.width for node in nodes]
        widths += [max(matrix.depth, matrix.columns) for matrix in matrices]
        first_loop = self.levels[0][0]
        return Workload(
            work=sum(node.work for node in nodes),
            step_work=max(matrix.cost for matrix in recurrent),
            step_bytes=sum(matrix.nbytes for matrix in recurrent),
            tile_bytes=sum(matrix.nbytes for matrix in matrices),
            row_bytes=4 * max(widths),
            directions=self.descriptor.directions,
            sections=tuple(section for node in first_loop.nodes for section in node.sections),
        )

    def _up_to_y(self) -> list[TimeLoopPlan]:
        """Add the levels below the one that writes y, and return that one, which is still open."""
        descriptor = self.descriptor
        source = caller_tensor(descriptor, "x")
        y = caller_tensor(descriptor, "y")
        nodes = self._lower(descriptor.input_frames[0], "input_layers", descriptor.input_layers)
        if descriptor.directions == 1:
            reverse = descriptor.direction == "reverse"
            return [TimeLoopPlan(source, [*nodes, *self._scans], y, reverse=reverse)]

        if nodes:
            level = [TimeLoopPlan(source, nodes, y)]
            source = self._close_privately(level, descriptor.input_size)
        level = self._both_directions(source, y)
        for node in self._scans:
            scan = node.scan
            level[scan.direction].nodes.append(node)
            if scan.joins and scan.direction == 1 and node is not self._scans[-1]:
                joined = self._close_privately(level, y.width)
                level = self._both_directions(joined, y)
        return level

    def _add_output_layers(self, level: list[TimeLoopPlan]) -> None:
        """They go on in the loops that make y, as far as they can."""
        descriptor = self.descriptor
        out = caller_tensor(descriptor, "out")
        output_layers = descriptor.output_layers
        pools = [n for n, layer in enumerate(output_layers) if isinstance(layer, layers.Pool)]
        pool_at = pools[0] if pools else len(output_layers)
        pooling = output_layers[pool_at].type if pools else None

        for loop in level:
            loop.nodes.append(TapNode(loop.target))
        if self._needs_whole_y(pooling):
            joined = self._close_privately(level, descriptor.y_size)
            level = [TimeLoopPlan(joined, [], out)]
        frames = descriptor.output_frames
        level[0].nodes += self._lower(frames[0], "output_layers", output_layers[:pool_at])
        if pooling is None:
            self._close(level, out)
            return

        is_mean = pooling == "mean"
        pooled = private_tensor(len(self.levels), frames[pool_at].width, pooled=True)
        self._close(level, replace(pooled, selection=_POOLING[pooling], adds=is_mean))
        head_at = pool_at + 1
        head = self._lower(frames[pool_at], "output_layers", output_layers[head_at:], head_at)
        self.levels.append([TimeLoopPlan(pooled, head, out, averages=is_mean)])

    def _needs_whole_y(self, pooling: str | None) -> bool:
        """Whether a loop that makes y sees only half of it, or the wrong order for pooling."""
        if pooling == "final_states":  # each direction gives its own
            return False
        if self.descriptor.directions == 2:
            return True
        return pooling is not None and self.descriptor.direction == "reverse"

    def _lower(
        self, frame: layers.Frame, field: str, some: Sequence[layers.Layer], first: int = 0
    ) -> list[LayerNode]:
        """Nodes for some layers of a descriptor's field, which begin at its index `first`."""
        named = [(f"{field}.{n}", layer) for n, layer in enumerate(some, first)]
        return lower_layers(self.descriptor, self.weights, self.transposed, frame, named)

    def _both_directions(self, source: TensorSlice, y: TensorSlice) -> list[TimeLoopPlan]:
        return [
            TimeLoopPlan(source, [], self._half(y, 0)),
            TimeLoopPlan(source, [], self._half(y, 1), direction=1, reverse=True),
        ]

    def _half(self, tensor: TensorSlice, direction: int) -> TensorSlice:
        """What one of two directions writes."""
        if self.descriptor.direction == "bidirectional_sum":
            return replace(tensor, adds=direction == 1)
        size = self.descriptor.state_size
        return replace(tensor, count=size, column=direction * size)

    def _close(self, level: list[TimeLoopPlan], target: TensorSlice) -> None:
        """Add a level, which writes this tensor."""
        for loop in level:
            loop.target = target if len(level) == 1 else self._half(target, loop.direction)
        self.levels.append(level)

    def _close_privately(self, level: list[TimeLoopPlan], width: int) -> TensorSlice:
        """Add a level, and return the new tensor that it writes for the next."""
        tensor = private_tensor(len(self.levels), width)
        self._close(level, tensor)
        return tensor
