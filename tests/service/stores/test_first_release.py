"""What the first release stored opens whole. `first_release/make.py` says what that is."""

import asyncio
import json
import tarfile
from contextlib import closing
from pathlib import Path

import msgpack
import numpy as np
import pytest

from rnnserve.stores import open_store
from rnnserve.stores.addresses import UNKNOWN_HOLDER
from rnnserve.stores.embedded.database.stream_folder import boot_id
from rnnserve.stores.embedded.folders import Presence
from rnnserve.stores.redis.scripts import PREFIX
from rnnserve.support.settings import Settings
from rnnserve.wire.problems import Problem
from tests.service.api import JSON, ok, refused
from tests.service.stores.samples import at, record, stored_versions

FILES = Path(__file__).with_name("first_release")
ANSWERS = json.loads((FILES / "answers.json").read_text())


def unpack(data_dir):
    with tarfile.open(FILES / "data.tar.xz") as archive:
        archive.extractall(data_dir, filter="data")
    return data_dir


@pytest.fixture(params=["embedded", "redis"])
def kind(request):
    return request.param


@pytest.fixture
def settings(kind, request, data_dir):
    if kind == "embedded":
        return {"data_dir": unpack(data_dir)}
    redis = request.getfixturevalue("redis")
    for command in msgpack.unpackb((FILES / "redis.msgpack").read_bytes()):
        redis.client.execute_command(*command)
    return {"store": redis.url}


def test_cells_and_streams_go_on_where_they_were(kind, settings, start_app):
    answers = ANSWERS[kind]
    start_app(**settings)
    api = start_app(**settings)  # the second start finds what the first has migrated
    cell = ok(api.get("a"))
    assert (cell["version"], cell["versions"]) == (answers["new"]["version"], versions(answers))
    for id in "old", "new":
        stream = ok(api.http.get(f"/v1/cells/a/streams/{id}"))
        assert {name: stream[name] for name in answers[id]} == answers[id]
    refused(api.get("a/streams/fork"), 404, "stream_not_found")

    x = answers["x"]
    assert ok(api.http.get("/v1/cells/a/streams/old"))["y"] == answers["step"]["y"][-1:]
    assert ok(api.step("a", "old", x, 1, JSON))["y"] == answers["step"]["y"]  # a repeat
    y = ok(api.step("a", "old", x, 2, JSON))["y"]
    np.testing.assert_allclose(y, answers["next"]["y"], atol=1e-6)  # this CPU may be another


def test_its_versions_can_be_rolled_back_to(kind, settings, start_app):
    old, new = (ANSWERS[kind][id]["version"] for id in ("old", "new"))
    api = start_app(**settings)
    (entry,) = ok(api.get("a"))["history"]
    assert (entry["version"], entry["created_at"]) == (new, None)
    api.serve("a")
    assert ok(api.http.post("/v1/cells/a/rollback"))["version"] == new
    assert ok(api.http.post("/v1/cells/a/rollback", json={"version": old}))["version"] == old
    assert ok(start_app(**settings).get("a"))["version"] == old


def versions(answers):
    return sorted(answers[id]["version"] for id in ("old", "new"))


@pytest.mark.anyio
async def test_so_does_what_the_store_knows_about_them(kind, settings):
    answers = ANSWERS[kind]
    current, owner = answers["new"]["version"], answers["new"]["owner"]
    keys = ",".join(f"key{i}:inference:{str(i) * 32}" for i in range(3))
    async with open_store(Settings(**settings, max_streams=8, keys=keys)) as store:
        assert (await store.read_cell("a")).file_versions == (current,)
        assert await store.fates("a", [at(id, UNKNOWN_HOLDER) for id in ("brief", "fork")]) == [
            "expired",
            None,
        ]
        assert await store.count_streams() == {"a": 2}
        await store.expire(answers["time"])
        assert await stored_versions(store, "a") == versions(answers)

        for id in "pqrs":
            assert await store.open_stream("a", at(id), record(version=current), 0) == "opened"
        third = record(version=current)
        assert await store.open_stream("a", at("t", owner), third, 0) == "over_share"

        await store.expire(answers["time"] + 2e9)
        assert await stored_versions(store, "a") == [current]


@pytest.mark.parametrize("rebooted", [False, True])
def test_streams_that_it_did_not_flush_are_trusted_until_a_reboot(
    start_app, data_dir, reboot, rebooted
):
    (unpack(data_dir) / "streams-v1" / "unsynced").write_bytes(boot_id())
    if rebooted:
        reboot()
    assert start_app().get("a/streams/old").status_code == (410 if rebooted else 200)


def test_its_streams_stay_where_they_are_while_it_runs(start_app, data_dir):
    its_server = Presence(unpack(data_dir) / "streams-v1" / "users")
    with closing(its_server), pytest.raises(Problem, match="earlier release"):
        start_app()
    ok(start_app().get("a/streams/old"))


def test_a_migration_that_finds_no_room_loses_nothing(disk, start_app):
    data_dir = unpack(disk.folder / "data")
    filler = disk.fill()
    with pytest.raises(Problem, match="cannot be used"):
        start_app(data_dir=data_dir)
    filler.unlink()
    api = start_app(data_dir=data_dir)
    ok(api.get("a/streams/old"))
    refused(api.get("a/streams/fork"), 404, "stream_not_found")


@pytest.mark.anyio
@pytest.mark.parametrize("kind", ["redis"])
async def test_replicas_that_start_together_move_each_stream_once_and_leave_nothing(
    settings, redis
):
    async def start():
        async with open_store(Settings(**settings)) as store:
            return await store.count_streams()

    assert await asyncio.gather(*(start() for _ in range(4))) == [{"a": 2}] * 4
    assert redis.client.get(f"{PREFIX}count") == b"2"
    assert redis.client.hvals(f"{PREFIX}users:a") == [b"1", b"1"]
    kinds = {key.decode().removeprefix(PREFIX).split(":")[0] for key in redis.client.scan_iter()}
    assert kinds.isdisjoint({"chores", "records", "headers", "ids", "due", "expired"})


@pytest.mark.parametrize("kind", ["redis"])
def test_a_stream_moves_to_its_recorded_owner(settings, redis, start_app):
    stored = redis.client.hget(f"{PREFIX}records:a", "old")
    redis.client.hset(f"{PREFIX}records:a", "old", stored[:132] + b"ann" + stored[135:])
    api = start_app(**settings, keys=f"ann:inference:{'1' * 32},bob:inference:{'2' * 32}")
    for secret, status in ("1", 200), ("2", 404):
        api.http.headers["authorization"] = f"Bearer {secret * 32}"
        assert api.get("a/streams/old").status_code == status
