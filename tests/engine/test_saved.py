import errno
import fcntl
import os
import sys

import numpy as np
import pytest
import safetensors.numpy

from rnncell import ModelFileError, write_atomically
from rnncell.model.weights import saved
from rnncell.model.weights.native import Weights
from tests import factories
from tests.engine.cases import dense, layer
from tests.engine.checks import assert_same
from tests.engine.processes import python

DESCRIPTOR = factories.descriptor(
    "gru", 2, 2, input_layers=[layer("scale", scale=[0.1, 3.0])], output_layers=[dense(2, 1)]
)
WEIGHTS = Weights(DESCRIPTOR, factories.weights(DESCRIPTOR))
DATA = saved.dump(DESCRIPTOR, WEIGHTS)


@pytest.mark.parametrize("naming", ["native", "torch"])
def test_a_cell_comes_back_as_it_was_given(naming):
    arrays = WEIGHTS.named(naming)
    descriptor, parsed = saved.parse(saved.dump(DESCRIPTOR, Weights(DESCRIPTOR, arrays)))
    assert descriptor == DESCRIPTOR
    assert_same(parsed, arrays)


def test_a_cell_without_weights_can_be_saved():
    assert saved.parse(bytearray(saved.dump(DESCRIPTOR, None))) == (DESCRIPTOR, None)


def test_any_safetensors_reader_can_read_it():
    assert_same(safetensors.numpy.load(DATA), WEIGHTS.given)


def test_a_cell_saved_in_format_1_still_loads_with_its_version():
    header = (
        b'{"__metadata__":{"rnncell_format":"1","checksum":"dee7d53d3eb53107ac87d58df9992e87",'
        rb'"descriptor":"{\"hidden_size\":1,\"input_size\":1,\"kind\":\"rnn\"}"},'
        b'"b":{"dtype":"F32","shape":[1],"data_offsets":[0,4]},'
        b'"r":{"dtype":"F32","shape":[1,1],"data_offsets":[4,8]},'
        b'"w":{"dtype":"F32","shape":[1,1],"data_offsets":[8,12]}}'
    )
    data = len(header).to_bytes(8, "little") + header + np.float32([1, 2, 3]).tobytes()
    weights = Weights(*saved.parse(data))
    assert weights.given["w"] == 3
    assert weights.version.encode() in header


def test_every_truncation_and_every_flipped_byte_is_noticed():
    for at in range(len(DATA)):
        flipped = DATA[:at] + bytes([DATA[at] ^ 1]) + DATA[at + 1 :]
        for damaged in (DATA[:at], flipped):
            with pytest.raises(ModelFileError, match="damaged"):
                saved.parse(damaged)


def test_a_newer_format_is_refused():
    newer = DATA.replace(b'"rnncell_format":"1"', b'"rnncell_format":"2"')
    with pytest.raises(ModelFileError, match=r"format '2'.*newer"):
        saved.parse(newer)


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (DATA, True),
        (DATA[:-1], True),
        (safetensors.numpy.save(dict(WEIGHTS.given), {"format": "pt"}), False),
        (b"\xff" * 64, False),
        (b"", False),
    ],
    ids=["saved", "cut_short", "other_safetensors", "noise", "empty"],
)
def test_a_saved_cell_is_told_by_its_header(tmp_path, data, expected):
    (tmp_path / "file").write_bytes(data)
    assert saved.is_saved_cell(tmp_path / "file") is expected


@pytest.mark.parametrize("has_full_flush", [True, False])
def test_on_macos_a_file_and_its_folder_get_past_the_drives_cache(
    tmp_path, monkeypatch, has_full_flush
):
    def full_flush(descriptor, command):
        if not has_full_flush:
            raise OSError(errno.ENOTSUP, "as on a network share")
        calls.append(command)

    calls = []
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", "full", raising=False)
    monkeypatch.setattr(fcntl, "fcntl", full_flush)
    monkeypatch.setattr(os, "fsync", lambda descriptor: calls.append("plain"))
    write_atomically(tmp_path / "file", b"data")
    assert calls == ["full" if has_full_flush else "plain"] * 2


def test_a_failed_write_leaves_the_old_file_and_no_other(tmp_path, monkeypatch):
    def full_disk(descriptor):
        raise OSError("no space left")

    path = tmp_path / "cell.safetensors"
    write_atomically(path, b"old")
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="no space"):
        write_atomically(path, b"new")
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_bytes() == b"old"


def test_reading_a_model_imports_no_compiler(tmp_path):
    descriptor = factories.descriptor(dtype="float16")
    path = tmp_path / "cell.safetensors"
    path.write_bytes(saved.dump(descriptor, Weights(descriptor, factories.weights(descriptor))))
    code = "import sys, rnncell; rnncell.Weights(*rnncell.read(sys.argv[1])); print(*sys.modules)"
    modules = python("-c", code, str(path)).split()
    assert "rnncell.model.weights.saved" in modules
    assert not {"numba", "llvmlite"} & set(modules)
