"""What calls cost, the shapes of the states that they leave out, and graphs that are too large."""

import math
from collections.abc import Mapping
from functools import cached_property, lru_cache
from typing import NamedTuple

import onnx

from rnncell.errors import ModelFileError, TensorError
from rnncell.graphs.analysis.interface import Interface
from rnncell.graphs.analysis.node_sizes import CallSizes
from rnncell.graphs.analysis.sizes import GraphSizer
from rnncell.graphs.analysis.structure import all_nodes
from rnncell.graphs.arguments import Feeds, Shape, Shapes
from rnncell.graphs.description import ANY_SHAPE, UNNAMED_SIZE, shown
from rnncell.graphs.limits import MAX_NODE_BYTES, MAX_WORK
from rnncell.model.signature import Cost

WORK_OF_UNSIZED_CALL = 10**8  # so that a server does not take it for a quick one
# Past this many multiply-adds in a run, cells and ONNX Runtime are near the processor's peak.
_MOST_WORK_OF_PROGRAM = 30_000_000
# ONNX Runtime convolves up to 1.4 times as fast. On this many multiply-adds, that makes up for the
# time that it loses at one node.
_CONVOLUTION_FOR_NODE = 250_000

_ShapeItems = tuple[tuple[str, Shape], ...]


class _Totals(NamedTuple):
    work: int
    nbytes: int
    outputs: dict[str, Shape]


class GraphCosts:
    def __init__(self, model: onnx.ModelProto, interface: Interface, memory: int) -> None:
        self._model = model
        self._interface = interface
        self._memory = memory
        self._totals = lru_cache(1024)(self._add_up)

    @cached_property
    def _sizer(self) -> GraphSizer:
        return GraphSizer(self._model)

    def _sizes(self, shapes: Shapes) -> CallSizes:
        """The constants that `shapes` leaves out have the descriptor's values."""
        constants = self._interface.constants
        return self._sizer.sizes(shapes, {n: v for n, v in constants.items() if n not in shapes})

    def _add_up(self, shapes: _ShapeItems) -> _Totals | None:
        call = self._sizes(dict(shapes))
        if not call.is_complete or not call.tensors.keys() >= self._interface.outputs.keys():
            return None
        outputs = {name: call.tensors[name] for name in self._interface.outputs}
        copies = sum(tensor.nbytes for tensor in outputs.values())
        shapes_of_outputs = {name: tensor.shape for name, tensor in outputs.items()}
        return _Totals(call.work, min(call.nbytes, self._memory) + copies, shapes_of_outputs)

    def _of(self, shapes: Shapes) -> _Totals | None:
        return self._totals(tuple(sorted(shapes.items())))

    def cost(self, shapes: Shapes) -> Cost:
        """A call that cannot be sized may take all the graph's memory, and is given a deadline."""
        totals = self._of(shapes)
        if totals is None:
            elements = sum(map(math.prod, shapes.values()))
            return Cost(1, 1, WORK_OF_UNSIZED_CALL + elements, self._memory, elements)
        values = sum(map(math.prod, totals.outputs.values()))
        return Cost(1, 1, totals.work, totals.nbytes, values)

    def why_too_large_for_slots(self, shapes: Shapes) -> str | None:
        """A slot program saves the time between nodes, which is nothing beside large ones."""
        call = self._sizes(shapes)
        if call.multiply_adds > _MOST_WORK_OF_PROGRAM:
            return f"at {call.multiply_adds:,} multiply-adds a run, a slot program would not gain"
        nodes = [node for node in all_nodes(self._model.graph) if node.op_type != "Constant"]
        of_convolutions = sum(
            math.prod(call.tensors[node.output[0]].shape + call.tensors[node.input[1]].shape[1:])
            for node in nodes
            if node.op_type == "Conv" and node.output[0] in call.tensors
        )
        if of_convolutions > max(call.multiply_adds / 2, len(nodes) * _CONVOLUTION_FOR_NODE):
            return f"its convolutions, of {of_convolutions:,} multiply-adds, suit ONNX Runtime"
        return None

    def bytes_of(self, feeds: Feeds) -> int | None:
        constants = self._interface.constants
        totals = self._of(
            {n: each.shape for n, each in feeds.items() if each is not constants.get(n)}
        )
        return totals.nbytes if totals else None

    def output_shapes(self, shapes: Shapes) -> dict[str, Shape]:
        """Empty if they cannot be told."""
        totals = self._of(shapes)
        return totals.outputs if totals else {}

    def check_declared_sizes(self, shapes: Shapes) -> None:
        """Refuse a graph that is too large at these shapes, with all other open sizes 1."""
        smallest = {
            name: shapes.get(name) or _filled(spec.shape, {}, 1)
            for name, spec in self._interface.inputs.items()
            if name not in self._interface.constants and (spec.shape != ANY_SHAPE or name in shapes)
        }
        call = self._sizes(smallest)
        for name in smallest:
            call.add(f"the input {name!r:.200}", 0, call.tensors[name].nbytes)
        if call.most_work.amount >= 2**63:
            raise ModelFileError(f"{call.most_work.node} would never end")
        limit = min(self._memory, MAX_NODE_BYTES + 16 * self._model.ByteSize())
        if call.most_bytes.amount > limit:
            raise ModelFileError(
                f"{call.most_bytes.node} needs {call.most_bytes.amount:,} bytes; the limit for "
                f"this graph is {limit:,}"
            )
        if call.work > MAX_WORK:
            raise ModelFileError(
                f"each call would take {call.work:.1e} multiply-adds, most of them in "
                f"{call.most_work.node}; the limit is {MAX_WORK:.0e}"
            )

    def state_shapes(self, states: Mapping[str, str], given: Shapes) -> dict[str, Shape]:
        """The shapes of those states that are not given.

        An open size is that of a given axis with the same name. Failing that it is the batch: the
        smallest of the given sizes at which every state comes out in the shape that it went in.
        """
        inputs = self._interface.inputs
        missing = {name: inputs[name].shape for name in states if name not in given}
        named = {
            axis: size
            for name, shape in given.items()
            for axis, size in zip(inputs[name].shape, shape, strict=False)
            if isinstance(axis, str) and axis != UNNAMED_SIZE
        }
        unsettled = [
            name
            for name, shape in missing.items()
            if any(isinstance(axis, str) and axis not in named for axis in shape)
        ]
        if not unsettled:
            return {name: _filled(shape, named, 1) for name, shape in missing.items()}
        if ANY_SHAPE not in missing.values():
            for batch in sorted({1, *(size for shape in given.values() for size in shape)}):
                trial = {name: _filled(shape, named, batch) for name, shape in missing.items()}
                outputs = self.output_shapes({**given, **trial})
                if all(outputs.get(states[name]) == shape for name, shape in trial.items()):
                    return trial
        raise TensorError(
            f"give the state {unsettled[0]!r:.260}: its shape is {shown(missing[unsettled[0]])}, "
            "and its open sizes do not follow from the other inputs"
        )


def _filled(shape: tuple[int | str, ...], named: Mapping[str, int], other: int) -> Shape:
    return tuple(named.get(axis, other) if isinstance(axis, str) else axis for axis in shape)
