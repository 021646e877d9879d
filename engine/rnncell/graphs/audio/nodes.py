"""Adds nodes to a model."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import onnx.version_converter
from numpy.typing import ArrayLike
from onnx import TensorProto, helper, numpy_helper

from rnncell.errors import ModelFileError
from rnncell.graphs.analysis.structure import in_order

LEAST_OPSET = 11  # from which the nodes that we add have their present form
FOURIER_OPSET = 17  # which brought DFT


class NodeAdder:
    """Each method adds a node, and gives the name of its result. All names begin with `prefix`."""

    def __init__(self, graph: onnx.GraphProto, prefix: str) -> None:
        self._graph = graph
        self._prefix = prefix
        self._count = 0

    def _new_name(self, stem: str) -> str:
        self._count += 1
        return f"{self._prefix}{stem}_{self._count}"

    def add(self, operator: str, *inputs: str, name: str | None = None, **attributes: Any) -> str:
        name = name or self._new_name(operator)
        self._graph.node.append(helper.make_node(operator, inputs, [name], **attributes))
        return name

    def constant(self, values: ArrayLike, dtype: type[np.generic] = np.float32) -> str:
        return self.add("Constant", value=numpy_helper.from_array(np.asarray(values, dtype)))

    def reshape(self, x: str, shape: Sequence[int]) -> str:
        return self.add("Reshape", x, self.constant(shape, np.int64))

    def slice(self, x: str, start: int, stop: int, axis: int = 0) -> str:
        bounds = [self.constant([value], np.int64) for value in (start, stop, axis)]
        return self.add("Slice", x, *bounds)

    def concat(self, *parts: str, axis: int = 0) -> str:
        return self.add("Concat", *parts, axis=axis)

    def cast(self, x: str, dtype: str, name: str | None = None) -> str:
        return self.add("Cast", x, name=name, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))


def floats(name: str, size: int) -> onnx.ValueInfoProto:
    """An input or output of `size` float32 numbers."""
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, [size])


def set_interface(
    graph: onnx.GraphProto,
    inputs: Sequence[onnx.ValueInfoProto],
    outputs: Sequence[onnx.ValueInfoProto],
) -> None:
    """The last step of a rewrite. It also puts the new nodes in their places."""
    ordered = onnx.GraphProto(node=in_order(graph.node), input=inputs, output=outputs)
    for field in ("node", "input", "output"):
        graph.ClearField(field)
    graph.MergeFrom(ordered)


def opset_of(model: onnx.ModelProto) -> int:
    versions = [each.version for each in model.opset_import if each.domain in ("", "ai.onnx")]
    return max(versions, default=1)


def at_opset(model: onnx.ModelProto, least: int) -> onnx.ModelProto:
    """A copy of the model, converted if its operators are older than `least`."""
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    if opset_of(model) >= least:
        return copy
    set_interface(copy.graph, model.graph.input, model.graph.output)  # the converter needs order
    try:
        converted = onnx.version_converter.convert_version(copy, least)
    except (RuntimeError, onnx.version_converter.ConvertError) as error:
        raise ModelFileError(
            f"this needs opset {least}, and the file's opset {opset_of(model)} could not be "
            f"converted: export it again with opset {least} or later. {error!s:.400}"
        ) from None
    converted.ir_version = max(converted.ir_version, 4)  # before it, each weight is an input
    return converted
