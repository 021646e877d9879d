"""Computes streams' states again, from their checkpoints and logs.

A model gives the same bits however its input is cut, so these are the states that the steps left.
"""

from collections.abc import Callable, Sequence
from typing import Any

from rnnserve.models.served import ServedModel
from rnnserve.stores.records import Header, Record, checksum_of, is_same_stream
from rnnserve.streams.states.cache import CachedState
from rnnserve.streams.states.layout import record_layout
from rnnserve.support.resources.budget import MemoryBudget, Reservation
from rnnserve.support.resources.offload import Offload


class Replayer:
    """`owner` is the key for which it works."""

    def __init__(self, offload: Offload, budget: MemoryBudget) -> None:
        self._offload = offload
        self._budget = budget

    async def states(
        self,
        served: ServedModel,
        owner: str,
        records: Sequence[Record],
        known: Sequence[CachedState | None],
    ) -> list[bytes]:
        """From a state that is `known`, only the steps since then are replayed."""
        layout = record_layout(served)
        states = []
        logs = []
        for record, cached in zip(records, known, strict=True):
            missed = None if cached is None else _missed_since(cached[0], record)
            if cached is not None and missed is not None:
                states.append(cached[1])
                logs.append(missed)
            else:
                states.append(layout.state(record.pieces[0]))
                logs.append(record.pieces[1:])
        return await self._run(served, owner, _after, states, logs)

    async def checkpoints(
        self, served: ServedModel, owner: str, records: Sequence[Record]
    ) -> list[bytes]:
        """What each stream's latest step would have stored, if it had written a checkpoint."""
        checkpoints = [record.pieces[0] for record in records]
        logs = [record.pieces[1:] for record in records]
        return await self._run(served, owner, _checkpoints_after, checkpoints, logs)

    async def _run(
        self,
        served: ServedModel,
        owner: str,
        replay: Callable[[ServedModel, list[bytes], list[list[bytes]]], list[bytes]],
        starts: list[bytes],
        logs: list[list[bytes]],
    ) -> list[bytes]:
        count = sum(map(bool, logs))
        if not count:
            return starts
        frames = max(map(record_layout(served).frames_in, logs))
        memory = Reservation(self._budget, owner)
        # It is bounded, and no fault of the caller's, so it is counted but never refused.
        memory.keep(served.model.stream_signature.cost(frames, count).nbytes)
        try:
            work = served.frames.runs(frames) * count * served.frames.work
            return await self._offload.run(owner, work, replay, served, starts, logs, is_live=True)
        finally:
            memory.release()


def _missed_since(header: bytes, record: Record) -> list[bytes] | None:
    """The pieces that the record has gained. None if it has another checkpoint, or another past."""
    earlier = Header.unpack(header)
    missed = record.pieces[earlier.pieces :]
    continues = checksum_of(missed, earlier.checksum) == Header.unpack(record.header).checksum
    return missed if continues and is_same_stream(header, record.header) else None


def _step(
    served: ServedModel, states: list[bytes], logs: list[list[bytes]]
) -> tuple[list[bytes], Any, list[int]]:
    """The later states, the output and its rows' lengths."""
    layout = record_layout(served)
    rows = layout.rows(states)
    inputs, lengths = layout.batch_of(logs)
    out = served.step(inputs, rows, lengths)
    return layout.states(rows), out, lengths


def _after(served: ServedModel, states: list[bytes], logs: list[list[bytes]]) -> list[bytes]:
    behind = [row for row, log in enumerate(logs) if log]
    later = list(states)
    if behind:
        stepped, _, _ = _step(served, [states[row] for row in behind], list(filter(None, logs)))
        for row, state in zip(behind, stepped, strict=True):
            later[row] = state
    return later


def _checkpoints_after(
    served: ServedModel, checkpoints: list[bytes], logs: list[list[bytes]]
) -> list[bytes]:
    layout = record_layout(served)
    behind = [row for row, log in enumerate(logs) if log]
    starts = [layout.state(checkpoints[row]) for row in behind]
    earlier = _after(served, starts, [logs[row][:-1] for row in behind])
    states, out, lengths = _step(served, earlier, [logs[row][-1:] for row in behind])
    later = list(checkpoints)
    for i, row in enumerate(behind):
        later[row] = layout.checkpoint(states[i], earlier[i], out, i, lengths[i])
    return later
