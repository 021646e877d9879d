"""Passes that run in the caller's memory: checked once, then executed without allocating."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rnncell.cpu.execution import Arrays, Packed, as_bases, run, store_gradient
from rnncell.cpu.planning.memory import BASES, Region
from rnncell.cpu.planning.needs import Needs
from rnncell.cpu.planning.program import Program
from rnncell.cpu.runtime.alignment import Bytes, aligned
from rnncell.errors import StateError, TensorError
from rnncell.model.calls.arguments import MASKS_ITS_PADDING, fits
from rnncell.model.calls.kinds import BACKWARD_KINDS, Kind
from rnncell.model.layouts import Layout, layout
from rnncell.model.number_types import Floats
from rnncell.model.tensors import (
    INPUT_GRADIENTS,
    INPUTS,
    OUTPUT_GRADIENTS,
    OUTPUTS,
    STATES,
    all_step_tensors,
    required_inputs,
    tensor_table,
    weight_shapes,
)

_BUFFERS = ("scratch", "workspace")
_READ_ONLY = (*INPUTS, *OUTPUT_GRADIENTS)
_BINDABLE = (*INPUTS, *OUTPUTS, *INPUT_GRADIENTS, *OUTPUT_GRADIENTS)
# Backward finds the initial states in the workspace, and reads the other inputs again.
_READ_AGAIN = tuple(name for name in INPUTS if name not in STATES)


class _ReadyPass(NamedTuple):
    """A pass whose tensors have been checked together."""

    packed: Packed
    program: Program
    arrays: Arrays
    gradients: list[tuple[list[Floats], Floats, Layout]]


class Binding:
    """One thread's tensors for one batch size.

    Unbound states and gradients count as zero, and unbound outputs are left out. Backward reads x
    and attention again.
    """

    def __init__(self, needs: Needs, current_weights: Callable[[], Packed], train: bool) -> None:
        descriptor = needs.planner.network.descriptor
        self._descriptor = descriptor
        self._needs = needs
        self._current_weights = current_weights
        self._train = train and needs.can_train
        self._steps = needs.steps
        self._weight_gradients = {f"d{name}": name for name in weight_shapes(descriptor)}
        self._step_tensors = all_step_tensors(descriptor)
        self._bound: dict[str, NDArray[Any]] = {}
        self._own: dict[str, Bytes] = {}  # the buffers that the caller has not bound
        self._ready: dict[str, _ReadyPass] = {}  # by kind
        self._layouts: dict[str, Layout] = {}
        # The forward that the workspace holds, with its steps and lengths.
        self._taped: _ReadyPass | None = None
        self._taped_steps = 0
        self._lengths: NDArray[np.int64] | None = None  # a copy, as they shape the workspace

    @property
    def batch(self) -> int:
        return self._needs.batch

    @property
    def max_steps(self) -> int:
        return self._needs.steps

    @property
    def steps(self) -> int:
        """How many steps a pass takes. The tensors' later steps are left alone."""
        return self._steps

    @steps.setter
    def steps(self, steps: int) -> None:
        if not isinstance(steps, int | np.integer) or not 0 <= steps <= self.max_steps:
            raise TensorError(f"steps must be an integer from 0 to {self.max_steps}, got {steps!r}")
        self._steps = int(steps)

    def layout(self, name: str) -> Layout:
        if name not in self._layouts:
            self._layouts[name] = layout(self._descriptor, name, self.max_steps, self.batch)
        return self._layouts[name]

    def scratch_size(self, kind: Kind = "forward") -> int:
        return self._needs.scratch_size(kind)

    def scratch_regions(self, kind: Kind = "forward") -> list[Region]:
        return self._needs.scratch_regions(kind)

    def workspace_size(self) -> int:
        return self._needs.workspace_size() if self._train else 0

    def workspace_regions(self) -> list[Region]:
        return self._needs.workspace_regions() if self._train else []

    def _key(self, name: str) -> str:
        """The name under which a tensor is bound; refuses those that cannot be."""
        if name in _BUFFERS:
            return name
        self.layout(name)  # refuses a name that the cell does not have
        if not self._descriptor.output_layers:
            name = {"out": "y", "dout": "dy"}.get(name, name)
        elif name == "dy":
            raise TensorError("with output layers, backward takes dout in place of dy")
        if name in _BINDABLE or name in self._step_tensors or name in self._weight_gradients:
            return name
        raise TensorError(
            f"{name} cannot be bound: weights come from the cell's set_weights, and its "
            "transposed_weights exports their transposes"
        )

    def bind(self, name: str, array: NDArray[Any]) -> None:
        key = self._key(name)
        if not isinstance(array, np.ndarray):
            raise TensorError(f"{name} must be a numpy array, got {type(array).__name__}")
        if not (array.flags.c_contiguous and array.flags.aligned):
            raise TensorError(f"{name} must be C-contiguous and aligned, since it is used in place")
        if key not in _READ_ONLY and not array.flags.writeable:
            raise TensorError(f"{name} is written to, but this array is read-only")
        if key in _BUFFERS:
            self._check_buffer(name, array)
        else:
            self._check_tensor(name, array)
        self.release(name)
        self._bound[key] = array
        self._own.pop(key, None)
        if key == "lengths":
            self._lengths = array.copy()

    def _check_buffer(self, name: str, array: NDArray[Any]) -> None:
        if array.dtype.hasobject:
            raise TensorError(f"{name} must hold bytes or numbers, got {array.dtype}")
        if name == "workspace":
            _check_size(name, array, self.workspace_size())
        else:  # scratch must do for some kind of pass
            kinds = ["forward", *BACKWARD_KINDS] if self._train else ["forward"]
            _check_size(name, array, min(map(self._needs.scratch_size, kinds)))

    def _check_tensor(self, name: str, array: NDArray[Any]) -> None:
        form = self.layout(name)
        tensor = tensor_table(self._descriptor)[name]
        if array.dtype != form.dtype or not fits(tensor, array.shape, form.shape):
            raise TensorError(
                f"{name} must be {form.dtype} of shape {form.shape}, with axes "
                f"({', '.join(form.axes)}), got {array.dtype} of shape {array.shape}"
            )

    def get(self, name: str) -> NDArray[Any] | None:
        return self._bound.get(self._key(name))

    def release(self, name: str) -> None:
        self._bound.pop(self._key(name), None)
        self._ready.clear()
        if name in ("workspace", "lengths"):
            self._taped = None
        if name == "lengths":
            self._lengths = None

    def execute(self, kind: Kind = "forward", accumulate: bool = False) -> None:
        """`accumulate` adds to the weights' gradients, which are otherwise overwritten."""
        forward = kind == "forward"
        packed = self._current_weights() if forward else self._taped_weights(kind)
        ready = self._ready.get(kind)
        if ready is None or ready.packed is not packed:
            ready = self._ready[kind] = self._prepare(kind, packed)
        if forward:
            self._taped = None
            if self._lengths is not None:
                self._lengths[:] = self._bound["lengths"]
        run(ready.program, ready.arrays, self._steps, self._needs.steps, self._needs.batch)
        if forward:
            self._taped = ready
            self._taped_steps = self._steps
        else:
            for parts, target, form in ready.gradients:
                store_gradient(parts, target, form, accumulate)

    def _taped_weights(self, kind: str) -> Packed:
        if kind not in self._ready:
            self._needs.program(kind)  # refuses an unknown kind, and a cell without a backward
        if not self._train:
            raise StateError(f"{kind} needs a binding made with train=True")
        if self._taped is None or self._taped_steps != self._steps:
            raise StateError(f"{kind} needs a forward first, with the same steps and workspace")
        return self._taped.packed

    def _roles(self, kind: str) -> tuple[list[str], list[str]]:
        """The bound tensors that a pass reads, and those that it writes."""
        for name in required_inputs(self._descriptor):
            self._require_one_of(kind, [name])
        if kind == "forward":
            reads = [*INPUTS]
            writes = [*OUTPUTS, *self._step_tensors]
        else:
            self._require_one_of(kind, [*OUTPUT_GRADIENTS])
            wants_data, wants_weights = BACKWARD_KINDS[kind]
            reads = [*_READ_AGAIN, *OUTPUT_GRADIENTS]
            writes = [*INPUT_GRADIENTS] if wants_data else []
            if wants_weights:
                writes += self._weight_gradients
        self._require_one_of(kind, writes)
        return [n for n in reads if n in self._bound], [n for n in writes if n in self._bound]

    def _require_one_of(self, kind: str, names: list[str]) -> None:
        if self._bound.keys().isdisjoint(names):
            cause = f": {MASKS_ITS_PADDING}" if names == ["lengths"] else ""
            raise StateError(f"{kind} needs {' or '.join(names[:4])} to be bound{cause}")

    def _check_same_inputs(self, kind: str, named: dict[str, NDArray[Any]]) -> None:
        assert self._taped
        for name in named.keys() & _READ_AGAIN:
            if named[name].ctypes.data != self._taped.arrays[BASES.index(name)].ctypes.data:
                raise StateError(f"{kind} needs the {name} of its forward, but another is bound")

    def _buffer(self, name: str, size: int) -> Bytes:
        if name in self._bound:
            _check_size(name, self._bound[name], size)
            return self._bound[name].reshape(-1).view(np.uint8)
        if name not in self._own or len(self._own[name]) < size:
            self._own[name] = np.empty(size, np.uint8)
        return self._own[name]

    def _prepare(self, kind: str, packed: Packed) -> _ReadyPass:
        reads, writes = self._roles(kind)
        buffers = {"scratch": self._buffer("scratch", self._needs.scratch_size(kind))}
        if self._train:
            buffers["workspace"] = self._buffer("workspace", self.workspace_size())
        # Views, so that the caller's arrays cannot be resized under the kernels.
        named: dict[str, NDArray[Any]] = {
            name: self._bound[name].view() for name in (*reads, *writes)
        }
        named |= buffers
        for (one, first), (other, second) in itertools.combinations(named.items(), 2):
            if other not in reads and np.may_share_memory(first, second):
                raise TensorError(f"{other} overlaps {one}, but {kind} needs it to itself")

        observe = not set(writes).isdisjoint(self._step_tensors)
        program = self._needs.program(kind, self._train, observe)
        named |= {name: aligned(buffer) for name, buffer in buffers.items()}
        named["weights"] = packed.memory
        if self._lengths is not None:
            named["lengths"] = self._lengths
        if kind != "forward":
            self._check_same_inputs(kind, named)
            named["transposed"] = packed.transposed
        gradients = []
        for weight, parts in program.gradient_parts(named["scratch"], self.batch).items():
            name = f"d{weight}"
            if name in writes:
                gradients.append((parts, named[name], self.layout(name)))
        return _ReadyPass(packed, program, as_bases(program, named), gradients)


def _check_size(name: str, buffer: NDArray[Any], size: int) -> None:
    if buffer.nbytes < size:
        raise TensorError(f"{name} must have at least {size} bytes, got {buffer.nbytes}")
