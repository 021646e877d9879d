"""Execution on the caller's memory."""

import tracemalloc
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from numpy.testing import assert_array_equal

import rnncell
from rnncell import StateError, TensorError
from tests import factories, reference
from tests.engine import checks, strategies
from tests.engine.cases import DTYPES, STACKS, VARIANTS, conv, dense, each, layer
from tests.engine.checks import assert_close, assert_same

pytestmark = pytest.mark.usefixtures("eager_threads")

KINDS = ["forward", "backward_data", "backward_weights", "backward"]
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


@pytest.fixture
def cell():
    return factories.cell(factories.descriptor(input_size=7))


@pytest.fixture
def binding(cell):
    """Ready for forward, over 6 steps of 3 rows."""
    binding = cell.binding(batch=3, max_steps=6)
    binding.bind("x", factories.inputs(cell.descriptor)["x"])
    binding.bind("y", np.empty((6, 3, 7), np.float32))
    return binding


def test_a_binding_reads_its_buffers_and_the_cells_weights_afresh(cell, binding):
    binding.execute("forward")
    binding.get("x")[...] *= 2
    cell.set_weights(factories.weights(cell.descriptor, seed=5))
    binding.execute("forward")
    assert_array_equal(binding.get("y"), cell.forward(binding.get("x")).y)


def test_backward_uses_the_weights_that_its_forward_used(cell, binding):
    x, dy, dx = binding.get("x"), np.ones((6, 3, 7), np.float32), np.empty((6, 3, 7), np.float32)
    expected = cell.backward(cell.forward(x, train=True), dy).dx
    binding.bind("dy", dy)
    binding.bind("dx", dx)
    binding.execute("forward")
    cell.set_weights(factories.weights(cell.descriptor, seed=5))
    binding.execute("backward_data")
    assert_array_equal(dx, expected)


def test_a_released_tensor_is_neither_read_nor_written(cell, binding):
    h0, h_n = np.ones((1, 3, 7), np.float32), np.ones((1, 3, 7), np.float32)
    for name, array in (("h0", h0), ("h_n", h_n)):
        binding.bind(name, array)
        assert binding.get(name) is array
    binding.execute("forward")
    binding.release("h0")
    binding.release("h_n")
    h_n[...] = 9
    binding.execute("forward")
    assert (h_n == 9).all()
    assert_array_equal(binding.get("y"), cell.forward(binding.get("x")).y)


@pytest.mark.parametrize("activation_format", ["tnc", "ntc", "packed"])
def test_a_warm_execute_allocates_no_buffer(activation_format):
    descriptor = factories.descriptor(
        "lstm", 128, 128, activation_format=activation_format, weight_format="packed"
    )
    binding = factories.cell(descriptor).binding(batch=256, max_steps=2)
    for name in ("x", "y", "dy", "dx", "dw", "dr", "db"):
        binding.bind(name, np.zeros(binding.layout(name).shape, np.float32))
    for kind in KINDS:
        binding.execute(kind)
    tracemalloc.start()
    try:
        for kind in KINDS:
            binding.execute(kind)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 256 * 128 * 4  # one step of x; numpy's own iterators take 32 KiB


@each("variant", VARIANTS)
def test_regions_are_named_aligned_and_add_up(variant):
    cell = rnncell.Cell(factories.descriptor(**variant, **STACKS["joined"]))
    sizes = {"steps": 9, "batch": 5}
    buffers = [(cell.scratch_regions(k, **sizes), cell.scratch_size(k, **sizes)) for k in KINDS]
    for regions, size in [
        *buffers,
        (cell.workspace_regions(**sizes), cell.workspace_size(**sizes)),
    ]:
        assert len({region.name for region in regions}) == len(regions)
        assert all(region.offset % 64 == 0 for region in regions)
        for first, second in pairwise(regions):
            assert 0 <= second.offset - first.offset - first.nbytes < 64
        assert size == regions[-1].offset + regions[-1].nbytes + 64  # it may start anywhere


def test_inference_scratch_does_not_grow_with_the_steps():
    cell = rnncell.Cell(factories.descriptor("lstm", 64, 64, num_layers=2))
    long, longer = (cell.scratch_size("forward", steps=steps, batch=2) for steps in (10**4, 10**6))
    assert long == longer


@pytest.mark.parametrize(
    ("name", "array", "cause"),
    [
        ("x", np.zeros((5, 3, 7), np.float32), r"\(6, 3, 7\).*\(5, 3, 7\)"),
        ("x", np.zeros((6, 3, 7)), "float32.*float64"),
        ("x", np.zeros((6, 3, 7), ">f4"), "float32"),
        ("x", np.zeros((6, 3, 14), np.float32)[..., ::2], "contiguous"),
        ("x", np.zeros(505, np.uint8)[1:].view(np.float32).reshape(6, 3, 7), "aligned"),
        ("x", np.zeros((6, 3, 7)).tolist(), "list"),
        ("y", np.frombuffer(bytes(504), np.float32).reshape(6, 3, 7), "writ|read-only"),
        ("lengths", np.zeros(3, np.int32), "int64.*int32"),
        ("w", np.zeros((7, 28), np.float32), "set_weights"),
        ("w_t", np.zeros((28, 7), np.float32), "w_t"),
        ("attention", np.zeros((6, 3, 1), np.float32), "attention"),
        ("scratch", np.zeros(1 << 20, np.uint8)[::2], "contiguous"),
        ("workspace", np.frombuffer(bytes(1 << 20), np.uint8), "writ|read-only"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unfit_array_is_refused(binding, name, array, cause):
    with pytest.raises(TensorError, match=cause):
        binding.bind(name, array)


def bind_and_execute(binding, name, array):
    binding.bind(name, array)
    binding.execute("forward")


def aligned(nbytes):
    raw = np.zeros(nbytes + 64, np.uint8)
    return raw[-raw.ctypes.data % 64 :][:nbytes]


@pytest.mark.parametrize("name", ["scratch", "workspace"])
def test_a_buffer_one_byte_short_is_refused(binding, name):
    size = binding.scratch_size("forward") if name == "scratch" else binding.workspace_size()
    with pytest.raises(TensorError, match=f"{name}.*{size}"):
        bind_and_execute(binding, name, aligned(size - 1))
    binding.release(name)
    binding.execute("forward")


@pytest.mark.parametrize(
    ("first", "second"), [("x", "y"), ("y", "gate_i"), ("x", "scratch"), ("scratch", "workspace")]
)
def test_an_output_that_overlaps_anything_is_refused(binding, first, second):
    memory = aligned(1 << 20)

    def part(name, start):
        if name in ("scratch", "workspace"):
            return memory[start:]
        return memory[start : start + 504].view(np.float32).reshape(6, 3, 7)

    binding.bind(first, part(first, 0))
    with pytest.raises(TensorError, match="overlap"):
        bind_and_execute(binding, second, part(second, 448))


@pytest.mark.parametrize("length", [-1, 5])
def test_lengths_are_checked_at_every_execute(binding, length):
    binding.steps = 4
    bind_and_execute(binding, "lengths", np.array([4, 0, 2]))
    binding.get("lengths")[1] = length
    with pytest.raises(TensorError, match="lengths"):
        binding.execute("forward")


@pytest.mark.parametrize("steps", [-1, 7, 2.0, None])
def test_a_wrong_sequence_length_is_refused(binding, steps):
    with pytest.raises(TensorError, match="steps"):
        binding.steps = steps
    assert binding.steps == 6


def test_an_unbound_input_is_refused(binding):
    binding.release("x")
    with pytest.raises(StateError, match="x"):
        binding.execute("forward")


def test_an_unknown_kind_is_refused(binding):
    with pytest.raises(rnncell.Error, match="backward_weights"):
        binding.execute("update")


@each(
    "spoil",
    {
        "steps_changed": lambda binding: setattr(binding, "steps", 5),
        "workspace_released": lambda binding: binding.release("workspace"),
        "workspace_replaced": lambda b: b.bind("workspace", aligned(b.workspace_size())),
    },
)
def test_backward_needs_the_workspace_that_its_forward_filled(binding, spoil):
    for name in ("dy", "dx"):
        binding.bind(name, np.ones((6, 3, 7), np.float32))
    with pytest.raises(StateError, match="forward"):
        binding.execute("backward_data")
    bind_and_execute(binding, "workspace", aligned(binding.workspace_size()))
    binding.execute("backward_data")
    spoil(binding)
    with pytest.raises(StateError, match="forward"):
        binding.execute("backward_data")
