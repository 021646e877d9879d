"""Streams that run together, from any requests. A row is one stream's step."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from rnnserve.streams.tickets import Ticket
from rnnserve.support.problems import Problem
from rnnserve.wire.tensors import Array

Span = tuple[Ticket, slice]  # neighbouring streams of one request


class Batch:
    """Its spans' columns end to end, and the records that were read for them."""

    def __init__(self, spans: list[Span], records: list[Any]) -> None:
        self.spans, self.records = spans, records
        self.ids: list[str] = []
        self.owners: list[bytes] = []
        self.seqs: list[int | str] = []
        self.epochs: list[int | str | None] = []
        self.lengths: list[int] = []
        self.digests: list[int] = []
        for ticket, streams in spans:
            self.ids += ticket.ids[streams]
            self.owners += [ticket.owner] * (streams.stop - streams.start)
            self.seqs += ticket.seqs[streams]
            self.epochs += ticket.epochs[streams]
            self.lengths += ticket.lengths[streams]
            self.digests += ticket.digests[streams]
        self.steps = max(self.lengths, default=0)

    @cached_property
    def origins(self) -> list[tuple[Ticket, int]]:
        """Each row's request, and its index there."""
        return [(ticket, i) for ticket, some in self.spans for i in range(some.start, some.stop)]

    def only(self, rows: Sequence[int]) -> "Batch":
        origins = map(self.origins.__getitem__, rows)
        spans = [(ticket, slice(i, i + 1)) for ticket, i in origins]
        return Batch(spans, [self.records[row] for row in rows])

    def fail(self, rows: Iterable[int], problem: Problem) -> None:
        """A stream keeps its first error."""
        for ticket, i in map(self.origins.__getitem__, rows):
            ticket.errors.setdefault(i, problem)

    def sound(self) -> "Batch":
        """Without the rows that have failed."""
        return self.only([row for row, (t, i) in enumerate(self.origins) if i not in t.errors])

    def gather(self, tensor: str, frame: np.dtype[Any]) -> Array:
        """The tickets' `x` or `attention` as (steps, rows, ...), zero after the short ones."""
        steps = self.steps
        parts: list[Array] = [getattr(t, tensor)[:steps, streams] for t, streams in self.spans]
        if steps and min(map(len, parts)) == steps:
            return np.ascontiguousarray(parts[0]) if len(parts) == 1 else np.concatenate(parts, 1)
        whole, end = np.zeros((steps, len(self.ids)), frame), 0
        for part in parts:
            start, end = end, end + part.shape[1]
            if len(part):  # an empty chunk may have any width
                whole[: len(part), start:end] = part
        return whole

    def deliver(self, out: Array, reached: list[int]) -> None:
        """Give each request its part of `out`, (steps, rows, ...), and its streams' new seqs."""
        end, is_shared = 0, len(self.spans) > 1
        for ticket, streams in self.spans:
            start, end = end, end + streams.stop - streams.start
            # A view would keep the whole batch's for as long as one reply is not read.
            part = out[: len(ticket.x), start:end].copy() if is_shared else out
            ticket.outputs.append((streams, part))
            ticket.reached[streams] = reached[start:end]
