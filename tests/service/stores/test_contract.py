"""The contract of `Store`. Every store is a parameter of the `store` fixture."""

import pytest

from rnnserve.stores import open_store
from rnnserve.stores.cells import CellRecord, HistoryEntry, Inventory
from rnnserve.stores.embedded.journal.journal import Journal
from rnnserve.stores.records import Header, Record
from rnnserve.stores.streams import REMEMBER_EXPIRED, Commit
from rnnserve.support.settings import Settings
from tests.service.stores.samples import (
    NOW,
    ONE,
    TWO,
    all_at,
    at,
    commit,
    logged,
    record,
    stored_versions,
)

pytestmark = pytest.mark.anyio


@pytest.fixture(params=["embedded", "embedded, unsynced", "embedded, journal full", "redis"])
def store_settings(request, data_dir, monkeypatch):
    if "journal full" in request.param:
        monkeypatch.setattr(Journal, "append", lambda *_: False)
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
    history = HistoryEntry(ONE, 3, 6), HistoryEntry(TWO, 3, 6, NOW + 0.1, key="ops")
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
    history = HistoryEntry(ONE, 3, 6), HistoryEntry(TWO, 3, 6)
    await store.replace_cell(CellRecord("a", "{}", TWO), b"two", history)
    await store.expire(NOW)
    assert await store.read_version("a", ONE) == b"one"
    await store.drop_spares([("a", ONE), ("a", TWO), ("a", ONE), ("absent", ONE)])
    assert await stored_versions(store, "a") == [TWO]


async def test_the_revision_follows_cells_and_versions_and_no_step(store):
    async def revises(change):
        before = await store.revision()
        await change
        return await store.revision() != before

    assert not await revises(store.open_stream("a", at("p"), record(), NOW))
    assert not await revises(store.commit_streams("a", commit(["p"], [record()], [record(1)])))
    assert await revises(store.replace_cell(CellRecord("a", "{}", TWO), b"two"))
    assert not await revises(store.expire(NOW))
    assert not await revises(store.expire(NOW))
    await store.close_stream("a", at("p"), record(1).header)
    assert await revises(store.expire(NOW))
    assert await revises(store.create_cell(CellRecord("b", "{}")))
    assert await revises(store.delete_cell("b"))


async def test_a_commit_moves_only_the_streams_that_are_as_they_were_read(store):
    for id in "pqr":
        assert await store.open_stream("a", at(id), record(), NOW) == "opened"
    before = [record(), record(seq=1), record(epoch=6), record()]
    assert await store.commit_streams("a", commit("pqrs", before, [record(2)] * 4)) == [1, 2, 3]
    assert await store.read_streams("a", all_at("pqrs")) == [record(2), record(), record(), None]
    assert [await store.close_stream("a", at("p"), record(seq).header) for seq in (0, 2)] == [
        False,
        True,
    ]
    assert await store.fates("a", all_at(["p"])) == [None]


async def test_a_log_grows_until_a_checkpoint_replaces_it(store, store_settings):
    stream = record()
    await store.open_stream("a", at("p"), stream, NOW)
    for piece in b"one", b"two", None, b"three", b"", b"four":
        header = Header.unpack(stream.header)
        if piece is None:
            later = record(header.seq + 1, state=b"checkpoint")
        elif piece:
            later = logged(stream, piece)
        else:
            later = Record(header._replace(deadline=NOW + 99).pack(), stream.pieces)
        pieces = [b"" if piece == b"" else later.pieces[-1]]
        change = Commit(all_at("p"), [stream.header], [later.header], pieces)
        assert await store.commit_streams("a", change) == []
        assert await store.read_headers("a", all_at("pq")) == [later.header, None]
        assert await store.read_streams("a", all_at("p")) == [later]
        stream = later
    assert stream.pieces == [b"checkpoint", b"three", b"four"]


async def test_an_id_that_is_opened_again_inherits_no_step(store):
    for _ in range(2):
        assert await store.open_stream("a", at("p"), record(), NOW) == "opened"
        assert await store.read_streams("a", all_at("p")) == [record()]
        stepped = logged(record(), b"input")
        await store.commit_streams("a", commit("p", [record()], [stepped]))
        assert await store.close_stream("a", at("p"), stepped.header)


async def test_a_replaced_stream_keeps_its_new_version_and_frees_the_old(store):
    await store.open_stream("a", at("p"), record(), NOW)
    stepped = logged(record(), b"input")
    await store.commit_streams("a", commit("p", [record()], [stepped]))
    moved = record(1, version=TWO)
    assert await store.replace_stream("a", at("p"), stepped.header, moved) == "no_version"
    await store.replace_cell(CellRecord("a", "{}", TWO), b"two")
    assert await store.replace_stream("a", at("p"), record().header, moved) == "changed"
    assert await store.replace_stream("a", at("p"), stepped.header, moved) == "replaced"
    assert await store.read_streams("a", all_at("p")) == [moved]
    await store.replace_cell(CellRecord("a", "{}", "3" * 32), b"three")
    await store.expire(NOW)
    assert await stored_versions(store, "a") == [TWO, "3" * 32]
    assert await store.count_streams() == {"a": 1}


async def test_opens_that_are_refused(store):
    assert await store.open_stream("a", at("p"), record(version=TWO), NOW) == "no_version"
    assert await store.open_stream("b", at("p"), record(), NOW) == "no_version"
    outcomes = [await store.open_stream("a", at(id), record(), NOW) for id in "ppqrs"]
    assert outcomes == ["opened", "exists", "opened", "opened", "full"]
    later = record(deadline=NOW + 99)
    assert [await store.open_stream("a", at(id), later, NOW + 10) for id in "ps"] == ["opened"] * 2
    await store.expire(NOW + 11)
    assert await store.read_streams("a", all_at("pqs")) == [later, None, later]
    assert await store.count_streams() == {"a": 2}


async def test_a_version_stays_while_a_stream_uses_it(store):
    for id in "pq":
        await store.open_stream("a", at(id), record(), NOW)
    await store.replace_cell(CellRecord("a", "{}", TWO), b"two")
    await store.close_stream("a", at("p"), record().header)
    await store.expire(NOW)
    assert await stored_versions(store, "a") == [ONE, TWO]
    await store.create_cell(CellRecord("b", "{}"))
    listed = [(each.versions, each.in_use) for each in await store.list_inventories()]
    assert listed == [([ONE, TWO], {ONE}), ([], set())]
    assert await store.are_in_use([("a", ONE), ("a", TWO), ("c", ONE)]) == [True, False, False]
    await store.expire(NOW + 10)
    assert await stored_versions(store, "a") == [TWO]
    assert await store.open_stream("a", at("r"), record(), NOW) == "no_version"


async def test_expiry_follows_the_latest_deadline_and_is_remembered_for_a_while(store):
    for id in "pq":
        await store.open_stream("a", at(id), record(), NOW)
    stepped = record(1, deadline=NOW + 20)
    await store.commit_streams("a", commit(["q"], [record()], [stepped]))
    await store.expire(NOW + 15)
    assert await store.read_streams("a", all_at("pq")) == [None, stepped]
    assert await store.fates("a", all_at("pr")) == ["expired", None]
    await store.expire(NOW + 25)
    await store.expire(NOW + 16 + REMEMBER_EXPIRED)
    assert await store.fates("a", all_at("pq")) == [None, "expired"]


async def test_streams_are_listed_in_order_and_end_with_their_cell(store):
    await store.replace_cell(CellRecord("a.b", "{}", ONE), b"one")
    for cell, id in ("a", "q"), ("a", "p"), ("a.b", "r"):
        await store.open_stream(cell, at(id), record(), NOW)
    header = record().header
    assert await store.list_streams("a", "", 9) == [(at("p"), header), (at("q"), header)]
    assert await store.list_streams("a", "", 1) == [(at("p"), header)]
    assert await store.list_streams("a", at("p"), 9) == [(at("q"), header)]
    await store.delete_cell("a")
    await store.replace_cell(CellRecord("a", "{}", ONE), b"one")
    assert await store.read_streams("a", all_at("pq")) == [None, None]
    outcomes = [await store.open_stream("a.b", at(id), record(), NOW) for id in "rstu"]
    assert outcomes == ["exists", "opened", "opened", "full"]
    assert await store.count_streams() == {"a": 0, "a.b": 3}


async def test_the_last_quarter_of_max_streams_is_for_keys_within_their_share(store_settings):
    keys = f"greedy:inference:{'1' * 32},modest:inference:{'2' * 32}"
    async with open_store(Settings(**store_settings, max_streams=8, keys=keys)) as store:

        async def outcomes(owner, cell, ids):
            return [await store.open_stream(cell, at(id, owner), record(), NOW) for id in ids]

        for cell in "ab":
            await store.replace_cell(CellRecord(cell, "{}", ONE), b"one")
        assert await outcomes("greedy", "a", "pqr") == ["opened"] * 3
        assert await outcomes("greedy", "b", "pqrs") == ["opened"] * 3 + ["over_share"]
        assert await outcomes("modest", "a", "stu") == ["opened", "opened", "full"]

        await store.delete_cell("b")
        await store.close_stream("a", at("p", "greedy"), record().header)
        assert await outcomes("modest", "a", "uvw") == ["opened", "opened", "over_share"]
        assert await outcomes("greedy", "a", "wx") == ["opened", "opened"]
