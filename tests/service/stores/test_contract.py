"""The contract of `Store`. Every store is a parameter of the `store` fixture."""

import pytest

from rnnserve.stores import open_store, records
from rnnserve.stores.cells import CellRecord, HistoryEntry, Inventory
from rnnserve.stores.streams import REMEMBER_EXPIRED
from rnnserve.support.settings import Settings
from tests.service.stores.samples import NOW, ONE, TWO, record

pytestmark = pytest.mark.anyio


@pytest.fixture(params=["embedded", "embedded, unsynced", "redis"])
def store_settings(request, data_dir):
    if request.param == "redis":
        return {"store": request.getfixturevalue("redis").url}
    return {"data_dir": data_dir, "sync": "unsynced" not in request.param}


@pytest.fixture
async def store(store_settings):
    async with open_store(Settings(**store_settings, max_streams=3)) as store:
        await store.replace_cell(CellRecord("a", "{}", ONE), b"one")
        yield store


async def test_cells(store):
    bare = CellRecord("b", "{ }")
    assert [await store.create_cell(bare) for _ in range(2)] == [True, False]
    assert await store.list_cells() == [CellRecord("a", "{}", ONE), bare]

    filled = CellRecord("b", "{ }", TWO, file_versions=(TWO, ONE))
    assert await store.replace_cell(filled, b"two")
    assert (await store.read_cell("b"), await store.read_version("b", TWO)) == (filled, b"two")
    assert [await store.delete_cell("b") for _ in range(2)] == [True, False]
    assert (await store.read_cell("b"), await store.read_version("b", TWO)) == (None, None)


async def test_a_cell_is_replaced_only_if_it_is_as_expected(store):
    first = await store.read_inventory("a")
    second = CellRecord("a", "{}", TWO)
    history = HistoryEntry(ONE, 3), HistoryEntry(TWO, 3, NOW + 0.1, key="ops")
    stale = (
        Inventory.absent("a"),
        first._replace(record=second),
        first._replace(history=history),
    )
    for expected in stale:
        assert not await store.replace_cell(second, b"two", history, expected=expected)
    assert not await store.replace_cell(second, None, history)  # which is not stored
    assert await store.read_inventory("a") == first

    assert await store.replace_cell(second, b"two", history, expected=first)
    assert await store.read_inventory("a") == Inventory(second, history, [ONE, TWO], set())
    await store.delete_cell("a")
    assert not await store.replace_cell(second, b"two", expected=first)
    assert await store.replace_cell(second, b"two", expected=Inventory.absent("a"))


async def test_the_history_keeps_spares_until_they_are_dropped(store):
    history = HistoryEntry(ONE, 3), HistoryEntry(TWO, 3)
    await store.replace_cell(CellRecord("a", "{}", TWO), b"two", history)
    await store.expire(NOW)
    assert await store.read_version("a", ONE) == b"one"
    await store.drop_spares([("a", ONE), ("a", TWO), ("a", ONE), ("absent", ONE)])
    assert await store.list_versions("a") == [TWO]


async def test_the_revision_follows_cells_and_versions_and_no_step(store):
    async def revises(change):
        before = await store.revision()
        await change
        return await store.revision() != before

    assert not await revises(store.open_stream("a", "p", record(), NOW))
    assert not await revises(store.commit_streams("a", ["p"], [record()], [record(1)]))
    assert await revises(store.replace_cell(CellRecord("a", "{}", TWO), b"two"))
    assert not await revises(store.expire(NOW))
    assert not await revises(store.expire(NOW))
    await store.close_stream("a", "p", record(1))
    assert await revises(store.expire(NOW))
    assert await revises(store.create_cell(CellRecord("b", "{}")))
    assert await revises(store.delete_cell("b"))


async def test_a_commit_moves_only_the_streams_that_are_as_they_were_read(store):
    for id in "pqr":
        assert await store.open_stream("a", id, record(), NOW) == "opened"
    before = [record(), record(seq=1), record(epoch=6), record()]
    assert await store.commit_streams("a", list("pqrs"), before, [record(2)] * 4) == [1, 2, 3]
    assert await store.read_streams("a", list("pqrs")) == [record(2), record(), record(), None]
    assert [await store.close_stream("a", "p", record(seq)) for seq in (0, 2)] == [False, True]
    assert await store.fates("a", ["p"]) == [None]


async def test_opens_that_are_refused(store):
    assert await store.open_stream("a", "p", record(version=TWO), NOW) == "no_version"
    assert await store.open_stream("b", "p", record(), NOW) == "no_version"
    outcomes = [await store.open_stream("a", id, record(), NOW) for id in "ppqrs"]
    assert outcomes == ["opened", "exists", "opened", "opened", "full"]
    later = record(deadline=NOW + 99)
    assert [await store.open_stream("a", id, later, NOW + 10) for id in "ps"] == ["opened"] * 2
    await store.expire(NOW + 11)
    assert await store.read_streams("a", list("pqs")) == [later, None, later]
    assert await store.count_streams() == {"a": 2}


async def test_a_version_stays_while_a_stream_uses_it(store):
    for id in "pq":
        await store.open_stream("a", id, record(), NOW)
    await store.replace_cell(CellRecord("a", "{}", TWO), b"two")
    await store.close_stream("a", "p", record())
    await store.expire(NOW)
    assert await store.list_versions("a") == [ONE, TWO]
    await store.create_cell(CellRecord("b", "{}"))
    listed = [(each.versions, each.in_use) for each in await store.list_inventories()]
    assert listed == [([ONE, TWO], {ONE}), ([], set())]
    assert await store.are_in_use([("a", ONE), ("a", TWO), ("c", ONE)]) == [True, False, False]
    await store.expire(NOW + 10)
    assert await store.list_versions("a") == [TWO]
    assert await store.open_stream("a", "r", record(), NOW) == "no_version"


async def test_expiry_follows_the_latest_deadline_and_is_remembered_for_a_while(store):
    for id in "pq":
        await store.open_stream("a", id, record(), NOW)
    stepped = record(1, deadline=NOW + 20)
    await store.commit_streams("a", ["q"], [record()], [stepped])
    await store.expire(NOW + 15)
    assert await store.read_streams("a", list("pq")) == [None, stepped]
    assert await store.fates("a", list("pr")) == ["expired", None]
    await store.expire(NOW + 25)
    await store.expire(NOW + 16 + REMEMBER_EXPIRED)
    assert await store.fates("a", list("pq")) == [None, "expired"]


async def test_streams_are_listed_in_order_and_end_with_their_cell(store):
    await store.replace_cell(CellRecord("a.b", "{}", ONE), b"one")
    for cell, id in ("a", "q"), ("a", "p"), ("a.b", "r"):
        await store.open_stream(cell, id, record(), NOW)
    header = record()[: records.HEADER_SIZE]
    assert await store.list_streams("a", "", 9) == [("p", header), ("q", header)]
    assert await store.list_streams("a", "", 1) == [("p", header)]
    assert await store.list_streams("a", "p", 9) == [("q", header)]
    await store.delete_cell("a")
    await store.replace_cell(CellRecord("a", "{}", ONE), b"one")
    assert await store.read_streams("a", list("pq")) == [None, None]
    outcomes = [await store.open_stream("a.b", id, record(), NOW) for id in "rstu"]
    assert outcomes == ["exists", "opened", "opened", "full"]
    assert await store.count_streams() == {"a": 0, "a.b": 3}


async def test_the_last_quarter_of_max_streams_is_for_keys_within_their_share(store_settings):
    keys = f"greedy:inference:{'1' * 32},modest:inference:{'2' * 32}"
    async with open_store(Settings(**store_settings, max_streams=8, keys=keys)) as store:

        async def outcomes(owner, cell, ids):
            return [await store.open_stream(cell, id, record(owner=owner), NOW) for id in ids]

        for cell in "ab":
            await store.replace_cell(CellRecord(cell, "{}", ONE), b"one")
        assert await outcomes("greedy", "a", "pqr") == ["opened"] * 3
        assert await outcomes("greedy", "b", "pqrs") == ["opened"] * 3 + ["over_share"]
        assert await outcomes("modest", "a", "stu") == ["opened", "opened", "full"]

        await store.delete_cell("b")
        await store.close_stream("a", "p", record(owner="greedy"))
        assert await outcomes("modest", "a", "uvw") == ["opened", "opened", "over_share"]
        assert await outcomes("greedy", "a", "wx") == ["opened", "opened"]
