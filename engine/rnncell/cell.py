"""The handle: a descriptor, its current weights, and the passes over them."""

import os
import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cache, cached_property
from typing import Any, Literal, Self

from rnncell.cpu.binding import Binding
from rnncell.cpu.execution import Packed
from rnncell.cpu.planning.memory import Region
from rnncell.cpu.planning.needs import Needs
from rnncell.cpu.planning.planner import Kind, check_kind
from rnncell.cpu.runtime import threads as cpus
from rnncell.devices import Backend, Feature, backend_type
from rnncell.errors import BlockingWarning, ModelFileError, StateError, TensorError
from rnncell.model import cell_signature
from rnncell.model.descriptor import Descriptor
from rnncell.model.layouts import Layout, blocking_warnings, layout, layouts
from rnncell.model.number_types import Floats, OutputDType, narrow
from rnncell.model.shapes import call_sizes
from rnncell.model.signature import Array, Cost, Signature, StreamSignature
from rnncell.model.tensors import tensor_table
from rnncell.model.weights import saved
from rnncell.model.weights.files import write_atomically
from rnncell.model.weights.native import Naming, Weights
from rnncell.results import Gradients, Result

_UPSTREAM = ("dy", "dout", *("d" + state for state in cell_signature.STATES.values()))
_BACKWARD_KINDS = {"data": "backward_data", "weights": "backward_weights", "all": "backward"}


def precompile(descriptor: Descriptor, backward: bool = False, device: str = "cpu") -> None:
    """Compile every kernel that such a cell needs, or load it from the disk cache."""
    backend_type(descriptor, device)(descriptor).compile(backward)


def load_cached(descriptor: Descriptor, backward: bool = False, device: str = "cpu") -> bool:
    """Load such a cell's CPU kernels from the disk cache, without compiling. True if it has all."""
    return backend_type(descriptor, device)(descriptor).load_cached(backward)


def is_compiled(descriptor: Descriptor, backward: bool = False, device: str = "cpu") -> bool:
    """Whether this process has every kernel that such a cell needs."""
    return backend_type(descriptor, device)(descriptor).is_compiled(backward)


class Cell:
    """A recurrent network that any number of threads may call, also while its weights change."""

    type = "cell"

    def __init__(
        self, descriptor: Descriptor, threads: int | None = None, device: str = "cpu"
    ) -> None:
        self._backend = cache(backend_type(descriptor, device))
        tensor_table(descriptor)  # refuses layers whose tensors' names clash
        self._descriptor = descriptor
        self._threads = None if threads is None else cpus.checked(threads)
        self._packed: Packed | None = None
        self.device = device
        self.warnings = blocking_warnings(descriptor)
        for warning in self.warnings:
            warnings.warn(warning, BlockingWarning, stacklevel=2)

    @property
    def descriptor(self) -> Descriptor:
        return self._descriptor

    @property
    def threads(self) -> int:
        return self._threads or cpus.default

    @cached_property
    def _passes(self) -> Backend:
        return self._backend(self._descriptor)

    @cached_property
    def _time_major(self) -> Backend:
        self.require("streams")
        # The packed weights do not depend on the fields that change here.
        return self._backend(self._descriptor.replace(activation_format="tnc", max_batch=None))

    def _current(self) -> Packed:
        if (packed := self._packed) is None:
            raise StateError("this cell has no weights yet: call set_weights first")
        return packed

    def require(self, feature: Feature) -> None:
        """Raise UnsupportedError unless this cell has the feature on its device."""
        self._passes.require(feature)

    @property
    def has_weights(self) -> bool:
        return self._packed is not None

    @property
    def version(self) -> str | None:
        """A hash of the descriptor and the weights."""
        return packed.weights.version if (packed := self._packed) else None

    def set_weights(self, arrays: Mapping[str, object]) -> None:
        """Replace all weights, given by native or by PyTorch's names. A refusal changes nothing."""
        weights = Weights(self._descriptor, arrays)
        self._passes.compile(backward=False)
        self._packed = self._passes.pack(weights)

    def with_weights(self, arrays: Mapping[str, object]) -> Self:
        """Another cell, with these weights. It shares this one's plans, so it starts as quickly."""
        other = object.__new__(type(self))
        vars(other).update(vars(self))
        other.set_weights(arrays)
        return other

    def weights(self, naming: Naming = "native") -> dict[str, Floats]:
        return self._current().weights.named(naming)

    def transposed_weights(self, name: str) -> Floats:
        """`w_t` or `r_t`, with any layer's and direction's suffix, in its layout."""
        return self._current().weights.transposed(name)

    def forward(
        self,
        x: object,
        h0: object = None,
        c0: object = None,
        lengths: object = None,
        *,
        attention: object = None,
        train: bool = False,
        gates: bool | Iterable[str] = False,
        output_dtype: OutputDType = None,
    ) -> Result:
        """Run x through the network. Missing states are zero, and missing lengths are T.

        `train` keeps what `backward` needs, and `gates` returns every step's activations, or those
        that it names.
        """
        if type(gates) is not bool:
            gates = [gates] if isinstance(gates, str) else gates
            gates = list(gates) if isinstance(gates, Iterable) else bool(gates)
        packed, threads = self._packed or self._current(), self._threads or cpus.default
        result = self._passes.forward(
            packed, threads, x, h0, c0, lengths, attention, bool(train), gates
        )
        if output_dtype is not None:
            y = narrow(result.y, output_dtype)
            result.y, result.out = (
                y,
                y if result.out is result.y else narrow(result.out, output_dtype),
            )
        return result

    def forward_time_major(
        self,
        x: object,
        h0: object = None,
        c0: object = None,
        lengths: object = None,
        attention: object = None,
    ) -> Result:
        """`forward` for batches of streams: always `tnc`, and not bound by `max_batch`."""
        return self._time_major.forward(
            self._current(), self.threads, x, h0, c0, lengths, attention, False, False
        )

    @cached_property
    def signature(self) -> Signature:
        return cell_signature.signature(self._descriptor)

    @cached_property
    def stream_signature(self) -> StreamSignature:
        self.require("streams")
        return cell_signature.stream_signature(self._descriptor, self._costs)

    @cached_property
    def _costs(self) -> cell_signature.CellCosts:
        return cell_signature.CellCosts(self._descriptor, self.work(1, 1))

    def cost(
        self, shapes: Mapping[str, tuple[int, ...]], outputs: Collection[str] | None = None
    ) -> Cost:
        """Of `run` on inputs of these shapes."""
        return self._costs.run(shapes, outputs)

    def run(
        self, inputs: Mapping[str, Any], outputs: Collection[str] | None = None
    ) -> dict[str, Array]:
        """`forward` by the signature's names. It gives the named outputs, or the signature's."""
        signature = self.signature
        signature.check_inputs(inputs)
        if outputs is None:
            result = self.forward(**inputs)
            return {name: getattr(result, name) for name in signature.outputs}
        signature.check_outputs(outputs)
        fields = {*signature.outputs, *signature.answers}
        result = self.forward(**inputs, gates=[name for name in outputs if name not in fields])
        gates = result.gates or {}
        return {name: gates[name] if name in gates else getattr(result, name) for name in outputs}

    def step(
        self, inputs: Mapping[str, Array], states: Floats, lengths: Sequence[int] | None = None
    ) -> Array:
        """Advance streams. `states` has a row for each, which changes in place.

        Inputs and the result are (steps, streams, ...). `lengths` are the streams' real steps.
        """
        views = self.stream_signature.state_views(states)
        before = {name: view.swapaxes(0, 1).copy() for name, view in views.items()}
        result = self.forward_time_major(**inputs, **before, lengths=lengths)
        for name, last in self.signature.states.items():
            views[name][...] = getattr(result, last).swapaxes(0, 1)
        return result.out

    def backward_cost(self, shapes: Mapping[str, tuple[int, ...]]) -> Cost:
        """Of `differentiate` on tensors of these shapes."""
        return self._costs.backward(shapes, self.threads)

    def differentiate(
        self, tensors: Mapping[str, Any], kind: Literal["data", "weights", "all"] = "all"
    ) -> Gradients:
        """A training forward and its backward. The tensors are the arguments of both, by name."""
        upstream = {name: tensors[name] for name in _UPSTREAM if name in tensors}
        inputs = {name: tensor for name, tensor in tensors.items() if name not in upstream}
        self.signature.check_inputs(inputs)
        return self.backward(self.forward(**inputs, train=True), kind=kind, **upstream)

    def backward(
        self,
        result: Result,
        dy: object = None,
        dh_n: object = None,
        dc_n: object = None,
        kind: Literal["data", "weights", "all"] = "all",
        *,
        dout: object = None,
        accumulate: Gradients | None = None,
    ) -> Gradients:
        """The gradients through `result`, at the weights that it used. Missing ones are zero.

        With output layers, the second argument is the gradient of `out`. `accumulate` names
        earlier gradients, whose weights' are added to these.
        """
        self.require("backward")
        tape = result.tape if isinstance(result, Result) else None
        if tape is None or tape.passes.descriptor != self._descriptor:
            raise StateError("backward needs the result of this cell's forward(..., train=True)")
        check_kind(kind, _BACKWARD_KINDS)
        if dy is not None and dout is not None:
            raise TensorError("pass the output's gradient once, as dy or as dout")
        if accumulate is not None and not (
            isinstance(accumulate, Gradients)
            and accumulate.native is not None
            and accumulate.of.descriptor == self._descriptor
        ):
            raise TensorError("accumulate must be earlier gradients of this cell's weights")
        name = "dout" if self._descriptor.output_layers else "dy"
        given = {name: dout if dy is None else dy, "dh_n": dh_n, "dc_n": dc_n}
        earlier = accumulate.native if accumulate else None
        return tape.passes.backward(tape, given, _BACKWARD_KINDS[kind], earlier)

    def binding(
        self, batch: int | None = None, max_steps: int | None = None, *, train: bool = True
    ) -> Binding:
        """A way to run in the caller's memory. Without `train` it needs no workspace."""
        return Binding(self._needs(max_steps, batch), self._current, train)

    def _needs(self, steps: int | None, batch: int | None) -> Needs:
        steps, batch = call_sizes(self._descriptor, steps, batch)
        return self._passes.needs(steps, batch, self.threads)

    def layout(self, name: str, steps: int | None = None, batch: int | None = None) -> Layout:
        return layout(self._descriptor, name, steps, batch)

    def layouts(self, steps: int | None = None, batch: int | None = None) -> dict[str, Layout]:
        return layouts(self._descriptor, steps, batch)

    def scratch_size(
        self, kind: Kind = "forward", steps: int | None = None, batch: int | None = None
    ) -> int:
        """The bytes that a pass uses while it runs."""
        return self._needs(steps, batch).scratch_size(kind)

    def scratch_regions(
        self, kind: Kind = "forward", steps: int | None = None, batch: int | None = None
    ) -> list[Region]:
        return self._needs(steps, batch).scratch_regions(kind)

    def workspace_size(self, steps: int | None = None, batch: int | None = None) -> int:
        """The bytes that pass from forward to backward; 0 for a cell that has no backward."""
        return self._needs(steps, batch).workspace_size()

    def workspace_regions(self, steps: int | None = None, batch: int | None = None) -> list[Region]:
        return self._needs(steps, batch).workspace_regions()

    def work(self, steps: int, batch: int) -> int:
        """About how many multiply-adds a forward of this size takes."""
        return steps * batch * self._passes.work

    @property
    def packed_nbytes(self) -> int:
        """The size of the weights as forward reads them."""
        return self._passes.packed_nbytes

    def to_bytes(self) -> bytes:
        return saved.dump(self._descriptor, packed.weights if (packed := self._packed) else None)

    def save(self, path: str | os.PathLike[str]) -> None:
        try:
            write_atomically(path, self.to_bytes())
        except OSError as error:
            raise ModelFileError(f"cannot write {path}: {error.strerror}") from error

    def __reduce__(self) -> tuple[object, ...]:
        return self.from_bytes, (self.to_bytes(), self._threads, self.device)

    @classmethod
    def from_bytes(cls, data: bytes, threads: int | None = None, device: str = "cpu") -> Self:
        descriptor, arrays = saved.parse(data)
        cell = cls(descriptor, threads, device)
        if arrays is not None:
            cell.set_weights(arrays)
        return cell
