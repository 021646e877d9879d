"""Where a time loop meets a whole tensor: the caller's, or one that passes between levels."""

from dataclasses import dataclass, replace

from rnncell.cpu.kernels.ops import selections, transfer
from rnncell.model.descriptor import Descriptor
from rnncell.model.layouts import layout

ID_WIDTH = 2  # an int64 moves as two floats

_FORMATS = {"packed": transfer.PACKED, "ntc": transfer.BATCH_MAJOR}


@dataclass(frozen=True)
class TensorSlice:
    """`count` columns of a tensor, from `column` on. One without a name reads as zeros."""

    name: str | None
    width: int
    count: int
    format: int = transfer.TIME_MAJOR
    selection: int = selections.EACH
    column: int = 0
    time: int = 0
    adds: bool = False
    block_n: int = 1
    block_width: int = 1
    # Of private tensors:
    level: int = 0  # that writes it
    pooled: bool = False
    is_gradient: bool = False

    @property
    def gradient(self) -> TensorSlice:
        return replace(self, name=f"d{self.name}", adds=False, is_gradient=True)

    @property
    def reusable_name(self) -> str:
        """A level needs only its input and its output, so two buffers serve any depth."""
        name = "sequence_odd" if self.level % 2 else "sequence_even"
        return f"d{name}" if self.is_gradient else name


def caller_tensor(descriptor: Descriptor, name: str) -> TensorSlice:
    """The whole of one of the caller's sequences, or of a pooled `out`."""
    form = layout(descriptor, name, steps=0, batch=0)
    width = ID_WIDTH if form.dtype == "int64" else form.plain_shape[-1]
    whole = TensorSlice(name, width, width, _FORMATS.get(form.format, transfer.TIME_MAJOR))
    if whole.format == transfer.PACKED:
        return replace(whole, block_n=descriptor.block_n, block_width=form.shape[-1])
    return whole


def private_tensor(level: int, width: int, pooled: bool = False) -> TensorSlice:
    name = f"sequence{level}"
    return TensorSlice(name, width, width, transfer.PRIVATE, level=level, pooled=pooled)


def state_slice(name: str | None, width: int, index: int, selection: int) -> TensorSlice:
    """One scan's part of a state. The state's first axis takes the place of time."""
    return TensorSlice(name, width, width, selection=selection, time=index)
