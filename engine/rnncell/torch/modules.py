"""The drop-in modules. They add no state to PyTorch's, and differ only in `forward`."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import nn
from torch.nn.utils import parametrize

from rnncell.errors import TensorError
from rnncell.torch import stack


class _Accelerated(nn.RNNBase):
    """Tries the engine first. PyTorch's `forward` takes every call that the engine declines."""

    # Not `super().forward`, on which `torch.compile` fails in a recurrent module.
    _forward_by_pytorch: ClassVar[Callable[..., Any]]

    def forward(self, input: Any, hx: Any = None) -> Any:
        if not torch.compiler.is_compiling():
            result = stack.run(self, input, hx)
            if result is not None:
                return result
        return self._forward_by_pytorch(input, hx)


class RNN(_Accelerated, nn.RNN):
    """`torch.nn.RNN`, faster on a CPU."""

    _forward_by_pytorch = nn.RNN.forward


class LSTM(_Accelerated, nn.LSTM):
    """`torch.nn.LSTM`, faster on a CPU."""

    _forward_by_pytorch = nn.LSTM.forward


class GRU(_Accelerated, nn.GRU):
    """`torch.nn.GRU`, faster on a CPU."""

    _forward_by_pytorch = nn.GRU.forward


_DROP_INS: dict[type[nn.Module], type[nn.Module]] = {nn.RNN: RNN, nn.LSTM: LSTM, nn.GRU: GRU}


def accelerate[AnyModule: nn.Module](module: AnyModule) -> AnyModule:
    """Turn every `nn.RNN`, `nn.LSTM` and `nn.GRU` in the module into ours, and return the module.

    Only their class changes, so parameters, hooks and optimisers stay as they are. Subclasses are
    left alone, since they may compute something else.
    """
    if not isinstance(module, nn.Module):
        raise TensorError(f"accelerate takes a torch.nn.Module, got {type(module).__name__}")
    for member in module.modules():
        drop_in = _DROP_INS.get(parametrize.type_before_parametrizations(member))
        if drop_in is None:
            continue
        if parametrize.is_parametrized(member):
            # Its class was made for it, and holds a property for each parametrized weight.
            made = type(member)
            drop_in = type(made.__name__, (drop_in,), dict(vars(made)))
        member.__class__ = drop_in
    return module
