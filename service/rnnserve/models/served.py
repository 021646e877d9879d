"""One version of a model, loaded, with what the service must know before it runs a request."""

import math
from collections.abc import Collection, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

import rnncell
from rnnserve.models.capacity import exceeded
from rnnserve.models.kinds import outline_of
from rnnserve.support.resources.offload import LOOP_COST
from rnnserve.support.settings import Settings
from rnnserve.wire.problems import Problem

Shapes = Mapping[str, tuple[int, ...]]

_MOST_SHAPES = 128  # fewer than the engine remembers


class FrameTypes(NamedTuple):
    """One frame of one stream, each as a numpy type that includes its shape."""

    inputs: dict[str, np.dtype[Any]]
    output_name: str
    output: np.dtype[Any]
    output_values: int
    work: int  # multiply-adds


class ServedModel:
    def __init__(self, model: rnncell.Model, nbytes: int, settings: Settings) -> None:
        assert model.version is not None
        self.model = model
        self.version = model.version
        self.outline = outline_of(model)
        self.nbytes = nbytes  # all that it holds between calls
        self.kept_bytes = 0  # the part of that which its calls have added
        self._slow_costs: dict[tuple[Any, ...], rnncell.Cost] = {}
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
        signature = streams.frames
        inputs = {name: _frame_type(spec) for name, spec in signature.inputs.items()}
        name = signature.main_output
        output = _frame_type(signature.outputs[name])
        return FrameTypes(inputs, name, output, math.prod(output.shape), streams.cost(1, 1).work)

    def quick_cost(self, shapes: Shapes, outputs: Collection[str] | None) -> rnncell.Cost | None:
        """None where finding it takes too long for the event loop: then call `slow_cost`."""
        if self.outline.has_slow_costs:
            return self._slow_costs.get(tuple(shapes.items()))
        return self.model.cost(shapes, outputs)

    def slow_cost(self, shapes: Shapes) -> rnncell.Cost:
        """With all outputs, so that it holds for any of them."""
        cost = self.model.cost(shapes)
        if len(self._slow_costs) >= _MOST_SHAPES:
            self._slow_costs.clear()
        self._slow_costs[tuple(shapes.items())] = cost
        return cost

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
