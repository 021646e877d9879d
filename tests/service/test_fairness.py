"""Keys share the queues and the threads, and work whose caller has gone is dropped."""

import asyncio
import gc
import threading
import time

import numpy as np
import pytest

import rnncell
from rnnserve.service import running
from rnnserve.streams.batching import order
from rnnserve.support.keys import Caller
from rnnserve.support.resources.offload import LOOP_COST, Offload
from rnnserve.support.resources.semaphore import FairSemaphore
from rnnserve.support.settings import Settings
from rnnserve.wire.encodings import JSON
from rnnserve.wire.problems import Problem
from rnnserve.wire.requests import Forward, OpenStream, Step, StepMany
from tests import factories
from tests.service.api import assert_same_bits
from tests.service.direct import requester

pytestmark = pytest.mark.anyio

ANN = Caller("ann", is_admin=False)
BOB = Caller("bob", is_admin=False)
LSTM = factories.descriptor()
X = factories.inputs(LSTM, steps=20_000, batch=1)["x"]


@pytest.fixture
async def service(data_dir):
    settings = Settings(data_dir=data_dir, sync=False, max_queued_steps=2000, max_queued_jobs=4)
    async with running(settings) as service:
        await service.releases.put("a", factories.cell(LSTM).to_bytes())
        for caller in ANN, BOB:
            await service.streams.open("a", caller.name, OpenStream(), caller)
        yield service


@pytest.fixture
def engine(monkeypatch):
    """A long call of the engine waits in `engine.release`, and records how it ended."""

    class Engine:
        def __init__(self):
            self.began = threading.Semaphore(0)
            self.release = threading.Event()
            self.outcomes = []

        async def has_begun(self):
            assert await asyncio.to_thread(self.began.acquire, timeout=30)

    engine = Engine()

    forward = rnncell.Cell.forward

    def held(method):
        def call(cell, inputs, *args, **kwargs):
            x = inputs["x"] if isinstance(inputs, dict) else inputs
            if len(x) < 1000:
                return method(cell, inputs, *args, **kwargs)
            engine.began.release()
            try:
                while not engine.release.wait(0.001):
                    forward(cell, x[:200])
                result = method(cell, inputs, *args, **kwargs)
            except rnncell.CancelledError:
                engine.outcomes.append("stopped")
                raise
            engine.outcomes.append("finished")
            return result

        return call

    for name in "run", "step":
        monkeypatch.setattr(rnncell.Cell, name, held(getattr(rnncell.Cell, name)))
    yield engine
    engine.release.set()


def submit(service, caller, x=X[:1, 0], seq="any"):
    return service.steps.submit("a", caller.name, Step(x=x, seq=seq), requester(service, caller))


async def step(service, caller, x=X[:1, 0], seq="any"):
    return await service.steps.reply(await submit(service, caller, x, seq))


async def seq_of(service, caller):
    return (await service.streams.read("a", caller.name, caller))["seq"]


def forward(service, caller):
    call = service.inference.forward("a", Forward(x=X), requester(service, caller))
    return asyncio.create_task(call)


async def test_a_keys_queries_run_one_at_a_time_and_beside_another_keys(service):
    async def ask(caller):
        async with service.offload.query(caller.name):
            pass

    async with service.offload.query(ANN.name):
        anns = asyncio.create_task(ask(ANN))
        await asyncio.create_task(ask(BOB))
        assert not anns.done()
    await anns


async def test_one_key_may_fill_the_step_queue_and_another_still_gets_its_share(service):
    anns = [await submit(service, ANN) for _ in range(2000)]
    with pytest.raises(Problem, match="max_queued_steps"):
        await submit(service, ANN)
    bobs = [await submit(service, BOB) for _ in range(1000)]
    with pytest.raises(Problem, match="max_queued_steps"):
        await submit(service, BOB)
    assert (await service.steps.reply(bobs[0]))["seq"] == 1
    assert not anns[10].is_settled
    replies = [await service.steps.reply(each) for each in anns]
    assert_same_bits(
        np.concatenate([reply["y"] for reply in replies]),
        factories.cell(LSTM).forward(X[[0] * 2000]).y[:, 0],
    )


async def test_a_line_of_steps_on_one_stream_touches_each_step_once(service, monkeypatch):
    released = []
    remove = order.StreamOrder.remove

    def watched(self, step):
        released.append(remove(self, step))
        return released[-1]

    monkeypatch.setattr(order.StreamOrder, "remove", watched)
    line = [await submit(service, ANN) for _ in range(50)]
    assert (await service.steps.reply(line[-1]))["seq"] == 50
    assert released == [[each] for each in line[1:]] + [[]]


@pytest.mark.parametrize("caller", [ANN, BOB], ids=["the same key", "another key"])
async def test_a_small_step_goes_between_the_batches_of_a_large_one(service, caller):
    ids = [f"s{i}" for i in range(1500)]
    await asyncio.gather(*(service.streams.open("a", id, OpenStream(), ANN) for id in ids))
    request = StepMany(streams=ids, x=X[:1].repeat(len(ids), 1), seq="any")
    large = await service.steps.submit_many("a", request, requester(service, ANN))
    reply = asyncio.create_task(service.steps.reply(large))
    while not large.taken:
        await asyncio.sleep(0)
    await step(service, caller)
    assert large.taken < len(ids)
    assert set((await reply)["seq"]) == {1}


async def test_abandoned_steps_are_dropped_and_the_stream_goes_on(service):
    line = [await submit(service, ANN) for _ in range(2000)]
    await service.steps.reply(line[2])
    for each in line[3:]:
        service.steps.abandon(each)
    reached = (await step(service, ANN))["seq"]
    assert reached in (4, 5)  # the first of them may have been under way
    assert service.steps.by_cell() == {}


@pytest.mark.parametrize("has_company", [False, True])
async def test_a_long_step_stops_when_its_caller_goes(service, engine, has_company):
    company = await submit(service, BOB) if has_company else None
    long = asyncio.create_task(step(service, ANN, X[:, 0], seq=1))
    await engine.has_begun()
    long.cancel()
    assert (await step(service, ANN, seq=1))["seq"] == 1
    assert engine.outcomes == ["stopped"]
    assert company is None or (await service.steps.reply(company))["seq"] == 1


async def test_forwards_whose_callers_go_leave_the_queue_or_stop(service, engine):
    calls = [forward(service, ANN) for _ in range(4)]
    await engine.has_begun()
    for call in calls:
        call.cancel()
    await asyncio.wait(calls)
    assert service.offload.jobs == 0
    assert set(engine.outcomes) == {"stopped"}
    assert len(engine.outcomes) <= rnncell.get_num_threads()


async def test_a_stopped_call_is_no_error_in_the_log(service, engine, caplog):
    call = forward(service, ANN)
    await engine.has_begun()
    call.cancel()
    await asyncio.wait([call])
    del call
    await asyncio.sleep(0)
    gc.collect()  # asyncio reports an exception that nobody took when its future is freed
    assert engine.outcomes == ["stopped"]
    assert not [record for record in caplog.records if record.name == "asyncio"]


async def test_a_key_that_fills_the_job_queue_holds_up_neither_another_key_nor_a_step(
    service, engine
):
    anns = [forward(service, ANN) for _ in range(4)]
    for _ in range(min(4, rnncell.get_num_threads())):
        await engine.has_begun()
    with pytest.raises(Problem, match="max_queued_jobs"):
        await forward(service, ANN)
    others = [forward(service, BOB), asyncio.create_task(step(service, ANN, X[:, 0]))]
    for _ in others:
        await engine.has_begun()
    engine.release.set()
    await asyncio.gather(*anns, *others)
    assert engine.outcomes == ["finished"] * 6
    assert await seq_of(service, ANN) == 1


async def test_a_crowd_of_messages_that_parse_slowly_lets_another_key_go_first(service):
    parsed = []

    def parser(encoding, body, name):
        time.sleep(0.001 if name == "ann" else 0)
        parsed.append(name)

    def parse(caller):
        sender = requester(service, caller)
        return service.messages.parse(sender, parser, JSON, bytes(10_000), caller.name)

    await asyncio.gather(*map(parse, [ANN] * 20 + [BOB]))
    assert parsed == ["ann", "bob"] + ["ann"] * 19


async def test_a_free_permit_goes_to_the_key_that_has_fewest():
    permits = FairSemaphore(2)
    began = []
    ends = {}

    async def job(name):
        async with permits.held_by(name[0]):
            began.append(name)
            await ends.setdefault(name, asyncio.Event()).wait()

    async def end(name):
        ends[name].set()
        for _ in range(3):
            await asyncio.sleep(0)

    names = ["a1", "a2", "a3", "a4", "b1", "b2", "b3", "c1", "d1"]
    jobs = [asyncio.create_task(job(name)) for name in names]
    await asyncio.sleep(0)
    assert began == ["a1", "a2", "b1", "c1"]  # two spare permits, for keys that had none
    await end("c1")
    assert began[4:] == ["d1"]
    jobs[2].cancel()
    for name in "d1", "a1", "b1", "a2":
        await end(name)
    assert began[5:] == ["b2", "a4"]
    for each in jobs:
        each.cancel()
    await asyncio.wait(jobs)


@pytest.mark.slow
async def test_a_process_runs_no_file_from_the_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONSAFEPATH", raising=False)
    for module in "anyio", "pickle", "runpy":
        (tmp_path / f"{module}.py").write_text("open('ran', 'w').close()")
    offload = Offload(threads=1, max_jobs=1)
    assert await offload.in_process("", LOOP_COST.bit_length) == 27
    await offload.close()
    assert not (tmp_path / "ran").exists()
