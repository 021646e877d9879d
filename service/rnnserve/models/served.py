"""One version of a cell, loaded, with what the service must know before it runs a request."""

from typing import Any

import numpy as np

import rnncell
from rnnserve.models.capacity import exceeded, weight_bytes
from rnnserve.streams.states import RecordLayout
from rnnserve.support.offload import LOOP_COST
from rnnserve.support.settings import Settings

# What a row's step through one layer costs however small the cell, in multiply-adds.
_COST_OF_STEP = 4096


def _frame(width: int | None) -> np.dtype[Any]:
    return np.dtype(np.int64 if width is None else (np.float32, (width,)))


class Model:
    def __init__(self, cell: rnncell.Cell, settings: Settings) -> None:
        assert cell.version is not None
        descriptor = cell.descriptor
        self.cell, self.descriptor, self.version = cell, descriptor, cell.version
        self.weight_bytes = weight_bytes(descriptor)
        self.output_name = "out" if descriptor.output_layers else "y"
        self.x_axes = cell.layout("x", 0, 0).axes
        # One row's step of x and of out. With ids there is no width.
        self.input_frame = _frame(None if descriptor.takes_ids else descriptor.x_size)
        self.output_frame = _frame(None if descriptor.gives_ids else descriptor.out_size)
        sizes = (getattr(layer, "vocabulary_size", None) for layer in descriptor.input_layers)
        self.vocabulary_size: int | None = next(sizes, None)
        self.records = RecordLayout(descriptor, self.output_frame)
        # However small, a call to a GPU may wait behind others, which the loop must not.
        self.least_cost = 0 if settings.device == "cpu" else LOOP_COST + 1
        self._settings = settings
        self._cost_of_frame = cell.work(1, 1) + _COST_OF_STEP * len(descriptor.scans)

    def cost(self, steps: int, batch: int) -> int:
        """A forward's multiply-adds. An empty axis counts as one: the other still costs."""
        return (steps or 1) * (batch or 1) * self._cost_of_frame

    def check_limits(self, steps: int, batch: int, *, keeps_gates: bool = False) -> None:
        cost, limits, d = self.cost(steps, batch), self._settings, self.descriptor
        if steps > limits.max_steps:
            raise exceeded(f"x has {steps} steps", "max_steps", limits)
        if batch > limits.max_batch:
            raise exceeded(f"x has {batch} rows", "max_batch", limits)
        if cost > limits.max_work:
            fact = f"{steps} steps of {batch} rows take {cost} multiply-adds"
            raise exceeded(fact, "max_work", limits)
        if cost <= LOOP_COST:
            return
        state = len(d.scans) * d.hidden_size
        # Gates and their gradients are at most 16 values a unit; deep stacks keep two layers.
        frame = d.x_size + 3 * d.y_size + d.out_size + (16 * state if keeps_gates else 0)
        if (size := 4 * batch * (steps * frame + 4 * state)) > limits.max_request_bytes:
            fact = f"{steps} steps of {batch} rows may take {size} bytes of memory"
            raise exceeded(fact, "max_request_bytes", limits)
