"""Times contenders fairly: checked against each other, in turns, on otherwise idle cores."""

import gc
import logging
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from benchmarks.problem import Array

log = logging.getLogger("benchmarks")

ROUNDS = 5
HOPELESS = 1.5  # a setting this much slower than the library's best gets no second round
SETTLE_LIMIT = 2.0  # seconds

# Of an output's largest value, or of 1. These catch a different computation; the accuracy
# suite measures rounding.
TOLERANCE = {"float32": 1e-4, "int16": 1e-2, "float16": 1e-2, "bfloat16": 5e-2, "int8": 1e-1}


@dataclass(frozen=True)
class Contender:
    """One library at one setting. Settings that share a name compete, and the best one counts."""

    name: str
    call: Callable[[], Any]
    read: Callable[[Any], Sequence[Array]] = list  # puts `call`'s result in the common layout
    dtype: str = "float32"
    prepare: Callable[[], None] = lambda: None  # sets the library's global options

    def outputs(self) -> list[Array]:
        self.prepare()
        return [np.array(output, np.float32) for output in self.read(self.call())]


def check_agreement(contenders: Sequence[Contender]) -> None:
    """Raise unless all compute what the first does."""
    expected = contenders[0].outputs()
    for contender in contenders[1:]:
        for index, (ours, theirs) in enumerate(zip(expected, contender.outputs(), strict=True)):
            np.testing.assert_allclose(
                theirs,
                ours,
                rtol=0,
                atol=TOLERANCE[contender.dtype] * max(1, np.abs(ours).max()),
                equal_nan=False,
                err_msg=f"{contender.name} and {contenders[0].name} differ in output {index}",
                strict=True,
            )


def race(
    case: object,
    contenders: Sequence[Contender],
    seconds: float,
    each_round: Callable[[], None] = lambda: None,
) -> dict[str, float]:
    """The median seconds of a call by name, from about `seconds` of calls to each contender."""
    turns: dict[Contender, list[float]] = {contender: [] for contender in contenders}
    for _ in range(ROUNDS):
        for contender, times in turns.items():
            times.append(_turn(contender, seconds / ROUNDS))
        settle()
        each_round()
        best = {
            name: min(median(times) for rival, times in turns.items() if rival.name == name)
            for name in (contender.name for contender in contenders)
        }
        turns = {c: times for c, times in turns.items() if min(times) < HOPELESS * best[c.name]}
    log.info("%s: %s", case, ", ".join(f"{name} {t * 1e6:.1f} µs" for name, t in best.items()))
    return best


def _turn(contender: Contender, seconds: float) -> float:
    contender.prepare()
    settle()
    gc.disable()
    try:
        contender.call()  # wakes the library's threads and brings its weights back into the caches
        return median(times_of(contender.call, seconds))
    finally:
        gc.enable()


def times_of(call: Callable[[], Any], seconds: float) -> list[float]:
    """Of each call, when it is repeated for so long."""
    clock, times = time.perf_counter, []
    now = clock()
    end = now + seconds
    while now < end:
        began = clock()
        call()
        now = clock()
        times.append(now - began)
    return times


def settle() -> None:
    """Wait until no other thread runs: a library's idle workers spin long before they sleep."""
    deadline = time.monotonic() + SETTLE_LIMIT
    while _other_thread_runs():
        if time.monotonic() > deadline:
            raise TimeoutError(f"an idle thread is still spinning after {SETTLE_LIMIT} s")


def _other_thread_runs() -> bool:
    own = str(threading.get_native_id())
    for task in Path("/proc/self/task").iterdir():
        with suppress(FileNotFoundError, ProcessLookupError):  # the thread has ended
            state = (task / "stat").read_text().rpartition(")")[2].split()[0]
            if state == "R" and task.name != own:
                return True
    return False
