"""A session in a process of its own, for calls that might not end.

ONNX Runtime stops only between nodes, and a node whose size depends on values can take any time.
"""

import threading
from collections.abc import Sequence

from rnncell.graphs.arguments import Feeds
from rnncell.graphs.running.process import CappedProcess
from rnncell.graphs.running.sessions import Session, sessions_within
from rnncell.graphs.running.watchdog import TICK, Watch
from rnncell.model.signature import Array

PROCESS_BYTES = 100 * 2**20  # about what Python and ONNX Runtime take before a model is loaded
_SECONDS_TO_START = 120.0
_THREAD_BYTES = 16 * 2**20  # of address space, for a stack and its guard


class IsolatedSession:
    """The process starts at the first call, and again after it was killed. Calls take turns."""

    def __init__(self, onnx_bytes: bytes, threads: int, memory: int) -> None:
        self._arguments = (onnx_bytes, threads, memory)
        # Results are copied twice on their way out, and loading makes several copies of weights.
        self._cap = 3 * memory + 4 * len(onnx_bytes) + threads * _THREAD_BYTES + PROCESS_BYTES
        self._process: CappedProcess | None = None
        self._lock = threading.Lock()

    def run(self, feeds: Feeds, outputs: Sequence[str], seconds: float) -> list[Array]:
        waiting = Watch(seconds)
        while not self._lock.acquire(timeout=TICK):
            waiting.check()
        try:
            if self._process is None or not self._process.is_usable:
                process = CappedProcess(self._cap)
                process.call(_SECONDS_TO_START, _load, *self._arguments)
                self._process = process
            return self._process.call(seconds, _run, feeds, outputs)
        finally:
            self._lock.release()


_session: Session  # in the other process


def _load(onnx_bytes: bytes, threads: int, memory: int) -> None:
    global _session
    with sessions_within(memory, threads) as new_session:
        _session = new_session(onnx_bytes)


def _run(feeds: Feeds, outputs: Sequence[str]) -> list[Array]:
    return _session.run(feeds, outputs)
