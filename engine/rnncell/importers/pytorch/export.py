"""A live module as ONNX, with its batch and time axes open, checked against the module."""

import copy
import inspect
import io
import warnings
from annotationlib import Format
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from rnncell.errors import ModelFileError, TensorError
from rnncell.graphs.running.sessions import plain_session
from rnncell.importers.pytorch.axes import OpenSize, open_sizes
from rnncell.importers.pytorch.values import ValueReads, tensors_in

_OPSET = 20
_TOLERANCE = 1e-4  # of an output's largest value, or of 1
_OWN_EXPORT = "Export it with torch.onnx.export, and load that file"
_FIXED_BY_TRACING = (
    "Tracing fixes a Python loop or branch at what the example did. Pass the module of one step, "
    "which takes and gives its state. Or export it at fixed sizes with torch.onnx.export, and load "
    "that file"
)


def export(module: object, example: object) -> bytes:
    if not isinstance(module, torch.nn.Module):
        raise ModelFileError(f"expected a torch.nn.Module, got a {type(module).__name__}")
    arguments = example if type(example) is tuple else (example,)
    inputs = [_on_cpu(tensor) for tensor in tensors_in(arguments)]
    if not inputs or any(tensor.numel() == 0 for tensor in inputs):
        raise TensorError(
            "the example must be a torch.Tensor, or a tuple of the module's arguments, and no "
            f"tensor may be empty; got a {type(example).__name__}"
        )
    # The exporter warns of all that tracing might get wrong. The check shows whether it did.
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        with _failing_as("the module cannot be copied"):
            flat = _FlatModule(_working_copy(module), arguments).eval()
        watched = _WatchedCalls(flat)
        with _failing_as("the module fails on the example"):
            outputs = watched(*(tensor.clone() for tensor in inputs))
        if not outputs:
            raise ModelFileError("the module must return tensors, or tuples or dicts of them")
        names = _input_names(flat.module, arguments)
        # A traced LSTM has lost its checks of sizes, and oneDNN's kernel makes none.
        with torch.backends.mkldnn.flags(enabled=False):
            sizes = open_sizes(watched, inputs)
        watched.refuse_what_tracing_would_fix()
        with _failing_as("PyTorch cannot export the module to ONNX", _OWN_EXPORT):
            data = _to_onnx(flat, inputs, names, len(outputs), sizes)
    _check(data, names, [OpenSize((), inputs, outputs), *sizes])
    return data


class _FlatModule(torch.nn.Module):
    """Takes and gives tensors only. Any other argument keeps the example's value."""

    def __init__(self, module: torch.nn.Module, arguments: tuple[Any, ...]) -> None:
        super().__init__()
        self.module = module
        self.arguments = arguments

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        copies = (tensor.clone() for tensor in inputs)  # the module may write to its inputs
        return tuple(tensors_in(self.module(*_with_tensors(self.arguments, copies))))


class _WatchedCalls:
    """Calls the module, and remembers where any call's course depended on its input's values."""

    def __init__(self, flat: _FlatModule) -> None:
        self._flat = flat
        self._fault: str | None = None

    def __call__(self, *inputs: torch.Tensor) -> Sequence[torch.Tensor]:
        # Compiled code would hide its reads.
        with torch.compiler.set_stance("force_eager"), ValueReads(inputs) as reads:
            outputs: Sequence[torch.Tensor] = self._flat(*inputs)
        if reads.lines:
            first = reads.lines[0]
            self._fault = (
                f"the module reads its input's values in Python, at {first.filename}:"
                f"{first.lineno}. Tracing would fix them at the example's. Compute with tensors "
                "there, as with torch.where"
            )
        elif reads.control_flow:
            self._fault = (
                f"the module uses torch.{reads.control_flow}, which tracing cannot follow. "
                f"{_OWN_EXPORT}"
            )
        return outputs

    def refuse_what_tracing_would_fix(self) -> None:
        if self._fault:
            raise ModelFileError(self._fault)


def _with_tensors(value: Any, tensors: Iterator[torch.Tensor]) -> Any:
    """The value with these in place of its own, in the order of `tensors_in`."""
    if isinstance(value, torch.Tensor):
        return next(tensors)
    if isinstance(value, Mapping):
        return {key: _with_tensors(item, tensors) for key, item in value.items()}
    if not isinstance(value, tuple | list):
        return value
    items = [_with_tensors(item, tensors) for item in value]
    is_named_tuple = hasattr(value, "_fields")
    return type(value)(*items) if is_named_tuple else type(value)(items)


def _on_cpu(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.detach().cpu()
    return tensor.float() if tensor.is_floating_point() else tensor


def _working_copy(module: torch.nn.Module) -> torch.nn.Module:
    module = getattr(module, "_orig_mod", module)  # what torch.compile has wrapped
    # deepcopy refuses tensors that were computed with gradients, such as a pruned weight.
    computed = {
        id(tensor): tensor.detach().clone()
        for part in module.modules()
        for tensor in tensors_in(vars(part))
        if not tensor.is_leaf
    }
    return copy.deepcopy(module, computed).cpu().float()


def _input_names(module: torch.nn.Module, arguments: tuple[Any, ...]) -> list[str]:
    """After the parameters of `forward`. The tensors of a tuple are numbered."""
    # An annotation may name what only a type checker imports.
    signature = inspect.signature(module.forward, annotation_format=Format.STRING)
    parameters = list(signature.parameters)
    names = []
    for position, argument in enumerate(arguments):
        stem = parameters[position] if position < len(parameters) else f"input{position}"
        if isinstance(argument, torch.Tensor):
            names.append(stem)
        else:
            names += [f"{stem}_{index}" for index, _ in enumerate(tensors_in(argument))]
    return names


def _to_onnx(
    flat: _FlatModule,
    inputs: Sequence[torch.Tensor],
    names: list[str],
    output_count: int,
    sizes: Sequence[OpenSize],
) -> bytes:
    open_axes: dict[str, dict[int, str]] = {name: {} for name in names}
    for size in sizes:
        first = size.axes[0]
        for position, dim in size.axes:
            open_axes[names[position]][dim] = f"{names[first.input]}_axis{first.dim}"
    file = io.BytesIO()
    # The newer exporter fails on `nn.RNN` and on packed batches, and takes far longer.
    torch.onnx.export(
        flat,
        tuple(inputs),
        file,  # type: ignore[arg-type]
        dynamo=False,
        opset_version=_OPSET,
        input_names=names,
        output_names=["out", *(f"out_{index}" for index in range(1, output_count))],
        dynamic_axes=open_axes,
    )
    return file.getvalue()


def _check(data: bytes, names: list[str], cases: Sequence[OpenSize]) -> None:
    with _failing_as("the module's export does not load"):
        session = plain_session(data)
    used = {each.name for each in session.get_inputs()}
    for case in cases:
        feeds = {name: tensor.numpy() for name, tensor in zip(names, case.inputs, strict=True)}
        shapes = ", ".join(f"{name} {array.shape}" for name, array in feeds.items())
        with _failing_as(f"the module's export fails for {shapes}", _FIXED_BY_TRACING):
            outputs = session.run(None, {name: feeds[name] for name in used})
        for found, expected in zip(outputs, case.outputs, strict=True):
            if not _agree(found, expected.numpy()):
                raise ModelFileError(
                    f"the module's export gives other results than the module for {shapes}. "
                    "A module must not be random, or keep a state between calls. "
                    f"{_FIXED_BY_TRACING}"
                )


def _agree(found: Any, expected: Any) -> bool:
    if found.shape != expected.shape:
        return False
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=1)
    bound = _TOLERANCE * largest if expected.dtype.kind == "f" else 0
    return bool(np.allclose(found, expected, rtol=0, atol=bound, equal_nan=True))


@contextmanager
def _failing_as(problem: str, remedy: str = "") -> Iterator[None]:
    """The user's code and the exporter can raise anything."""
    try:
        yield
    except Exception as error:
        cause = f"{type(error).__name__}: {error!s:.400}"
        raise ModelFileError(f"{problem} ({cause}). {remedy}".removesuffix(". ")) from error
