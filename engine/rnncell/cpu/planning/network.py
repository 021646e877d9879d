"""A descriptor as stages of chains, with the layout of its packed weights."""

from dataclasses import dataclass, replace

import numpy as np

from rnncell.cpu.kernels.ops import lookups, transfer
from rnncell.cpu.planning.loop_builder import ChainBuilder, Context, repeated
from rnncell.cpu.planning.memory import SLOTS, padded
from rnncell.cpu.planning.nodes.lowering import lower_layers
from rnncell.cpu.planning.nodes.node import Node, Tap
from rnncell.cpu.planning.nodes.scan import Recurrent
from rnncell.cpu.planning.scheduling.schedule import Load
from rnncell.cpu.planning.slices import Port, caller_port, private_port
from rnncell.cpu.planning.weight_arena import Store
from rnncell.model import layers
from rnncell.model.descriptor import Descriptor
from rnncell.model.tensors import step_tensors

_POOLING = {
    "last_step": transfer.LAST,
    "mean": transfer.EACH_TO_ONE,
    "final_states": transfer.LAST_OR_INITIAL,
}


@dataclass
class Segment:
    """Nodes that pass rows to each other a run at a time, between two whole tensors."""

    source: Port
    nodes: list[Node]
    target: Port
    direction: int = 0
    reverse: bool = False
    averages: bool = False  # divides what it reads by each row's length

    @property
    def adds(self) -> bool:
        """Whether it adds to what the other direction wrote, and so must come after it."""
        taps = [node.port for node in self.nodes if isinstance(node, Tap)]
        return any(port.adds for port in (*taps, self.target))

    @property
    def has_weights(self) -> bool:
        return any(node.has_weights for node in self.nodes)

    def _begin(self, context: Context) -> ChainBuilder:
        return ChainBuilder(context, self.direction, self.reverse, self.source.pooled)

    def forward(self, context: Context) -> ChainBuilder:
        chain, width = self._begin(context), self.source.count
        rows = chain.read(self.source, chain.rows("input*", width))
        if self.averages:
            chain.shift(lookups.run_average, rows, rows, width)
        for node in self.nodes:
            source = chain.next_piece(rows) if node.pieces else rows
            node.forward(chain, source, rows := node.output(chain, source))
        if self.target.selection in (transfer.LAST, transfer.EACH_TO_ONE):
            cleared = replace(self.target, selection=transfer.OPENING, adds=False)
            chain.write(cleared, repeated(context.zeros))
        chain.write(self.target, rows)
        return chain

    def backward(self, context: Context, pass_on: bool) -> ChainBuilder:
        """The input is read again rather than kept twice. `pass_on` asks for its gradient."""
        chain, target = self._begin(context), self.target.gradient
        values = [chain.rows("input*", self.source.count)]
        if context.wants_weights:
            chain.read(self.source, values[0])
        for node in self.nodes:
            values.append(node.output(chain, values[-1]))

        gradient = chain.rows("doutput*", target.count)
        if target.selection == transfer.LAST:
            chain.read(Port(None, target.count, target.count), gradient)
        chain.read(target, gradient)
        for index, node in reversed(list(enumerate(self.nodes))):
            wanted = pass_on or any(earlier.has_weights for earlier in self.nodes[:index])
            gradient = node.backward(chain, values[index], values[index + 1], gradient, wanted)
        if pass_on:
            chain.write(replace(self.source.gradient, adds=self.direction == 1), gradient)
        return chain


class Network:
    """One direction needs one stage, so its scratch does not grow with the sequence. Two meet in
    whole tensors: after the input layers, and after each joined layer or at the top."""

    def __init__(self, descriptor: Descriptor) -> None:
        self.descriptor = descriptor
        self.store, self.transposed = Store("weights"), Store("transposed")
        steps = (name + s.suffix for s in descriptor.scans for name in step_tensors(descriptor))
        self.slots = (*SLOTS, *steps)
        self.stages: list[list[Segment]] = []
        self._scans = [
            Recurrent(descriptor, scan, self.store, self.transposed) for scan in descriptor.scans
        ]
        self._build()
        nodes = [node for stage in self.stages for segment in stage for node in segment.nodes]
        matrices = [matrix for node in nodes for matrix in node.matrices]
        widths = [max(matrix.depth, matrix.columns) for matrix in matrices]
        widest = max(descriptor.y_size, *widths, *(node.width for node in nodes))
        self.zeros = self.store.array(
            "zeros", 4 * padded(widest), lambda _: np.zeros(padded(widest), np.float32)
        )
        self.one = self.store.numbers("one", 1)
        recurrent = self._scans[0].matrices[1:]
        self.load = Load(
            work=sum(node.work for node in nodes),
            step_work=max(matrix.cost for matrix in recurrent),
            step_bytes=sum(matrix.nbytes for matrix in recurrent),
            run_bytes=sum(matrix.nbytes for matrix in matrices),
            row_bytes=4 * widest,
            directions=descriptor.directions,
            pieces=tuple(piece for node in self.stages[0][0].nodes for piece in node.pieces),
        )

    def _lower(self, frame: layers.Frame, named: list[tuple[str, layers.Layer]]) -> list[Node]:
        return lower_layers(self.descriptor, self.store, self.transposed, frame, named)

    def _private(self, width: int, pooled: bool = False) -> Port:
        return private_port(len(self.stages), width, pooled)

    def _build(self) -> None:
        descriptor = self.descriptor
        x, y, out = (caller_port(descriptor, name) for name in ("x", "y", "out"))
        before = [(f"input_layers.{n}", layer) for n, layer in enumerate(descriptor.input_layers)]
        after = [(f"output_layers.{n}", layer) for n, layer in enumerate(descriptor.output_layers)]
        at = next((n for n, (_, layer) in enumerate(after) if isinstance(layer, layers.Pool)), None)
        pooling = None if at is None else after[at][1].type
        per_step = self._lower(descriptor.output_frames[0], after[:at])

        source, nodes = x, self._lower(descriptor.input_frames[0], before)
        if descriptor.directions == 1:
            nodes += self._scans
            top = [Segment(source, nodes, y, reverse=descriptor.direction == "reverse")]
        else:
            if nodes:
                source = self._private(descriptor.input_size)
                self.stages.append([Segment(x, nodes, source)])
            top = self._both_directions(source, y)
        if not after:
            self.stages.append(top)
            return

        for segment in top:
            segment.nodes.append(Tap(segment.target))
        # The output layers go on in the top's own chain, unless that sees only half of y, or sees
        # it in the wrong order for pooling.
        in_order = descriptor.direction == "forward" or not pooling
        if pooling != "final_states" and (len(top) == 2 or not in_order):
            joined = self._private(y.width)
            self._close(top, joined)
            top = [Segment(joined, [], joined)]
        top[0].nodes += per_step
        if at is None or pooling is None:
            self._close(top, out)
            return
        pooled = self._private(descriptor.output_frames[at].width, pooled=True)
        self._close(top, replace(pooled, selection=_POOLING[pooling], adds=pooling == "mean"))
        head = self._lower(descriptor.output_frames[at], after[at + 1 :])
        self.stages.append([Segment(pooled, head, out, averages=pooling == "mean")])

    def _close(self, stage: list[Segment], target: Port) -> None:
        for segment in stage:
            segment.target = target if len(stage) == 1 else self._half(target, segment.direction)
        self.stages.append(stage)

    def _half(self, port: Port, direction: int) -> Port:
        size = self.descriptor.state_size
        if self.descriptor.direction == "bidirectional_sum":
            return replace(port, adds=direction == 1)
        return replace(port, count=size, column=direction * size)

    def _both_directions(self, source: Port, y: Port) -> list[Segment]:
        """Append the stages below the top one, and return that."""
        count = len(self._scans)
        step = 2 if self.descriptor.stacking == "joined" else count
        for first in range(0, count, step):
            scans = self._scans[first : first + step]
            stage = [Segment(source, [*scans[d::2]], self._half(y, d), d, d == 1) for d in (0, 1)]
            if first + step < count:
                source = self._private(y.width)
                self._close(stage, source)
        return stage
