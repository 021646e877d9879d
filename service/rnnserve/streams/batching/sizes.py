"""How large a step is, to the queue and to a batch."""

import msgspec

from rnnserve.models.served import ServedModel
from rnnserve.support.settings import MIB

MAX_ROWS = 256  # of a batch
_MAX_RUNS = 8192  # of a batch's rows together, whose replies all leave at once
# A batch's states are copied in and out, which is fastest within the processor's cache.
_MAX_STATE_BYTES = 2 * MIB
_ENOUGH_ROWS = 32  # to repay a batch's fixed cost, however large their states are

# A long chunk takes more places in the queue, which bounds its delay.
_WORK_PER_PLACE = 2**19
_MOST_PLACES_FOR_WORK = 1024  # so that a few very long chunks do not shut the others out

_MOST_KEPT = 1024


class StepSize(msgspec.Struct, frozen=True):
    length_class: int  # 0 for chunks of up to 16 runs of the model, 1 up to 256, and so on
    most_rows: int  # of a batch that it is in
    places_for_work: int = 0
    output_bytes: int | None = None  # at most. None, until a step has loaded its model


class StepSizes:
    """Most steps have the shape of an earlier one, so their sizes are kept."""

    def __init__(self) -> None:
        self._kept: dict[tuple[str, int, int], StepSize] = {}

    def of(self, served: ServedModel | None, steps: int, rows: int) -> StepSize:
        if served is None or not served.can_stream:
            return StepSize(_length_class(steps), _rows_in_batch(steps, 0))
        key = served.version, steps, rows
        size = self._kept.get(key)
        if size is None:
            if len(self._kept) >= _MOST_KEPT:
                self._kept.clear()
            size = self._kept[key] = _size_on(served, steps, rows)
        return size


def _size_on(served: ServedModel, steps: int, rows: int) -> StepSize:
    frames = served.frames
    runs = frames.runs(steps)
    return StepSize(
        length_class=_length_class(runs),
        most_rows=_rows_in_batch(runs, 4 * served.model.stream_signature.state_size),
        places_for_work=min(runs * rows * frames.work // _WORK_PER_PLACE, _MOST_PLACES_FOR_WORK),
        output_bytes=rows * frames.most_values(steps) * frames.output.base.itemsize,
    )


def _length_class(runs: int) -> int:
    bits = max(runs - 1, 1).bit_length()
    return (bits - 1) // 4


def _rows_in_batch(runs: int, state_bytes: int) -> int:
    by_runs = _MAX_RUNS // (runs or 1) or 1
    by_states = max(_MAX_STATE_BYTES // (state_bytes or 1), _ENOUGH_ROWS)
    return min(MAX_ROWS, by_runs, by_states)
