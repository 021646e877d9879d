"""The embedded store's journal: going round, several workers, torn writes and damage."""

import asyncio
import random
import shutil
from contextlib import closing

import pytest

from rnnserve.stores import open_store
from rnnserve.stores.cells import CellRecord
from rnnserve.stores.embedded.journal import journal, ring, write_back
from rnnserve.support.settings import Settings
from tests.service.stores.samples import (
    NOW,
    ONE,
    all_at,
    another_worker,
    at,
    commit,
    logged,
    record,
)
from tests.service.stores.test_damage import flip_in_file, overwrite

pytestmark = pytest.mark.anyio

CAPACITY = 2**18
IDS = "pqrstuvw"


@pytest.fixture
async def store(data_dir):
    settings = Settings(data_dir=data_dir, max_store_bytes=CAPACITY, sync=False)
    async with open_store(settings) as store:
        await store.replace_cell(CellRecord("a", "{}", ONE), b"one")
        await asyncio.gather(*(store.open_stream("a", at(id), record(), NOW) for id in IDS))
        yield store


def journal_in(data_dir):
    return data_dir / "streams-v2" / "journal"


async def step(store, latest, ids, pieces):
    before = [latest[id] for id in ids]
    after = list(map(logged, before, pieces, strict=True))
    assert await store.commit_streams("a", commit(ids, before, after)) == []
    latest.update(zip(ids, after, strict=True))


async def after_a_restart(data_dir):
    async with open_store(Settings(data_dir=data_dir)) as store:
        return dict(zip(IDS, await store.read_streams("a", all_at(IDS)), strict=True))


@pytest.mark.parametrize("most_trails", [3, 1000])
async def test_workers_agree_however_often_it_goes_round(
    store, data_dir, tmp_path, monkeypatch, most_trails
):
    monkeypatch.setattr(journal, "MOST_TRAILS", most_trails)
    rng = random.Random(0)
    latest = dict.fromkeys(IDS, record())
    written = 0
    async with another_worker(store) as second, another_worker(store) as sleeper:
        await step(sleeper, latest, "vw", [b"seldom", b"stepped"])
        while written < 5 * CAPACITY:
            ids = rng.sample(IDS[:6], 3)
            before = [latest[id] for id in ids]
            after = [
                logged(each, rng.randbytes(900))
                if len(each.pieces) < 5 and rng.random() < 0.8
                else record(written, state=rng.randbytes(4000))
                for each in before
            ]
            worker = rng.choice([store, second])
            assert await worker.commit_streams("a", commit(ids, before, after)) == []
            latest.update(zip(ids, after, strict=True))
            written += sum(len(each.pieces[-1]) for each in after)
            await asyncio.sleep(0.001)
            reader = rng.choice([store, second])
            assert await reader.read_streams("a", all_at(IDS)) == list(latest.values())
        assert await sleeper.read_streams("a", all_at(IDS)) == list(latest.values())
        await asyncio.gather(*filter(None, [store._write_back._task, second._write_back._task]))
        assert store._journal.start > 2 * CAPACITY
        assert journal_in(data_dir).stat().st_size <= CAPACITY
        assert await after_a_restart(shutil.copytree(data_dir, tmp_path / "killed")) == latest
    assert journal_in(data_dir).stat().st_size == 0


async def test_streams_that_keep_stepping_are_never_written_twice(store, monkeypatch):
    monkeypatch.setattr(store._tables, "put", None)
    before = record()
    for seq in range(1, 300):
        after = record(seq, state=bytes(3000))
        assert await store.commit_streams("a", commit("p", [before], [after])) == []
        before = after
        await (store._write_back._task or asyncio.sleep(0))
    monkeypatch.undo()
    assert store._journal.start > 3 * CAPACITY


async def test_an_idle_journal_is_emptied_of_closed_streams_inputs(store, data_dir, monkeypatch):
    latest = dict.fromkeys(IDS, record())
    await step(store, latest, "pq", [b"a secret", b"other"])
    assert await store.close_stream("a", at("p"), latest["p"].header)
    monkeypatch.setattr(write_back, "IDLE_SECONDS", 0)
    for _ in range(2):
        await store.expire(NOW)
    assert not any(b"a secret" in path.read_bytes() for path in data_dir.glob("streams-v2/*.mdb"))
    assert journal_in(data_dir).stat().st_size == 0
    await step(store, latest, "q", [b"more"])
    assert await store.read_streams("a", all_at("pq")) == [None, latest["q"]]


@pytest.fixture
async def killed(store, data_dir, tmp_path):
    """`await killed(is_flushed)` gives a copy after three commits, and the streams after each."""

    async def copy(is_flushed):
        latest = dict.fromkeys(IDS, record())
        history = [latest.copy()]
        for ids in "pq", "rs", "tu":
            await step(store, latest, ids, [f"input of {id}".encode() for id in ids])
            history.append(latest.copy())
        if is_flushed:
            await store.expire(NOW)
        return shutil.copytree(data_dir, tmp_path / "killed"), history

    return copy


async def test_a_torn_entry_ends_the_journal_for_good(killed, tmp_path, caplog):
    folder, history = await killed(is_flushed=False)
    path = journal_in(folder)
    overwrite(path, path.read_bytes().index(b"input of s"), b"\0")
    async with open_store(Settings(data_dir=folder)) as store:
        latest = history[1]
        assert await store.read_streams("a", all_at(IDS)) == list(latest.values())
        # This is as long as the torn entry, so the third follows it exactly.
        await step(store, latest, "rs", [b"other to r", b"other to s"])
        again = shutil.copytree(folder, tmp_path / "again")
    assert await after_a_restart(again) == latest
    assert not caplog.records


@pytest.mark.parametrize(("part", "lost"), [("piece", "s"), ("header", "rs")])
async def test_damage_to_a_flushed_entry_costs_only_its_streams(killed, part, lost):
    folder, history = await killed(is_flushed=True)
    path = journal_in(folder)
    header, pieces = history[-1]["s"]
    flip_in_file(path, path.read_bytes().index(pieces[-1] if part == "piece" else header))
    assert await after_a_restart(folder) == history[-1] | dict.fromkeys(lost)
    async with open_store(Settings(data_dir=folder)) as store:
        assert set(await store.fates("a", all_at(lost))) == {"damaged"}


async def test_an_entry_that_has_lost_its_names_is_reported_and_passed_over(killed, caplog):
    folder, history = await killed(is_flushed=True)
    path = journal_in(folder)
    flip_in_file(path, path.read_bytes().index(at("s").encode()))
    assert await after_a_restart(folder) == history[-1] | dict.fromkeys("rs", record())
    assert "may have lost their latest steps" in caplog.text


@pytest.mark.parametrize(
    ("part", "in_place_of_s"), [("piece", None), ("header", None), ("names", record())]
)
async def test_damage_that_the_marks_are_behind_on_costs_no_later_step(
    store, data_dir, tmp_path, part, in_place_of_s
):
    marks = journal_in(data_dir).with_name("journal-marks")
    marks_on_disk = marks.read_bytes()  # after a power cut, they are seconds old
    latest = dict.fromkeys(IDS, record())
    async with another_worker(store, sync=True) as careful:
        for id in "pqstu":
            await step(careful, latest, id, [f"input of {id}".encode()])
        folder = shutil.copytree(data_dir, tmp_path / "cut")
    (folder / marks.relative_to(data_dir)).write_bytes(marks_on_disk)
    parts = {"piece": b"input of s", "header": latest["s"].header, "names": at("s").encode()}
    flip_in_file(journal_in(folder), journal_in(folder).read_bytes().index(parts[part]))
    assert await after_a_restart(folder) == latest | {"s": in_place_of_s}


@pytest.mark.parametrize("mark", [ring.FREE, ring.START, ring.FLUSHED, ring.END])
async def test_a_flipped_bit_in_a_position_among_the_marks_costs_nothing(killed, tmp_path, mark):
    folder, history = await killed(is_flushed=True)
    for bit in 0, 1, 6, 10, 18, 63:
        copy = shutil.copytree(folder, tmp_path / f"bit{bit}")
        marks = journal_in(copy).with_name("journal-marks")
        flip_in_file(marks, 8 * mark + bit // 8, 1 << bit % 8)
        async with asyncio.timeout(60), open_store(Settings(data_dir=copy)) as store:
            latest = history[-1].copy()
            await step(store, latest, "p", [b"more"])
            again = shutil.copytree(copy, tmp_path / f"again{bit}")
        assert await after_a_restart(again) == latest


@pytest.mark.parametrize("garbage", [bytes(16), b"garbage!" * 2, bytes(48), b"\xff" * 48])
async def test_marks_that_are_past_mending_are_reported(killed, caplog, garbage):
    folder, history = await killed(is_flushed=True)
    overwrite(journal_in(folder).with_name("journal-marks"), 0, garbage)
    assert await after_a_restart(folder) == history[0]
    assert "the steps in it are lost" in caplog.text


async def test_a_death_while_it_is_emptied_is_no_damage(store, data_dir, tmp_path, caplog):
    latest = dict.fromkeys(IDS, record())
    await step(store, latest, "pq", [b"one", b"other"])
    await store._write_back._give_up_before(store._journal.position)
    folder = shutil.copytree(data_dir, tmp_path / "killed")
    with closing(ring.Ring(journal_in(folder).parent)) as left:
        left.marks[ring.START] = 2 * CAPACITY
    assert await after_a_restart(folder) == latest
    assert not caplog.records


async def test_a_repair_of_the_database_keeps_the_steps_in_the_journal(killed, caplog):
    folder, history = await killed(is_flushed=True)
    flip_in_file(folder / "streams-v2" / "data.mdb", 144, 2)
    assert await after_a_restart(folder) == history[-1]
    assert "repairing" in caplog.text


async def test_a_flush_that_fails_leaves_its_steps_unconfirmed(store, monkeypatch):
    def fail(descriptor):
        raise OSError("the disk is failing")

    async with another_worker(store, sync=True) as careful:
        with monkeypatch.context() as patch:
            patch.setattr(ring, "flush_data", fail)
            with pytest.raises(Exception, match="did not confirm") as caught:
                await careful.commit_streams("a", commit("p", [record()], [record(1)]))
    assert caught.value.code == "outcome_unknown"
