"""A full store refuses what would grow it, loses nothing, and can still be emptied."""

import asyncio

import pytest

from rnnserve import startup
from rnnserve.stores import open_store
from rnnserve.stores.cells import CellRecord
from rnnserve.support.settings import Settings
from rnnserve.wire.problems import Problem
from tests import factories
from tests.service.api import assert_same_bits, ok, refused
from tests.service.stores.samples import (
    NOW,
    ONE,
    X,
    at,
    commit,
    record,
    rest_of_the_stream,
    with_a_stream,
)

STREAM = record(state=bytes(1000))


def first_refused_open(api):
    responses = (api.open("a", f"s{i}") for i in range(9999))
    return next(response for response in responses if not response.is_success)


def test_a_store_at_its_limit_refuses_and_loses_nothing(start_app):
    api = start_app(max_store_bytes=2**16)
    rest = with_a_stream(api)
    refused(first_refused_open(api), 507, "storage_full", "max_store_bytes")
    assert_same_bits(ok(rest_of_the_stream(start_app()))["y"], rest)


@pytest.mark.parametrize("sync", [True, False])
def test_a_full_disk_refuses_and_loses_nothing_and_allows_a_restart(disk, start_app, sync):
    settings = {"data_dir": disk.folder, "sync": sync}
    api = start_app(**settings)
    rest = with_a_stream(api)
    cell = api.serve("a")
    with startup.prepared(Settings(data_dir=disk.folder / "other"), {"a": cell}):
        pass
    filler = disk.fill()
    weights = factories.weights(factories.descriptor(), seed=1)
    refused(api.upload("a", weights), 507, "storage_full", "disk is full")
    refused(first_refused_open(api), 507, "storage_full", "disk is full")

    start_app()  # which stops the first
    disk.fill()
    for folder in disk.folder, disk.folder / "other":  # the cell was uploaded, or came from a file
        with startup.prepared(Settings(data_dir=folder, sync=sync), {"a": cell}):
            pass
    api = start_app(**settings)
    assert ok(api.forward("a", x=X))["version"] == cell.version
    filler.unlink()
    assert_same_bits(ok(rest_of_the_stream(api))["y"], rest)


async def open_until_full(store, prefix):
    """Returns the ids that it opened."""
    ids = []
    while True:
        more = [f"{prefix}{len(ids) + i}" for i in range(32)]
        opens = (store.open_stream("a", at(id), STREAM, NOW) for id in more)
        outcomes = await asyncio.gather(*opens, return_exceptions=True)
        ids += [id for id, outcome in zip(more, outcomes, strict=True) if outcome == "opened"]
        if refusals := {outcome.code for outcome in outcomes if outcome != "opened"}:
            assert refusals == {"storage_full"}
            return ids


async def close_all(store, ids):
    assert all(
        await asyncio.gather(*(store.close_stream("a", at(id), STREAM.header) for id in ids))
    )


async def expire_all(store, ids):
    await store.expire(NOW + 10)
    await store.expire(NOW + 9999)  # and forget them


async def delete_the_cell(store, ids):
    assert await store.delete_cell("a")


@pytest.mark.anyio
@pytest.mark.parametrize("remove", [close_all, expire_all, delete_the_cell])
@pytest.mark.parametrize("limit", ["max_store_bytes", "disk"])
async def test_a_full_store_can_be_emptied_and_filled_again(request, data_dir, limit, remove):
    if limit == "disk":
        disk = request.getfixturevalue("disk")
        settings = Settings(data_dir=disk.folder, sync=False)
    else:
        settings = Settings(data_dir=data_dir, max_store_bytes=2**20, sync=False)
    async with open_store(settings) as store:
        await store.replace_cell(CellRecord("a", "{}", ONE), b"one")
        ids = await open_until_full(store, "p")
        assert len(ids) > 400
        filler = disk.fill() if limit == "disk" else None
        # Steps that write no more than was there use up the free pages, if anything does.
        for _ in range(3):
            try:
                await store.commit_streams(
                    "a", commit(ids, [STREAM] * len(ids), [STREAM] * len(ids))
                )
            except Problem as problem:
                assert problem.code == "storage_full"  # noqa: PT017
        await remove(store, ids)
        assert sum((await store.count_streams()).values()) == 0
        if remove is delete_the_cell:
            if filler:
                filler.unlink()
            await store.replace_cell(CellRecord("a", "{}", ONE), b"one")
        assert len(await open_until_full(store, "q")) > 0.9 * len(ids)
