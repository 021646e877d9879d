"""Choosing an id from one row of scores: the best, or a random one."""

import math

import numpy as np

from rnncell.cpu.emit.arrays import Float32Pointer, Float64Pointer
from rnncell.cpu.emit.jit import inlined

NO_ID = -1

# The constants of SplitMix64.
_INCREMENT = np.uint64(0x9E3779B97F4A7C15)
_FIRST_FACTOR = np.uint64(0xBF58476D1CE4E5B9)
_SECOND_FACTOR = np.uint64(0x94D049BB133111EB)


@inlined
def _mixed(bits: np.uint64) -> np.uint64:
    bits = (bits ^ (bits >> np.uint64(30))) * _FIRST_FACTOR
    bits = (bits ^ (bits >> np.uint64(27))) * _SECOND_FACTOR
    return bits ^ (bits >> np.uint64(31))


@inlined
def uniform(seed: int, step: int) -> float:
    """A number in [0, 1) that depends on nothing else, so rows cannot affect each other."""
    start = _mixed(np.uint64(seed) + _INCREMENT)
    bits = _mixed(start + np.uint64(step + 1) * _INCREMENT)
    return float(bits >> np.uint64(11)) / 2.0**53


@inlined
def best_id(scores: Float32Pointer, start: int, count: int) -> int:
    """Of the first largest score. `NO_ID` if there is a NaN."""
    best = 0
    largest = scores[start]
    for id in range(count):
        score = scores[start + id]
        if math.isnan(score):
            return NO_ID
        if score > largest:
            best = id
            largest = score
    return best


@inlined
def _replace_least(heap: Float64Pointer, size: int, value: float) -> None:
    place = 0
    child = 1
    while child < size:
        if child + 1 < size and heap[child + 1] < heap[child]:
            child += 1
        if value <= heap[child]:
            break
        heap[place] = heap[child]
        place = child
        child = 2 * place + 1
    heap[place] = value


@inlined
def keep_largest(logits: Float64Pointer, count: int, kept: int, heap: Float64Pointer) -> None:
    """Rule out all but `kept` of the logits. Among equal ones, the first stay."""
    for place in range(kept):
        heap[place] = -math.inf
    for id in range(count):
        if logits[id] > heap[0]:
            _replace_least(heap, kept, logits[id])

    least = heap[0]
    ties = 0
    for place in range(kept):
        if heap[place] == least:
            ties += 1
    for id in range(count):
        if logits[id] == least and ties > 0:
            ties -= 1
        elif logits[id] <= least:
            logits[id] = -math.inf


@inlined
def drawn_id(logits: Float64Pointer, count: int, best: int, temperature: float, draw: float) -> int:
    """The id whose share of the softmax holds `draw`. The logits become running totals."""
    largest = logits[best]
    if not math.isfinite(largest):
        return NO_ID
    total = 0.0
    for id in range(count):
        total += math.exp((logits[id] - largest) / temperature)
        logits[id] = total
    for id in range(count):
        if logits[id] > draw * total:
            return id
    return best
