"""A graph's inputs and outputs, and the refusal of what cannot be served."""

from collections.abc import Mapping

import numpy as np
import onnx
from onnx import TensorProto, helper, shape_inference

from rnncell.errors import DescriptorError, ModelFileError, TensorError, listed
from rnncell.graphs.analysis.structure import all_nodes, all_tensors, label, operator
from rnncell.graphs.arguments import Feeds, as_type
from rnncell.graphs.description import ANY_SHAPE, UNNAMED_SIZE, fits, shown
from rnncell.graphs.descriptor import GraphDescriptor
from rnncell.model.signature import TensorSpec

Specs = Mapping[str, TensorSpec]

# ONNX's own, and those that ONNX Runtime's optimiser and quantiser write.
_DOMAINS = ("", "ai.onnx", "ai.onnx.ml", "com.microsoft", "com.microsoft.nchwc")
_LOADS_CODE = ("com.microsoft.EPContext", "com.microsoft.Snpe")
_NUMBER_TYPES = {
    *(TensorProto.FLOAT16, TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.BOOL),
    *(TensorProto.INT8, TensorProto.INT16, TensorProto.INT32, TensorProto.INT64),
    *(TensorProto.UINT8, TensorProto.UINT16, TensorProto.UINT32, TensorProto.UINT64),
}


class Interface:
    """Refuses a model that cannot be served, and a descriptor that does not fit the model."""

    def __init__(self, model: onnx.ModelProto, descriptor: GraphDescriptor) -> None:
        graph = model.graph
        _check_contents(graph)
        _infer_missing_types(model)
        weights = {tensor.name for tensor in graph.initializer}
        weights |= {tensor.values.name for tensor in graph.sparse_initializer}
        self.inputs = {
            value.name: _spec("input", value) for value in graph.input if value.name not in weights
        }
        self.outputs = {value.name: _spec("output", value) for value in graph.output}
        _check_names(descriptor, self.inputs, self.outputs)
        self.constants: Feeds = {
            name: self._constant(name, value) for name, value in descriptor.constants.items()
        }
        if self.inputs.keys() == self.constants.keys() or not self.outputs:
            raise ModelFileError("a graph needs an output, and an input that is not a constant")
        for name, shape in descriptor.shapes.items():
            self._check_shape("shapes", name, shape)

    def _constant(self, name: str, value: object) -> np.ndarray:
        spec = self.inputs[name]
        try:
            array = as_type(name, value, np.dtype(spec.dtype))
        except TensorError as error:
            raise DescriptorError(f"constants: {error}") from None
        if array.ndim == 0 and spec.shape != ANY_SHAPE:  # a number also stands for [number]
            array = array.reshape([1] * len(spec.shape))
        self._check_shape("constants", name, array.shape)
        return array

    def _check_shape(self, field: str, name: str, shape: tuple[int, ...]) -> None:
        declared = self.inputs[name].shape
        if not fits(declared, shape):
            raise DescriptorError(
                f"{field}: the file's {name!r:.260} has shape {shown(declared)}, got {shown(shape)}"
            )


def _infer_missing_types(model: onnx.ModelProto) -> None:
    """Hand-made graphs often give only the names of their outputs."""
    if not all(value.HasField("type") for value in model.graph.output):
        inferred = shape_inference.infer_shapes(model).graph.output
        for value, typed in zip(model.graph.output, inferred, strict=True):
            value.CopyFrom(typed)


def _spec(side: str, value: onnx.ValueInfoProto) -> TensorSpec:
    what = f"the {side} {value.name!r:.200}"
    kind = value.type.WhichOneof("value")
    if kind != "tensor_type":
        found = f"the type {kind.removesuffix('_type')}" if kind else "no type"
        raise ModelFileError(f"{what} has {found}; only tensors can be served")
    tensor = value.type.tensor_type
    if tensor.elem_type == TensorProto.STRING:
        raise ModelFileError(f"{what} holds strings; export the model with ids in their place")
    if tensor.elem_type not in _NUMBER_TYPES:
        type_name = TensorProto.DataType.Name(tensor.elem_type).lower()
        raise ModelFileError(f"{what} has the type {type_name}; export it as float32")
    dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type).name
    if not tensor.HasField("shape"):
        return TensorSpec(dtype, ANY_SHAPE)
    return TensorSpec(dtype, tuple(map(_size, tensor.shape.dim)))


def _size(dimension: onnx.TensorShapeProto.Dimension) -> int | str:
    if dimension.HasField("dim_value") and dimension.dim_value >= 0:
        return dimension.dim_value
    return dimension.dim_param or UNNAMED_SIZE


def _check_contents(graph: onnx.GraphProto) -> None:
    for node in all_nodes(graph):
        if node.domain not in _DOMAINS or operator(node) in _LOADS_CODE:
            raise ModelFileError(
                f"{label(node)} is a custom operator, whose code is not in the file; export the "
                "model with ONNX's own operators"
            )
    for tensor in all_tensors(graph):
        if tensor.data_type == TensorProto.STRING:
            raise ModelFileError(
                f"the tensor {tensor.name!r:.200} holds strings; export the model without the "
                "part that handles text"
            )


def _check_names(descriptor: GraphDescriptor, inputs: Specs, outputs: Specs) -> None:
    states = descriptor.states or {}
    mentions = [
        ("constants", descriptor.constants.keys(), "input", inputs),
        ("shapes", descriptor.shapes.keys(), "input", inputs),
        ("states", states.keys(), "input", inputs),
        ("states", set(states.values()), "output", outputs),
    ]
    for field, names, side, known in mentions:
        unknown = sorted(names - known.keys())
        if unknown:
            raise DescriptorError(
                f"{field}: the graph has no {side} {listed(unknown)}, only {listed(known, most=40)}"
            )
    both = sorted(descriptor.constants.keys() & {*descriptor.shapes, *states})
    if both:
        raise DescriptorError(f"{listed(both)} is a constant, so leave it out of shapes and states")
