"""The size of every tensor in a call, and the call's work, from the shapes of its inputs."""

import math
from collections.abc import Sequence

import numpy as np
import onnx
from onnx import helper, numpy_helper

from rnncell.graphs.analysis.node_sizes import (
    SMALL,
    WORK_OF_NODE,
    CallSizes,
    NodeSizer,
    PlainSizer,
    Sized,
)
from rnncell.graphs.analysis.structure import in_order, operator
from rnncell.graphs.arguments import Feeds, Shape, Shapes

_ENDLESS = 2**63 - 1  # the trips of a loop that has no count


class GraphSizer:
    def __init__(self, model: onnx.ModelProto) -> None:
        self._body = _NodeList(model.graph, model)
        self._types = {value.name: value.type.tensor_type.elem_type for value in model.graph.input}

    def sizes(self, shapes: Shapes, values: Feeds) -> CallSizes:
        """For inputs of these shapes, and others with these values."""
        call = CallSizes({name: Sized(self._types[name], each) for name, each in shapes.items()})
        for name, array in values.items():
            small = array if array.size <= SMALL else None
            call.tensors[name] = Sized(self._types[name], array.shape, small)
        self._body.walk(call)
        return call


class _NodeList:
    """The nodes of a graph, a branch or a loop."""

    def __init__(self, graph: onnx.GraphProto, model: onnx.ModelProto) -> None:
        self.inputs = [value.name for value in graph.input]
        self.outputs = [value.name for value in graph.output]
        self._weights = {tensor.name: _stored(tensor) for tensor in graph.initializer}
        self._nodes = []
        for node in in_order(graph.node):
            if operator(node) == "Constant" and node.attribute and node.attribute[0].HasField("t"):
                self._weights[node.output[0]] = _stored(node.attribute[0].t)
            else:
                self._nodes.append(_NODE_TYPES.get(operator(node), PlainSizer)(node, model))

    def walk(self, call: CallSizes, inputs: Sequence[Sized] = ()) -> list[Sized] | None:
        """The outputs, if all their sizes can be told."""
        call.tensors.update(self._weights)
        call.tensors.update(zip(self.inputs, inputs, strict=False))
        for node in self._nodes:
            results = None
            if all(name in call.tensors for name in node.needs if name):
                results = node.results(call)
            if results is None:
                call.is_complete = False
            else:
                call.tensors.update(zip(node.outputs, results, strict=False))
        if not all(name in call.tensors for name in self.outputs):
            return None
        return [call.tensors[name] for name in self.outputs]


class _IfSizer(NodeSizer):
    """Where the condition depends on values, the larger branch counts."""

    def __init__(self, proto: onnx.NodeProto, model: onnx.ModelProto) -> None:
        super().__init__(proto, model)
        self._branches = {
            True: _NodeList(helper.get_node_attr_value(proto, "then_branch"), model),
            False: _NodeList(helper.get_node_attr_value(proto, "else_branch"), model),
        }

    def results(self, call: CallSizes) -> list[Sized] | None:
        condition = call.tensors[self.inputs[0]].values
        choices = (True, False) if condition is None else (bool(condition.all()),)
        walks = []
        for choice in choices:
            branch = call.nested()
            walks.append((branch, self._branches[choice].walk(branch)))
        # A branch that these shapes do not fit ends in an error, and nothing runs after it.
        possible = [(branch, results) for branch, results in walks if not branch.has_failed]
        call.add(
            self.label,
            max(branch.work for branch, _ in walks),
            max(branch.nbytes for branch, _ in walks),
            max(branch.multiply_adds for branch, _ in walks),
        )
        call.has_failed |= not possible
        if not possible or not all(branch.is_complete for branch, _ in possible):
            return None
        first = possible[0][1]
        last = possible[-1][1]
        if first is None or last is None or _shapes(first) != _shapes(last):
            return None
        return first if len(possible) == 1 else _without_values(first)


class _RepeatingSizer(NodeSizer):
    def __init__(self, proto: onnx.NodeProto, model: onnx.ModelProto) -> None:
        super().__init__(proto, model)
        self._body = _NodeList(helper.get_node_attr_value(proto, "body"), model)

    def repeated(
        self, call: CallSizes, once: CallSizes, trips: int, carried: list[Sized], given: list[Sized]
    ) -> list[Sized] | None:
        """The results of `trips` runs of a body that takes `carried` and gives `given`."""
        after = given[: len(carried)]
        stacked = [Sized(each.element_type, (trips, *each.shape)) for each in given[len(carried) :]]
        # ONNX Runtime keeps each trip's results, and then joins them.
        nbytes = once.nbytes + 2 * sum(each.nbytes for each in stacked)
        call.add(self.label, trips * (once.work + WORK_OF_NODE), nbytes, trips * once.multiply_adds)
        if not once.is_complete or _shapes(after) != _shapes(carried):
            return None
        return _without_values(after) + stacked


class _LoopSizer(_RepeatingSizer):
    def __init__(self, proto: onnx.NodeProto, model: onnx.ModelProto) -> None:
        super().__init__(proto, model)
        self.needs = self.inputs[:2]  # an endless loop shows even where no other size does

    def results(self, call: CallSizes) -> list[Sized] | None:
        count_name, condition_name, *carried_names = self.inputs
        count = call.tensors[count_name].values if count_name else np.array(_ENDLESS)
        starts = call.tensors[condition_name].values if condition_name else np.array(True)
        is_sized = all(name in call.tensors for name in carried_names)
        carried = _without_values([call.tensors[name] for name in carried_names if is_sized])
        trip = Sized(onnx.TensorProto.INT64, ())
        condition = Sized(onnx.TensorProto.BOOL, (), np.array(True))
        once = call.nested()
        given = self._body.walk(once, [trip, condition, *carried])
        call.has_failed |= once.has_failed
        goes_on = call.tensors.get(self._body.outputs[0], trip).values
        if count is None or starts is None or goes_on is None or not goes_on.all():
            return None
        trips = int(count.max(initial=0)) if starts.all() else 0
        results = self.repeated(call, once, trips, carried, given[1:] if given else [])
        return results if given and is_sized else None


class _ScanSizer(_RepeatingSizer):
    def results(self, call: CallSizes) -> list[Sized] | None:
        attributes = {each.name: helper.get_attribute_value(each) for each in self.proto.attribute}
        if any(attributes.get("scan_input_axes", ())) or any(
            attributes.get("scan_output_axes", ())
        ):
            return None
        inputs = _without_values([call.tensors[name] for name in self.inputs if name])
        carried = inputs[: -attributes["num_scan_inputs"]]
        sequences = inputs[len(carried) :]
        slices = [Sized(each.element_type, each.shape[1:]) for each in sequences]
        once = call.nested()
        given = self._body.walk(once, carried + slices)
        call.has_failed |= once.has_failed
        if given is None:
            return None
        return self.repeated(call, once, math.prod(sequences[0].shape[:1]), carried, given)


_NODE_TYPES: dict[str, type[NodeSizer]] = {"If": _IfSizer, "Loop": _LoopSizer, "Scan": _ScanSizer}


def _stored(tensor: onnx.TensorProto) -> Sized:
    shape = tuple(tensor.dims)
    values = numpy_helper.to_array(tensor) if math.prod(shape) <= SMALL else None
    return Sized(tensor.data_type, shape, values)


def _shapes(tensors: Sequence[Sized]) -> list[Shape]:
    return [tensor.shape for tensor in tensors]


def _without_values(tensors: Sequence[Sized]) -> list[Sized]:
    return [tensor._replace(values=None) for tensor in tensors]
