"""What only a real GPU shows: full sizes, races, and arrays that stay on the device."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import rnncell
from tests import factories, optional, reference
from tests.cuda.checks import WAYS, assert_matches, cell, force
from tests.engine.cases import FORMS, VARIANTS, each
from tests.engine.checks import assert_close, assert_same, outputs

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("gpu")]

LSTM = factories.descriptor("lstm", 16, 128)


@pytest.mark.parametrize("hidden_size", [20, 126, 255, 500, 1500])
@each("form", FORMS | {"projection": {"projection_size": 90, "direction": "bidirectional"}})
def test_every_kernel_that_a_cell_gets(form, hidden_size):
    descriptor = factories.descriptor(input_size=33, hidden_size=hidden_size, **form)
    for batch in 1, 5, 17, 64, 300:
        assert_matches(descriptor, steps=12, batch=batch)


def test_errors_do_not_build_up_over_thousands_of_steps():
    assert_matches(factories.descriptor("lstm", 8, 64, forget_bias=3.0), steps=4000, batch=2)


@pytest.mark.parametrize("way", WAYS)
def test_concurrent_calls_repeat_bit_for_bit(monkeypatch, gpu, way):
    descriptor = force(monkeypatch, gpu, way, **VARIANTS["gru_reset_first"])
    made, inputs = cell(descriptor), factories.inputs(descriptor, 200, 150, ragged=True)
    expected = outputs(made.forward(**inputs))

    def on_its_own_stream(_):
        with gpu.arrays.cuda.Stream(non_blocking=True):
            return outputs(made.forward(**inputs))

    with ThreadPoolExecutor(4) as pool:
        for found in pool.map(on_its_own_stream, range(24)):
            assert_same(found, expected)


@pytest.mark.parametrize("library", ["cupy", "torch", "numba"])
def test_arrays_on_the_device_are_used_in_place(gpu, library):
    to_device = {
        "cupy": gpu.arrays.asarray,
        "torch": lambda array: optional.module("torch").as_tensor(array, device="cuda"),
        "numba": optional.module("numba.cuda").to_device,
    }[library]
    made, inputs = cell(LSTM), factories.inputs(LSTM, ragged=True)
    held = {name: to_device(array) for name, array in inputs.items()}
    assert gpu.adopt("x", held["x"]).data.ptr == held["x"].__cuda_array_interface__["data"][0]
    found = outputs(made.forward(**held))
    assert_same(
        {name: array.get() for name, array in found.items()}, outputs(made.forward(**inputs))
    )


def test_other_arrays_on_the_device_are_converted_or_refused(gpu):
    made, x = cell(LSTM), factories.inputs(LSTM)["x"].astype(np.float16)
    strided = gpu.arrays.asarray(x.repeat(2, axis=0))[::2]
    assert_array_equal(made.forward(strided).y.get(), made.forward(x).y)
    with pytest.raises(rnncell.TensorError, match="x must hold real numbers"):
        made.forward(strided.astype(np.complex64))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", rnncell.Quantization("int8", 100.0)])
def test_narrow_results_on_the_device(gpu, dtype):
    made, x = cell(LSTM), factories.inputs(LSTM)["x"]
    found = made.forward(gpu.arrays.asarray(x), output_dtype=dtype).y
    assert_array_equal(found.get(), made.forward(x, output_dtype=dtype).y, strict=True)


def test_a_call_too_large_for_the_gpu_is_refused_and_the_next_runs():
    descriptor = factories.descriptor("lstm", 1, 1024)
    made, x = cell(descriptor), np.ones((5000, 10_000, 1), np.float32)  # 800 GB of products
    with pytest.raises(rnncell.UnsupportedError, match="too little free memory"):
        made.forward(x)
    expected = reference.forward(descriptor, factories.weights(descriptor), x[:2, :2])
    assert_close(outputs(made.forward(x[:2, :2])), outputs(expected, gates=False))
