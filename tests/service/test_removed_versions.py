"""A version's last stream ends, and the version goes, just as a worker first loads it."""

import pytest

from rnnserve.service import Service
from rnnserve.stores import open_store
from rnnserve.support.keys import ANYONE
from rnnserve.support.settings import Settings
from rnnserve.wire.problems import Problem
from rnnserve.wire.requests import OpenStream, Step
from tests import factories
from tests.service.direct import requester

pytestmark = pytest.mark.anyio

LSTM = factories.descriptor()
X = factories.inputs(LSTM)["x"][:, 0]


async def step(worker, _):
    await worker.steps.reply(
        await worker.steps.submit("a", "s", Step(x=X, seq=1), requester(worker))
    )


def read(worker, _):
    return worker.streams.read("a", "s", ANYONE)


def fork(worker, _):
    return worker.streams.open("a", "t", OpenStream(fork_of="s"), ANYONE)


def open_on(worker, version):
    return worker.streams.open("a", "t", OpenStream(version=version), ANYONE)


@pytest.mark.parametrize("is_swept", [True, False], ids=["swept", "lost"])
@pytest.mark.parametrize("call", [step, read, fork, open_on])
async def test_only_a_version_still_in_use_counts_as_damaged(data_dir, monkeypatch, call, is_swept):
    old, new = (factories.cell(LSTM, factories.weights(LSTM, seed)) for seed in (0, 1))
    async with open_store(settings := Settings(data_dir=data_dir)) as store:
        first, late = Service(settings, store), Service(settings, store)
        await first.releases.put("a", old.to_bytes())
        await first.streams.open("a", "s", OpenStream(), ANYONE)
        await first.releases.put("a", new.to_bytes())
        read_version = store.read_version

        async def read_too_late(name, version):
            if not is_swept:
                return None
            await first.streams.close("a", "s", ANYONE)
            await store.drop_spares([(name, version)])
            return await read_version(name, version)

        monkeypatch.setattr(store, "read_version", read_too_late)
        with pytest.raises(Problem) as refusal:
            await call(late, old.version)
    gone = "version_conflict" if call is open_on else "stream_not_found"
    assert refusal.value.code == (gone if is_swept else "cell_damaged")


async def test_estimates_outlive_the_version_that_was_loaded_last(data_dir):
    old, new = (factories.cell(LSTM, factories.weights(LSTM, seed)) for seed in (0, 1))
    async with open_store(settings := Settings(data_dir=data_dir)) as store:
        first, late = Service(settings, store), Service(settings, store)
        await first.releases.put("a", old.to_bytes())
        await first.streams.open("a", "s", OpenStream(), ANYONE)
        await first.releases.put("a", new.to_bytes())
        await late.refresh()
        await step(late, None)
        await late.streams.close("a", "s", ANYONE)
        await late.expire()
        await late.refresh()
        assert late.loaded.latest("a") is await late.catalogue.current("a")
        await late.releases.delete("a")
        assert late.loaded.latest("a") is None
