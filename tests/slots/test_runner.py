"""Runs and streams never affect each other, on any threads."""

import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import rnncell
from rnncell.cpu.emit.host import LANES
from rnncell.cpu.runtime.pool import POOL
from rnncell.cpu.runtime.threads import available_cpus
from rnncell.cpu.slots.building.builder import ProgramBuilder
from rnncell.cpu.slots.runner import SlotRunner, compile_kernels
from tests.slots.checks import assert_same_bits, drawn_inputs, normal, run

STATES = {"early": "early_n", "h": "h_n", "late": "late_n", "p": "p_n", "q": "q_n"}


@pytest.fixture(scope="module")
def runner():
    """Its states are computed, shifted, rotated and swapped, and one is also an output."""
    rng = np.random.default_rng(0)
    builder = ProgramBuilder()
    h = builder.input("h", (1, 200))
    x = builder.input("x", (1, 45))
    early, late = (builder.input(name, (3, 45)) for name in ("early", "late"))
    p, q = (builder.input(name, (40,)) for name in "pq")

    def joined(*values):
        return builder.move(lambda *slots: np.concatenate(slots), *values)

    sums = builder.matmul(x + early[:1] - late[2:], normal(rng, 45, 200))
    for _ in range(4):
        h = builder.apply("tanh", sums + builder.matmul(h, normal(rng, 200, 200) / 14))
    outputs = {
        "early_n": joined(early[1:], x),
        "y": h[0, :40] * p,
        "h_n": h,
        "q_n": p,
        "p_n": q,
        "late_n": joined(late[2:], late[:1], h[:, :45]),
        "oldest": early[0],
    }
    return SlotRunner(builder.finish(outputs), STATES)


@pytest.mark.parametrize("threads", [1, 2, 3])
def test_the_same_bits_at_any_count(runner, threads):
    inputs = drawn_inputs(runner, 4 * LANES + 1)
    alone = [run(runner, [x[n : n + 1] for x in inputs]) for n in range(len(inputs[0]))]
    expected = [np.concatenate(outputs) for outputs in zip(*alone, strict=True)]
    for runs in range(len(inputs[0]) + 1):
        outputs = run(runner, [x[:runs] for x in inputs], threads)
        assert_same_bits(outputs, [y[:runs] for y in expected])


def test_workers_take_part_and_change_no_bit(runner):
    inputs = drawn_inputs(runner, 64 * LANES)
    expected = run(runner, inputs)
    before = POOL.parts_done
    for _ in range(2000):  # on a busy machine a worker may often come too late
        assert_same_bits(run(runner, inputs, threads=2), expected)
        if POOL.parts_done > before:
            break
    assert POOL.parts_done > before


def test_nan_stays_in_its_run_and_its_call(runner):
    inputs = drawn_inputs(runner, LANES + 2)
    expected = run(runner, inputs)
    spoilt = [x.copy() for x in inputs]
    for x in spoilt:
        x[::2] = np.nan
    outputs = run(runner, spoilt)
    assert all(np.isnan(y[::2]).all() for y in outputs)
    assert_same_bits([y[1::2] for y in outputs], [y[1::2] for y in expected])
    assert_same_bits(run(runner, inputs), expected)


def test_many_threads_call_at_once(runner):
    calls = [drawn_inputs(runner, 1 + seed * 7 % 50, seed) for seed in range(60)]
    with ThreadPoolExecutor(4) as executor:
        results = list(executor.map(lambda inputs: run(runner, inputs, threads=2), calls))
    for inputs, outputs in zip(calls, results, strict=True):
        assert_same_bits(outputs, run(runner, inputs))


@pytest.mark.parametrize("ragged", [False, True])
@pytest.mark.parametrize(("streams", "threads"), [(1, 1), (LANES, 1), (3 * LANES + 2, 2)])
def test_a_step_equals_runs_with_their_states_carried(runner, streams, threads, ragged):
    rng = np.random.default_rng(1)
    frames = 5
    x = normal(rng, frames, streams, 1, 45)
    lengths = rng.integers(0, frames + 1, streams) if ragged else np.full(streams, frames)
    records = normal(rng, streams, runner.state_size + 7)
    expected_records = records.copy()

    bounds = np.cumsum([np.prod(runner.input_shapes[name]) for name in STATES])
    carried = dict(zip(STATES, np.split(expected_records[:, 3:], bounds, axis=1), strict=False))
    expected = {
        name: np.zeros((frames, streams, n), "f") for name, n in [("y", 40), ("oldest", 45)]
    }
    for frame in range(frames):
        live = frame < lengths
        given = carried | {"x": x[frame]}
        results = run(runner, [given[name] for name in runner.input_shapes])
        named = dict(zip(runner.output_shapes, results, strict=True))
        for name, output in expected.items():
            output[frame, live] = named[name][live]
        for name, output in STATES.items():
            carried[name][live] = named[output].reshape(streams, -1)[live]

    outputs = [np.full_like(output, np.nan) for output in expected.values()]
    runner.step((x, *outputs), records[:, 3:-4], lengths if ragged else None, frames, threads)
    assert_same_bits([*outputs, records], [*expected.values(), expected_records])


def test_a_cancelled_call_raises_and_the_next_one_works(runner):
    inputs = drawn_inputs(runner, 2 * LANES)
    with rnncell.Cancellation() as cancellation:
        expected = run(runner, inputs)
        cancellation.cancel()
        with pytest.raises(rnncell.CancelledError):
            run(runner, inputs)
    assert_same_bits(run(runner, inputs), expected)


def test_nbytes_covers_the_arenas_that_calls_leave_behind():
    builder = ProgramBuilder()
    x = builder.input("x", (50_000,))
    runner = SlotRunner(builder.finish({"y": builder.apply("tanh", x)}))
    runs = 4 * LANES
    arrays = (np.zeros((runs, 50_000), np.float32), np.empty((runs, 50_000), np.float32))
    threads = available_cpus()
    compile_kernels()
    POOL.start(threads)

    tracemalloc.start()
    with ThreadPoolExecutor(4) as executor:
        list(executor.map(lambda _: runner.run(arrays, runs, threads), range(16)))
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert runner.scratch_bytes(runs) < held < runner.nbytes + threads * 50_000  # for Python
