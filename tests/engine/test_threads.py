"""One cell under many Python threads, and the thread team across a fork."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import rnncell
from tests import factories
from tests.engine import checks
from tests.engine.processes import python

pytestmark = pytest.mark.usefixtures("eager_threads")


def test_each_call_sees_one_set_of_weights_while_they_are_swapped():
    descriptor = factories.descriptor("lstm", 24, 70, num_layers=2)
    sets = [factories.weights(descriptor, seed) for seed in (0, 1)]
    cell = factories.cell(descriptor, sets[0], threads=2)

    def answer(cell, inputs, trains):
        result = cell.forward(**inputs, train=trains)
        return cell.backward(result, result.y).dx if trains else result.y

    def call_repeatedly(inputs, trains, answers):
        made = 0
        while (made := made + 1) <= 150 or swaps < 2:  # the swapper may be slow to get a core
            found = answer(cell, inputs, trains)
            assert any(np.array_equal(found, expected) for expected in answers)

    jobs, swaps = [], 0
    for caller in range(8):
        inputs, trains = (
            factories.inputs(descriptor, 3 + caller, 1 + caller, seed=caller),
            caller % 2 == 1,
        )
        cells = [factories.cell(descriptor, weights, threads=2) for weights in sets]
        jobs.append((inputs, trains, [answer(each, inputs, trains) for each in cells]))
    with ThreadPoolExecutor(len(jobs)) as pool:
        calls = [pool.submit(call_repeatedly, *job) for job in jobs]
        while not all(call.done() for call in calls):
            swaps += 1
            cell.set_weights(sets[swaps % 2])
    for call in calls:
        call.result()
    assert swaps > 1


def test_one_result_serves_several_backward_calls_at_once():
    descriptor = factories.descriptor("gru", 24, 70)
    cell = factories.cell(descriptor)
    result = cell.forward(**factories.inputs(descriptor, 30, 8), train=True)

    def gradients(scale):
        return checks.gradients(cell.backward(result, result.y * scale))

    with ThreadPoolExecutor(4) as pool:
        for scale, found in enumerate(list(pool.map(gradients, range(24)))):
            checks.assert_same(found, gradients(scale))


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
        signal.alarm(20)
        same = np.array_equal(cell.forward(x).y, expected)
        has_team = threading.active_count() == 2
        os._exit(0 if same and has_team else 1)
    print(os.waitpid(child, 0)[1], end=" ", flush=True)
stop.set()
busy.join()
"""


def test_a_child_forked_in_the_middle_of_a_call_gets_a_team_of_its_own():
    assert python("-c", FORKING) == "0 0 0 0 0"


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
def test_the_default_thread_count_follows_affinity():
    pin = "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])"
    assert python("-c", f"{pin}; import rnncell; print(rnncell.get_num_threads())") == "1"
