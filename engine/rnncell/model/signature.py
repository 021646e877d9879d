"""What every kind of model shows: its tensors by name, and how to run a batch and step streams."""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from rnncell.errors import TensorError, UnknownTensorError, listed
from rnncell.model.audio.descriptor import Audio
from rnncell.model.calls.bound_step import BoundStep

Array = NDArray[Any]


@dataclass(frozen=True)
class TensorSpec:
    dtype: str
    shape: tuple[int | str, ...]  # a name stands for a size that each call chooses
    is_optional: bool = False
    vocabulary_size: int | None = None  # of an input that holds ids
    sample_rate: int | None = None  # of an input that holds audio


@dataclass(frozen=True)
class Signature:
    """A model's tensors. The first input and the first output are the main ones."""

    inputs: Mapping[str, TensorSpec]
    outputs: Mapping[str, TensorSpec]  # what a run gives unless it names others
    states: Mapping[str, str]  # each state's input, and the output that continues it
    extra_outputs: Mapping[str, TensorSpec] = field(default_factory=dict)  # given only if named
    answers: Collection[str] = ()  # the outputs that are neither states nor inner activations
    absent_inputs: Collection[str] = ()  # that other models of this type take
    why_needed: Mapping[str, str] = field(default_factory=dict)  # refusals of missing inputs

    @property
    def main_input(self) -> str:
        return next(iter(self.inputs))

    @property
    def main_output(self) -> str:
        return next(iter(self.outputs))

    def check_inputs(self, names: Collection[str]) -> None:
        """Refuse names that the model does not take, and the lack of one that it needs."""
        for name in names:
            if name not in self.inputs:
                raise self.refusal_of(name, self.inputs)
        for name, spec in self.inputs.items():
            if not spec.is_optional and name not in names:
                raise TensorError(self.why_needed.get(name, f"this model needs {name}"))

    def check_outputs(self, names: Collection[str]) -> None:
        for name in names:
            if name not in self.outputs and name not in self.extra_outputs:
                known = listed([*self.outputs, *self.extra_outputs], most=40)
                raise UnknownTensorError(f"outputs: this model has no {name!r:.80}; it has {known}")

    def refusal_of(self, name: str, taken: Collection[str]) -> TensorError:
        """For an input that is not among those `taken`."""
        if name in self.absent_inputs:
            return TensorError(f"this model takes no {name}")
        return UnknownTensorError(f"there is no input {name!r:.80}, only {listed(taken)}")


class Cost(NamedTuple):
    """Estimates for one call, from the shapes of its inputs alone."""

    steps: int
    batch: int
    work: int  # multiply-adds
    nbytes: int  # at most this much of results and working memory
    values: int  # in the results


@dataclass(frozen=True)
class StreamSignature(ABC):
    """How a model runs a frame at a time.

    A stream's whole state is one row of float32 numbers, which is zero at its start.
    A frame is a row of numbers, or one id. Inputs are float32, but for an id as the main one.
    """

    frames: Signature  # the shapes of one frame of each input and output; it has no states
    state_size: int
    output_ends_state: bool  # whether the last numbers of a state are the latest output frame
    state_fields: Mapping[str, str]  # the states that are also read under a name of their own
    # With audio, an input's frame is one sample, and a step gives more or fewer than it takes.
    audio: Audio | None = field(default=None, kw_only=True)

    @cached_property
    def output(self) -> TensorSpec:
        """A frame of `step`'s result. Several outputs lie side by side in it, as float32."""
        specs = list(self.frames.outputs.values())
        if len(specs) == 1:
            return specs[0]
        return TensorSpec("float32", (sum(map(width_of, specs)),))

    def named_outputs(self, out: Array) -> dict[str, Array]:
        """The outputs in a result of `step`, or in some of its steps or streams."""
        specs = self.frames.outputs
        if len(specs) == 1:
            return dict.fromkeys(specs, out)
        outputs = {}
        start = 0
        for name, spec in specs.items():
            stop = start + width_of(spec)
            columns = out[..., start:stop] if spec.shape else out[..., start]
            outputs[name] = np.ascontiguousarray(columns, spec.dtype)
            start = stop
        return outputs

    def out_lengths(self, rows: Array) -> list[int] | None:
        """How many frames the latest step of each of these states gave. None without audio."""
        return None

    @abstractmethod
    def state_views(self, rows: Array) -> dict[str, Array]:
        """The states in rows of `state_size`, as (streams, ...) views by their inputs' names."""

    @abstractmethod
    def frames_from_batch_of_one(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        """Inputs as `run` takes them, as one stream's (steps, *frame). They hold no states."""

    @abstractmethod
    def state_from_batch_of_one(self, name: str, tensor: Array) -> Array:
        """A state as `run` takes it, as one stream holds it."""

    @abstractmethod
    def to_batch_of_one(self, name: str, tensor: Array) -> Array:
        """One stream's output or state, as `run` gives it."""

    @abstractmethod
    def cost(self, steps: int, streams: int) -> Cost:
        """Of one call of `step`. Refuses sizes that the model does not take."""


def width_of(frame: TensorSpec) -> int:
    return math.prod(map(int, frame.shape))


class Model(Protocol):
    """Any number of threads may call one at the same time."""

    @property
    def type(self) -> str: ...

    @property
    def version(self) -> str | None:
        """A hash of all that decides its results. None while it has no weights."""

    @property
    def signature(self) -> Signature: ...

    @property
    def stream_signature(self) -> StreamSignature:
        """Raises UnsupportedError, with the cause, for a model that cannot stream."""

    def to_bytes(self) -> bytes:
        """The file that holds it whole."""

    def cost(
        self, shapes: Mapping[str, tuple[int, ...]], outputs: Collection[str] | None = None
    ) -> Cost:
        """Of `run` on inputs of these shapes."""

    def run(
        self, inputs: Mapping[str, object], outputs: Collection[str] | None = None
    ) -> dict[str, Array]:
        """The named outputs, or those of the signature."""

    def step(
        self,
        inputs: Mapping[str, Array],
        states: NDArray[np.float32],
        lengths: Sequence[int] | None = None,
    ) -> Array:
        """Advance streams, whose `states` are rows that change in place.

        Inputs and the result are (steps, streams, *frame). `lengths` are the streams' real steps.
        The result holds all outputs: see `StreamSignature.output`. Raises `FrameError` if only
        some streams could move.
        """

    @property
    def gives_probabilities(self) -> bool:
        """Whether its main output comes from a softmax."""

    @property
    def has_bound_step(self) -> bool:
        """Whether compiled code can step it, with no Python between the steps."""

    def bound_step(self, states: NDArray[np.float32], lengths: Array | None) -> BoundStep | None:
        """One frame of `step`, if it `has_bound_step`. It takes over the `states`.

        Each call reads the `lengths`, which are int64, and 0 or 1.
        """
