"""Steps that are free to run and whose chunks are of like lengths, and the choice of a batch."""

from collections import deque

from rnnserve.streams.batching.batch import Span
from rnnserve.streams.pending import PendingStep

MAX_ROWS = 128  # of a batch, which then stays in the processor's cache
MAX_FRAMES = 8192  # rows times steps, whose replies all leave at once


def length_class(steps: int) -> int:
    """0 for chunks of up to 16 steps, 1 up to 256, 2 up to 4,096, and so on."""
    bits = max(steps - 1, 1).bit_length()
    return (bits - 1) // 4


def rows_in_batch(steps: int) -> int:
    """How many chunks of this length one batch takes."""
    if steps * MAX_ROWS <= MAX_FRAMES:
        return MAX_ROWS
    return MAX_FRAMES // steps or 1


class Bucket:
    """It computes one batch at a time, while the commits of earlier ones may be under way."""

    def __init__(self) -> None:
        self._ready: dict[str, deque[PendingStep]] = {}  # by key
        self.rows = 0  # that are waiting
        self.is_busy = False

    def add(self, step: PendingStep) -> None:
        owner = step.requester.caller.name
        if owner not in self._ready:
            self._ready[owner] = deque()
        self._ready[owner].append(step)
        self.rows += len(step.ids)

    def take(self) -> tuple[list[Span], list[PendingStep]]:
        """The next batch, and the abandoned steps that were met on the way.

        The keys alternate. A request that is larger than a batch goes to the back after each of
        its parts, so a small one never waits for more than a part.
        """
        spans: list[Span] = []
        abandoned = []
        rows = longest = 0
        while self._ready:
            owner = next(iter(self._ready))
            queue = self._ready[owner]
            step = queue[0]
            left = len(step.ids) - step.taken
            if step.is_abandoned:
                abandoned.append(step)
                count = left
            else:
                longest = max(longest, step.runs)
                count = min(left, rows_in_batch(longest) - rows)
                if count <= 0:
                    break
                spans.append((step, slice(step.taken, step.taken + count)))
                rows += count
            step.taken += count
            self.rows -= count

            queue.popleft()
            if count < left:
                queue.append(step)
            del self._ready[owner]
            if queue:
                self._ready[owner] = queue
        return spans, abandoned
