"""Growth, fairness between writers, and many readers."""

import asyncio
import time
from contextlib import ExitStack

import pytest

from rnnserve.stores import open_store
from rnnserve.stores.cells import CellRecord
from rnnserve.stores.embedded import cell_files
from rnnserve.stores.embedded.database import tables
from rnnserve.stores.embedded.database.stream_file import open_streams
from rnnserve.stores.embedded.part import PAUSE
from rnnserve.stores.streams import REMEMBER_EXPIRED
from rnnserve.support.settings import Settings
from tests.service.stores.samples import NOW, ONE, TWO, at, record, stored_versions


def test_there_is_room_for_the_readers_of_a_thousand_workers(data_dir):
    with open_streams(Settings(data_dir=data_dir)) as file, ExitStack() as stack:
        readers = [stack.enter_context(file.tables.reading()) for _ in range(4000)]
        assert file.tables.count(readers[-1]) == 0


@pytest.mark.anyio
async def test_streams_that_come_and_go_leave_nothing_behind(data_dir):
    async with open_store(Settings(data_dir=data_dir, sync=False)) as store:
        await store.replace_cell(CellRecord("a", "{}", ONE), b"one")
        sizes = []
        for round in range(20):
            now = NOW + round * REMEMBER_EXPIRED
            stream = record(deadline=now + 1)
            addresses = [at(f"{round:02}-{i}") for i in range(400)]
            await asyncio.gather(*(store.open_stream("a", a, stream, now) for a in addresses))
            await asyncio.gather(
                *(store.close_stream("a", a, stream.header) for a in addresses[::2])
            )
            await store.expire(now + 2)
            sizes.append(next(data_dir.glob("*/data.mdb")).stat().st_size)
    assert sizes[-1] <= 1.1 * sizes[4]


@pytest.mark.anyio
async def test_a_record_that_has_settled_is_read_again_when_it_changes(data_dir, monkeypatch):
    monkeypatch.setattr(cell_files, "_SETTLING_SECONDS", 0.02)
    async with open_store(Settings(data_dir=data_dir, sync=False)) as store:
        for version in ONE, TWO, ONE:
            await store.replace_cell(CellRecord("a", "{}", version), b"weights")
            assert (await store.read_cell("a")).version == version
            await asyncio.sleep(0.03)
            assert (await store.read_cell("a")).version == version
        await store.delete_cell("a")
        assert await store.read_cell("a") is None


@pytest.fixture
async def pinned(data_dir):
    """A store whose cell has three older versions, with a stream on each."""
    async with open_store(Settings(data_dir=data_dir)) as store:
        for digit in "456":
            await store.replace_cell(CellRecord("a", "{}", digit * 32), b"older")
            await store.open_stream("a", at(digit), record(version=digit * 32), NOW)
        await store.replace_cell(CellRecord("a", "{}", ONE), b"one")
        yield store


@pytest.fixture
def transactions(pinned, monkeypatch):
    """From here on, each write transaction and each pause, with one stream to a chunk."""
    events = []
    writing = tables.Tables.writing
    sleep = asyncio.sleep

    def write(self):
        events.append("write")
        return writing(self)

    def pause(seconds):
        events.extend(["pause"] * (seconds == PAUSE))

    monkeypatch.setattr(tables, "CHUNK", 1)
    monkeypatch.setattr(tables.Tables, "writing", write)
    monkeypatch.setattr(time, "sleep", pause)
    monkeypatch.setattr(asyncio, "sleep", lambda seconds: pause(seconds) or sleep(0))
    return events


@pytest.mark.anyio
async def test_a_delete_lets_others_write_between_its_chunks(pinned, transactions):
    await pinned.delete_cell("a")
    assert transactions == ["write", "pause"] * 3 + ["write"]


@pytest.mark.anyio
async def test_expiry_lets_others_write_between_its_chunks_and_versions(pinned, transactions):
    await pinned.expire(NOW + 11)
    assert await stored_versions(pinned, "a") == [ONE]
    assert transactions == ["write", "pause"] * 5 + ["write"]


@pytest.mark.anyio
async def test_versions_in_use_cost_an_upload_no_transaction(pinned, transactions):
    await pinned.replace_cell(CellRecord("a", "{}", TWO), b"two")
    assert (len(await stored_versions(pinned, "a")), transactions) == (4, ["write"])
