"""A whole model: the converter for each class of layer, the inputs, and the outputs."""

from typing import NamedTuple

import onnx
from onnx import helper

from rnncell.errors import ModelFileError
from rnncell.importers.keras.config import (
    MODEL_CLASSES,
    check_built_in,
    decoded,
    layers_of,
    name_of,
)
from rnncell.importers.keras.conversion.builder import FLOAT, OPSETS, KerasTensor, OnnxBuilder, Size
from rnncell.importers.keras.conversion.call import (
    ChainNotes,
    Converter,
    ModelConversion,
    tensors_in,
)
from rnncell.importers.keras.conversion.layers import (
    activations,
    attention,
    convolution,
    core,
    merging,
    normalization,
    operations,
    reshaping,
)
from rnncell.importers.keras.conversion.recurrence import convolutional
from rnncell.importers.keras.conversion.recurrence import layers as recurrent
from rnncell.importers.keras.conversion.wiring import Wiring, declared_input, is_model, nested_model
from rnncell.importers.keras.files import KerasFile
from rnncell.importers.limits import SizeBudget
from rnncell.importers.source import Fields

_CONVERTERS: dict[str, Converter] = {
    **activations.CONVERTERS,
    **attention.CONVERTERS,
    **convolution.CONVERTERS,
    **convolutional.CONVERTERS,
    **core.CONVERTERS,
    **merging.CONVERTERS,
    **normalization.CONVERTERS,
    **operations.CONVERTERS,
    **recurrent.CONVERTERS,
    **reshaping.CONVERTERS,
}
_TEXT_LAYERS = ("TextVectorization", "StringLookup")


class InputSpec(NamedTuple):
    name: str
    shape: list[int | None]
    type: int


def whole_model(file: KerasFile) -> onnx.ModelProto:
    wiring = wiring_of(file)
    conversion = new_conversion(file)
    builder = conversion.builder
    specs = input_specs(conversion, wiring)
    inputs = [builder.input(spec.name, _sizes(spec, len(specs)), spec.type) for spec in specs]
    results = wiring.run(conversion, inputs, [port.reference for port in wiring.outputs])
    outputs = [
        builder.output(port.name, tensor)
        for port, result in zip(wiring.outputs, results, strict=True)
        for tensor in tensors_in(result)
    ]
    return finished(builder, inputs, outputs)


def new_conversion(file: KerasFile, chain: ChainNotes | None = None) -> ModelConversion:
    return ModelConversion(file, OnnxBuilder(SizeBudget(file.file_bytes)), _find_converter, chain)


def finished(
    builder: OnnxBuilder, inputs: list[KerasTensor], outputs: list[KerasTensor]
) -> onnx.ModelProto:
    return helper.make_model(
        builder.graph("keras", inputs, outputs),
        opset_imports=OPSETS,
        ir_version=helper.find_min_ir_version_for(OPSETS),
        producer_name="rnncell",
    )


def wiring_of(file: KerasFile) -> Wiring:
    if not file.model:
        raise ModelFileError(
            "it holds weights and no architecture: save the whole model, with model.save"
        )
    check_built_in(file.model)
    if not is_model(file.model):
        raise ModelFileError(f"it is a custom {file.model['class_name']!r:.100}, which is code")
    for path, layer, _ in file.all_layers():
        if layer["class_name"] in _TEXT_LAYERS:
            raise ModelFileError(
                f"layer {path!r:.200} ({layer['class_name']}) takes text, and a model takes "
                "numbers: save the model from the layer after it, and send it the ids"
            )
    return Wiring(file.model, file.weights)


def input_specs(conversion: ModelConversion, wiring: Wiring) -> list[InputSpec]:
    assert conversion.file.model
    specs = []
    for port in wiring.inputs:
        layer = wiring.layers.get(port.reference.layer)
        if layer is None:
            shape, type = _implied_input(conversion.file.model)
        else:
            shape, type = declared_input(conversion, layer)
        specs.append(InputSpec(port.name, shape, type))
    return specs


def _implied_input(model: Fields) -> tuple[list[int | None], int]:
    """The shape and type of the input of a Sequential that has no InputLayer."""
    first = layers_of(model)[0]
    config = first["config"]
    if first["class_name"] in MODEL_CLASSES:
        return _implied_input(first)
    shape = config.get("batch_shape") or config.get("batch_input_shape")
    shape = shape or first.get("build_config", {}).get("input_shape")
    shape = shape or model["config"].get("build_input_shape")
    if not shape and first["class_name"] == "Embedding":
        shape = [None, None]
    if not shape:
        raise ModelFileError(
            f"it does not record the shape of the input of {name_of(first)!r:.200}: begin the "
            "model with keras.Input"
        )
    return decoded(shape), FLOAT


def _sizes(spec: InputSpec, inputs: int) -> list[Size]:
    """Open axes get names. Those of two inputs need not be equally long, but for the batch."""
    prefix = f"{spec.name}_" if inputs > 1 else ""
    names = ["batch", f"{prefix}steps"]
    names += [f"{prefix}axis_{axis}" for axis in range(2, len(spec.shape))]
    return [name if size is None else size for size, name in zip(spec.shape, names, strict=False)]


def _find_converter(layer: Fields) -> Converter:
    class_name = layer["class_name"]
    if is_model(layer):
        return nested_model
    if operations.is_operation(layer):
        return operations.keras_operation
    if class_name == "Lambda":
        raise ModelFileError(
            "it holds Python code, which is never run: write it with Keras's own layers, or "
            "with keras.ops outside a Lambda"
        )
    if class_name not in _CONVERTERS:
        if "module" in layer:
            raise ModelFileError("this class of layer is not supported")
        raise ModelFileError("it is a custom class, whose code is not in the file, or unsupported")
    return _CONVERTERS[class_name]
