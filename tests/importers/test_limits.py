"""Small files that declare large contents, and files that fail their own checksums."""

import io
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pytest

import rnncell
from rnncell.importers.limits import MIB
from rnnserve.models import archives
from rnnserve.wire.problems import Problem
from tests import factories, optional
from tests.importers.graphs import load_cell, onnx, recurrent_weights, save

h5py = optional.module("h5py")
KERAS_FILE = Path(__file__).parent / "tensorflow_files" / "keras2_gru.keras"
WEIGHTS = factories.weights(factories.descriptor(hidden_size=64))


def assert_refused_without_allocating(path, cause="the limit"):
    for read in (rnncell.load, refusal_of_inspect):
        tracemalloc.start()  # numpy reports its arrays to it
        try:
            with pytest.raises(rnncell.ModelFileError, match=cause):
                read(path)
            _, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
        assert peak < 150 * MIB


def refusal_of_inspect(path):
    raise rnncell.ModelFileError(rnncell.inspect(path).refusal)


GROWING_CONSTANTS = [
    "k = ConstantOfShape(square)",
    "k = Expand(one, square)",
    "k = Tile(matrix, square)",
    "k = Range(zero, billion, step)",
    "k = Pad(matrix, pads)",
    "a = Expand(one, row)  b = Transpose(a)  k = Add(a, b)",
    "a = Expand(one, row)  b = Transpose(a)  k = MatMul(b, a)",
    "a = Expand(one, row)  k = Gemm<transA = 1>(a, a)",
    "a = Expand(one, row)  i = Expand(zero, row)  k = Gather(a, i)",
    "a = Expand(one, row)  i = Expand(zero, row)  j = Transpose(i)  k = GatherND(a, j)",
    "a = ConstantOfShape(empty)  k = ReduceSum(a, first)",
    f"a = ConstantOfShape(million)  k = Concat<axis = 0>({', '.join('a' * 500)})",
]
CONSTANTS = recurrent_weights() | {
    "square": [30_000, 30_000],
    "row": [1, 30_000],
    "empty": [0, 10**9],
    "million": [10**6],
    "pads": [0, 0, 30_000, 30_000],
    "repeats": [10**8, 1, 1],
    "first": [0],
    "zero": 0,
    "step": 1,
    "billion": 10**9,
    "one": np.float32(1),
    "matrix": np.ones((1, 1), "f4"),
}


def graph(folder, body):
    return save(folder, f"(float[T, N, 4] x) => (out) {{ {body} }}", CONSTANTS)


@pytest.mark.parametrize("nodes", GROWING_CONSTANTS, ids=lambda nodes: nodes.split("k = ")[1][:9])
def test_onnx_constants_that_grow(tmp_path, nodes):
    assert_refused_without_allocating(graph(tmp_path, f"{nodes}  out = LSTM(x, k, R)"))


@pytest.mark.parametrize(
    "nodes",
    [
        "a = Tile(x, repeats)",
        "n = Shape(x)  m = Mul(n, repeats)  k = ConstantOfShape(m)  a = Add(x, k)",
    ],
)
def test_onnx_tensors_that_grow_with_the_input(tmp_path, nodes):
    assert_refused_without_allocating(graph(tmp_path, f"{nodes}  out = LSTM(a, W, R)"))


def fixed_chain(folder, steps, moves=0):
    nodes = "".join(f"x{number + 1} = Identity(x{number})  " for number in range(moves))
    text = f"(float[{steps}, 64, 4] x0) => (out) {{ {nodes} out = LSTM(x{moves}, W, R) }}"
    return save(folder, text, recurrent_weights())


def test_a_small_chain_is_a_cell_at_real_fixed_sizes(tmp_path):
    assert rnncell.inspect(fixed_chain(tmp_path, steps=1000)).graph is None


def test_a_small_chain_is_not_traced_at_huge_fixed_sizes(tmp_path):
    path = fixed_chain(tmp_path, steps=50_000)
    tracemalloc.start()
    try:
        with pytest.raises(rnncell.ModelFileError, match="elements in one tensor"):
            load_cell(path)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 10 * MIB


def test_tracing_ends_however_many_nodes_repeat_a_large_tensor(tmp_path):
    with pytest.raises(rnncell.ModelFileError, match="elements in all"):
        load_cell(fixed_chain(tmp_path, steps=10_000, moves=300))


def test_onnx_functions_that_double_at_each_level(tmp_path):
    text = '<ir_version: 10, opset_import: ["": 20, "f": 1]> g (float[1] x) => (y) { y = f.F30(x) }'
    for level in range(31):
        inner = f"f.F{level - 1}" if level else "Relu"
        text += f""" <domain: "f", opset_import: ["": 20, "f": 1]>
            F{level} (a) => (c) {{ b = {inner}(a)  c = {inner}(b) }}"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "model")
    assert_refused_without_allocating(tmp_path / "model")


@pytest.mark.parametrize(
    "options", [{"shape": (10**9,)}, {"shape": (1,), "maxshape": (None,), "chunks": (10**9,)}]
)
def test_hdf5_datasets(tmp_path, options):
    with h5py.File(tmp_path / "model.weights.h5", "w") as file:
        file.create_dataset("kernel", dtype="f4", compression="gzip", **options)
    assert_refused_without_allocating(tmp_path / "model.weights.h5")
    with zipfile.ZipFile(tmp_path / "model.keras", "w") as archive:
        archive.writestr("config.json", "{}")
        archive.writestr("metadata.json", '{"keras_version": "3.0.0"}')
        archive.write(tmp_path / "model.weights.h5", "model.weights.h5")
    assert_refused_without_allocating(tmp_path / "model.keras")


@pytest.mark.parametrize("member", ["w.npy", "config.json", "model/data.pkl"])
def test_zip_members(tmp_path, member):
    with zipfile.ZipFile(tmp_path / "model", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(member, bytes(100))
        archive.getinfo(member).file_size = 2**30
    assert_refused_without_allocating(tmp_path / "model")


def test_an_npz_header_that_declares_more_than_there_is(tmp_path):
    header = {"descr": "<f4", "fortran_order": False, "shape": (10**9,)}
    with zipfile.ZipFile(tmp_path / "model", "w") as archive, archive.open("w.npy", "w") as member:
        np.lib.format.write_array_header_1_0(member, header)
    assert_refused_without_allocating(tmp_path / "model")
    with pytest.raises(Problem, match="declares 4000000000 bytes"):
        archives.read((tmp_path / "model").read_bytes(), MIB)


def test_an_expanded_pytorch_tensor(tmp_path):
    torch = optional.module("torch")
    torch.save({"weight_hh": torch.ones(1).expand(40_000, 10_000)}, tmp_path / "model")
    assert_refused_without_allocating(tmp_path / "model")


def npz():
    file = io.BytesIO()
    np.savez(file, **WEIGHTS)
    return file.getvalue()


def checkpoint():
    torch = optional.module("torch")
    file = io.BytesIO()
    torch.save({name: torch.from_numpy(array) for name, array in WEIGHTS.items()}, file)
    return file.getvalue()


def flipped(data):
    middle = len(data) // 2
    return data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :]


def halved(data):
    """numpy then stops halfway through an array, and never comes to its checksum."""
    return data.replace(b"<f4", b"<f2", 1)


@pytest.mark.parametrize(
    ("make", "damage"),
    [(npz, flipped), (npz, halved), (checkpoint, flipped), (KERAS_FILE.read_bytes, flipped)],
)
def test_a_file_that_fails_its_checksum(tmp_path, make, damage):
    (tmp_path / "model").write_bytes(make())
    assert rnncell.inspect(tmp_path / "model").refusal is None
    (tmp_path / "model").write_bytes(damage(make()))
    with pytest.raises(rnncell.ModelFileError, match=r"damaged.*CRC"):
        rnncell.load(tmp_path / "model")


@pytest.mark.parametrize(("damage", "cause"), [(flipped, "CRC"), (halved, "declares")])
def test_an_upload_that_fails_its_checksum(damage, cause):
    assert archives.read(npz(), MIB).keys() == WEIGHTS.keys()
    with pytest.raises(Problem, match=cause):
        archives.read(damage(npz()), MIB)


def test_a_checkpoint_saved_without_checksums(tmp_path):
    serialization = optional.module("torch").serialization
    serialization.set_crc32_options(False)
    try:
        (tmp_path / "model").write_bytes(checkpoint())
    finally:
        serialization.set_crc32_options(True)
    assert rnncell.inspect(tmp_path / "model").refusal is None
