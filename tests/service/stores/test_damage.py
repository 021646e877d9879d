"""Damage costs only the streams that it touched, and is told to their callers and to the log."""

import asyncio
import random
import re
import shutil

import numpy as np
import pytest

from rnnserve.stores import open_store
from rnnserve.stores.cells import CellRecord
from rnnserve.stores.redis.scripts import PREFIX
from rnnserve.support.settings import Settings
from tests.service.api import assert_same_bits, ok, refused
from tests.service.stores.samples import (
    NOW,
    ONE,
    X,
    all_at,
    at,
    commit,
    record,
    rest_of_the_stream,
    with_a_stream,
)

PAGE = 4096


def flipped(data, place, bit=0x10):
    return data[:place] + bytes([data[place] ^ bit]) + data[place + 1 :]


def stream_file(data_dir):
    (path,) = data_dir.glob("*/data.mdb")
    return path


def overwrite(path, place, data):
    with path.open("r+b") as file:
        file.seek(place)
        file.write(data)


def flip_in_file(path, place, bit=0x10):
    overwrite(path, 0, flipped(path.read_bytes(), place, bit))


@pytest.fixture(params=["embedded", "redis"])
def kind(request):
    return request.param


@pytest.fixture
def settings(kind, request):
    return {"store": request.getfixturevalue("redis").url} if kind == "redis" else {}


@pytest.fixture
def api(settings, start_app):
    return start_app(**settings)


@pytest.fixture
def flip_a_bit(kind, request, settings, api, start_app, data_dir, tmp_path):
    """`flip_a_bit(ids, part, place)` does that in the store, and gives a new server on it.

    Part 0 is the header, and the others are the pieces.
    """

    def flip(ids, part, place):
        store = api.http.app_state["service"].store
        found = api.http.portal.call(store.read_streams, "a", [at(id, "") for id in ids])
        start_app(data_dir=tmp_path / "elsewhere")  # which stops the first
        for id, (header, pieces) in zip(ids, found, strict=True):
            stored = [header, *pieces][part]
            if kind == "redis":
                client = request.getfixturevalue("redis").client
                name = f"{PREFIX}{'pieces' if part else 'heads'}:a"
                field = f"{at(id, '')} {part}" if part else at(id, "")
                client.hset(name, field, flipped(client.hget(name, field), place))
            else:
                path = stream_file(data_dir)
                overwrite(path, 0, path.read_bytes().replace(stored, flipped(stored, place)))
        return start_app(**settings)

    return flip


# In the seq, the deadline, the checksum, the count of pieces, the version and the epoch; then in
# the state, the memo and the log.
@pytest.mark.parametrize(
    ("part", "place"),
    [(0, 0), (0, 23), (0, 32), (0, 40), (0, 50), (0, 79), (1, 2), (1, 60), (2, 3)],
)
def test_a_flipped_bit_costs_its_stream_alone(api, flip_a_bit, caplog, part, place):
    rest = with_a_stream(api)
    ok(api.open("a", "t"))
    ok(api.step("a", "t", -X[:3, 0], 1))
    ok(api.step("a", "t", -X[3:4, 0], 2))
    api = flip_a_bit("t", part, place)

    reply = ok(api.step_many("a", ["s", "t"], np.repeat(X[3:], 2, axis=1), [2, 3]))
    assert reply["seq"] == [2, None]
    assert_same_bits(reply["y"][:, 0], rest)
    refused(rest_of_the_stream(api, "t"), 410, "stream_lost", "damaged")
    refused(api.get("a/streams/u"), 404, "stream_not_found")
    assert caplog.text.count("stream 't' of cell 'a' is lost") == 1
    assert [stream["id"] for stream in ok(api.get("a/streams"))["streams"]] == ["s"]

    ok(api.open("a", "t"))
    assert api.delete("a/streams/t").status_code == 204
    refused(api.get("a/streams/t"), 404, "stream_not_found")


def test_a_damaged_stream_cannot_be_forked_and_its_id_is_free(api, flip_a_bit, caplog):
    with_a_stream(api)
    ok(api.open("a", "t"))
    ok(api.step("a", "t", -X[:3, 0], 1))
    api = flip_a_bit("st", 1, 0)
    refused(api.open("a", "u", fork_of="s"), 410, "stream_lost")
    assert ok(api.open("a", "t"))["seq"] == 0
    assert "stream 't' of cell 'a' is lost" in caplog.text


RUINS = {
    "empty": lambda path: path.write_bytes(b""),
    "missing": lambda path: path.unlink(),
    "garbage": lambda path: path.write_bytes(b"garbage" * 9999),
    "cut short": lambda path: path.write_bytes(path.read_bytes()[: 2 * PAGE + 100]),
    "first page zeroed": lambda path: overwrite(path, 0, bytes(PAGE)),
    "other pages zeroed": lambda path: overwrite(path, 2 * PAGE, bytes(path.stat().st_size)),
}


@pytest.mark.parametrize("ruin", RUINS)
def test_a_ruined_file_is_reported_and_the_cells_serve_on(
    start_app, data_dir, tmp_path, caplog, ruin
):
    with_a_stream(start_app())
    copy = shutil.copytree(data_dir, tmp_path / "copy")
    RUINS[ruin](stream_file(copy))
    api = start_app(data_dir=copy)
    assert "streams are lost" in caplog.text
    refused(rest_of_the_stream(api), 410, "stream_lost")
    ok(api.forward("a", x=X))
    ok(api.open("a", "s"))
    ok(start_app(data_dir=copy).get("a/streams/s"))


@pytest.fixture
async def latest(data_dir):
    """The records of a stopped store. Its file also holds earlier ones, and closed streams."""
    rng = random.Random(0)
    latest = {}
    async with open_store(Settings(data_dir=data_dir, sync=False)) as store:
        await store.replace_cell(CellRecord("a", "{}", ONE), b"one")
        for i in range(60):
            latest[f"s{i}"] = record(state=rng.randbytes(6000 if i % 10 == 0 else 400))
        await asyncio.gather(*(store.open_stream("a", at(id), latest[id], NOW) for id in latest))
        for id in rng.sample(list(latest), 30):
            later = record(1, state=rng.randbytes(len(latest[id].pieces[0])))
            await store.commit_streams("a", commit([id], [latest[id]], [later]))
            latest[id] = later
        await store.close_stream("a", at("s1"), latest["s1"].header)
    return latest | {"s1": None}


async def lost_streams(data_dir, latest):
    """Check that the others are as they were, and that the store works."""
    ids = list(latest)
    async with open_store(Settings(data_dir=data_dir)) as store:
        found = dict(zip(ids, await store.read_streams("a", all_at(ids)), strict=True))
        lost = [id for id in ids if found[id] != latest[id]]
        assert [found[id] for id in lost] == [None] * len(lost)
        assert set(await store.fates("a", all_at(lost))) <= {"damaged", "lost"}
        assert await store.open_stream("a", at("new"), record(), NOW) == "opened"
        assert await store.count_streams() == {"a": len(ids) - len(lost)}  # less s1, with the new
        assert await store.delete_cell("a")
    return lost


def pages_in_use(data):
    return range(len(data.rstrip(b"\0")) // PAGE + 1)


@pytest.mark.anyio
async def test_a_sound_file_is_not_repaired(latest, data_dir, caplog):
    assert await lost_streams(data_dir, latest) == []
    assert not caplog.records


@pytest.mark.anyio
async def test_a_zeroed_page_costs_the_streams_on_it_or_below_it(latest, data_dir, tmp_path):
    data = stream_file(data_dir).read_bytes()
    total_losses = 0
    for page in pages_in_use(data):
        copy = shutil.copytree(data_dir, tmp_path / f"copy{page}")
        overwrite(stream_file(copy), page * PAGE, bytes(PAGE))
        lost = await lost_streams(copy, latest)
        if len(lost) == len(latest) - 1:
            total_losses += 1
            continue
        for id in lost:
            (state,) = latest[id].pieces
            start = data.index(state)
            is_on_it = start // PAGE <= page <= (start + len(state)) // PAGE
            points_to_it = f"a/{at(id)}".encode() in data[page * PAGE : (page + 1) * PAGE]
            assert is_on_it or points_to_it
    assert total_losses == 4  # the two first pages, the list of tables, and the root of streams


@pytest.mark.anyio
async def test_a_file_cut_short_never_gives_an_earlier_state(latest, data_dir, tmp_path):
    data = stream_file(data_dir).read_bytes()
    losses = []
    for page in [*pages_in_use(data)[::3], len(data) // PAGE - 1]:
        copy = shutil.copytree(data_dir, tmp_path / f"copy{page}")
        stream_file(copy).write_bytes(data[: page * PAGE + 7])
        losses.append(len(await lost_streams(copy, latest)))
    assert losses == sorted(losses, reverse=True)
    assert (losses[0], losses[-1]) == (len(latest) - 1, 0)


@pytest.mark.anyio
async def test_a_page_that_is_zeroed_under_a_running_store_spares_the_others(
    latest, data_dir, caplog
):
    path = stream_file(data_dir)
    async with open_store(Settings(data_dir=data_dir)) as store:
        later = record(7)
        await store.replace_stream("a", at("s11"), latest["s11"].header, later)
        overwrite(path, path.read_bytes().index(later.header) // PAGE * PAGE, bytes(PAGE))
        assert await store.read_streams("a", all_at(["s11", "s9"])) == [None, latest["s9"]]
        assert await store.fates("a", all_at(["s11"])) == ["damaged"]
    assert "restart the server to repair it" in caplog.text
    assert "s11" in await lost_streams(data_dir, latest)


@pytest.mark.anyio
async def test_a_flipped_bit_in_the_size_of_an_entry_costs_that_entry(latest, data_dir, caplog):
    data = stream_file(data_dir).read_bytes()
    # Before each key come 8 bytes, which begin with the size of its value.
    for key in re.finditer(b"a/s11 owner.{8}" + re.escape(latest["s11"].header), data, re.DOTALL):
        flip_in_file(stream_file(data_dir), key.start() - 8)
    assert await lost_streams(data_dir, latest) == ["s11"]
    assert "repairing" in caplog.text


@pytest.mark.anyio
@pytest.mark.parametrize("page", [0, 1])
@pytest.mark.parametrize("bit", [0, 1, 2, 12, 63])
async def test_a_flipped_bit_in_the_number_of_a_commit_costs_nothing(latest, data_dir, page, bit):
    flip_in_file(stream_file(data_dir), page * PAGE + 144 + bit // 8, 1 << bit % 8)
    assert await lost_streams(data_dir, latest) == []
