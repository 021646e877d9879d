"""For what `load` cannot take: what it is, and the lines of Python that serve it instead."""

from collections.abc import Mapping

_FROM_TORCH = "`rnncell.from_torch(module, example).save('model.safetensors')`"
_EXAMPLE = "where example is an input of the module"
_FROM_KERAS = "`model.save('model.keras')`, and load that file"

ORT_FORMAT = "this is ONNX Runtime's own .ort format; serve the .onnx file that it was made from"
TFLITE = f"this is a TFLite file. Save the Keras model that it was made from with {_FROM_KERAS}"
SAVED_MODEL = f"this is a TensorFlow SavedModel. Save its Keras model with {_FROM_KERAS}"
TORCHSCRIPT = (
    "this is a TorchScript program, which only PyTorch 2.15 and earlier can read. If you trust it, "
    "run `torch.onnx.export(torch.jit.load(path), example, 'model.onnx', dynamo=False)` with such "
    f"a PyTorch, {_EXAMPLE}, and load that file"
)
EXPORTED_PROGRAM = (
    "this is a program from torch.export (.pt2). If you trust it, run "
    "`torch.onnx.export(torch.export.load(path), f='model.onnx')` in Python, which needs the "
    "package onnxscript, and load that file"
)


def with_module_lines(refusal: str) -> str:
    """A checkpoint lacks the code that joins its weights, which the module has."""
    return (
        f"{refusal}. To serve the module itself, build it in Python with its weights, run "
        f"{_FROM_TORCH}, {_EXAMPLE}, and load that file"
    )


def instead_of_path(value: object) -> str:
    """Never shows the value, which may hold all of a model's weights."""
    kind = type(value).__name__
    bases = {(base.__module__.partition(".")[0], base.__name__) for base in type(value).__mro__}
    if ("keras", "Model") in bases:  # which may be a PyTorch module too
        found = f"a Keras model. Save it with {_FROM_KERAS}"
    elif ("torch", "Module") in bases:
        found = f"a PyTorch module ({kind}). Use {_FROM_TORCH}, {_EXAMPLE}"
    elif isinstance(value, Mapping):
        found = (
            "a dictionary. If it is a state_dict, run `module.load_state_dict(state_dict)` and "
            f"{_FROM_TORCH}, {_EXAMPLE}"
        )
    else:
        found = f"an object of type {kind}"
    return f"expected the path of a model file, got {found}"
