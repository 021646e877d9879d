"""PyTorch's two ways to ONNX, for a module that takes and gives tensors only."""

import io
from collections.abc import Sequence
from typing import NamedTuple

import torch

from rnncell.importers.pytorch.axes import OpenSize, with_all_grown

_OPSET = 20


class ExportNames(NamedTuple):
    """What the ONNX model calls its inputs, outputs and open axes."""

    inputs: list[str]
    outputs: list[str]
    sizes: Sequence[OpenSize]

    def open_axes(self) -> dict[str, dict[int, str]]:
        """For each input, the names of its open axes. Axes that grow together share a name."""
        axes: dict[str, dict[int, str]] = {name: {} for name in self.inputs}
        for size in self.sizes:
            first = size.axes[0]
            for position, dim in size.axes:
                axes[self.inputs[position]][dim] = f"{self.inputs[first.input]}_axis{first.dim}"
        return axes


def by_tracing(
    module: torch.nn.Module, example: Sequence[torch.Tensor], names: ExportNames
) -> bytes:
    """Quick, and keeps every kind of recurrent layer whole. It records no branch or loop."""
    file = io.BytesIO()
    torch.onnx.export(
        module,
        tuple(example),
        file,  # type: ignore[arg-type]
        dynamo=False,
        opset_version=_OPSET,
        input_names=names.inputs,
        output_names=names.outputs,
        dynamic_axes=names.open_axes(),
    )
    return file.getvalue()


def with_control_flow(
    module: torch.nn.Module, example: Sequence[torch.Tensor], names: ExportNames
) -> bytes:
    """Keeps `torch.cond` and `torch.while_loop`. It takes seconds, and fails on `nn.RNN`."""
    program = torch.onnx.export(
        module,
        tuple(with_all_grown(example, names.sizes)),  # an axis of size 1 would be fixed
        verbose=False,
        opset_version=_OPSET,
        input_names=names.inputs,
        output_names=names.outputs,
        dynamic_shapes=(tuple(names.open_axes().values()),),
    )
    assert program is not None  # only tracing gives none
    data: bytes = program.model_proto.SerializeToString()
    return data
