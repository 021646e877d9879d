"""One version of a model, loaded, with what the service must know before it runs a request."""

import math
from collections.abc import Collection, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

import rnncell
from rnnserve.models import arrays
from rnnserve.models.capacity import exceeded
from rnnserve.models.kinds import outline_of
from rnnserve.support.resources.offload import LOOP_COST
from rnnserve.support.settings import Settings
from rnnserve.wire.problems import Problem
from rnnserve.wire.requests import OutputDType
from rnnserve.wire.tensors import Array

CallForm = tuple[object, ...]  # the outputs that a call names, and its inputs' names and shapes

_MOST_SHAPES = 128  # fewer than the engine remembers


MAIN_INPUT = "x"


def input_key(name: str) -> str:
    """A step holds its main input as x, whatever the model calls it, and others by their names."""
    return "inputs.x" if name == MAIN_INPUT else name


class FrameTypes(NamedTuple):
    """One frame of one stream, each as a numpy type that includes its shape."""

    inputs: dict[str, np.dtype[Any]]  # by their keys: see `input_key`
    vocabularies: dict[str, int]  # of those that hold ids, where the model says
    output_name: str  # of the main output, in a reply
    output: np.dtype[Any]  # which holds all outputs
    further_outputs: tuple[tuple[str, rnncell.TensorSpec], ...]
    output_values: int
    audio: rnncell.Audio | None  # with it, a frame is one sample, and a run takes a hop of them
    work: int  # multiply-adds of one run of the model

    def runs(self, steps: int) -> int:
        """About how often the model runs for a chunk."""
        return -(-steps // self.audio.hop) if self.audio else steps

    def most_values(self, steps: int) -> int:
        """In one stream's output for a chunk."""
        if self.audio is None:
            return steps * self.output_values
        runs = self.runs(steps + self.audio.latency) + 1  # with unused samples and an end
        return runs * (self.audio.hop if self.audio.gives_samples else self.output_values)


class ServedModel:
    def __init__(self, model: rnncell.Model, nbytes: int, settings: Settings) -> None:
        assert model.version is not None
        self.model = model
        self.version = model.version
        self.outline = outline_of(model)
        self.nbytes = nbytes  # all that it holds between calls
        self.kept_bytes = 0  # the part of that which its calls have added
        self.call_costs: dict[CallForm, rnncell.Cost] = {}  # of the forms that passed its checks
        self._step_costs: dict[tuple[int, int], rnncell.Cost] = {}
        # However small, a call to a GPU may wait behind others, which the loop must not.
        self.least_work = 0 if settings.device == "cpu" else LOOP_COST + 1
        self._settings = settings

    @cached_property
    def can_stream(self) -> bool:
        return stream_refusal(self.model) is None

    @cached_property
    def frames(self) -> FrameTypes:
        """Refuses a model that cannot stream."""
        streams = self.model.stream_signature
        specs = {key: streams.frames.inputs[name] for key, name in self._input_names.items()}
        (main_output, _), *further_outputs = streams.frames.outputs.items()
        output = _frame_type(streams.output)
        return FrameTypes(
            inputs={key: _frame_type(spec) for key, spec in specs.items()},
            vocabularies={
                k: spec.vocabulary_size for k, spec in specs.items() if spec.vocabulary_size
            },
            output_name=main_output if self.outline.has_fixed_names else "out",
            output=output,
            further_outputs=tuple(further_outputs),
            output_values=math.prod(output.shape),
            audio=streams.audio,
            work=streams.cost(1, 1).work,
        )

    @cached_property
    def _input_names(self) -> dict[str, str]:
        main, *further = self.model.stream_signature.frames.inputs
        return {MAIN_INPUT: main} | {input_key(name): name for name in further}

    def check_input_keys(self, keys: Collection[str]) -> None:
        """Refuse a step's further inputs, unless they are those that the model takes."""
        frames = self.model.stream_signature.frames
        for name in frames.main_input, input_key(frames.main_input):
            if name in keys and name not in self._input_names:
                detail = f"{frames.main_input!r:.80} is the main input: give it as x"
                raise Problem("invalid_request", detail)
        frames.check_inputs([self._input_names.get(key, key) for key in keys])

    def checked_step_cost(self, steps: int, streams: int) -> rnncell.Cost:
        """Refuses a step that is past a limit. Most steps have the sizes of earlier ones."""
        cost = self._step_costs.get((steps, streams))
        if cost is None:
            cost = self.model.stream_signature.cost(steps, streams)
            self.check_limits(cost)
            if len(self._step_costs) < _MOST_SHAPES:
                self._step_costs[steps, streams] = cost
        return cost

    def step(self, inputs: Mapping[str, Array], states: Array, lengths: list[int] | None) -> Array:
        """`Model.step`, with the inputs by their keys."""
        named = {name: inputs[key] for key, name in self._input_names.items()}
        return self.model.step(named, states, lengths)

    def named(self, out: Array, dtype: OutputDType = None) -> dict[str, Any]:
        """A reply's members, for a result of `step` or for one stream's part of it."""
        frames = self.frames
        if not frames.further_outputs:
            return {frames.output_name: arrays.narrowed(out, dtype)}
        outputs = self.model.stream_signature.named_outputs(out)
        narrowed = {name: arrays.narrowed(array, dtype) for name, array in outputs.items()}
        main = narrowed.pop(next(iter(outputs)))
        return {frames.output_name: main, "outputs": narrowed}

    def named_states(self, row: Array) -> dict[str, Any]:
        """A read's members, for one stream's state."""
        streams = self.model.stream_signature
        states = {name: view[0, ...] for name, view in streams.state_views(row[None]).items()}
        fields = {field: states[name] for name, field in streams.state_fields.items()}
        return {"states": states, **fields}

    def remember_call(self, form: CallForm, cost: rnncell.Cost) -> None:
        if len(self.call_costs) >= _MOST_SHAPES:
            self.call_costs.clear()
        self.call_costs[form] = cost

    def check_limits(self, cost: rnncell.Cost) -> None:
        settings = self._settings
        if cost.steps > settings.max_steps:
            raise exceeded(f"x has {cost.steps} steps", "max_steps", settings)
        if cost.batch > settings.max_batch:
            raise exceeded(f"x has {cost.batch} rows", "max_batch", settings)
        if cost.work > settings.max_work:
            fact = f"this request takes {cost.work} multiply-adds"
            raise exceeded(fact, "max_work", settings)
        max_bytes = settings.max_request_bytes
        if max_bytes is not None and cost.nbytes > max_bytes and cost.work > LOOP_COST:
            fact = f"this request may take {cost.nbytes} bytes of memory"
            raise exceeded(fact, "max_request_bytes", settings)


def as_cell(model: rnncell.Model, feature: str) -> rnncell.Cell:
    """For the features that only cells have."""
    if not isinstance(model, rnncell.Cell):
        raise Problem("unsupported", f"a {model.type} has no {feature}: only a cell does")
    return model


def stream_refusal(model: rnncell.Model) -> str | None:
    """Why it cannot stream, if it cannot."""
    try:
        _ = model.stream_signature
    except rnncell.UnsupportedError as error:
        return str(error)
    return None


def _frame_type(spec: rnncell.TensorSpec) -> np.dtype[Any]:
    return np.dtype((spec.dtype, tuple(map(int, spec.shape))))
