"""Where a chain meets a whole tensor: the caller's, or one that passes between stages."""

from dataclasses import dataclass, replace

from rnncell.cpu.kernels.ops import transfer
from rnncell.model.descriptor import Descriptor
from rnncell.model.layouts import layout

ID_WIDTH = 2  # an int64 moves as two floats


@dataclass(frozen=True)
class Port:
    """`count` columns of a tensor, from `column` on. One without a name reads as zeros."""

    name: str | None
    width: int
    count: int
    format: int = transfer.TIME_MAJOR
    selection: int = transfer.EACH
    column: int = 0
    time: int = 0
    adds: bool = False
    block_n: int = 1
    block_width: int = 1
    # Of private tensors:
    stage: int = 0
    pooled: bool = False
    is_gradient: bool = False

    @property
    def gradient(self) -> "Port":
        return replace(self, name=f"d{self.name}", adds=False, is_gradient=True)

    @property
    def reusable_name(self) -> str:
        """A stage needs only its input and its output, so two buffers serve any depth."""
        return f"{'d' if self.is_gradient else ''}sequence_{'odd' if self.stage % 2 else 'even'}"


def caller_port(descriptor: Descriptor, name: str) -> Port:
    """The whole of one of the caller's sequences, or of a pooled `out`."""
    form = layout(descriptor, name, steps=0, batch=0)
    width = ID_WIDTH if form.dtype == "int64" else form.plain_shape[-1]
    if form.format == "packed":
        block_n, block_width = descriptor.block_n, form.shape[-1]
        return Port(name, width, width, transfer.PACKED, block_n=block_n, block_width=block_width)
    return Port(
        name, width, width, transfer.BATCH_MAJOR if form.format == "ntc" else transfer.TIME_MAJOR
    )


def private_port(stage: int, width: int, pooled: bool = False) -> Port:
    return Port(f"sequence{stage}", width, width, transfer.PRIVATE, stage=stage, pooled=pooled)


def state_port(name: str | None, width: int, index: int, selection: int) -> Port:
    return Port(name, width, width, selection=selection, time=index)
