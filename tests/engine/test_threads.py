"""One cell under many Python threads, and the thread pool across a fork."""

import itertools
import os
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import rnncell
from tests import factories
from tests.engine import checks
from tests.engine.processes import python
from tests.engine.workers import until_workers_help

pytestmark = pytest.mark.usefixtures("eager_threads")


def test_each_call_sees_one_set_of_weights_while_they_are_swapped():
    descriptor = factories.descriptor("lstm", 24, 70, num_layers=2)
    sets = [factories.weights(descriptor, seed) for seed in (0, 1)]
    cell = factories.cell(descriptor, sets[0], threads=2)

    def answer(cell, inputs, trains):
        result = cell.forward(**inputs, train=trains)
        return cell.backward(result, result.y).dx if trains else result.y

    def call_repeatedly(inputs, trains, answers):
        """Until it has had both sets' answers, which shows that the swaps reached its calls."""
        deadline = time.monotonic() + 60
        seen = []
        while len(seen) < 150 or len(set(seen)) < 2:
            assert time.monotonic() < deadline, "every call saw the same weights"
            found = answer(cell, inputs, trains)
            [which] = [n for n, expected in enumerate(answers) if np.array_equal(found, expected)]
            seen.append(which)

    unswapped = [factories.cell(descriptor, weights, threads=2) for weights in sets]
    jobs = []
    for caller in range(8):
        inputs = factories.inputs(descriptor, 3 + caller, 1 + caller, seed=caller)
        trains = caller % 2 == 1
        jobs.append((inputs, trains, [answer(each, inputs, trains) for each in unswapped]))

    next_weights = itertools.cycle(sets)
    for _ in until_workers_help():
        with ThreadPoolExecutor(len(jobs)) as pool:
            calls = [pool.submit(call_repeatedly, *job) for job in jobs]
            while not all(call.done() for call in calls):
                cell.set_weights(next(next_weights))
        for call in calls:
            call.result()


def test_one_result_serves_several_backward_calls_at_once():
    descriptor = factories.descriptor("gru", 24, 70)
    cell = factories.cell(descriptor, threads=2)
    result = cell.forward(**factories.inputs(descriptor, 30, 8), train=True)

    def gradients(scale):
        return checks.gradients(cell.backward(result, result.y * scale))

    expected = [gradients(scale) for scale in range(24)]
    for _ in until_workers_help():
        with ThreadPoolExecutor(4) as pool:
            for found, wanted in zip(pool.map(gradients, range(24)), expected, strict=True):
                checks.assert_same(found, wanted)


def test_the_default_thread_count_can_be_set():
    before = rnncell.get_num_threads()
    try:
        rnncell.set_num_threads(before + 1)
        assert rnncell.get_num_threads() == before + 1
    finally:
        rnncell.set_num_threads(before)


FORKING = """
import os, signal, threading
import numpy as np
import rnncell
from tests import factories
from tests.engine.workers import until_workers_help

descriptor = factories.descriptor("lstm", 128, 128)
cell, x = factories.cell(descriptor, threads=2), factories.inputs(descriptor, 50, 16)["x"]
expected, stop = cell.forward(x).y, threading.Event()

def keep_busy():
    while not stop.is_set():
        cell.forward(x)

busy = threading.Thread(target=keep_busy)
busy.start()
for _ in range(5):
    if (child := os.fork()) == 0:
        signal.alarm(40)
        same = all(np.array_equal(cell.forward(x).y, expected) for _ in until_workers_help())
        os._exit(0 if same and threading.active_count() == 2 else 1)
    print(os.waitpid(child, 0)[1], end=" ", flush=True)
stop.set()
busy.join()
"""


def test_a_child_forked_in_the_middle_of_a_call_gets_a_pool_of_its_own():
    assert python("-c", FORKING) == "0 0 0 0 0"


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
def test_the_default_thread_count_follows_affinity():
    pin = "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])"
    assert python("-c", f"{pin}; import rnncell; print(rnncell.get_num_threads())") == "1"
