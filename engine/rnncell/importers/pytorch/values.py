"""Finds where a module's Python code reads its input's values, which a trace would fix."""

import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

# These turn a tensor's values into Python's, which tracing cannot follow.
_READS = {
    *("__bool__", "__complex__", "__float__", "__index__", "__int__", "item"),
    *("__array__", "__dlpack__", "numpy", "tolist"),
    *("__contains__", "allclose", "equal", "is_nonzero"),
}
# These take the tensors in a list as Python's numbers.
_CONSTRUCTORS = {"as_tensor", "asarray", "new_tensor", "tensor"}
_DATA = torch.Tensor.data.__get__  # whose result the trace does not know  # type: ignore[attr-defined]
_TORCH = Path(torch.__file__).parent


class ValueReads(TorchFunctionMode):
    """Within `with`, collects the lines that read the inputs, or what is computed from them."""

    def __init__(self, inputs: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self.lines: list[traceback.FrameSummary] = []
        self.control_flow: str | None = None  # an operator that reads values itself, such as cond
        # By the id of the memory's owner. Holding that keeps its id from being used again.
        self._from_inputs: dict[int, torch.Tensor] = {}
        self._follow(inputs)

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        result = function(*args, **kwargs or {})
        if getattr(function, "__module__", None) == "torch.ops.higher_order":
            self.control_flow = function.__name__
        if self._comes_from_inputs((args, kwargs)):
            name = getattr(function, "__name__", "")
            lists = [argument for argument in args if isinstance(argument, list | tuple)]
            unpacks = name in _CONSTRUCTORS and self._comes_from_inputs(lists)
            if name in _READS or function == _DATA or unpacks:
                self._note_caller()
            self._follow(args[0] if name == "__setitem__" else result)
        return result

    def _follow(self, value: object) -> None:
        self._from_inputs |= {id(owner): owner for owner in _owners(value)}

    def _comes_from_inputs(self, value: object) -> bool:
        return any(id(owner) in self._from_inputs for owner in _owners(value))

    def _note_caller(self) -> None:
        frames = traceback.extract_stack()[:-2]  # without this class's own
        while Path(frames[-1].filename) in (_TORCH / "overrides.py", _TORCH / "_tensor.py"):
            frames.pop()  # these only pass the call on
        caller = frames[-1]
        is_torchs_own = Path(caller.filename).is_relative_to(_TORCH)  # which its exporter knows
        is_assertion = (caller.line or "").startswith("assert ")  # which changes no result
        if not (is_torchs_own or is_assertion):
            self.lines.append(caller)


def _owners(value: object) -> Iterator[torch.Tensor]:
    """A view stands for its base, since a write to one changes the other."""
    for tensor in tensors_in(value):
        yield tensor if tensor._base is None else tensor._base


def tensors_in(value: object) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, tuple | list | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item)
