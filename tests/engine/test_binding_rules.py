"""What a binding remembers, how much memory it needs, and what it refuses."""

import tracemalloc
from itertools import pairwise

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import rnncell
from rnncell import StateError, TensorError
from tests import factories
from tests.engine.cases import STACKS, VARIANTS, each

KINDS = ["forward", "backward_data", "backward_weights", "backward"]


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


def test_asking_for_the_sizes_of_a_huge_call_takes_little_memory():
    cell = factories.cell(factories.descriptor())
    tracemalloc.start()
    try:
        cell.scratch_size("backward", 2**20, 2**20)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 2**21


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


def test_backward_uses_the_lengths_that_its_forward_used(cell, binding):
    x, dy, dx = binding.get("x"), np.ones((6, 3, 7), np.float32), np.empty((6, 3, 7), np.float32)
    lengths = np.zeros(3, np.int64)
    for name, array in {"dy": dy, "dx": dx, "lengths": lengths}.items():
        binding.bind(name, array)
    lengths[:] = 1, 2, 1
    binding.execute("forward")
    expected = cell.backward(cell.forward(x, lengths=lengths, train=True), dy).dx
    lengths[:] = 6
    binding.execute("backward_data")
    assert_array_equal(dx, expected)
