"""A `Cancellation` stops the calls that it covers, and no others."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from rnncell import Cancellation, CancelledError, StateError
from rnncell.cpu.planning.planner import Planner
from tests import factories
from tests.engine.cases import each

pytestmark = pytest.mark.usefixtures("eager_threads")

STEPS = 30_000
UNWRITTEN = 7  # no output of these cells is so large

# Descriptor fields, batch, threads, and what the schedule must then show.
DIVISIONS = {
    "alone": ({}, 1, 1, lambda plan: plan.threads == 1),
    "shards": ({"hidden_size": 64}, 6, 2, lambda plan: plan.shards == 2),
    "directions": ({"direction": "bidirectional"}, 1, 2, lambda plan: plan.side_by_side),
    "pipeline": ({"num_layers": 2}, 1, 2, lambda plan: plan.pipeline_cut is not None),
    "units": ({"hidden_size": 512}, 1, 2, lambda plan: plan.pipeline_cut is None),
}


@pytest.fixture(scope="module")
def small():
    descriptor = factories.descriptor()
    return factories.cell(descriptor), factories.inputs(descriptor)["x"]


def cancelled():
    cancellation = Cancellation()
    cancellation.cancel()
    return cancellation


def stop_midway(call, output, first_step):
    """Cancel the call from another thread, once it has written its first step of the output."""
    cancellation = Cancellation()

    def covered():
        with cancellation:
            call()

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(covered)
        while output[first_step, 0, 0] == UNWRITTEN and not running.done():
            threading.Event().wait(0.0002)
        cancellation.cancel()
        with pytest.raises(CancelledError):
            running.result()


@each("division", DIVISIONS)
def test_a_long_forward_stops_on_all_its_threads(division):
    fields, batch, threads, is_divided_so = division
    descriptor = factories.descriptor(**{"input_size": 4, "hidden_size": 192} | fields)
    assert is_divided_so(Planner(descriptor).forward(STEPS, batch, threads, False).schedule)
    cell = factories.cell(descriptor, threads=threads)
    x = factories.inputs(descriptor, STEPS, batch)["x"]
    before = cell.forward(x[:200]).y
    y = np.full((STEPS, batch, descriptor.y_size), UNWRITTEN, np.float32)
    binding = cell.binding(batch, STEPS, train=False)
    binding.bind("x", x)
    binding.bind("y", y)

    stop_midway(binding.execute, y, first_step=0)
    assert (y[-1, :, 0] == UNWRITTEN).all()
    if descriptor.directions == 2:  # the other one goes from the end
        assert (y[0, :, -1] == UNWRITTEN).all()
    assert_array_equal(cell.forward(x[:200]).y, before)


def test_a_long_backward_stops_and_can_be_repeated():
    descriptor = factories.descriptor(input_size=4, hidden_size=192)
    steps = STEPS // 5
    x = factories.inputs(descriptor, steps, 1)["x"]
    y = np.empty((steps, 1, descriptor.y_size), np.float32)
    dx = np.full_like(x, UNWRITTEN)
    cell = factories.cell(descriptor)
    binding = cell.binding(1, steps)
    for name, array in {"x": x, "y": y, "dy": np.ones_like(y), "dx": dx}.items():
        binding.bind(name, array)
    binding.execute()

    stop_midway(lambda: binding.execute("backward"), dx, first_step=-1)
    assert (dx[0] == UNWRITTEN).all()
    binding.execute("backward")
    assert_array_equal(dx, cell.backward(cell.forward(x, train=True), np.ones_like(y)).dx)

    with cancelled(), pytest.raises(CancelledError):
        binding.execute()
    with pytest.raises(StateError, match="needs a forward first"):
        binding.execute("backward")


def test_it_covers_only_its_own_block_and_thread(small):
    cell, x = small
    expected = cell.forward(x).y
    with Cancellation() as cancellation, ThreadPoolExecutor(1) as pool:
        assert_array_equal(cell.forward(x).y, expected)
        assert not cancellation.cancelled
        cancellation.cancel()
        assert cancellation.cancelled
        assert_array_equal(pool.submit(cell.forward, x).result().y, expected)
        with pytest.raises(CancelledError):
            cell.forward(x)
    assert_array_equal(cell.forward(x).y, expected)


def test_an_outer_cancellation_reaches_into_an_inner_block_but_not_the_reverse(small):
    cell, x = small
    with Cancellation() as outer:
        with cancelled(), pytest.raises(CancelledError):
            cell.forward(x)
        cell.forward(x)
        with Cancellation():
            outer.cancel()
            with pytest.raises(CancelledError):
                cell.forward(x)
        with pytest.raises(CancelledError):
            cell.forward(x)
