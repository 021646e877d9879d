"""How long a call takes."""

import time
from collections.abc import Callable, Sequence
from statistics import median

ROUNDS = 5


def median_seconds(calls: Sequence[Callable[[], object]], seconds: float) -> list[float]:
    """Of each call, from about `seconds` of it. They alternate, so noise hits them alike."""
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(ROUNDS):
        for call, taken in zip(calls, times, strict=True):
            call()  # brings its weights back into the caches
            end = time.perf_counter() + seconds / ROUNDS
            while True:
                began = time.perf_counter()
                call()
                now = time.perf_counter()
                taken.append(now - began)
                if now >= end:
                    break
    return list(map(median, times))
