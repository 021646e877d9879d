"""Which steps run together, seen from the engine's side."""

import asyncio
import threading
import tracemalloc

import numpy as np
import pytest

import rnncell
from rnnserve.http import websocket
from rnnserve.service import Service, running
from rnnserve.streams.batching import compute, runner, sizes
from rnnserve.support.keys import ANYONE, Caller
from rnnserve.support.settings import Settings
from rnnserve.wire.problems import Problem
from rnnserve.wire.requests import Forward, OpenStream, Step, StepMany
from tests import factories
from tests.service.api import assert_same_bits, pack, unpack
from tests.service.direct import requester

pytestmark = pytest.mark.anyio

LSTM = factories.descriptor()
X = factories.inputs(LSTM, steps=20_000, batch=1)["x"]
IDS = [f"s{i}" for i in range(300)]


@pytest.fixture
def cell():
    return factories.cell(LSTM)


@pytest.fixture
def queue_size():
    return 300


@pytest.fixture
def sync():
    return True


@pytest.fixture
async def service(data_dir, cell, queue_size, sync):
    limits = {"max_queued_steps": queue_size, "max_queued_jobs": 2}
    settings = Settings(data_dir=data_dir, sync=sync, **limits)
    async with running(settings) as service:
        await service.releases.put("a", cell.to_bytes())
        await asyncio.gather(*(service.streams.open("a", id, OpenStream(), ANYONE) for id in IDS))
        yield service


@pytest.fixture
def batches(monkeypatch):
    """The steps and rows of each call to the engine."""
    shapes, step = [], rnncell.Cell.step

    def watched(cell, inputs, *rest):
        shapes.append(inputs["x"].shape[:2])
        return step(cell, inputs, *rest)

    monkeypatch.setattr(rnncell.Cell, "step", watched)
    return shapes


async def step(service, id, start, end, seq="any", caller=ANYONE):
    request = Step(x=X[start:end, 0], seq=seq)
    pending = await service.steps.submit("a", id, request, requester(service, caller))
    return await service.steps.reply(pending)


async def step_many(service, request, caller=ANYONE):
    pending = await service.steps.submit_many("a", request, requester(service, caller))
    return await service.steps.reply(pending)


async def settled(service):
    while service.steps.by_cell():
        await asyncio.sleep(0.01)


async def test_waiting_steps_of_any_lengths_share_a_batch(service, cell, batches):
    replies = await asyncio.gather(*(step(service, IDS[n], 0, n) for n in range(17)))
    assert batches == [(16, 17)]
    for n, reply in enumerate(replies):
        assert_same_bits(reply["y"], cell.forward(X[:n]).y[:, 0])


async def test_a_crowd_is_cut_into_batches_and_the_excess_refused(service, batches):
    steps = (step(service, id, 0, 1) for id in [*IDS, IDS[0]])
    *replies, excess = await asyncio.gather(*steps, return_exceptions=True)
    assert [reply["seq"] for reply in replies] == [1] * 300
    assert batches == [(1, 256), (1, 44)]
    assert (excess.code, excess.is_temporary) == ("overloaded", True)
    assert (await step(service, IDS[0], 1, 2))["seq"] == 2


async def test_large_states_go_in_smaller_batches(service, cell, batches, monkeypatch):
    monkeypatch.setattr(sizes, "_MAX_STATE_BYTES", 100 * 4 * cell.stream_signature.state_size)
    await asyncio.gather(*(step(service, id, 0, 1) for id in IDS[:250]))
    assert batches == [(1, 100), (1, 100), (1, 50)]


@pytest.mark.parametrize("sync", [False])  # so that a step by itself never waits
@pytest.mark.parametrize("lone_steps", [9, 16, 100])
async def test_a_crowd_is_batched_again_after_a_lone_caller(service, batches, lone_steps):
    for _ in range(lone_steps):
        await step(service, "s0", 0, 1)
    batches.clear()
    await asyncio.gather(*(step(service, id, 0, 1) for id in IDS[:50]))
    *alone, (_, together) = batches
    assert alone == [(1, 1)] * (50 - together)
    assert together > 42


async def test_a_long_chunk_holds_up_its_own_stream_alone(service, cell, batches, monkeypatch):
    advance, may_finish = compute.advance, threading.Event()

    def held(model, batch, clock):
        assert batch.steps == 1 or may_finish.wait(30)
        return advance(model, batch, clock)

    monkeypatch.setattr(compute, "advance", held)
    steps = [("s0", 0, 19_999), ("s0", 19_999, 20_000), ("s1", 0, 1)]
    long, behind, other = (asyncio.create_task(step(service, *each)) for each in steps)
    done, _ = await asyncio.wait([long, behind, other], return_when=asyncio.FIRST_COMPLETED)
    may_finish.set()
    assert done == {other}
    y = np.concatenate([(await task)["y"] for task in (long, behind)])
    assert_same_bits(y, cell.forward(X).y[:, 0])
    assert sorted(batches) == [(1, 1), (1, 1), (19_999, 1)]


async def test_a_step_sent_twice_at_once_advances_once(service):
    first, second = await asyncio.gather(*(step(service, "s0", 0, 2, seq=1) for _ in range(2)))
    assert_same_bits(second["y"], first["y"])
    assert (await service.streams.read("a", "s0", ANYONE))["seq"] == 1


async def test_a_caller_who_leaves_or_errs_touches_no_other_stream(service, cell):
    leaving = asyncio.create_task(step(service, "s0", 0, 1, seq=1))
    narrow = await service.steps.submit("a", "s1", Step(x=X[:1, 0, :2], seq=1), requester(service))
    staying = asyncio.create_task(step(service, "s2", 0, 3))
    await asyncio.sleep(0)
    leaving.cancel()
    with pytest.raises(Problem, match="5 numbers a step"):
        await service.steps.reply(narrow)
    assert_same_bits((await staying)["y"], cell.forward(X[:3]).y[:, 0])
    assert (await step(service, "s0", 0, 1, seq=1))["seq"] == 1
    assert service.steps.by_cell() == {}


@pytest.mark.parametrize(("seq", "outcome"), [(1, "seq_conflict"), ("any", 2)])
async def test_a_step_that_another_worker_overtakes_is_judged_again(
    service, cell, monkeypatch, seq, outcome
):
    other = Service(service.settings, service.store)
    commit = service.store.commit_streams

    async def overtaken(name, change):
        monkeypatch.undo()
        await step(other, "s0", 0, 2)
        return await commit(name, change)

    monkeypatch.setattr(service.store, "commit_streams", overtaken)
    (reply,) = await asyncio.gather(step(service, "s0", 2, 3, seq), return_exceptions=True)
    if seq == "any":
        assert reply["seq"] == outcome
        assert_same_bits(reply["y"], cell.forward(X[:3]).y[2:, 0])
    else:
        assert reply.code == outcome


async def test_the_next_batch_is_computed_during_a_commit(service, batches, monkeypatch):
    commit, may_commit, commits = service.store.commit_streams, asyncio.Event(), asyncio.Queue()

    async def held(name, change):
        commits.put_nowait(change.addresses)
        await may_commit.wait()
        return await commit(name, change)

    monkeypatch.setattr(service.store, "commit_streams", held)
    steps = []
    for id in "s0", "s1", "s2":
        steps.append(asyncio.create_task(step(service, id, 0, 1)))
        await asyncio.wait_for(commits.get(), 30)
    assert batches == [(1, 1)] * 3
    assert not any(each.done() for each in steps)
    may_commit.set()
    assert [(await each)["seq"] for each in steps] == [1] * 3


async def test_large_forwards_queue_up_to_a_limit_and_small_ones_pass(service):
    forwards = (
        service.inference.forward("a", Forward(x=x), requester(service)) for x in (X, X, X, X[:1])
    )
    outcomes = await asyncio.gather(*forwards, return_exceptions=True)
    assert [getattr(each, "code", "ok") for each in outcomes] == ["ok", "ok", "overloaded", "ok"]


@pytest.mark.parametrize("turns", [1, 2, 3])
async def test_a_lone_caller_who_leaves_does_not_block_its_stream(service, turns):
    leaving = asyncio.create_task(step(service, "s0", 0, 19_999, seq=1))
    for _ in range(turns):
        await asyncio.sleep(0)
    leaving.cancel()
    assert (await step(service, "s0", 0, 19_999, seq=1))["seq"] == 1
    await asyncio.wait_for(settled(service), 30)


async def test_a_socket_is_not_read_while_its_unread_replies_are_large(service, cell, monkeypatch):
    size = X[:1000].nbytes + cell.forward(X[:1000]).y.nbytes
    monkeypatch.setattr(websocket, "MAX_UNANSWERED_BYTES", 5 * size)
    messages = [pack({"stream": id, "x": X[:1000, 0], "seq": 1}) for id in IDS[:50]]
    events = [{"type": "websocket.receive", "bytes": message} for message in messages]
    events = [{"type": "websocket.connect"}, *events, {"type": "websocket.disconnect"}]
    replies, reads = [], asyncio.Event()

    async def receive():
        while len(events) == 1 and len(replies) < 50:  # a close would drop the unanswered steps
            await asyncio.sleep(0.01)
        return events.pop(0)

    async def send(event):
        if "bytes" in event:
            replies.append(unpack(event["bytes"])["seq"])
            await reads.wait()

    socket = asyncio.create_task(
        websocket.StepSocket(service, "a", ANYONE)({"state": {}, "subprotocols": []}, receive, send)
    )
    while not (replies or socket.done()):
        await asyncio.sleep(0.01)
    await settled(service)
    assert len(events) == 46
    reads.set()
    await socket
    assert replies == [1] * 50


async def test_steps_that_keep_arriving_join_the_waiting_batch(service, batches):
    async def later(turns):
        for _ in range(turns):
            await asyncio.sleep(0)
        await step(service, IDS[turns + 1], 0, 1)

    await asyncio.gather(step(service, IDS[0], 0, 1), *map(later, range(20)))
    assert batches == [(1, 21)]


@pytest.mark.parametrize("lengths", [[0, 0], None])
async def test_steps_without_numbers_take_no_memory(service, lengths):
    x = np.empty((2**20, 2, 0), np.float32)
    tracemalloc.start()
    try:
        with pytest.raises(Problem, match="x must hold numbers in each step"):
            await step_many(service, StepMany(streams=["s", "t"], x=x, seq=[1, 1], lengths=lengths))
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("queue_size", [10_000])
async def test_another_keys_request_does_not_hold_up_a_stream(service, monkeypatch):
    ann, bob = Caller("ann", is_admin=False), Caller("bob", is_admin=False)
    await service.streams.open("a", "anns", OpenStream(), ann)
    await service.streams.open("a", "bobs", OpenStream(), bob)
    advance, began, may_finish = compute.advance, threading.Event(), threading.Event()

    def held(model, batch, clock):
        began.set()
        assert batch.steps == 1 or may_finish.wait(30)
        return advance(model, batch, clock)

    monkeypatch.setattr(compute, "advance", held)
    request = StepMany(streams=["anns", "bobs"], x=X.repeat(2, 1), seq=[1, 1])
    long = asyncio.create_task(step_many(service, request, bob))
    await asyncio.to_thread(began.wait, 30)
    assert (await step(service, "anns", 0, 1, 1, ann))["seq"] == 1
    assert not long.done()
    may_finish.set()
    assert [error["code"] for error in (await long)["errors"].values()] == ["stream_not_found"]


async def test_an_unconfirmed_renewal_is_no_unconfirmed_step(service, monkeypatch):
    async def unconfirmed(*_):
        raise Problem("outcome_unknown", "the store did not confirm this change")

    await service.streams.open("a", "brief", OpenStream(ttl=30), ANYONE)
    monkeypatch.setattr(runner, "_SLOWEST_PACE", 1)
    monkeypatch.setattr(service.store, "commit_streams", unconfirmed)
    with pytest.raises(Problem) as refusal:
        await step(service, "brief", 0, 19_999)
    assert refusal.value.code == "store_unavailable"


@pytest.mark.parametrize("queue_size", [10_000])
async def test_a_stop_runs_no_step_whose_caller_was_cut_off(service):
    callers = [asyncio.create_task(step(service, id, 0, 19_999)) for id in IDS[:8]]
    await asyncio.sleep(0)
    assert service.steps.by_cell() == {"a": 8}
    for caller in callers:  # as uvicorn does at the end of shutdown_timeout
        caller.cancel()
    await asyncio.wait(callers)
    await service.steps.close()
    assert [(await service.streams.read("a", id, ANYONE))["seq"] for id in IDS[1:8]] == [0] * 7
