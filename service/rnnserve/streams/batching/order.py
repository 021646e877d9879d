"""Keeps the steps on each stream in the order of their arrival, at a constant cost for each."""

from collections import deque

import msgspec

from rnnserve.streams.pending import PendingStep


class StreamOrder(msgspec.Struct):
    """The unsettled steps on one model. A step runs once it is first on all its streams."""

    _first: dict[str, PendingStep] = {}  # by address
    _behind: dict[str, deque[PendingStep]] = {}  # only for streams that have several

    def add(self, step: PendingStep) -> None:
        """Count the streams on which it must wait, as its `blockers`."""
        for address in step.addresses:
            if self._first.setdefault(address, step) is not step:
                self._behind.setdefault(address, deque()).append(step)
                step.blockers += 1

    def remove(self, step: PendingStep) -> list[PendingStep]:
        """Take out a step that had no blockers. Returns the steps that have none now."""
        unblocked = []
        for address in step.addresses:
            if address not in self._behind:
                del self._first[address]
                continue
            following = self._behind[address].popleft()
            if not self._behind[address]:
                del self._behind[address]
            self._first[address] = following
            following.blockers -= 1
            if not following.blockers:
                unblocked.append(following)
        return unblocked

    def steps_on(self, address: str) -> list[PendingStep]:
        if address not in self._first:
            return []
        return [self._first[address], *self._behind.get(address, ())]
