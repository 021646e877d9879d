"""What is acknowledged is on the disk, and nobody waits for the disk longer than they must."""

import asyncio
import errno
import shutil
import threading
from contextlib import contextmanager

import pytest

from rnnserve import service
from rnnserve.stores import open_store
from rnnserve.stores.cells import CellRecord
from rnnserve.stores.embedded.database.tables import Tables
from rnnserve.stores.embedded.journal import ring
from rnnserve.support.settings import Settings
from rnnserve.wire.problems import Problem
from tests.service.api import assert_same_bits, ok, refused
from tests.service.stores.samples import (
    NOW,
    ONE,
    X,
    all_at,
    another_worker,
    at,
    commit,
    expire,
    record,
    rest_of_the_stream,
    with_a_graph,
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


def test_without_flushes_a_cut_costs_only_the_steps_since_the_last_chores(
    disk, start_app, tmp_path, reboot, monkeypatch
):
    monkeypatch.setattr(service, "CHORE_INTERVAL", 600)
    api = start_app(data_dir=disk.folder, sync=False)
    rest = with_a_stream(api)
    ok(api.open("a", "idle"))
    expire(api)  # one of the chores
    ok(rest_of_the_stream(api))
    copy = disk.copy_as_after_a_power_cut(tmp_path / "copy")

    reboot()
    api = start_app(data_dir=copy)
    assert [stream["seq"] for stream in ok(api.get("a/streams"))["streams"]] == [0, 1]
    assert_same_bits(ok(rest_of_the_stream(api))["y"], rest)


def test_each_acknowledged_step_of_a_graph_survives(disk, start_app, tmp_path, reboot):
    api = start_app(data_dir=disk.folder)
    x, expected = with_a_graph(api, frames=12)
    ok(api.open("g", "s"))
    copies = {}
    for seq in range(1, 12):
        ok(api.step("g", "s", x[seq - 1 : seq], seq))
        if seq in (3, 8, 11):  # with a log, at a checkpoint, and with a log after one
            copies[seq] = disk.copy_as_after_a_power_cut(tmp_path / f"copy{seq}")

    reboot()
    for seq, copy in copies.items():
        api = start_app(data_dir=copy)
        repeat = ok(api.step("g", "s", x[seq - 1 : seq], seq))["out"]
        rest = ok(api.step("g", "s", x[seq:], seq + 1))["out"]
        assert_same_bits([*repeat, *rest], expected[seq - 1 :])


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


@pytest.mark.anyio
async def test_a_server_that_flushes_never_shows_what_another_has_not_flushed(
    disk, tmp_path, reboot
):
    async with (
        open_store(Settings(data_dir=disk.folder)) as careful,
        another_worker(careful, sync=False) as hasty,
    ):
        await hasty.replace_cell(CellRecord("a", "{}", ONE), b"one")
        await hasty.open_stream("a", at("p"), record(), NOW)
        await hasty.commit_streams("a", commit("p", [record()], [record(1)]))
        assert await careful.read_streams("a", all_at("p")) == [record(1)]
        copy = disk.copy_as_after_a_power_cut(tmp_path / "copy")
    reboot()
    async with open_store(Settings(data_dir=copy)) as store:
        assert await store.read_streams("a", all_at("p")) == [record(1)]


@pytest.fixture
async def store(data_dir):
    async with open_store(Settings(data_dir=data_dir)) as store:
        await store.replace_cell(CellRecord("a", "{}", ONE), b"one")
        for id in "pqr":
            await store.open_stream("a", at(id), record(), NOW)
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

        def flush_slowly(descriptor):
            self.is_busy.set()
            assert self.go_on.wait(20), "the event loop waited for a flush"
            self.commits += 1

        monkeypatch.setattr(Tables, "writing", slowly)
        monkeypatch.setattr(ring, "flush_data", flush_slowly)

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
        store.close_stream("a", at("p"), record().header),
        store.close_stream("a", at("r"), record().header),
        store.open_stream("a", at("s"), record(), NOW),
    )
    assert await store.read_streams("a", all_at("pqrs")) == [record(), record(), record(), None]
    assert not any(task.done() for task in tasks)
    disk.go_on.set()
    assert await asyncio.gather(*tasks) == [True, True, "opened"]
    assert await store.read_streams("a", all_at("pqrs")) == [None, record(), None, record()]
    assert disk.commits == 2


@pytest.mark.anyio
async def test_so_do_steps_and_none_is_shown_before_its_flush(store, monkeypatch):
    disk = SlowDisk(monkeypatch)
    tasks = await disk.held(
        store.commit_streams("a", commit("p", [record()], [record(1)])),
        store.commit_streams("a", commit("q", [record()], [record(1)])),
        store.commit_streams("a", commit("q", [record()], [record(2)])),
        store.commit_streams("a", commit("r", [record()], [record(1)])),
        store.read_streams("a", all_at("p")),
    )
    assert not any(task.done() for task in tasks)
    disk.go_on.set()
    assert await asyncio.gather(*tasks) == [[], [], [0], [], [record(1)]]
    assert await store.read_streams("a", all_at("pqr")) == [record(1)] * 3
    assert disk.commits == 2


@pytest.mark.anyio
async def test_a_step_whose_flush_failed_is_on_the_disk_before_it_is_shown(store, monkeypatch):
    """As in Linux, the next flush leaves out what a failed one should have written."""
    dirty = []
    on_disk = []
    failures = [OSError(errno.EIO, "Input/output error")]
    write = ring.Ring.write

    def write_to_memory(self, position, data):
        dirty.append(data)
        write(self, position, data)

    def flush(descriptor):
        flushed = dirty.copy()
        dirty.clear()
        if failures:
            raise failures.pop()
        on_disk.extend(flushed)

    monkeypatch.setattr(ring.Ring, "write", write_to_memory)
    monkeypatch.setattr(ring, "flush_data", flush)
    with pytest.raises(Problem, match="did not confirm"):
        await store.commit_streams("a", commit("p", [record()], [record(1)]))
    assert await store.read_streams("a", all_at("p")) == [record(1)]
    assert record(1).header in b"".join(on_disk)


@pytest.mark.anyio
async def test_a_change_that_fails_or_is_cancelled_leaves_its_group_alone(data_dir, monkeypatch):
    async with open_store(Settings(data_dir=data_dir, max_store_bytes=2**17)) as store:
        await store.replace_cell(CellRecord("a", "{}", ONE), b"one")
        disk = SlowDisk(monkeypatch)
        first, cancelled, too_large, last = await disk.held(
            store.open_stream("a", at("p"), record(), NOW),
            store.open_stream("a", at("q"), record(), NOW),
            store.open_stream("a", at("r"), record(state=bytes(2**17)), NOW),
            store.open_stream("a", at("s"), record(), NOW),
        )
        cancelled.cancel()
        await asyncio.wait([cancelled])
        disk.go_on.set()
        assert [await first, await last] == ["opened", "opened"]
        with pytest.raises(Problem, match="max_store_bytes"):
            await too_large
        assert await store.read_streams("a", all_at("pqrs")) == [record(), None, None, record()]
