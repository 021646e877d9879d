"""Steps that are free to run and whose chunks are of like lengths, and the choice of a batch."""

from collections import deque

from rnnserve.streams.batching.batch import Span
from rnnserve.streams.batching.sizes import MAX_ROWS
from rnnserve.streams.pending import PendingStep


class Bucket:
    """It computes one batch at a time, while the commits of earlier ones may be under way."""

    def __init__(self) -> None:
        self._ready: dict[str, deque[PendingStep]] = {}  # by key
        self.rows = 0  # that are waiting
        self.is_busy = False

    def add(self, step: PendingStep) -> None:
        if step.owner not in self._ready:
            self._ready[step.owner] = deque()
        self._ready[step.owner].append(step)
        self.rows += step.rows

    def take(self) -> tuple[list[Span], list[PendingStep]]:
        """The next batch, and the abandoned steps that were met on the way.

        The keys alternate. A request that is larger than a batch goes to the back after each of
        its parts, so a small one never waits for more than a part.
        """
        spans: list[Span] = []
        abandoned = []
        rows = 0
        most_rows = MAX_ROWS
        while self._ready:
            owner = next(iter(self._ready))
            queue = self._ready[owner]
            step = queue[0]
            left = step.rows - step.taken
            if step.is_abandoned:
                abandoned.append(step)
                count = left
            else:
                if step.size.most_rows < most_rows:
                    most_rows = step.size.most_rows
                if rows >= most_rows:
                    break
                count = left if rows + left <= most_rows else most_rows - rows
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
