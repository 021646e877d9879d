"""A time loop before the size of a call is known: its layers, and the tensors at its ends."""

from dataclasses import dataclass, replace

from rnncell.cpu.kernels.ops import row_ops, selections
from rnncell.cpu.planning.loop_builder import PassContext, TimeLoopBuilder, repeated
from rnncell.cpu.planning.nodes.node import LayerNode, TapNode
from rnncell.cpu.planning.slices import TensorSlice


@dataclass
class TimeLoopPlan:
    """Nodes that pass rows to each other a time tile at a time, between two whole tensors."""

    source: TensorSlice
    nodes: list[LayerNode]
    target: TensorSlice
    direction: int = 0
    reverse: bool = False
    averages: bool = False  # divides what it reads by each row's length

    @property
    def adds(self) -> bool:
        """Whether it adds to what the other direction wrote, and so must come after it."""
        taps = [node.tensor for node in self.nodes if isinstance(node, TapNode)]
        return any(tensor.adds for tensor in (*taps, self.target))

    @property
    def has_weights(self) -> bool:
        return any(node.has_weights for node in self.nodes)

    def _begin(self, context: PassContext) -> TimeLoopBuilder:
        return TimeLoopBuilder(context, self.direction, self.reverse, self.source.pooled)

    def forward(self, context: PassContext) -> TimeLoopBuilder:
        loop = self._begin(context)
        width = self.source.count
        rows = loop.read(self.source, loop.rows("input*", width))
        if self.averages:
            loop.copy(row_ops.run_average, rows, rows, width)
        for node in self.nodes:
            source = loop.begin_section(rows) if node.sections else rows
            rows = node.output(loop, source)
            node.forward(loop, source, rows)
        if self.target.selection in (selections.LAST, selections.EACH_TO_ONE):
            # A sum starts from zero, and so does a row that has no last step.
            at_first = replace(self.target, selection=selections.OPENING, adds=False)
            loop.write(at_first, repeated(context.zeros))
        loop.write(self.target, rows)
        return loop

    def backward(self, context: PassContext, pass_on: bool) -> TimeLoopBuilder:
        """The input is read again rather than kept twice. `pass_on` asks for its gradient."""
        loop = self._begin(context)
        values = [loop.rows("input*", self.source.count)]  # before each node, and after the last
        if context.wants_weights:
            loop.read(self.source, values[0])
        for node in self.nodes:
            values.append(node.output(loop, values[-1]))

        incoming = self.target.gradient
        gradient = loop.rows("doutput*", incoming.count)
        if incoming.selection == selections.LAST:  # the other steps get zeros
            loop.read(TensorSlice(None, incoming.count, incoming.count), gradient)
        loop.read(incoming, gradient)

        for index, node in reversed(list(enumerate(self.nodes))):
            wanted = pass_on or any(earlier.has_weights for earlier in self.nodes[:index])
            gradient = node.backward(loop, values[index], values[index + 1], gradient, wanted)
        if pass_on:
            loop.write(replace(self.source.gradient, adds=self.direction == 1), gradient)
        return loop
