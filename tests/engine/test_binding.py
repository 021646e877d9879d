"""Execution on the caller's memory, between guard bytes."""

import numpy as np
import pytest
from hypothesis import given, settings

from rnncell import TensorError
from tests import factories, reference
from tests.engine import checks, strategies
from tests.engine.cases import DTYPES, STACKS, VARIANTS, conv, dense, each, layer
from tests.engine.checks import assert_close, assert_same

pytestmark = pytest.mark.usefixtures("eager_threads")

GUARD, FENCE, NAN = 256, 0xA5, 0xFF


class Fenced:
    """A binding whose buffers start out as NaN, each between guard bytes."""

    def __init__(self, cell, steps, batch, train=True):
        self.binding = cell.binding(batch=batch, max_steps=steps, train=train)
        self._guards = {}

    def _allocate(self, name, nbytes, offset):
        raw = np.full(nbytes + 2 * GUARD + 128, FENCE, np.uint8)
        start = GUARD + -raw.ctypes.data % 64 + offset
        self._guards[name] = raw[:start], raw[start + nbytes :]
        raw[start : start + nbytes] = NAN
        return raw[start : start + nbytes]

    def bind_bytes(self, name, nbytes):
        self.binding.bind(name, self._allocate(name, nbytes, 1))

    def bind(self, name, plain=None):
        layout = self.binding.layout(name)
        array = self._allocate(name, layout.nbytes, 8).view(layout.dtype).reshape(layout.shape)
        if plain is not None:
            array[...] = layout.pack(plain)
        self.binding.bind(name, array)

    def read(self, names, prefix=""):
        for name, guards in self._guards.items():
            assert all((guard == FENCE).all() for guard in guards), f"{name} was overrun"
        binding = self.binding
        return {n: binding.layout(prefix + n).unpack(binding.get(prefix + n)) for n in names}


def run_forward(fenced, inputs, results):
    for name in (*inputs, *results):
        fenced.bind(name, inputs.get(name))
    fenced.bind_bytes("scratch", fenced.binding.scratch_size("forward"))
    fenced.binding.execute("forward")
    assert_same(fenced.read(inputs), inputs)
    return fenced.read(results)


def run_backward(fenced, kind, upstream, names):
    for name, array in upstream.items():
        fenced.bind(name, array)
    for name in names:
        fenced.bind("d" + name)
    fenced.bind_bytes("scratch", fenced.binding.scratch_size(kind))
    fenced.binding.execute(kind)
    assert_same(fenced.read(upstream), upstream)
    return fenced.read(names, "d")


def assert_inference_matches(cell, inputs):
    for gates in (False, True):
        expected = checks.plain_outputs(cell, inputs, gates=gates)
        if not cell.descriptor.output_layers:
            del expected["out"]
        fenced = Fenced(cell, *inputs["x"].shape[:2], train=False)
        assert_same(run_forward(fenced, inputs, expected), expected)


def assert_training_matches(cell, inputs):
    """A binding and `Cell.forward` share one path, so they must agree to the bit."""
    upstream = factories.upstream(
        reference.forward(cell.descriptor, factories.weights(cell.descriptor), **inputs)
    )
    expected = checks.plain_gradients(cell, inputs, upstream)
    results = checks.plain_outputs(cell, inputs, gates=True)
    if cell.descriptor.output_layers:
        upstream["dout"] = upstream.pop("dy")
    else:
        del results["out"]
    data = inputs.keys() & expected.keys()
    parts = {
        "backward_data": data,
        "backward_weights": expected.keys() - data,
        "backward": expected,
    }
    for kind, names in parts.items():
        fenced = Fenced(cell, *inputs["x"].shape[:2])
        fenced.bind_bytes("workspace", fenced.binding.workspace_size())
        assert_same(run_forward(fenced, inputs, results), results)
        assert_same(run_backward(fenced, kind, upstream, names), {n: expected[n] for n in names})


@each("variant", VARIANTS)
def test_every_variant(variant):
    descriptor = factories.descriptor(**variant, **STACKS["joined"])
    cell, inputs = factories.cell(descriptor), factories.inputs(descriptor, ragged=True)
    assert_inference_matches(cell, inputs)
    assert_training_matches(cell, inputs)


@settings(max_examples=40)
@given(strategies.descriptors(), strategies.STEPS, strategies.BATCHES, strategies.THREADS)
def test_any_combination_of_sizes_formats_and_threads(descriptor, steps, batch, threads):
    cell = factories.cell(descriptor, threads=threads)
    inputs = factories.inputs(descriptor, steps, batch, ragged=True)
    assert_inference_matches(cell, inputs)
    assert_training_matches(cell, inputs)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("pool", [[], [layer("last_step")]], ids=["every_step", "last_step"])
def test_every_type_with_layers(pool, dtype):
    layers = {
        "input_layers": [dense(3, 5, "front")],
        "output_layers": [*pool, dense(6, 3), layer("softmax")],
    }
    descriptor = factories.descriptor(**VARIANTS["lstm_everything"], dtype=dtype, **layers)
    cell, inputs = factories.cell(descriptor), factories.inputs(descriptor, ragged=True)
    assert_inference_matches(cell, inputs)
    if dtype in ("float32", "bfloat16"):
        assert_training_matches(cell, inputs)


def test_ids_and_convolutions():
    embedding = layer("embedding", vocabulary_size=9, output_size=10, weight="table")
    before = [
        embedding,
        layer("reflect_pad", left=3),
        conv(1, 2, 5, stride=3, padding=2),
        layer("magnitude"),
    ]
    descriptor = factories.descriptor(
        input_layers=before, output_layers=[layer("layer_norm"), layer("argmax")]
    )
    cell, inputs = factories.cell(descriptor), factories.inputs(descriptor, ragged=True)
    assert_inference_matches(cell, inputs)
    fenced = Fenced(cell, 6, 3, train=False)
    run_forward(fenced, inputs, ["y", "out"])
    fenced.binding.get("x")[...] = 9
    with pytest.raises(TensorError, match="x"):
        fenced.binding.execute("forward")


@pytest.mark.parametrize("activation_format", ["tnc", "ntc", "packed"])
@pytest.mark.parametrize("steps", [0, 1, 4])
def test_steps_from_the_sequence_length_on_are_left_alone(steps, activation_format):
    descriptor = factories.descriptor(**STACKS["joined"], activation_format=activation_format)
    cell, inputs = factories.cell(descriptor), factories.inputs(descriptor, steps=6)
    short, dy = inputs | {"x": inputs["x"][:steps]}, np.ones((6, 3, 14), np.float32)
    expected = checks.plain_outputs(cell, short, gates=True)
    expected |= checks.plain_gradients(cell, short, {"dy": dy[:steps]})
    fenced = Fenced(cell, 6, 3)
    assert fenced.binding.steps == 6
    fenced.binding.steps = steps
    found = run_forward(fenced, inputs, ["y", "gate_f_reverse", "h_n", "c_n"])
    found |= run_backward(fenced, "backward", {"dy": dy}, ["x", "h0", *cell.weights()])
    for name in ("y", "gate_f_reverse", "x"):
        found[name], rest = np.split(found[name], [steps])
        assert np.isnan(rest).all(), name
    assert_same(found, {name: expected[name] for name in found})


@pytest.mark.parametrize("weight_format", ["ck", "packed"])
def test_weight_gradients_overwrite_unless_asked_to_accumulate(weight_format):
    descriptor = factories.descriptor(
        "gru", 6, 8, weight_format=weight_format, block_c=2, block_k=4
    )
    cell = factories.cell(descriptor)
    fenced = Fenced(cell, 6, 3)
    run_forward(fenced, factories.inputs(descriptor), ["y"])
    upstream = {"dy": np.ones((6, 3, 8), np.float32)}
    once = run_backward(fenced, "backward", upstream, ["x", *cell.weights()])
    fenced.binding.execute("backward", accumulate=True)
    assert_close(
        fenced.read(once, "d"), {n: a if n == "x" else 2 * a for n, a in once.items()}, 1e-6
    )
    fenced.binding.execute("backward")
    assert_same(fenced.read(once, "d"), once)
