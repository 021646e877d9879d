"""The handle: a descriptor, its current weights, and the passes over them."""

from __future__ import annotations  # or `inspect.signature` fails on names not imported

import os
import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cache, cached_property, partial
from typing import TYPE_CHECKING, Any, Self, Unpack

import numpy as np
from numpy import ndarray

from rnncell.cpu.runtime import threads as cpus
from rnncell.devices import Backend, CheckedBackend, DeviceWeights, Feature, backend_type
from rnncell.errors import BlockingWarning, StateError, TensorError
from rnncell.generation.formats import named_inputs
from rnncell.generation.generator import Generated, Generator
from rnncell.generation.options import GenerateArguments, GenerationOptions
from rnncell.model.calls import signatures
from rnncell.model.calls.arguments import Tensors, gate_names
from rnncell.model.calls.bound_step import BoundStep
from rnncell.model.calls.kinds import KIND_THAT_GIVES, Kind, WantedGradients, check_kind
from rnncell.model.calls.shapes import binding_sizes
from rnncell.model.descriptor import Descriptor
from rnncell.model.layouts import Layout, blocking_warnings, layout, layouts
from rnncell.model.number_types import Floats, OutputDType, narrow
from rnncell.model.signature import Array, Cost, Signature
from rnncell.model.tensors import OUTPUT_GRADIENTS, STATES, tensor_table
from rnncell.model.weights import saved
from rnncell.model.weights.files import write_model
from rnncell.model.weights.native import Naming, Weights
from rnncell.results import Gradients, Result
from rnncell.stream import LocalStream

if TYPE_CHECKING:
    from rnncell.cpu.binding import Binding
    from rnncell.cpu.planning.memory import Region


class Cell:
    """A recurrent network that any number of threads may call, also while its weights change."""

    type = "cell"

    def __init__(
        self, descriptor: Descriptor, threads: int | None = None, device: str = "cpu"
    ) -> None:
        self._checked_backend_of = cache(partial(CheckedBackend, backend_type(descriptor, device)))
        tensor_table(descriptor)  # refuses layers whose tensors' names clash
        self._descriptor = descriptor
        self._threads = None if threads is None else cpus.checked(threads)
        self._packed: DeviceWeights | None = None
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
    def _for_sequences(self) -> CheckedBackend:
        return self._checked_backend_of(self._descriptor)

    @cached_property
    def _for_streams(self) -> CheckedBackend:
        self.require("streams")
        # The packed weights do not depend on the fields that change here.
        changes = {"activation_format": "tnc", "max_batch": None, "needs_lengths": False}
        return self._checked_backend_of(self._descriptor.replace(**changes))

    @cached_property
    def _for_steps(self) -> CheckedBackend:
        return self._checked_backend_of(signatures.stream_descriptor(self._descriptor))

    @property
    def _backend(self) -> Backend:
        return self._for_sequences.backend

    def _current(self) -> DeviceWeights:
        packed = self._packed
        if packed is None:
            raise StateError("this cell has no weights yet: call set_weights first")
        return packed

    def require(self, feature: Feature) -> None:
        """Raise UnsupportedError unless this cell has the feature on its device."""
        self._backend.require(feature)

    @property
    def has_weights(self) -> bool:
        return self._packed is not None

    @property
    def version(self) -> str | None:
        """A hash of the descriptor and the weights."""
        return self._current().weights.version if self.has_weights else None

    def set_weights(self, arrays: Mapping[str, object]) -> None:
        """Replace all weights, given by native or by PyTorch's names. A refusal changes nothing."""
        weights = Weights(self._descriptor, arrays)
        self._backend.compile(backward=False)
        self._packed = self._backend.pack(weights)

    def with_weights(self, arrays: Mapping[str, object]) -> Self:
        """Another cell, with these weights. It shares this one's plans, so it starts as quickly."""
        other = self._twin()
        other.set_weights(arrays)
        return other

    def _twin(self) -> Self:
        other = object.__new__(type(self))
        vars(other).update(vars(self))
        return other

    def holds(self, arrays: Mapping[str, Floats]) -> bool:
        """Whether these are the names and values that the weights were set with."""
        return self.has_weights and self._current().weights.equal(arrays)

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
        packed = self._packed or self._current()
        threads = self._threads or cpus.default
        has_no_options = lengths is attention is output_dtype is None and train is gates is False
        if has_no_options and type(x) is ndarray:
            shortcut = self._for_sequences.shortcut(x.shape, threads)
            if shortcut and (result := shortcut(packed, x, h0, c0)):
                return result

        result = self._for_sequences.forward(
            packed,
            threads,
            x,
            _given(h0, c0, lengths, attention),
            train is not False and bool(train),
            () if gates is False else gate_names(self._descriptor, gates),
        )
        if output_dtype is not None:
            out_is_y = result.out is result.y
            result.y = narrow(result.y, output_dtype)
            result.out = result.y if out_is_y else narrow(result.out, output_dtype)
        return result

    def forward_time_major(
        self,
        x: object,
        h0: object = None,
        c0: object = None,
        lengths: object = None,
        attention: object = None,
    ) -> Result:
        """`forward` for batches of streams: `tnc`, without `max_batch` or `needs_lengths`."""
        inputs = _given(h0, c0, lengths, attention)
        return self._for_streams.forward(self._current(), self.threads, x, inputs)

    @cached_property
    def signature(self) -> Signature:
        return signatures.signature(self._descriptor)

    @cached_property
    def stream_signature(self) -> signatures.CellStreamSignature:
        self.require("streams")
        return signatures.stream_signature(self._descriptor, self._costs)

    @cached_property
    def _costs(self) -> signatures.CellCosts:
        return signatures.CellCosts(self._descriptor, self.work(1, 1))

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
        signature = self.stream_signature
        if len(inputs) != 1 or "x" not in inputs:
            signature.frames.check_inputs(inputs)
        views = signature.states_by_layer(states)
        given = _given(None, None, lengths, inputs.get("attention"))
        for name, view in views.items():
            given[name] = np.ascontiguousarray(view)
        result = self._for_steps.forward(self._current(), self.threads, inputs["x"], given)
        for name, view in views.items():
            view[...] = getattr(result, STATES[name])
        return result.out

    def stream(self, states: Mapping[str, object] | None = None) -> LocalStream:
        """A new stream. `states` may give `h0` and `c0`, each (layers, width)."""
        return LocalStream(self, states)

    def generate(
        self,
        x: object,
        h0: object = None,
        c0: object = None,
        lengths: object = None,
        *,
        steps: int,
        **options: Unpack[GenerateArguments],
    ) -> Generated:
        """Run the prompt as `forward` does, and go on by feeding the output back."""
        _ = self.stream_signature, self._for_steps, self.gives_probabilities  # the twin shares them
        # A twin keeps these weights to the end, whatever `set_weights` does meanwhile.
        generator = Generator(self._twin(), GenerationOptions(steps, **options))
        inputs = named_inputs(self.signature, x, None, h0=h0, c0=c0, lengths=lengths)
        return generator.from_prompt(inputs)

    @cached_property
    def gives_probabilities(self) -> bool:
        layers = signatures.stream_descriptor(self._descriptor).output_layers
        types = [layer.type for layer in layers if layer.type != "scale"]
        return types[-1:] == ["softmax"]

    @property
    def has_bound_step(self) -> bool:
        return self.device == "cpu"

    def bound_step(self, states: Floats, lengths: Array | None) -> BoundStep | None:
        if not self.has_bound_step:
            return None
        from rnncell.cpu.generating.cells import bind_step  # here, since it imports numba

        signature = self.stream_signature
        frame = signature.frames.inputs["x"]
        x = np.zeros((1, len(states), *map(int, frame.shape)), frame.dtype)
        plan = self._for_steps.plan(x.shape, self.threads)
        return bind_step(plan, self._current(), x, signature.states_by_layer(states), lengths)

    def backward_cost(self, shapes: Mapping[str, tuple[int, ...]]) -> Cost:
        """Of `differentiate` on tensors of these shapes."""
        return self._costs.backward(shapes, self.threads)

    def differentiate(self, tensors: Mapping[str, Any], kind: WantedGradients = "all") -> Gradients:
        """A training forward and its backward. The tensors are the arguments of both, by name."""
        upstream = {name: tensors[name] for name in OUTPUT_GRADIENTS if name in tensors}
        inputs = {name: tensor for name, tensor in tensors.items() if name not in upstream}
        self.signature.check_inputs(inputs)
        return self.backward(self.forward(**inputs, train=True), kind=kind, **upstream)

    def backward(
        self,
        result: Result,
        dy: object = None,
        dh_n: object = None,
        dc_n: object = None,
        kind: WantedGradients = "all",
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
        if tape is None or tape.descriptor != self._descriptor:
            raise StateError("backward needs the result of this cell's forward(..., train=True)")
        check_kind(kind, KIND_THAT_GIVES)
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
        upstream = tape.checker.checked_gradients(given)
        earlier = accumulate.native if accumulate else None
        return tape.backward(upstream, KIND_THAT_GIVES[kind], earlier)

    def binding(
        self, batch: int | None = None, max_steps: int | None = None, *, train: bool = True
    ) -> Binding:
        """A way to run in the caller's memory. Without `train` it needs no workspace."""
        steps, batch = binding_sizes(self._descriptor, max_steps, batch)
        return self._backend.binding(steps, batch, self.threads, self._current, train)

    def layout(self, name: str, steps: int | None = None, batch: int | None = None) -> Layout:
        return layout(self._descriptor, name, steps, batch)

    def layouts(self, steps: int | None = None, batch: int | None = None) -> dict[str, Layout]:
        return layouts(self._descriptor, steps, batch)

    def scratch_size(
        self, kind: Kind = "forward", steps: int | None = None, batch: int | None = None
    ) -> int:
        """The bytes that a pass uses while it runs."""
        return self.binding(batch, steps).scratch_size(kind)

    def scratch_regions(
        self, kind: Kind = "forward", steps: int | None = None, batch: int | None = None
    ) -> list[Region]:
        return self.binding(batch, steps).scratch_regions(kind)

    def workspace_size(self, steps: int | None = None, batch: int | None = None) -> int:
        """The bytes that pass from forward to backward; 0 for a cell that has no backward."""
        return self.binding(batch, steps).workspace_size()

    def workspace_regions(self, steps: int | None = None, batch: int | None = None) -> list[Region]:
        return self.binding(batch, steps).workspace_regions()

    def work(self, steps: int, batch: int) -> int:
        """About how many multiply-adds a forward of this size takes."""
        return steps * batch * self._backend.work

    @property
    def packed_nbytes(self) -> int:
        """The size of the weights as forward reads them."""
        return self._backend.packed_nbytes

    def to_bytes(self) -> bytes:
        weights = self._current().weights if self.has_weights else None
        return saved.dump(self._descriptor, weights)

    def save(self, path: str | os.PathLike[str]) -> None:
        write_model(path, self.to_bytes())

    def __reduce__(self) -> tuple[object, ...]:
        return self.from_bytes, (self.to_bytes(), self._threads, self.device)

    @classmethod
    def from_bytes(cls, data: bytes, threads: int | None = None, device: str = "cpu") -> Self:
        descriptor, arrays = saved.parse(data)
        cell = cls(descriptor, threads, device)
        if arrays is not None:
            cell.set_weights(arrays)
        return cell


def _given(h0: object, c0: object, lengths: object, attention: object) -> Tensors:
    """The inputs that are not None, by name. A comprehension would slow a small step by a tenth."""
    inputs = {}
    if h0 is not None:
        inputs["h0"] = h0
    if c0 is not None:
        inputs["c0"] = c0
    if lengths is not None:
        inputs["lengths"] = lengths
    if attention is not None:
        inputs["attention"] = attention
    return inputs
