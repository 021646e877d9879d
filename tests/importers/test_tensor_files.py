"""Files of named tensors, the descriptors that go with them, and what is said of bad ones."""

import io
import json
import subprocess
import sys
import zipfile

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose
from safetensors.numpy import save, save_file

import rnncell
from tests import factories, reference
from tests.engine.checks import assert_close, assert_same, outputs

HEAD = [{"type": "dense", "weight": "fc.weight", "bias": "fc.bias"}, {"type": "tanh"}]


def torch_named(prefix="", **fields):
    weights = factories.cell(factories.descriptor(**fields)).weights("torch")
    return {prefix + name: array for name, array in weights.items()}


@pytest.fixture
def write(tmp_path):
    def to_file(arrays):
        save_file(arrays, tmp_path / "model")
        return tmp_path / "model"

    return to_file


@pytest.fixture
def with_head(write):
    head = {"fc.weight": np.eye(2, 7, dtype="f4"), "fc.bias": np.float32([1, -1])}
    return write(torch_named("rnn.") | head)


def test_a_saved_cell_comes_back_as_it_was(tmp_path):
    layers = [{"type": "dense", "input_size": 7, "output_size": 2, "weight": "fc"}]
    descriptor = factories.descriptor(peephole=True, clip=2.0, max_batch=9, output_layers=layers)
    cell, path = factories.cell(descriptor), tmp_path / "cell.safetensors"
    cell.save(path)
    loaded = rnncell.load(path, threads=1)
    assert (loaded.descriptor, loaded.version, loaded.threads) == (descriptor, cell.version, 1)
    assert rnncell.load(path, dtype="bfloat16").descriptor == descriptor.replace(dtype="bfloat16")
    with pytest.raises(rnncell.DescriptorError, match="clip"):
        rnncell.load(path, descriptor={"clip": 1.0})
    with pytest.raises(rnncell.DescriptorError, match="dtype"):
        rnncell.load(path, dtype="int4")


def test_a_cell_saved_without_weights_comes_back_without(tmp_path):
    rnncell.Cell(factories.descriptor()).save(tmp_path / "cell")
    cell = rnncell.load(tmp_path / "cell")
    assert (cell.descriptor, cell.has_weights) == (factories.descriptor(), False)


@pytest.mark.parametrize(
    "fields",
    [
        {"num_layers": 2, "direction": "bidirectional", "projection_size": 3},
        {"kind": "gru", "num_layers": 3},
    ],
)
@pytest.mark.parametrize("naming", ["native", "torch"])
def test_sizes_are_inferred(tmp_path, fields, naming):
    cell = factories.cell(factories.descriptor(**fields))
    np.savez(tmp_path / "model.npz", **cell.weights(naming))
    loaded = rnncell.load(tmp_path / "model.npz")
    assert loaded.descriptor == cell.descriptor
    assert_same(loaded.weights(naming), cell.weights(naming))


@pytest.mark.parametrize(
    "fields", [{"peephole": True}, {"kind": "gru", "linear_before_reset": False}]
)
def test_native_names_show_the_form(write, fields):
    descriptor = factories.descriptor(**fields)
    assert rnncell.inspect(write(factories.weights(descriptor))).descriptor == descriptor


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float64])
def test_weights_of_any_float_type(write, dtype):
    arrays = {name: array.astype(dtype) for name, array in torch_named().items()}
    expected = {name: array.astype(np.float32) for name, array in arrays.items()}
    assert_same(rnncell.load(write(arrays)).weights("torch"), expected)


def test_a_head_is_never_dropped_silently(with_head):
    for descriptor in (None, {}, {"max_batch": 4, "dtype": "float32"}):
        with pytest.raises(rnncell.ModelFileError, match=r"'fc\.bias'.*prefix \('rnn'\)"):
            rnncell.load(with_head, descriptor=descriptor)
    for prefix in ("rnn", "rnn."):
        assert rnncell.load(with_head, prefix).descriptor == factories.descriptor()
    for descriptor in (factories.descriptor(), {"activation": "tanh"}, {"output_layers": []}):
        with pytest.raises(rnncell.ModelFileError, match=r"'fc\.bias', 'fc\.weight'.*`ignore`"):
            rnncell.load(with_head, descriptor=descriptor)


def test_a_tensor_that_the_descriptor_forgets_is_refused_by_name(write):
    scaling = {"mean": np.ones(5, "f4"), "std[0]": np.ones(5, "f4"), "steps": np.int64([9])}
    path = write(torch_named("rnn.") | scaling)
    fields = {"input_layers": [{"type": "scale", "shift": "mean"}]}
    for ignore in ([], ["mean"], ["STD*"]):
        with pytest.raises(rnncell.ModelFileError, match=r"use 'std\[0\]'\. "):
            rnncell.load(path, descriptor=fields | {"ignore": ignore})
    for ignore in (["std[0]"], ["s?d*"]):
        report = rnncell.inspect(path, descriptor=fields | {"ignore": ignore})
        assert set(report.unused) == {"std[0]", "steps"}


def test_a_picked_module_loses_none_of_its_own_tensors(write):
    path = write(torch_named("rnn.") | {"rnn.norm.weight": np.ones(7), "fc.bias": np.ones(2)})
    with pytest.raises(rnncell.ModelFileError, match=r"use 'rnn\.norm\.weight'\. "):
        rnncell.load(path, "rnn")
    assert rnncell.inspect(path, "rnn", {"ignore": ["*.norm.*"]}).refusal is None


def test_replacing_a_saved_cells_layers_loses_no_tensor_unnoticed(with_head, tmp_path):
    rnncell.load(with_head, descriptor={"output_layers": HEAD}).save(tmp_path / "cell")
    without_bias = {"output_layers": [{"type": "dense", "weight": "fc.weight"}]}
    with pytest.raises(rnncell.ModelFileError, match=r"use 'fc\.bias'\. "):
        rnncell.load(tmp_path / "cell", descriptor=without_bias)


def test_a_descriptor_needs_no_sizes(with_head):
    x = factories.inputs(factories.descriptor())["x"]
    result = rnncell.load(with_head, descriptor={"output_layers": HEAD}).forward(x)
    assert_allclose(result.out, np.tanh(result.y[..., :2] + np.float32([1, -1])), atol=1e-6)


def test_several_parts_are_listed_picked_and_stacked(write):
    whole = factories.descriptor(num_layers=2)
    weights = factories.cell(whole).weights("torch")
    path = write({f"net.cell{name[-1]}.{name[:-3]}": array for name, array in weights.items()})
    for prefix in (None, "net", "net.cell", "decoder"):
        with pytest.raises(rnncell.ModelFileError, match=r"'net\.cell0', 'net\.cell1'"):
            rnncell.load(path, prefix)
    assert rnncell.load(path, "net.cell1").descriptor.input_size == 7
    cell, inputs = (
        rnncell.load(path, descriptor={"recurrent": ["net.cell0", "net.cell1"]}),
        factories.inputs(whole),
    )
    expected = reference.forward(whole, factories.weights(whole), **inputs)
    assert_close(outputs(cell.forward(**inputs)), outputs(expected, gates=False))


def test_names_of_the_authors_own(write):
    weights = torch_named(kind="gru")
    names = {name: f"t{index}" for index, name in enumerate(weights)}
    path = write({names[name]: array for name, array in weights.items()})
    with pytest.raises(rnncell.ModelFileError, match=r"'t0'.*recurrent"):
        rnncell.load(path)
    assert_same(rnncell.load(path, descriptor={"recurrent": names}).weights("torch"), weights)


def test_an_rnns_activation_is_asked_for(write):
    path = write(torch_named("rnn.", kind="rnn"))
    for options in ({}, {"prefix": "rnn"}, {"descriptor": {"kind": "rnn"}}):
        with pytest.raises(rnncell.ModelFileError, match="activation"):
            rnncell.load(path, **options)
    assert rnncell.load(path, descriptor={"activation": "relu"}).descriptor.activation == "relu"


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"weight_hh_l0": None}, "lack 'weight_hh'"),
        ({"bias_hh_l0": None}, "missing 'bias_hh_l0'"),
        ({"weight_hh_l0": np.ones((14, 7), "f4")}, "14 outputs for 7 units"),
        ({"weight_hh_l0": np.ones(28, "f4")}, "must be a matrix"),
        ({"weight_hh_l0": np.ones((28, 7), "i1")}, "holds int8"),
        ({"bias_ih_l0": np.full(28, np.nan, "f4")}, "NaN"),
        ({"bias_ih_l0": np.ones(27, "f4")}, r"shape \(28,\)"),
        ({"weight_ih_l2": np.ones((28, 7), "f4")}, "missing 'weight_ih_l1'"),
    ],
)
def test_faulty_weights(write, change, cause):
    path = write({name: a for name, a in (torch_named() | change).items() if a is not None})
    with pytest.raises(rnncell.ModelFileError, match=cause):
        rnncell.load(path)
    assert rnncell.inspect(path).descriptor is None


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_descriptor_file_as_editors_save_it(with_head, tmp_path, encoding):
    fields, path = {"output_layers": HEAD}, tmp_path / "descriptor.json"
    path.write_text(json.dumps(fields, indent=2), encoding, newline="\r\n")
    expected = rnncell.load(with_head, descriptor=fields).version
    assert rnncell.load(str(with_head), descriptor=str(path)).version == expected


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"clip": 1.0,\n}', "not valid JSON.*line"),
        ('{"clip": 1.0, "clip": 2.0}', "'clip' stands twice"),
        ("[]", "must map fields"),
        ('{"hiden_size": 7}', "hiden_size"),
        ('{"hidden_size": 8, "ignore": ["fc.*"]}', "must have shape"),
        ('{"recurrent": []}', "recurrent"),
        ('{"recurrent": {"wih": "fc.bias"}}', "'wih': expected PyTorch's names"),
        ('{"output_layers": ["relu"]}', r"output_layers\.0"),
        ('{"output_layers": [{"type": "dense", "weight": "fc"}]}', "no tensor 'fc'.*'fc.weight'"),
        ('{"output_layers": [{"type": "dense", "weight": "fc.bias"}]}', "a dense weight is"),
        ('{"input_layers": [{"type": "dense", "weight": "fc.weight"}]}', "input_layers give 2"),
    ],
)
def test_faulty_descriptors(with_head, tmp_path, text, cause):
    (tmp_path / "descriptor.json").write_text(text)
    with pytest.raises(rnncell.Error, match=cause):
        rnncell.load(with_head, descriptor=tmp_path / "descriptor.json")


def npz(**arrays):
    np.savez(file := io.BytesIO(), **arrays)
    return file.getvalue()


def zipped(name):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr(name, "{}")
    return file.getvalue()


BAD_FILES = {
    "empty file": b"",
    "git-lfs": b"version https://git-lfs.github.com/spec/v1\n",
    "DOCTYPE": b"<!DOCTYPE html>",
    "expected safetensors": zipped("notes.txt"),
    "damaged.*Safetensor": save({"w": np.ones(9)})[:-4],
    "damaged.*zip": npz(w=np.ones(9))[:-30],
    "allow_pickle": npz(w=np.array([{}])),
}


@pytest.mark.parametrize("cause", BAD_FILES)
@pytest.mark.parametrize("read", [rnncell.load, rnncell.inspect])
def test_unreadable_files(tmp_path, read, cause):
    (tmp_path / "model").write_bytes(BAD_FILES[cause])
    with pytest.raises(rnncell.ModelFileError, match=f"/model: .*{cause}"):
        read(tmp_path / "model")


def test_paths_that_are_no_files(tmp_path, with_head):
    with pytest.raises(rnncell.ModelFileError, match="No such file"):
        rnncell.load(tmp_path / "absent")
    with pytest.raises(rnncell.ModelFileError, match="directory"):
        rnncell.load(tmp_path)
    with pytest.raises(rnncell.DescriptorError, match="No such file"):
        rnncell.load(with_head, descriptor=tmp_path / "absent")


def test_inspect_reports_what_load_would_do(with_head):
    report = rnncell.inspect(with_head)
    assert (report.format, report.descriptor) == ("safetensors", None)
    assert report.tensors["fc.weight"] == ((2, 7), "float32")
    assert report.parts == {"rnn": "1 x forward lstm, 5 -> 7"}
    assert "'fc.weight'" in report.refusal
    report = rnncell.inspect(with_head, "rnn")
    assert (report.descriptor, report.refusal) == (factories.descriptor(), None)
    assert set(report.unused) == {"fc.weight", "fc.bias"}
    assert rnncell.inspect(with_head, descriptor={"output_layers": HEAD}).unused == ()


def test_inspect_compiles_nothing_and_imports_no_other_format(with_head):
    program = f"""if True:
        import sys, rnncell
        assert not rnncell.is_compiled(rnncell.inspect({str(with_head)!r}, "rnn").descriptor)
        assert not sys.modules.keys() & {{"torch", "onnx", "h5py"}}"""
    subprocess.run([sys.executable, "-c", program], check=True)
