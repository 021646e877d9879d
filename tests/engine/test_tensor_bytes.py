"""Our safetensors in memory, against the library's."""

import json
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

from rnncell import ModelFileError, TensorError, dump_tensors, parse_tensors
from tests.engine.checks import assert_same

ARRAYS = {
    "w": np.arange(6, dtype=np.float32).reshape(2, 3),
    'é"\n': np.ones((), np.float32),
    "empty": np.ones((0, 2), np.float32),
    "B": np.ones(1, np.float32),
}


def peak_of(function, argument):
    tracemalloc.start()
    try:
        return function(argument), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("metadata", [None, {"a": "é"}])  # the library's order of more is random
@pytest.mark.parametrize("arrays", [ARRAYS, {}])
def test_the_bytes_are_the_librarys(arrays, metadata):
    data = dump_tensors(arrays, metadata)
    assert data == safetensors.numpy.save(arrays, metadata)
    assert_same(parse_tensors(data), arrays)


@pytest.mark.parametrize("dtype", [np.float64, np.float16, ml_dtypes.bfloat16])
def test_every_float_type_is_read(dtype):
    arrays = ARRAYS | {"w": ARRAYS["w"].astype(dtype)}
    parsed = parse_tensors(safetensors.numpy.save(arrays))
    assert parsed["w"].dtype == dtype
    assert parsed["w"].tolist() == ARRAYS["w"].tolist()


def test_writing_copies_once_and_reading_never():
    data, peak = peak_of(dump_tensors, {"w": np.ones(2**20, np.float32)})
    assert peak < 1.1 * len(data)
    assert peak_of(parse_tensors, data)[1] < 0.1 * len(data)


def test_a_damaged_file_is_refused_or_read_as_the_library_does():
    data = dump_tensors(ARRAYS, {"a": "b"})
    files = [data + b"\0", *(data[:at] for at in range(len(data)))]
    files += [
        data[:at] + bytes([b]) + data[at + 1 :] for at in range(len(data)) for b in b'\0 -18"'
    ]
    for file in files:
        try:
            expected = safetensors.numpy.load(file)
        except safetensors.SafetensorError:
            with pytest.raises(ModelFileError):
                parse_tensors(file)
        else:
            assert_same(parse_tensors(file), expected)


def entry(shape, start, end, dtype="F32"):
    return {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}


@pytest.mark.parametrize(
    ("entries", "error"),
    [
        ({"a": entry([2], 0, 8), "b": entry([2], 0, 8)}, ModelFileError),
        ({"a": entry([1], 4, 8)}, ModelFileError),
        ({"a": entry([-1], 0, 8)}, ModelFileError),
        ({"a": entry([2**62, 4], 0, 8)}, ModelFileError),
        ({"a": entry([2] + [1] * 99, 0, 8)}, ModelFileError),
        ({"a": entry([2], 0, 8), "b": entry([0, 2**63], 8, 8)}, ModelFileError),
        ({"a": ["F32", [2], [0, 8]]}, ModelFileError),
        ({"a": entry([2], 0, 8, "I32")}, TensorError),
    ],
)
def test_a_hostile_header_is_refused(entries, error):
    header = json.dumps(entries).encode()
    with pytest.raises(error):
        parse_tensors(len(header).to_bytes(8, "little") + header + bytes(8))
