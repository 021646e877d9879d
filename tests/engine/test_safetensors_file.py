"""Our reader and writer against the format's own library."""

import io
import json

import ml_dtypes
import numpy as np
import pytest
import safetensors
import safetensors.numpy

import rnncell
from rnncell.model.weights import safetensors_file

RNG = np.random.default_rng(0)
ARRAYS = {
    "large": RNG.standard_normal((700, 500), np.float32),
    "größe": RNG.standard_normal(3, np.float32),
    "empty": np.zeros((0, 4), np.float32),
    "scalar": np.array(2, np.float32),
}


def assert_equal(actual, expected):
    assert actual.keys() == expected.keys()
    for name, array in expected.items():
        np.testing.assert_array_equal(actual[name], array, strict=True)


def test_the_library_reads_what_we_write(tmp_path):
    path = tmp_path / "file"
    path.write_bytes(safetensors_file.write(ARRAYS, {"note": "ü"}))
    assert_equal(safetensors.numpy.load_file(path), ARRAYS)
    with safetensors.safe_open(path, "numpy") as file:
        assert file.metadata() == {"note": "ü"}


def test_we_read_what_the_library_writes():
    types = np.float64, np.float16, ml_dtypes.bfloat16
    arrays = ARRAYS | {np.dtype(each).name: ARRAYS["größe"].astype(each) for each in types}
    data = safetensors.numpy.save(arrays, {"note": "ü"})
    assert_equal(safetensors_file.read_tensors(data), arrays)
    assert safetensors_file.read_metadata(io.BytesIO(data)) == {"note": "ü"}


def file_of(header, body=bytes(8)):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + body


ENTRY = {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}
MALFORMED = {
    "no header": b"",
    "a list": file_of([]),
    "cut short": file_of({"a": ENTRY}, bytes(7)),
    "too long": file_of({"a": ENTRY}, bytes(9)),
    "overlapping": file_of({"a": ENTRY, "b": ENTRY}),
    "a gap": file_of({"a": ENTRY | {"shape": [1], "data_offsets": [4, 8]}}),
    "a wrong shape": file_of({"a": ENTRY | {"shape": [3]}}),
    "negative sizes": file_of({"a": ENTRY | {"shape": [-1, -2]}}),
    "text as a size": file_of({"a": ENTRY | {"shape": ["2"]}}),
    "no offsets": file_of({"a": {"dtype": "F32", "shape": [2]}}),
    "no entry": file_of({"a": 1}),
}


@pytest.mark.parametrize("data", MALFORMED.values(), ids=MALFORMED.keys())
def test_we_refuse_what_the_library_refuses(data):
    with pytest.raises(safetensors.SafetensorError):
        safetensors.deserialize(data)
    with pytest.raises(rnncell.ModelFileError):
        safetensors_file.read_tensors(data)
