"""Every command but serve."""

import json
import re
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file
from typer.testing import CliRunner

import rnncell
from rnnserve.cli import app
from rnnserve.cli.measuring import samples
from rnnserve.cli.measuring.products import in_float32, products
from tests import factories
from tests.service.api import listed
from tests.service.servers import free_port

HEAD = {"type": "dense", "input_size": 7, "output_size": 2, "weight": "head"}


@pytest.fixture
def model(tmp_path):
    """An LSTM's weights as PyTorch names them."""
    np.savez(
        path := tmp_path / "model.npz", **factories.cell(factories.descriptor()).weights("torch")
    )
    return path


def test_starting_loads_nothing_heavy():
    check = "assert not {'numba', 'numpy', 'fastapi', 'aiohttp'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", f"import sys, rnnserve.cli; {check}"], check=True)


def test_inspect_shows_what_is_served_or_why_not(run, model):
    text = run("inspect", model)
    assert re.search(r"weight_ih_l0 +float32 +\(28, 5\)", text)
    assert re.search(
        r"Would serve: 1 x forward lstm, 5 -> 7\n +takes +x +float32 +\(T, N, 5\)", text
    )
    assert re.search('activation_format +"tnc"', text)
    assert re.search('x is time-major.*{"activation_format": "ntc"}', text)

    weights = {f"rnn.{name}": array for name, array in np.load(model).items()}
    np.savez(model, **weights, **{"\x1b[2J\nhead": np.ones(3)})
    refused = CliRunner().invoke(app, ["inspect", str(model)])
    assert refused.exit_code == 1
    assert "Would be refused: " in refused.stdout
    text = run("inspect", model, "--prefix", "rnn")
    assert re.search(r"\\x1b\[2J\\nhead .* not served", text)


def test_convert_writes_what_load_gives(run, model, tmp_path):
    output = tmp_path / "cell.safetensors"
    for _ in range(2):
        run("convert", model, output)
    assert rnncell.load(output).version == rnncell.load(model).version
    run("convert", model, output, "--dtype", "int8", "--keep", "input")
    descriptor = rnncell.inspect(output).descriptor
    assert (descriptor.dtype, descriptor.input_product_dtype) == ("int8", "float32")


@pytest.mark.parametrize("kept", ["input", "recurrent", "output_layers.0"])
def test_keeping_a_product_changes_no_other(kept):
    descriptor = in_float32(factories.descriptor(dtype="bfloat16", output_layers=[HEAD]), [kept])
    assert {name: product.dtype for name, product in products(descriptor).items()} == {
        "input": "bfloat16",
        "recurrent": "bfloat16",
        "output_layers.0": "bfloat16",
        kept: "float32",
    }


@pytest.mark.slow
@pytest.mark.parametrize("suffix", [".npz", ".safetensors", ".json"])
def test_check_measures_the_error_and_finds_its_source(run, tmp_path, suffix):
    descriptor = factories.descriptor(output_layers=[HEAD], activation_format="ntc")
    weights = factories.weights(descriptor)
    weights["w"] /= 1000  # so the only sizeable error in bfloat16 is the head's
    weights["r"] /= 1000
    cell = factories.cell(descriptor, weights)
    cell.save(model := tmp_path / "model.safetensors")
    inputs = {"x": factories.inputs(descriptor, 3, 6)["x"], "lengths": np.array([6, 0, 2])}
    sample = tmp_path / f"sample{suffix}"
    if suffix == ".json":
        sample.write_text(json.dumps(listed(inputs), indent=1), "utf-8-sig", newline="\r\n")
    elif suffix == ".npz":
        np.savez(sample, **inputs)
    else:
        save_file(inputs, sample)

    text = run("convert", model, "--dtype", "bfloat16", "--check", sample)
    error = abs(
        rnncell.load(model, dtype="bfloat16").forward(**inputs).out - cell.forward(**inputs).out
    )
    assert "T = 6 and N = 3" in text
    assert re.search(rf"converted +{error.sum() / 16:.2e} +{error.max():.2e} .* [\d.]+x", text)
    assert "lost in dense head.\nTo keep it in float32, pass --keep output_layers.0" in text


def test_a_sample_may_be_bfloat16(tmp_path):
    save_file(
        {"x": np.array([[[1.5, -2]]], ml_dtypes.bfloat16)}, path := tmp_path / "x.safetensors"
    )
    assert samples.read(path, ["x", "lengths"])["x"].tolist() == [[[1.5, -2]]]


def test_a_samples_other_tensors_are_named_and_not_read(tmp_path, capsys):
    np.savez(
        path := tmp_path / "x.npz", x=np.ones((2, 1, 5)), length=[1], notes={"needs": "pickle"}
    )
    assert list(samples.read(path, ["x", "lengths"])) == ["x"]
    assert "['length', 'notes']" in capsys.readouterr().out


def test_bench_times_each_shape(run, model):
    text = run("bench", model, "--steps", 3, "--batch", 1, "--batch", 2, "--seconds", 0)
    assert re.findall(r"^(\d+) +(\d+) +[\d.,]+ [um]s", text, re.M) == [("3", "1"), ("3", "2")]


def test_push_and_list(run, model, server, name):
    version = rnncell.load(model).version
    assert version in run("push", model, "--name", name, "--url", server.url)
    row = rf"^{name} +1 x forward lstm, 5 -> 7 +float32 +tnc +{version}$"
    assert re.search(row, run("list", "--url", server.url), re.M)


def test_each_failure_is_one_line_with_its_cause(run, model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "junk.onnx", "junk.npy", "junk.npz", "junk.safetensors", "junk.json", "a b.npz":
        (tmp_path / name).write_text("junk")
    np.save("wide.npy", np.zeros((2, 1, 9)))
    np.save("nan.npy", np.full((2, 1, 5), np.nan))
    save_file({"x": np.zeros((2, 1, 5), ml_dtypes.float8_e5m2)}, "fp8.safetensors")
    away, before = f"http://127.0.0.1:{free_port()}", model.read_bytes()
    check = ["convert", model, "--dtype", "bfloat16", "--check"]
    for arguments, cause in [
        *(([c, "none.onnx"], "none.onnx: cannot read") for c in ("inspect", "bench", "push")),
        (["inspect", "junk.onnx"], "junk.onnx: "),
        (["inspect", "."], "directory"),
        (["inspect", model, "--descriptor", "junk.json"], "not valid JSON"),
        (["bench", model, "--threads", 0], "threads"),
        (["bench", model, "--steps", 2**30, "--batch", 2**30], "memory"),
        (["convert", model], "name the file to write"),
        (["convert", model, model], "not replaced"),
        (["convert", model, "none/cell"], "cannot write none/cell"),
        (["convert", model, "cell", "--dtype", "int4"], "invalid --dtype"),
        (["convert", model, "cell", "--keep", "head"], "only input, recurrent"),
        (["convert", model, "--check", "wide.npy"], "pass --dtype"),
        ([*check, "none.npy"], "none.npy: No such file"),
        ([*check, "wide.npy"], "x must have shape"),
        ([*check, "nan.npy"], "NaN"),
        ([*check, "fp8.safetensors"], "number type"),
        ([*check, "none.safetensors"], "none.safetensors: No such file"),
        ([*check, model], "no tensor named x"),
        *(([*check, file], str(file)) for file in tmp_path.glob("junk.*")),
        (["push", "a b.npz"], "--name"),
        (["push", model, "--url", away], f"no reply from {away}"),
        (["list", "--url", away], f"no reply from {away}"),
        (["list", "--url", "nowhere"], "expected a URL"),
    ]:
        assert cause in run(*arguments, fails=True), arguments
    assert model.read_bytes() == before
    assert not (tmp_path / "cell").exists()
