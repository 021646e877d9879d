"""A Python process that runs our functions under a cap on memory, and that can be killed."""

import os
import resource
import signal
import subprocess
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any, NamedTuple

from rnncell.cpu.runtime.threads import available_cpus
from rnncell.errors import Error, LimitError
from rnncell.graphs.limits import out_of_memory
from rnncell.graphs.running.watchdog import TICK, Watch

_MAIN = f"import sys; sys.path[:] = sys.argv[3:]; import {__name__} as m; m.serve()"
# Each thread would reserve address space of its own, which is what the cap counts.
_ENVIRONMENT = {"MALLOC_ARENA_MAX": "1", "OPENBLAS_NUM_THREADS": "1"}
_SECONDS_TO_COMPILE = 900.0


class _NewDeadline(NamedTuple):
    seconds_left: float


class CappedProcess:
    """It takes one call at a time, and may grow by `memory` bytes beyond its imports."""

    def __init__(self, memory: int) -> None:
        self._memory = memory
        self._connection, theirs = Pipe()
        with theirs:
            arguments = [str(theirs.fileno()), str(int(memory)), *filter(None, sys.path)]
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _MAIN, *arguments],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=os.environ | _ENVIRONMENT,
            )
        self._owner = os.getpid()
        self.kill = weakref.finalize(self, _kill, self._process, self._connection, self._owner)

    @property
    def is_usable(self) -> bool:
        """After a fork it stays with the parent."""
        return self._owner == os.getpid() and self._process.poll() is None

    def call[Result](
        self, seconds: float, function: Callable[..., Result], *arguments: Any
    ) -> Result:
        """The process is killed unless the function returns, or raises our error, in time."""
        watch = Watch(seconds)
        watch.check()
        try:
            self._connection.send((seconds, function, arguments))
            while True:
                while not self._connection.poll(TICK):
                    watch.check()
                outcome: Result | Error | _NewDeadline = self._connection.recv()
                if not isinstance(outcome, _NewDeadline):
                    break
                watch = Watch(seconds, outcome.seconds_left)
        except EOFError, OSError:
            self.kill()
            watch.check()
            raise LimitError(
                f"the graph's process ended with status {self._process.returncode}: the graph is "
                f"damaged, or needs more than its limit of {self._memory:,} bytes of memory"
            ) from None
        except BaseException:
            self.kill()
            raise
        if isinstance(outcome, Error):
            raise outcome
        return outcome


def _kill(process: subprocess.Popen[bytes], connection: Connection, owner: int) -> None:
    connection.close()
    if os.getpid() == owner:
        process.kill()
        process.wait()


_parent: Connection | None = None  # set in the other process
_ALARM_DELAY = 2.0  # after its deadline, a call ends itself, in case its parent has died


@contextmanager
def compiling() -> Iterator[None]:
    """No model decides how long our kernels take to compile, so the deadline waits for them."""
    if _parent is None:
        yield
        return
    alarm, _ = signal.setitimer(signal.ITIMER_REAL, _SECONDS_TO_COMPILE)
    _parent.send(_NewDeadline(_SECONDS_TO_COMPILE))
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, alarm)
        _parent.send(_NewDeadline(alarm - _ALARM_DELAY))


@contextmanager
def slot_kernels_compiled_beside() -> Iterator[None]:
    """While this process compiles other kernels, a second one leaves those in the disk cache."""
    from rnncell.cpu.slots import runner  # here, since it imports numba

    if available_cpus() == 1 or runner.load_cached():
        yield
        return
    main = f"import sys; sys.path[:] = sys.argv[1:]; import {runner.__name__} as m; "
    command = [sys.executable, "-P", "-c", f"{main}m.compile_kernels()", *filter(None, sys.path)]
    with ExitStack() as until_it_ends:
        with suppress(OSError):  # if it fails, this process compiles them when it needs them
            helper = subprocess.Popen(command, stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
            until_it_ends.enter_context(helper)
        yield


def serve() -> None:
    """The other end. It returns when its parent has gone."""
    global _parent
    _parent = connection = Connection(int(sys.argv[1]))
    memory = int(sys.argv[2])
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent to handle
    is_capped = False
    try:
        while True:
            seconds, function, arguments = connection.recv()
            if not is_capped:  # only now has the function's module been imported
                _cap_growth(memory)
                is_capped = True
            signal.setitimer(signal.ITIMER_REAL, seconds + _ALARM_DELAY)
            connection.send(_outcome(function, arguments, memory))
            signal.setitimer(signal.ITIMER_REAL, 0)
    except EOFError, ConnectionError:
        return


def _outcome(function: Callable[..., object], arguments: tuple[Any, ...], memory: int) -> object:
    try:
        return function(*arguments)
    except MemoryError:
        return out_of_memory(memory)
    except Error as error:
        return error


def _cap_growth(memory: int) -> None:
    if sys.platform == "linux":  # others do not enforce the limit
        pages = int(Path("/proc/self/statm").read_text().split()[0])
        _, hard = resource.getrlimit(resource.RLIMIT_AS)
        cap = pages * resource.getpagesize() + memory
        if hard == resource.RLIM_INFINITY or cap < hard:
            resource.setrlimit(resource.RLIMIT_AS, (cap, hard))
