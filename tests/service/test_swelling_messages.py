"""Messages that take far more to parse, or to refuse, than their bytes suggest."""

import tracemalloc

import msgpack
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rnnserve.support.settings import MIB
from rnnserve.wire import encodings
from rnnserve.wire.bulk import is_mostly_bytes
from rnnserve.wire.encodings import MSGPACK
from rnnserve.wire.problems import Problem
from rnnserve.wire.requests import Forward, StepMany

LARGE = np.zeros(2**18, np.float32)
MANY = 100_000
SHORT_VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(2**63), 2**64 - 1)
    | st.floats()
    | st.text(max_size=80)
    | st.binary(max_size=300),
    lambda values: st.lists(values, max_size=20) | st.dictionaries(st.text(max_size=4), values),
)


def test_tensors_in_bytes_are_parsed_in_this_process():
    names = [f"stream-{number}" for number in range(2000)]
    for message in {"inputs": {"a": LARGE, "rate": 16000}}, {"streams": names, "x": LARGE}:
        assert is_mostly_bytes(MSGPACK.encode(message), 0)


@given(SHORT_VALUES)
def test_every_kind_of_value_is_stepped_over_exactly(value):
    # A step too short or too long would take what follows for another kind of value.
    for last, is_bulk in ({"data": b"\xc1" * 2000}, True), ("\0" * 2000, False):
        body = msgpack.packb([value, last])
        assert is_mostly_bytes(body, 0) == is_bulk


@pytest.mark.parametrize(
    "message",
    [
        lambda: {"inputs": {"a": LARGE.tolist()}},
        lambda: {"x": {"data": b"", "shape": [[]] * MANY}},
        lambda: {f"field{number}": [[]] * 1000 for number in range(100)},
        lambda: {"x": LARGE, "version": bytes(MANY)},
    ],
)
def test_anything_else_that_is_large_is_not(message):
    assert not is_mostly_bytes(MSGPACK.encode(message()), 2**15)


def wide(value):
    return dict.fromkeys(map(str, range(MANY)), value)


@pytest.mark.parametrize(
    ("model", "message", "cause"),
    [
        (StepMany, lambda: {"streams": ["a"], "x": [1], "seq": [None] * MANY}, "seq.0"),
        (StepMany, lambda: {"streams": [1] * MANY, "x": [1], "seq": "any"}, "streams.0"),
        (StepMany, lambda: {"streams": ["a"], "x": [1], "seq": [1], "epoch": [-1] * MANY}, "epoch"),
        (Forward, lambda: {"x": [1]} | wide(1), "at most 256 fields"),
        (Forward, lambda: {"x": [1]} | wide(None), "at most 256 fields"),
        (Forward, lambda: {"inputs": wide(None)}, "inputs: a map has at most"),
        (Forward, lambda: {"x": [1], "output_dtype": wide(1)}, "output_dtype: a map has at most"),
        (Forward, lambda: {"inputs": {"data": bytes(4 * MIB)}}, "expected nested lists"),
    ],
)
def test_a_refusal_does_not_go_through_every_fault(model, message, cause):
    fields = message()
    tracemalloc.start()
    try:
        with pytest.raises(Problem, match=cause):
            encodings.validate(model, fields)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < MIB
