"""Power loss, a full disk, and growth. A copy of a live directory stands for a dead machine's."""

import asyncio
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from rnnserve.stores import open_store
from rnnserve.stores.base import REMEMBER_EXPIRED, CellRecord
from rnnserve.stores.embedded import store as embedded
from rnnserve.stores.embedded import stream_file, stream_tables
from rnnserve.support.settings import Settings
from tests import factories, optional
from tests.service.api import assert_same_bits, ok, refused
from tests.service.test_stores import NOW, ONE, TWO, record
from tests.service.test_streams import X, sweep


def with_a_stream(api):
    cell = api.serve("a")
    ok(api.open("a", "s"))
    ok(api.step("a", "s", X[:3, 0], 1))
    return cell.forward(X).y[3:, 0]


def after_reboot(monkeypatch):
    monkeypatch.setattr(stream_file, "boot_id", lambda: b"another boot")


def test_after_a_power_loss_streams_are_reported_lost(start_app, data_dir, tmp_path, monkeypatch):
    with_a_stream(start_app())
    copy = shutil.copytree(data_dir, tmp_path / "copy")
    after_reboot(monkeypatch)
    api = start_app(data_dir=copy)
    refused(api.step("a", "s", X[3:, 0], 2), 410, "stream_lost")
    ok(api.forward("a", x=X))
    ok(api.open("a", "t"))

    api = start_app(data_dir=copy)
    refused(api.get("a/streams/s"), 410, "stream_lost")
    ok(api.get("a/streams/t"))
    sweep(api, seconds_later=90_000)
    refused(api.get("a/streams/s"), 404, "stream_not_found")


def test_synced_streams_survive_a_power_loss(start_app, data_dir, tmp_path, monkeypatch):
    rest = with_a_stream(start_app(sync=True))
    copy = shutil.copytree(data_dir, tmp_path / "copy")
    after_reboot(monkeypatch)
    assert_same_bits(ok(start_app(data_dir=copy).step("a", "s", X[3:, 0], 2))["y"], rest)


def test_streams_survive_a_clean_stop_and_a_reboot(start_app, monkeypatch):
    rest = with_a_stream(start_app())
    after_reboot(monkeypatch)
    assert_same_bits(ok(start_app().step("a", "s", X[3:, 0], 2))["y"], rest)


def test_a_ruined_file_of_streams_does_not_stop_the_service(start_app, data_dir, tmp_path):
    with_a_stream(start_app(sync=True))
    copy = shutil.copytree(data_dir, tmp_path / "copy")
    next(copy.glob("*/data.mdb")).write_bytes(b"garbage" * 9999)
    api = start_app(data_dir=copy)
    refused(api.get("a/streams/s"), 410, "stream_lost")
    ok(api.forward("a", x=X))


def test_a_full_store_refuses_and_loses_nothing(start_app):
    api = start_app(max_store_bytes=2**17)
    rest = with_a_stream(api)
    response = next(r for i in range(999) if not (r := api.open("a", f"s{i}")).is_success)
    refused(response, 507, "storage_full", "max_store_bytes")
    assert_same_bits(ok(start_app().step("a", "s", X[3:, 0], 2))["y"], rest)


@pytest.mark.slow
def test_a_full_disk_refuses_and_loses_nothing(start_app, data_dir, request):
    if not (small_disk := os.environ.get("SMALL_DISK")):
        unshare = [optional.program("unshare"), "--map-root-user", "--mount"]
        if subprocess.run([*unshare, "true"]).returncode:
            pytest.skip("this user cannot mount a small disk")
        data_dir.mkdir()
        script = 'mount -t tmpfs -o size=1m small "$SMALL_DISK" && exec "$@"'
        again = [
            *unshare,
            "sh",
            "-c",
            script,
            "sh",
            sys.executable,
            "-m",
            "pytest",
            request.node.nodeid,
        ]
        subprocess.run(again, env=os.environ | {"SMALL_DISK": str(data_dir)}, check=True)
        return

    disk = Path(small_disk)
    api = start_app(data_dir=disk)
    rest, version = with_a_stream(api), ok(api.get("a"))["version"]
    with pytest.raises(OSError, match="No space"):
        (disk / "filler").write_bytes(bytes(2**20))
    weights = factories.weights(factories.descriptor(), seed=1)
    refused(api.upload("a", weights), 507, "storage_full", "disk is full")
    response = next(r for i in range(999) if not (r := api.open("a", f"s{i}")).is_success)
    refused(response, 507, "storage_full", "disk is full")

    api = start_app(data_dir=disk)
    assert ok(api.forward("a", x=X))["version"] == version
    (disk / "filler").unlink()
    assert_same_bits(ok(api.step("a", "s", X[3:, 0], 2))["y"], rest)


@pytest.mark.anyio
async def test_streams_that_come_and_go_leave_nothing_behind(data_dir):
    async with open_store(Settings(data_dir=data_dir)) as store:
        await store.replace_cell(CellRecord("a", "{}", ONE), b"one")
        sizes = []
        for round in range(20):
            now = NOW + round * REMEMBER_EXPIRED
            stream = record(deadline=now + 1)
            for i in range(400):
                await store.open_stream("a", f"{round:02}-{i}", stream, now)
                if i % 2:
                    await store.close_stream("a", f"{round:02}-{i}", stream)
            await store.expire(now + 2)
            sizes.append(next(data_dir.glob("*/data.mdb")).stat().st_size)
    assert sizes[-1] <= 1.1 * sizes[4]


@pytest.fixture
async def pinned(data_dir):
    """A store whose cell has three older versions, with a stream on each."""
    async with open_store(Settings(data_dir=data_dir)) as store:
        for digit in "456":
            await store.replace_cell(CellRecord("a", "{}", digit * 32), b"older")
            await store.open_stream("a", digit, record(version=digit * 32), NOW)
        await store.replace_cell(CellRecord("a", "{}", ONE), b"one")
        yield store


@pytest.fixture
def turns(pinned, monkeypatch):
    """From here on, each write transaction and each pause, with one stream to a page."""
    events, writing, sleep = [], stream_tables.StreamTables.writing, asyncio.sleep

    def write(tables):
        events.append("write")
        return writing(tables)

    def pause(seconds):
        events.extend(["pause"] * (seconds == embedded.PAUSE))

    monkeypatch.setattr(stream_tables, "PAGE", 1)
    monkeypatch.setattr(stream_tables.StreamTables, "writing", write)
    monkeypatch.setattr(time, "sleep", pause)
    monkeypatch.setattr(asyncio, "sleep", lambda seconds: pause(seconds) or sleep(0))
    return events


@pytest.mark.anyio
async def test_a_delete_lets_others_write_between_its_pages(pinned, turns):
    await pinned.delete_cell("a")
    assert turns == ["write", "pause"] * 3 + ["write"]


@pytest.mark.anyio
async def test_a_sweep_lets_others_write_between_its_pages_and_versions(pinned, turns):
    await pinned.expire(NOW + 11)
    assert await pinned.list_versions("a") == [ONE]
    assert turns == ["write", "pause"] * 5 + ["write"]


@pytest.mark.anyio
async def test_versions_in_use_cost_an_upload_no_turn(pinned, turns):
    await pinned.replace_cell(CellRecord("a", "{}", TWO), b"two")
    assert (len(await pinned.list_versions("a")), turns) == (4, ["write"])
