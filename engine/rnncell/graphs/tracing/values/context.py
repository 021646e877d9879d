"""The trace in progress. It is ambient, so that tensors combine with plain syntax."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

import numpy as np

from rnncell.cpu.slots.building.builder import ProgramBuilder
from rnncell.cpu.slots.building.tensor import SlotTensor
from rnncell.graphs.tracing.limits import ITEMS_PER_STEP, Allowance
from rnncell.graphs.tracing.nodes import Node


class Check(NamedTuple):
    """Something that the program verifies in each run. A run that fails it has no valid outputs."""

    message: str
    is_bad_input: bool  # otherwise the input is valid, but beyond what slots can compute exactly


class Tracing:
    def __init__(self, allowance: Allowance) -> None:
        self.builder = ProgramBuilder()
        self.allowance = allowance
        self.place = "the graph"  # what is being traced, for messages
        self.conditions: dict[Check, list[SlotTensor]] = {}  # each must be true everywhere

    def begin(self, node: Node) -> None:
        self.allowance.step(1 + (len(node.inputs) + len(node.outputs)) // ITEMS_PER_STEP)
        self.place = str(node)


_CURRENT: ContextVar[Tracing] = ContextVar("tracing")


def current() -> Tracing:
    return _CURRENT.get()


@contextmanager
def new_tracing(allowance: Allowance) -> Iterator[Tracing]:
    tracing = Tracing(allowance)
    token = _CURRENT.set(tracing)
    try:
        with np.errstate(all="ignore"):  # constants may overflow to infinity, as any tensor may
            yield tracing
    finally:
        _CURRENT.reset(token)
