"""Any model file that has an architecture, run under its own names."""

import importlib
import os
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from types import MappingProxyType, ModuleType
from typing import TYPE_CHECKING, NamedTuple, NoReturn, Self, Unpack

from rnncell import devices
from rnncell.cell import Cell
from rnncell.cpu.runtime import threads as cpus
from rnncell.errors import TensorError, UnsupportedError
from rnncell.generation.formats import named_inputs
from rnncell.generation.generator import Generated, Generator
from rnncell.generation.options import GenerateArguments, GenerationOptions
from rnncell.graphs import saved
from rnncell.graphs.description import GraphDescription
from rnncell.graphs.descriptor import GraphDescriptor
from rnncell.graphs.limits import DEFAULT_LIMITS, GraphLimits
from rnncell.importers.formats import reading, translating
from rnncell.importers.options import DescriptorLike, read_fields
from rnncell.importers.source import Arrays
from rnncell.model.calls.bound_step import BoundStep
from rnncell.model.descriptor import Descriptor
from rnncell.model.number_types import Floats
from rnncell.model.signature import Array, Cost, StreamSignature, TensorSpec
from rnncell.model.weights.files import write_model
from rnncell.stream import LocalStream

if TYPE_CHECKING:
    import onnx

    from rnncell.graphs.audio.stepping import SampleStepper
    from rnncell.graphs.cells import Offers
    from rnncell.graphs.planning import GraphPlan
    from rnncell.graphs.running.runtime import RuntimeRunner
    from rnncell.graphs.streaming.stepping import GraphStepper
    from rnncell.importers.onnx.whole import GraphFile


class GraphResult(NamedTuple):
    out: Array  # the main output
    outputs: dict[str, Array]  # all of them, by name


class Graph:
    """An ONNX or Keras model, or a saved graph. Any number of threads may call one at a time."""

    type = "graph"
    device = "cpu"

    def __init__(
        self,
        path: str | os.PathLike[str],
        descriptor: DescriptorLike | None = None,
        threads: int | None = None,
        *,
        limits: GraphLimits = DEFAULT_LIMITS,
    ) -> None:
        from rnncell.importers.onnx import whole  # here, since it imports onnx

        fields = read_fields(descriptor)
        with reading(path):
            self._build(whole.read_path(Path(path), fields), threads, limits)

    @classmethod
    def from_bytes(
        cls,
        data: bytes,
        descriptor: DescriptorLike | None = None,
        threads: int | None = None,
        *,
        limits: GraphLimits = DEFAULT_LIMITS,
    ) -> Self:
        """From a saved graph or a self-contained ONNX file. External data is refused."""
        from rnncell.importers.onnx import whole

        graph = object.__new__(cls)
        fields = read_fields(descriptor)
        with translating():
            graph._build(whole.read_bytes(bytes(data), fields), threads, limits)
        return graph

    def _build(self, file: GraphFile, threads: int | None, limits: GraphLimits) -> None:
        from rnncell.graphs.audio.planning import AudioPlan
        from rnncell.graphs.planning import GraphPlan

        self._given_threads = threads
        self.threads = cpus.default if threads is None else cpus.checked(threads)
        self.limits = limits
        self._onnx_bytes = file.onnx_bytes

        contents = (file.model, file.onnx_bytes, file.descriptor)
        self._plan: GraphPlan | AudioPlan
        self._stepper: GraphStepper | SampleStepper | None = None
        self._repeater: RuntimeRunner | None = None
        self.description: GraphDescription
        if file.descriptor.audio:
            self._plan = AudioPlan(
                *contents, file.descriptor.audio, self.threads, limits, self._offers
            )
            self._stepper = self._plan.stepper
            self.description = self._plan.description
        else:
            offers = partial(self._offers, file.model)
            self._plan = GraphPlan(*contents, self.threads, limits, offers)
            self.description = self._with_streams(self._plan)
            self._repeater = self._plan.repeater
        self.signature = self.description.signature
        self._all_outputs = list(self.description.outputs)
        slots = self._plan.slots
        self._plain = slots if slots and slots.is_plain else None

    def _offers(self, model: onnx.ModelProto) -> Offers:
        from rnncell.graphs.cells import CellOffer
        from rnncell.importers.onnx.whole import recurrent_cells

        return {
            name: CellOffer(descriptor, partial(_cell, arrays, self.threads))
            for name, (descriptor, arrays) in recurrent_cells(model).items()
        }

    def _with_streams(self, plan: GraphPlan) -> GraphDescription:
        from rnncell.graphs.streaming.frame_graph import NotStreamable
        from rnncell.graphs.streaming.planning import plan_streams

        try:
            stepper, frame = plan_streams(plan)
        except NotStreamable as refusal:
            self._apply_dtype(plan)
            return plan.description.model_copy(update={"why_no_stream": str(refusal)})
        self._apply_dtype(plan)
        if frame is not plan:
            self._apply_dtype(frame)
        description = plan.description
        nbytes = description.nbytes + (0 if frame is plan else frame.description.nbytes)
        self._stepper = stepper
        stream = stepper.signature.description
        why = description.why
        if plan.share_program(frame):
            why += ". A call of one frame of one stream already runs as its streams' slot program"
        return description.model_copy(update={"stream": stream, "nbytes": nbytes, "why": why})

    def _apply_dtype(self, plan: GraphPlan) -> None:
        if plan.description.descriptor.is_narrow:
            plan.apply_dtype(self._offers(plan.model))

    @property
    def descriptor(self) -> GraphDescriptor:
        return self.description.descriptor

    @property
    def version(self) -> str:
        """A hash of the model and the descriptor."""
        return self.description.version

    @property
    def inputs(self) -> Mapping[str, TensorSpec]:
        return MappingProxyType(self.description.inputs)

    @property
    def outputs(self) -> Mapping[str, TensorSpec]:
        return MappingProxyType(self.description.outputs)

    @property
    def states(self) -> dict[str, str]:
        """Each state's input, and the output that continues it."""
        return dict(self.description.states)

    @property
    def nbytes(self) -> int:
        """About what the graph holds between calls."""
        return self.description.nbytes

    def run(
        self, inputs: Mapping[str, object], outputs: Collection[str] | None = None
    ) -> dict[str, Array]:
        """The named outputs, or all. States and the descriptor's constants may be left out."""
        if self._plain and outputs is None and type(inputs) is dict:
            plain = self._plain.run_plain(inputs)
            if plain is not None:
                return plain
        names = self._all_outputs if outputs is None else self._checked(outputs)
        results = None
        if self._repeater and type(inputs) is dict:
            results = self._repeater.run_again(inputs, names)
        if results is None:
            results = self._plan.run(self._plan.checker.feeds(inputs), names)
        return dict(zip(names, results, strict=True))

    def run_many(
        self, inputs: Mapping[str, object], outputs: Collection[str] | None = None
    ) -> dict[str, Array]:
        """Runs that never affect each other. Every tensor has a new first axis, of the runs."""
        if self._plain and outputs is None and type(inputs) is dict:
            plain = self._plain.run_many_plain(inputs)
            if plain is not None:
                return plain
        names = self._all_outputs if outputs is None else self._checked(outputs)
        runs, feeds = self._plan.checker.many_feeds(inputs)
        return dict(zip(names, self._plan.run_many(runs, feeds, names), strict=True))

    def _checked(self, outputs: Collection[str]) -> list[str]:
        if isinstance(outputs, str) or not outputs:
            raise TensorError(f"outputs must list one name or more, got {outputs!r:.80}")
        self.signature.check_outputs(outputs)
        return list(dict.fromkeys(outputs))

    def forward(self, x: object) -> GraphResult:
        """From the main input to the main output, with the states at zero."""
        outputs = self.run({self.signature.main_input: x})
        return GraphResult(outputs[self.signature.main_output], outputs)

    def cost(
        self, shapes: Mapping[str, tuple[int, ...]], outputs: Collection[str] | None = None
    ) -> Cost:
        """Of `run` on inputs of these shapes. The first call at new shapes takes milliseconds."""
        return self._plan.cost(shapes)

    @property
    def stream_signature(self) -> StreamSignature:
        """Raises UnsupportedError, with the cause, if the graph cannot stream."""
        return self._stepper.signature if self._stepper else self.description.stream_signature

    def step(
        self, inputs: Mapping[str, Array], states: Floats, lengths: Sequence[int] | None = None
    ) -> Array:
        """Advance streams. `states` has a row for each, which changes in place.

        Inputs and the result are (steps, streams, ...). `lengths` are the streams' real steps.
        """
        if self._stepper is None:
            raise self.description.stream_refusal()
        return self._stepper.step(inputs, states, lengths)

    def stream(self, states: Mapping[str, object] | None = None) -> LocalStream:
        """A new stream. `states` may give first values, by their inputs' names."""
        return LocalStream(self, states)

    def generate(
        self,
        x: object = None,
        *,
        steps: int,
        inputs: Mapping[str, object] | None = None,
        lengths: object = None,
        **options: Unpack[GenerateArguments],
    ) -> Generated:
        """Run the prompt, and go on by feeding the output back. `inputs` may give first states."""
        generator = Generator(self, GenerationOptions(steps, **options))
        return generator.from_prompt(named_inputs(self.signature, x, inputs, lengths=lengths))

    @cached_property
    def gives_probabilities(self) -> bool:
        from rnncell.graphs.analysis.probabilities import holds_probabilities
        from rnncell.graphs.planning import GraphPlan

        plan = self._plan
        output = self.signature.main_output
        return isinstance(plan, GraphPlan) and holds_probabilities(plan.model.graph, output)

    @property
    def _frame_stepper(self) -> GraphStepper | None:
        from rnncell.graphs.streaming.stepping import GraphStepper

        return self._stepper if isinstance(self._stepper, GraphStepper) else None

    @property
    def has_bound_step(self) -> bool:
        return self._frame_stepper is not None and self._frame_stepper.has_bound_step

    def bound_step(self, states: Floats, lengths: Array | None) -> BoundStep | None:
        return self._frame_stepper.bound_step(states, lengths) if self._frame_stepper else None

    def to_bytes(self) -> bytes:
        return saved.dump(self.descriptor, self._onnx_bytes)

    def save(self, path: str | os.PathLike[str]) -> None:
        write_model(path, self.to_bytes())

    def __reduce__(self) -> tuple[object, ...]:
        rebuild = partial(self.from_bytes, limits=self.limits)
        return rebuild, (self.to_bytes(), None, self._given_threads)

    @staticmethod
    def precompile(description: GraphDescription) -> None:
        """Compile every kernel that such a graph needs, or load it from the disk cache."""
        if description.has_slot_program:
            _slot_runner().compile_kernels()
        for descriptor in set(description.cells):
            devices.precompile(descriptor)

    @staticmethod
    def load_cached(description: GraphDescription) -> bool:
        """Load such a graph's kernels from the disk cache, never compiling. True if it has all."""
        if description.has_slot_program and not _slot_runner().load_cached():
            return False
        return all(map(devices.load_cached, set(description.cells)))

    @staticmethod
    def is_compiled(description: GraphDescription) -> bool:
        """Whether this process has every kernel that such a graph needs."""
        if description.has_slot_program and not _slot_runner().is_compiled():
            return False
        return all(map(devices.is_compiled, set(description.cells)))

    def backward(self, *_: object, **__: object) -> NoReturn:
        raise _only_cells("backward")

    def weights(self, *_: object, **__: object) -> NoReturn:
        raise _only_cells("weights to read or set")

    def layout(self, *_: object, **__: object) -> NoReturn:
        raise _only_cells("layouts")

    def binding(self, *_: object, **__: object) -> NoReturn:
        raise _only_cells("bindings")

    differentiate = backward_cost = backward
    set_weights = with_weights = transposed_weights = weights
    layouts = layout


def _slot_runner() -> ModuleType:
    """Imported on use, since it brings numba with it."""
    return importlib.import_module("rnncell.cpu.slots.runner")


def _only_cells(feature: str) -> UnsupportedError:
    return UnsupportedError(f"a graph has no {feature}; only a cell does")


def _cell(arrays: Arrays, threads: int, descriptor: Descriptor) -> Cell:
    cell = Cell(descriptor, threads)
    cell.set_weights(arrays)
    return cell
