"""What happens to a stream while a step on it is running or queued."""

import asyncio
import threading

import pytest

from rnnserve.http.v2 import calls
from rnnserve.http.v2.messages import InferCall, Parameters
from rnnserve.service import Service, running
from rnnserve.streams.batching import compute
from rnnserve.support.keys import ANYONE
from rnnserve.support.settings import Settings
from rnnserve.wire.problems import Problem
from rnnserve.wire.requests import OpenStream, Step
from tests import factories
from tests.service.api import assert_same_bits
from tests.service.direct import requester

pytestmark = pytest.mark.anyio

LSTM = factories.descriptor()
X = factories.inputs(LSTM, steps=30_000, batch=1)["x"]


@pytest.fixture
def cell():
    return factories.cell(LSTM)


@pytest.fixture
async def service(data_dir, cell):
    async with running(Settings(data_dir=data_dir)) as service:
        await service.releases.put("a", cell.to_bytes())
        yield service


@pytest.fixture
async def other(service):
    """A second worker."""
    return Service(service.settings, service.store)


@pytest.fixture
def hold(monkeypatch):
    """`await hold(request)` runs it into its long step, and gives what lets that finish."""
    advance, has_begun, may_finish = compute.advance, threading.Event(), threading.Event()

    def held(model, batch, clock):
        if batch.steps == len(X):
            has_begun.set()
            assert may_finish.wait(30)
        return advance(model, batch, clock)

    async def begin(request):
        task = asyncio.create_task(request)
        assert await asyncio.to_thread(has_begun.wait, 30)

        async def finish():
            may_finish.set()
            return await task

        return finish

    monkeypatch.setattr(compute, "advance", held)
    return begin


async def step(worker, x, seq="any", **fields):
    request = Step(x=x[:, 0], seq=seq, **fields)
    return await worker.steps.reply(await worker.steps.submit("a", "s", request, requester(worker)))


def open_on(worker, **fields):
    return worker.streams.open("a", "s", OpenStream(**fields), ANYONE)


def infer(worker, x, **parameters):
    call = InferCall({"x": x}, {}, None, Parameters(sequence_id="s", **parameters))
    return calls.run(worker, "a", call, requester(worker))


async def refusal(request):
    with pytest.raises(Problem) as caught:
        await request
    return caught.value.code


@pytest.mark.parametrize("seq", [1, "any"])
async def test_a_reopened_id_does_not_take_a_running_step(service, other, hold, seq):
    await open_on(service)
    finish = await hold(step(service, X, seq))
    await other.streams.close("a", "s", ANYONE)
    await open_on(other)
    assert await refusal(finish()) == "epoch_conflict"
    assert (await service.streams.read("a", "s", ANYONE))["seq"] == 0


@pytest.mark.parametrize("here", ["close", "open"])
async def test_a_reopened_id_does_not_take_a_queued_step(service, other, hold, cell, here):
    await open_on(service)
    finish = await hold(step(service, X))
    queued = await service.steps.submit("a", "s", Step(x=X[5:9, 0], seq="any"), requester(service))
    await (service if here == "close" else other).streams.close("a", "s", ANYONE)
    await open_on(service if here == "open" else other)
    own = await service.steps.submit("a", "s", Step(x=X[:2, 0], seq="any"), requester(service))
    assert await refusal(finish()) == await refusal(service.steps.reply(queued)) == "epoch_conflict"
    assert_same_bits((await service.steps.reply(own))["y"], cell.forward(X[:2]).y[:, 0])


async def test_an_epoch_is_the_same_as_a_number_and_as_text(service):
    await open_on(service, epoch=1)
    assert (await open_on(service, epoch="1"))[1] is False
    assert (await step(service, X[:1], epoch="1"))["seq"] == 1
    await service.streams.close("a", "s", ANYONE, "1")


@pytest.mark.parametrize("is_end", [False, True])
async def test_a_new_start_is_untouched_by_the_old_sequence(service, other, hold, cell, is_end):
    await infer(service, X[:3], sequence_start=True)
    finish = await hold(infer(service, X, sequence_end=is_end))
    await infer(other, X[:1], sequence_start=True)
    assert await refusal(finish()) == "epoch_conflict"
    assert_same_bits((await infer(service, X[1:2])).outputs["y"], cell.forward(X[:2]).y[1:])
    await infer(service, X[:0], sequence_end=True)
    assert await refusal(infer(service, X[:0], sequence_end=True)) == "invalid_request"


async def test_an_end_closes_only_the_sequence_that_it_stepped(service, other, monkeypatch):
    await infer(service, X[:3], sequence_start=True)
    reply = service.steps.reply

    async def overtaken(pending):
        answer = await reply(pending)
        await infer(other, X[:1], sequence_start=True)
        return answer

    monkeypatch.setattr(service.steps, "reply", overtaken)
    await infer(service, X[:1], sequence_end=True)
    assert (await infer(other, X[:1])).parameters["seq"] == 2


async def test_a_sequence_may_use_a_format_that_its_worker_has_not_loaded(service, other):
    await other.refresh()
    newer = factories.cell(factories.descriptor(activation_format="ntc"))
    await service.releases.put("a", newer.to_bytes())
    x = X[:5].swapaxes(0, 1)
    await infer(service, x[:, :2], sequence_start=True)
    assert_same_bits((await infer(other, x[:, 2:])).outputs["y"], newer.forward(x).y[:, 2:])


async def test_a_step_may_outlast_its_streams_ttl(service, hold, monkeypatch):
    now = service.store.now()
    monkeypatch.setattr(service.store, "now", lambda: now)
    await open_on(service, ttl=0.1)
    finish = await hold(step(service, X, 1))
    now += 0.5
    await service.expire()
    await finish()
    assert (await service.streams.read("a", "s", ANYONE))["expires_at"] == now + 0.1
    assert (await step(service, X[:1], 2))["seq"] == 2


async def test_a_long_step_on_the_smallest_record_can_be_repeated(service):
    await service.releases.put("a", factories.cell(LSTM.replace(hidden_size=1)).to_bytes())
    await open_on(service, ttl=60)
    assert_same_bits((await step(service, X, 1))["y"], (await step(service, X, 1))["y"])
