"""Streams that run together, from any requests. A row is one stream's step."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from rnnserve.streams.pending import PendingStep
from rnnserve.wire.problems import Problem
from rnnserve.wire.tensors import Array

Span = tuple[PendingStep, slice]  # neighbouring streams of one request


def addresses_in(spans: list[Span]) -> list[str]:
    addresses = []
    for step, streams in spans:
        addresses += step.addresses[streams]
    return addresses


class Batch:
    """Its spans' columns end to end, and the headers that were read for them."""

    def __init__(self, spans: list[Span], addresses: list[str], headers: list[Any]) -> None:
        self.spans = spans
        self.addresses = addresses
        self.headers = headers
        self.states: list[bytes] = []  # that belong to the headers, once they have been found
        self.seqs: list[int | str] = []
        self.epochs: list[int | str | None] = []
        self.lengths: list[int] = []
        self.digests: list[int] = []
        for step, streams in spans:
            self.seqs += step.seqs[streams]
            self.epochs += step.epochs[streams]
            self.lengths += step.lengths[streams]
            self.digests += step.digests[streams]
        self.steps = max(self.lengths, default=0)

    @property
    def owner(self) -> str:
        """The key to which its work is counted."""
        first_step, _ = self.spans[0]
        return first_step.owner

    @cached_property
    def origins(self) -> list[tuple[PendingStep, int]]:
        """Each row's request, and its index there."""
        return [(step, i) for step, some in self.spans for i in range(some.start, some.stop)]

    def only(self, rows: Sequence[int]) -> Batch:
        origins = [self.origins[row] for row in rows]
        spans = [(step, slice(i, i + 1)) for step, i in origins]
        addresses = [self.addresses[row] for row in rows]
        return Batch(spans, addresses, [self.headers[row] for row in rows])

    def fail(self, rows: Iterable[int], problem: Problem) -> None:
        """A stream keeps its first error."""
        for row in rows:
            step, index = self.origins[row]
            step.errors.setdefault(index, problem)

    def without_failed(self) -> Batch:
        rows = [row for row, (step, i) in enumerate(self.origins) if i not in step.errors]
        return self.only(rows)

    def gather(self, name: str, frame: np.dtype[Any]) -> Array:
        """One input of all its requests as (steps, rows, ...), zero after the short ones."""
        steps = self.steps
        parts = [step.inputs[name][:steps, streams] for step, streams in self.spans]
        if steps and min(map(len, parts)) == steps:
            return np.ascontiguousarray(parts[0]) if len(parts) == 1 else np.concatenate(parts, 1)
        whole = np.zeros((steps, len(self.addresses)), frame)
        start = 0
        for part in parts:
            end = start + part.shape[1]
            if len(part):  # an empty chunk may have any width
                whole[: len(part), start:end] = part
            start = end
        return whole

    def deliver(self, out: Array, reached: list[int], out_lengths: list[int] | None) -> None:
        """Give each request its part of `out`, (steps, rows, ...), and its streams' new seqs."""
        is_shared = len(self.spans) > 1
        start = 0
        for step, streams in self.spans:
            end = start + streams.stop - streams.start
            steps = step.steps
            if out_lengths is not None and step.out_lengths is not None:
                step.out_lengths[streams] = out_lengths[start:end]
                steps = max(out_lengths[start:end])
            # A view would keep the whole batch's for as long as one reply is not read.
            part = out[:steps, start:end].copy() if is_shared else out
            step.outputs.append((streams, part))
            step.reached[streams] = reached[start:end]
            start = end
