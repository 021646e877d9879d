"""Whether the engine may stand in for PyTorch.

The engine reads a tensor's memory, and PyTorch sees nothing of what it does. So it must keep out
wherever PyTorch records or changes operations, and wherever memory is not all there is to a tensor.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad


def suits_engine(tensors: Sequence[Any]) -> bool:
    return not _operations_are_watched() and all(map(_is_plain, tensors))


def _operations_are_watched() -> bool:
    return bool(
        torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
        or torch.is_autocast_enabled("cpu")
        # PyTorch has no public test for its transforms, or for modes such as fake tensors.
        or torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._len_torch_function_stack()
    )


def _is_plain(tensor: Any) -> bool:
    """Whether it is an ordinary float32 tensor in the CPU's memory."""
    return (
        type(tensor) in (Tensor, nn.Parameter)
        and tensor.dtype is torch.float32
        and tensor.is_cpu
        and tensor.layout is torch.strided
        and not tensor.is_nested
        and not torch._C._functorch.is_legacy_batchedtensor(tensor)  # from `is_grads_batched`
        and forward_ad.unpack_dual(tensor).tangent is None  # type: ignore[no-untyped-call]
    )
