"""What a graph may take."""

from dataclasses import dataclass

from rnncell.errors import BusyError, LimitError, TensorError
from rnncell.model.number_types import is_between

# The deadline, if none is set, of a call whose work cannot be told from the shapes of its inputs.
UNSIZED_SECONDS = 30.0
# A graph that needs more multiply-adds than this at its smallest sizes is refused: each call would
# take many seconds.
MAX_WORK = 10**12
# So is one with a node that then needs more bytes than this, beyond 16 times the file's size.
MAX_NODE_BYTES = 2**29
# Under a deadline, a call that needs more bytes than this gives them back when it ends.
KEPT_BYTES = 32 * 2**20


@dataclass(frozen=True)
class GraphLimits:
    seconds: float | None = None  # for each call on ONNX Runtime
    memory: int = 4 * 2**30  # bytes, for the graph's tensors in all calls that run at one time

    def __post_init__(self) -> None:
        if self.seconds is not None and not is_between(self.seconds, 1e-3, 1e9):
            raise TensorError(f"seconds must be from 0.001 to 1e9, or None, got {self.seconds!r}")
        if not is_between(self.memory, 2**20, 2**60):
            raise TensorError(f"memory must be at least 1 MiB, in bytes, got {self.memory!r}")


def out_of_time(seconds: float | None) -> LimitError:
    return LimitError(f"the graph was stopped at its deadline of {seconds:g} seconds")


def out_of_memory(memory: int) -> LimitError:
    return LimitError(f"the graph needs more than its limit of {memory:,} bytes of memory")


def memory_in_use(memory: int) -> BusyError:
    return BusyError(f"calls that ran at the same time needed more than {memory:,} bytes together")


DEFAULT_LIMITS = GraphLimits()
