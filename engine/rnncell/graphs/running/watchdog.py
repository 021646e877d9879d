"""Tells a call on ONNX Runtime to stop, at its deadline or when it is cancelled."""

import os
import threading
import time

import onnxruntime

from rnncell.cancellation import Cancellation, this_thread
from rnncell.errors import CancelledError, Error
from rnncell.graphs.limits import out_of_time

TICK = 0.02  # seconds between two looks at a running call


class Watch:
    """One call's reasons to stop. Within `with watch:`, they reach `run_options` and `cells`."""

    def __init__(self, seconds: float | None, seconds_left: float | None = None) -> None:
        self._seconds = seconds
        left = seconds if seconds_left is None else seconds_left
        self._deadline = None if left is None else time.monotonic() + left
        self._block = this_thread.block
        self.run_options = onnxruntime.RunOptions()
        self.cells: Cancellation | None = None

    def reason_to_stop(self) -> Error | None:
        if self._block and self._block.flag.value:
            return CancelledError("the call was cancelled")
        if self._deadline is not None and time.monotonic() > self._deadline:
            return out_of_time(self._seconds)
        return None

    def check(self) -> None:
        reason = self.reason_to_stop()
        if reason:
            raise reason from None

    def stop(self) -> None:
        self.run_options.terminate = True
        if self.cells:
            self.cells.cancel()

    def __enter__(self) -> None:
        self.check()
        _watchdog.add(self)

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        _watchdog.watches.discard(self)
        if isinstance(error, Error):  # what a stopped call raises does not say why it was stopped
            self.check()


class _Watchdog:
    """A thread that looks at the running calls at each tick, and sleeps while there are none."""

    def __init__(self) -> None:
        self.watches: set[Watch] = set()
        self._is_needed = threading.Event()
        self._start_lock = threading.Lock()  # taken once, and for good

    def add(self, watch: Watch) -> None:
        self.watches.add(watch)
        if not self._is_needed.is_set():
            self._is_needed.set()
            if self._start_lock.acquire(blocking=False):
                threading.Thread(target=self._watch, name="rnncell-watchdog", daemon=True).start()

    def _watch(self) -> None:
        while self._is_needed.wait():
            time.sleep(TICK)
            for watch in self.watches.copy():
                if watch.reason_to_stop():
                    watch.stop()
            if not self.watches:
                self._is_needed.clear()
                if self.watches:  # one came just then, and saw the event still set
                    self._is_needed.set()


def _start_anew() -> None:
    global _watchdog
    _watchdog = _Watchdog()


_watchdog = _Watchdog()
os.register_at_fork(after_in_child=_start_anew)  # a thread does not survive a fork
