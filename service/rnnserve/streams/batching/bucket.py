"""Steps that are free to run and whose chunks are of like lengths, and the choice of a batch."""

from collections import deque

from rnnserve.streams.batching.batch import Span
from rnnserve.streams.pending import PendingStep
from rnnserve.support.settings import MIB

MAX_ROWS = 256  # of a batch
_MAX_FRAMES = 8192  # rows times steps, whose replies all leave at once
# A batch's states are copied in and out, which is fastest within the processor's cache.
_MAX_STATE_BYTES = 2 * MIB
_ENOUGH_ROWS = 32  # to repay a batch's fixed cost, however large their states are


def length_class(steps: int) -> int:
    """0 for chunks of up to 16 steps, 1 up to 256, 2 up to 4,096, and so on."""
    bits = max(steps - 1, 1).bit_length()
    return (bits - 1) // 4


def rows_in_batch(runs: int, state_bytes: int) -> int:
    """How many chunks of this length one batch takes."""
    by_frames = _MAX_FRAMES // (runs or 1) or 1
    by_states = max(_MAX_STATE_BYTES // (state_bytes or 1), _ENOUGH_ROWS)
    return min(MAX_ROWS, by_frames, by_states)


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
                most_rows = min(most_rows, step.most_rows)
                count = min(left, most_rows - rows)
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
