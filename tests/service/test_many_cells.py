"""What a request for one cell, or for the list, does with all the others."""

import threading
from unittest.mock import Mock

import pytest

from rnnserve.models.kinds import Outline
from rnnserve.service import Service
from rnnserve.stores import open_store
from rnnserve.stores.embedded.cell_files import CellFiles
from rnnserve.support.keys import ANYONE
from rnnserve.support.settings import Settings
from rnnserve.wire.problems import Problem
from rnnserve.wire.requests import OpenStream
from tests.service.test_chores import LSTM, NEW, OLD

pytestmark = pytest.mark.anyio


@pytest.fixture
async def worker(data_dir):
    """Without its periodic chores, and with room for one more cell."""
    async with open_store(settings := Settings(data_dir=data_dir, max_cells=4)) as store:
        worker = Service(settings, store)
        for name in "abc":
            await worker.releases.put(name, OLD.to_bytes())
        yield worker


def spy(monkeypatch, owner, name):
    """Each call's last argument, and whether it came on the loop."""
    calls, original = [], getattr(owner, name)

    def call(*arguments):
        calls.append((arguments[-1], threading.get_ident() == loop))
        return original(*arguments)

    loop = threading.get_ident()
    monkeypatch.setattr(owner, name, call)
    return calls


def leftovers(data_dir):
    return list(data_dir.glob("cells/**/.*"))


async def test_a_change_lists_once_and_cleans_only_its_cell(worker, data_dir, monkeypatch):
    await worker.streams.open("b", "s", OpenStream(), ANYONE)
    await worker.releases.put("b", NEW.to_bytes())
    listings, cleaned = (spy(monkeypatch, CellFiles, name) for name in ("names", "clean"))
    await worker.releases.put("c", NEW.to_bytes())
    monkeypatch.setattr("rnncell.weight_shapes", weighed := Mock())
    await worker.releases.set_weights("a", NEW.weights())
    assert leftovers(data_dir) == []
    await worker.releases.delete("c")
    assert (len(listings), [name for name, _ in cleaned]) == (2, ["c", "a"])
    assert (leftovers(data_dir), weighed.call_count) == ([], 0)


async def test_room_that_another_worker_takes_during_an_upload_is_gone(worker, monkeypatch):
    other, read_cell = Service(worker.settings, worker.store), worker.store.read_cell

    async def read_late(name):
        await other.releases.create("d", LSTM)
        return await read_cell(name)

    monkeypatch.setattr(worker.store, "read_cell", read_late)
    with pytest.raises(Problem, match="max_cells"):
        await worker.releases.put("e", NEW.to_bytes())


async def test_the_sweep_removes_what_crashes_left_and_strays_are_no_cells(worker, data_dir):
    files = CellFiles(data_dir / "cells")
    files.discard("a")
    files.discard_version("b", OLD.version)
    (unfinished := files.weights_path("d", OLD.version).parent).mkdir()
    (unfinished / ".half.tmp").touch()
    files.weights_path("e", OLD.version).parent.touch()
    (files.root / "notes").touch()
    assert len(leftovers(data_dir)) == 3
    await worker.expire()
    assert leftovers(data_dir) == []
    assert [cell["name"] for cell in await worker.catalogue.show_all()] == ["b", "c"]
    assert await worker.store.count_streams() == {"b": 0, "c": 0}


async def test_the_list_is_made_off_the_loop(worker, monkeypatch):
    shown = [await worker.catalogue.show(name) for name in "abc"]
    steps = (CellFiles, "read"), (CellFiles, "versions"), (Outline, "described")
    calls = [spy(monkeypatch, *step) for step in steps]
    assert await worker.catalogue.show_all() == shown
    assert [[on_loop for _, on_loop in each] for each in calls] == [[False] * 3] * 3
