"""Workers that race with different inputs for the same streams, while commits fail or are left."""

import asyncio
import random
from contextlib import AsyncExitStack

import numpy as np
import pytest

import rnncell
from rnnserve.service import Service
from rnnserve.stores import open_store
from rnnserve.stores.addresses import id_of
from rnnserve.stores.records import Header
from rnnserve.support.keys import ANYONE
from rnnserve.support.settings import Settings
from rnnserve.wire.problems import Problem
from rnnserve.wire.requests import OpenStream, StepMany
from tests.service.api import assert_same_bits
from tests.service.direct import requester
from tests.service.graphs import echoing
from tests.service.stores.samples import another_worker
from tests.service.streamed import WIDTH

pytestmark = [pytest.mark.anyio, pytest.mark.slow]

IDS = "pqrs"
GRAPH = echoing()


@pytest.fixture(params=["embedded", "redis"])
async def workers(request, data_dir):
    is_redis = request.param == "redis"
    where = {"store": request.getfixturevalue("redis").url} if is_redis else {}
    settings = Settings(data_dir=data_dir, max_memory_bytes=2**26, **where)
    async with AsyncExitStack() as stack:
        stores = [await stack.enter_async_context(open_store(settings))]
        for _ in range(2):
            other = open_store(settings) if is_redis else another_worker(stores[0])
            stores.append(await stack.enter_async_context(other))
        yield [Service(settings, store) for store in stores]


class Race:
    def __init__(self, workers):
        self.workers = workers
        self.rng = random.Random(0)
        self.sent = {}  # each input, by its digest
        self.taken = {id: {} for id in IDS}  # the digests that the store took, by seq
        self.answers = []  # each with its id, seq, digest and output
        self.commits = []
        self.conflicts = 0
        for worker in workers:
            worker.store.commit_streams = self._unreliable(worker.store.commit_streams)

    def _unreliable(self, commit_streams):
        async def watched(cell, commit):
            conflicts = await commit_streams(cell, commit)
            self.conflicts += len(conflicts)
            taken = commit.without(conflicts)
            for address, header in zip(
                taken.addresses, map(Header.unpack, taken.after), strict=True
            ):
                assert self.taken[id_of(address)].setdefault(header.seq, header) is header
            return conflicts

        async def unreliable(cell, commit):
            fate = self.rng.random()
            if fate < 0.1:
                raise Problem("store_unavailable", "before the commit")
            self.commits.append(asyncio.create_task(watched(cell, commit)))
            if fate < 0.2:
                raise Problem("outcome_unknown", "with the commit on its way")
            return await asyncio.shield(self.commits[-1])

        return unreliable

    async def call(self, times):
        for _ in range(times):
            step = asyncio.create_task(self._step(self.rng.choice(self.workers)))
            if self.rng.random() < 0.15:  # the caller hangs up
                for _ in range(self.rng.randrange(1, 8)):
                    await asyncio.sleep(0)
                step.cancel()
            await asyncio.wait([step])
            assert step.cancelled() or step.result() is None

    async def _step(self, worker):
        rng = self.rng
        ids = rng.sample(IDS, rng.choice([1, 1, 3]))
        # There are few inputs, so that many a step is the repeat of another caller's.
        x = np.float32([[[rng.choice([-0.5, 0.25])] * WIDTH for _ in ids]] * rng.choice([1, 1, 2]))
        seq = [len(self.taken[id]) + rng.choice([0, 1, 1, 1]) or 1 for id in ids]
        request = StepMany(streams=ids, x=x, seq=rng.choice([seq, seq, "any"]))
        asker = requester(worker)
        try:
            pending = await worker.steps.submit_many("a", request, asker)
            self.sent.update(zip(pending.digests, x.swapaxes(0, 1), strict=True))
            reply = await worker.steps.reply(pending)
        except Problem as problem:
            codes = {problem.code}
        else:
            codes = {error["code"] for error in reply["errors"].values()}
            outputs = reply["out"].swapaxes(0, 1)
            self.answers += zip(ids, reply["seq"], pending.digests, outputs, strict=True)
        finally:
            asker.memory.release()
        assert codes <= {"seq_conflict", "store_unavailable", "outcome_unknown"}


async def test_each_answer_follows_from_the_steps_that_the_store_took(workers):
    await workers[0].releases.put("a", GRAPH)
    for id in IDS:
        await workers[0].streams.open("a", id, OpenStream(), ANYONE)
    race = Race(workers)
    await asyncio.wait_for(asyncio.gather(*(race.call(60) for _ in range(6))), 120)
    await asyncio.gather(*race.commits)
    for worker in workers:
        await worker.steps.close()
    assert race.conflicts

    graph = rnncell.Graph.from_bytes(GRAPH)
    expected = {}
    for id, taken in race.taken.items():
        alone = graph.stream()
        for seq in range(1, len(taken) + 1):
            expected[id, seq] = alone.step(race.sent[taken[seq].digest])
        assert (await workers[0].streams.read("a", id, ANYONE))["seq"] == len(taken) > 16
    for id, seq, digest, out in race.answers:
        if seq is not None:
            assert race.taken[id][seq].digest == digest
            assert_same_bits(out, expected[id, seq])
