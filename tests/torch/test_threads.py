"""The drop-ins run on PyTorch's threads, and leave them as they were."""

import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import pytest

from rnncell.cpu.guests import HOST
from rnncell.cpu.runtime.pool import POOL
from tests.torch.checks import pair, torch


@pytest.fixture
def case(monkeypatch):
    """A module, an input that is worth several threads, and the output on one thread."""
    monkeypatch.setattr("rnncell.torch.cells._CPUS", 3)
    before = torch.get_num_threads()
    module = pair("LSTM", 64, 128)[1].requires_grad_(False)
    x = torch.randn(40, 24, 64)
    torch.set_num_threads(1)
    expected = module(x)[0]
    torch.set_num_threads(2)
    yield module, x, expected
    torch.set_num_threads(before)


@pytest.mark.parametrize("threads", [2, 4])
def test_pytorchs_threads_come_and_ours_stay_idle(case, threads):
    module, x, expected = case
    torch.set_num_threads(threads)
    parts_done = POOL.parts_done
    assert torch.equal(module(x)[0], expected)
    assert HOST.pool._seats.taken == threads - 1
    assert POOL.parts_done == parts_done
    denormals = torch.full((1 << 18,), 1e-40)
    assert (denormals * 2).all(), "a thread still flushes denormal numbers to zero"


def test_several_callers_at_once(case):
    module, x, expected = case
    with ThreadPoolExecutor(3) as callers:
        for y, _ in callers.map(module, [x] * 6):
            assert torch.equal(y, expected)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_forked_child_does_not_wait_for_its_parents_threads(case):
    module, x, expected = case
    module(x)

    def run():
        assert (module(x)[0].numpy() == expected.numpy()).all()

    child = multiprocessing.get_context("fork").Process(target=run)
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0
