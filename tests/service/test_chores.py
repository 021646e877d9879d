"""A worker's periodic chores follow other workers' changes, and otherwise read no cell."""

import errno
from unittest.mock import Mock

import pytest

from rnnserve.service import Service
from rnnserve.stores import open_store
from rnnserve.stores.embedded import cell_files
from rnnserve.stores.embedded.cell_files import CellFiles
from rnnserve.support.keys import ANYONE
from rnnserve.support.settings import Settings
from rnnserve.wire.problems import Problem
from rnnserve.wire.requests import OpenStream
from tests import factories
from tests.service.stores.samples import stored_versions

pytestmark = pytest.mark.anyio

LSTM = factories.descriptor()
OLD, NEW = (factories.cell(LSTM, factories.weights(LSTM, seed)) for seed in (0, 1))


@pytest.fixture
async def workers(data_dir):
    """Two, and a stream that keeps an older version."""
    async with open_store(settings := Settings(data_dir=data_dir)) as store:
        first, second = Service(settings, store), Service(settings, store)
        await first.releases.put("a", OLD.to_bytes())
        await first.streams.open("a", "s", OpenStream(), ANYONE)
        await chores(second)
        await first.releases.put("a", NEW.to_bytes())
        await chores(second)
        yield first, second


async def chores(worker):
    await worker.expire()
    await worker.refresh()


async def test_a_worker_loads_and_drops_versions_unasked(workers):
    first, second = workers

    def loaded():
        return [bool(second.loaded.get("a", cell.version)) for cell in (OLD, NEW)]

    await chores(second)
    assert loaded() == [True, True]
    await first.streams.close("a", "s", ANYONE)
    await chores(second)
    assert loaded() == [False, True]
    await first.releases.delete("a")
    await chores(second)
    assert loaded() == [False, False]


async def test_idle_chores_read_no_cell(workers, monkeypatch):
    _, worker = workers
    await chores(worker)  # the one that follows a load
    reads = Mock()
    for method in "names", "versions", "read", "clean", "clean_root":
        monkeypatch.setattr(CellFiles, method, reads)
    await chores(worker)
    reads.assert_not_called()


async def test_a_version_that_went_while_it_was_loaded_is_dropped(workers, monkeypatch):
    first, _ = workers
    store, read_version = first.store, first.store.read_version
    late = Service(first.settings, store)
    await chores(late)

    async def read_and_lose(name, version):
        data = await read_version(name, version)
        await first.streams.close("a", "s", ANYONE)
        await chores(late)
        return data

    monkeypatch.setattr(store, "read_version", read_and_lose)
    await late.catalogue.model("a", OLD.version)
    await chores(late)
    assert late.loaded.get("a", OLD.version) is None


async def test_the_weights_of_a_failed_upload_are_swept(workers, monkeypatch):
    worker, _ = workers
    await chores(worker)
    before, write = await stored_versions(worker.store, "a"), cell_files.write_atomically

    def write_weights_alone(path, data):
        if path.suffix == ".json":
            raise OSError(errno.ENOSPC, "No space left on device")
        write(path, data)

    monkeypatch.setattr(cell_files, "write_atomically", write_weights_alone)
    with pytest.raises(Problem, match="full"):
        await worker.releases.put("a", factories.cell(LSTM, factories.weights(LSTM, 2)).to_bytes())
    assert await stored_versions(worker.store, "a") != before
    await chores(worker)
    assert await stored_versions(worker.store, "a") == before


async def test_a_cell_stored_during_a_refresh_keeps_its_label_in_the_metrics(workers, monkeypatch):
    worker, _ = workers
    list_cells = worker.store.list_cells

    async def list_and_store():
        monkeypatch.undo()
        listed = await list_cells()
        await worker.releases.put("b", NEW.to_bytes())
        return listed

    monkeypatch.setattr(worker.store, "list_cells", list_and_store)
    await worker.refresh()
    assert worker.catalogue.names == {"a", "b"}


async def test_the_revision_file_may_be_removed(workers, data_dir):
    first, second = workers
    (data_dir / "revision").unlink()
    await first.releases.delete("a")
    await chores(second)
    assert second.loaded.latest("a") is None
