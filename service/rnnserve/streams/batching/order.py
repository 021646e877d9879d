"""Keeps the steps on each stream in the order of their arrival, at a constant cost for each."""

from collections import deque

from rnnserve.streams.pending import PendingStep


class StreamOrder:
    """The unsettled steps of one holder on one model. A step runs once it is first everywhere."""

    def __init__(self) -> None:
        self._first: dict[str, PendingStep] = {}  # by stream id
        self._behind: dict[str, deque[PendingStep]] = {}  # only for streams that have several

    def is_empty(self) -> bool:
        return not self._first

    def add(self, step: PendingStep) -> None:
        """Count the streams on which it must wait, as its `blockers`."""
        for id in step.ids:
            if self._first.setdefault(id, step) is not step:
                self._behind.setdefault(id, deque()).append(step)
                step.blockers += 1

    def remove(self, step: PendingStep) -> list[PendingStep]:
        """Take out a step that had no blockers. Returns the steps that have none now."""
        unblocked = []
        for id in step.ids:
            if id not in self._behind:
                del self._first[id]
                continue
            following = self._behind[id].popleft()
            if not self._behind[id]:
                del self._behind[id]
            self._first[id] = following
            following.blockers -= 1
            if not following.blockers:
                unblocked.append(following)
        return unblocked

    def steps_on(self, id: str) -> list[PendingStep]:
        if id not in self._first:
            return []
        return [self._first[id], *self._behind.get(id, ())]
