"""What is acknowledged is on the disk, and nobody waits for the disk longer than they must."""

import asyncio
import shutil
import threading
from contextlib import contextmanager

import pytest

from rnnserve.stores import open_store
from rnnserve.stores.cells import CellRecord
from rnnserve.stores.embedded.database.tables import Tables
from rnnserve.support.settings import Settings
from rnnserve.wire.problems import Problem
from tests.service.api import assert_same_bits, ok, refused
from tests.service.stores.samples import (
    NOW,
    ONE,
    X,
    expire,
    record,
    rest_of_the_stream,
    with_a_stream,
)


def test_each_acknowledged_change_survives_by_default(disk, start_app, tmp_path, reboot):
    api = start_app(data_dir=disk.folder / "new" / "data")
    y = api.serve("a").forward(X).y[:, 0]
    changes = {
        "open": lambda: api.open("a", "s"),
        "step": lambda: api.step("a", "s", X[:3, 0], 1),
        "close": lambda: api.delete("a/streams/s"),
        "delete": lambda: api.delete("a"),
    }
    after = {}
    for name, change in changes.items():
        assert change().is_success
        after[name] = disk.copy_as_after_a_power_cut(tmp_path / name) / "new" / "data"

    reboot()
    assert_same_bits(ok(start_app(data_dir=after["open"]).step("a", "s", X[:, 0], 1))["y"], y)
    assert_same_bits(ok(rest_of_the_stream(start_app(data_dir=after["step"])))["y"], y[3:])
    refused(start_app(data_dir=after["close"]).get("a/streams/s"), 404, "stream_not_found")
    refused(start_app(data_dir=after["delete"]).get("a"), 404, "cell_not_found")


def test_without_flushes_the_same_cut_drops_a_step_and_that_is_reported(
    disk, start_app, tmp_path, reboot
):
    api = start_app(data_dir=disk.folder)
    api.serve("a")
    ok(api.open("a", "s"))
    ok(start_app(data_dir=disk.folder, sync=False).step("a", "s", X[:3, 0], 1))
    copy = disk.copy_as_after_a_power_cut(tmp_path / "copy")

    # Until it learns of the reboot the store trusts its file, and shows what the disk kept.
    unaware = start_app(data_dir=shutil.copytree(copy, tmp_path / "unaware"))
    assert ok(unaware.get("a/streams/s"))["seq"] == 0

    reboot()
    api = start_app(data_dir=copy)
    refused(rest_of_the_stream(api), 410, "stream_lost")
    ok(api.open("a", "t"))
    api = start_app(data_dir=copy)
    refused(api.get("a/streams/s"), 410, "stream_lost")
    ok(api.get("a/streams/t"))
    expire(api, seconds_later=90_000)
    refused(api.get("a/streams/s"), 404, "stream_not_found")


def test_unflushed_streams_survive_a_cut_after_a_clean_stop(disk, start_app, tmp_path, reboot):
    rest = with_a_stream(start_app(data_dir=disk.folder, sync=False))
    start_app()  # which stops the first
    copy = disk.copy_as_after_a_power_cut(tmp_path / "copy")
    reboot()
    assert_same_bits(ok(rest_of_the_stream(start_app(data_dir=copy)))["y"], rest)


def test_a_default_start_makes_safe_what_a_killed_server_did_not_flush(
    disk, start_app, data_dir, tmp_path, reboot
):
    rest = with_a_stream(start_app(sync=False))
    as_killed = shutil.copytree(data_dir, disk.folder / "data")
    api = start_app(data_dir=as_killed)
    api.serve("a")  # so that the copy of the cell is flushed too
    copy = disk.copy_as_after_a_power_cut(tmp_path / "copy") / "data"
    reboot()
    assert_same_bits(ok(rest_of_the_stream(start_app(data_dir=copy)))["y"], rest)


@pytest.mark.slow
def test_servers_that_share_a_directory_cannot_differ_in_flushing(
    start_server, start_app, data_dir
):
    server = start_server("--no-sync")
    with pytest.raises(Problem, match="a server with --no-sync"):
        start_app()
    server.stop()

    server = start_server("--sync", sync=0)  # the flag wins over the variable
    start_app(sync=False)
    assert not list(data_dir.glob("*/unsynced"))


@pytest.fixture
async def store(data_dir):
    async with open_store(Settings(data_dir=data_dir)) as store:
        await store.replace_cell(CellRecord("a", "{}", ONE), b"one")
        for id in "pqr":
            await store.open_stream("a", id, record(), NOW)
        yield store


class SlowDisk:
    """Holds each commit until `go_on` is set, and counts them."""

    def __init__(self, monkeypatch):
        self.commits = 0
        self.is_busy = threading.Event()
        self.go_on = threading.Event()
        writing = Tables.writing

        @contextmanager
        def slowly(tables):
            with writing(tables) as txn:
                yield txn
                self.is_busy.set()
                assert self.go_on.wait(20), "the event loop waited for a commit"
            self.commits += 1

        monkeypatch.setattr(Tables, "writing", slowly)

    async def held(self, *changes):
        """Start the first change, and the others while its commit is under way."""
        tasks = [asyncio.create_task(changes[0])]
        await asyncio.to_thread(self.is_busy.wait)
        tasks += map(asyncio.create_task, changes[1:])
        await asyncio.sleep(0)
        return tasks


@pytest.mark.anyio
async def test_changes_that_come_during_a_flush_share_the_next(store, monkeypatch):
    disk = SlowDisk(monkeypatch)
    tasks = await disk.held(
        store.commit_streams("a", ["p"], [record()], [record(1)]),
        store.commit_streams("a", ["q"], [record()], [record(1)]),
        store.commit_streams("a", ["q"], [record()], [record(2)]),
        store.close_stream("a", "r", record()),
        store.open_stream("a", "s", record(), NOW),
    )
    assert await store.read_streams("a", list("pqrs")) == [record(), record(), record(), None]
    assert not any(task.done() for task in tasks)
    disk.go_on.set()
    assert await asyncio.gather(*tasks) == [[], [], [0], True, "opened"]
    assert await store.read_streams("a", list("pqrs")) == [record(1), record(1), None, record()]
    assert disk.commits == 2


@pytest.mark.anyio
async def test_a_change_that_fails_or_is_cancelled_leaves_its_group_alone(data_dir, monkeypatch):
    async with open_store(Settings(data_dir=data_dir, max_store_bytes=2**17)) as store:
        await store.replace_cell(CellRecord("a", "{}", ONE), b"one")
        disk = SlowDisk(monkeypatch)
        first, cancelled, too_large, last = await disk.held(
            store.open_stream("a", "p", record(), NOW),
            store.open_stream("a", "q", record(), NOW),
            store.open_stream("a", "r", record(state=bytes(2**17)), NOW),
            store.open_stream("a", "s", record(), NOW),
        )
        cancelled.cancel()
        await asyncio.wait([cancelled])
        disk.go_on.set()
        assert [await first, await last] == ["opened", "opened"]
        with pytest.raises(Problem, match="max_store_bytes"):
            await too_large
        assert await store.read_streams("a", list("pqrs")) == [record(), None, None, record()]
