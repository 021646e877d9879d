"""Records for a store alone, and a stream for a whole service."""

from contextlib import asynccontextmanager, closing

import numpy as np

import rnncell
from rnnserve.stores.addresses import address_of
from rnnserve.stores.embedded.journal.journal import Journal
from rnnserve.stores.embedded.journal.ring import Ring
from rnnserve.stores.embedded.store import EmbeddedStore
from rnnserve.stores.records import Header, Record, checksum_of
from rnnserve.stores.streams import Commit
from tests import factories
from tests.service.api import ok
from tests.service.graphs import echoing

NOW = 2e9
ONE, TWO = "1" * 32, "2" * 32  # versions

X = factories.inputs(factories.descriptor(), steps=8, batch=1)["x"]


def record(seq=0, version=ONE, deadline=NOW + 10, epoch=5, state=b"state"):
    header = Header.opening(0, 10.0, version, epoch, origin=0)
    return header._replace(seq=seq, deadline=deadline).with_checkpoint(state)


def logged(earlier, piece):
    """The record after a step that adds this to its log."""
    header = Header.unpack(earlier.header)
    checksum = checksum_of([piece], header.checksum)
    header = header._replace(seq=header.seq + 1, pieces=header.pieces + 1, checksum=checksum)
    return Record(header.pack(), [*earlier.pieces, piece])


def at(id, holder="owner"):
    return address_of(id, holder)


def all_at(ids):
    return list(map(at, ids))


def commit(ids, before, after):
    """From these records to those, by the last piece of each."""
    return Commit(
        all_at(ids),
        [each.header for each in before],
        [each.header for each in after],
        [each.pieces[-1] for each in after],
    )


def with_a_stream(api):
    """Step stream `s` of cell `a` through X[:3]. Returns what the rest of X must give."""
    cell = api.serve("a")
    ok(api.open("a", "s"))
    ok(api.step("a", "s", X[:3, 0], 1))
    return cell.forward(X).y[3:, 0]


def rest_of_the_stream(api, id="s"):
    return api.step("a", id, X[3:, 0], 2)


def expire(api, seconds_later=0):
    store = api.http.app_state["service"].store
    api.http.portal.call(store.expire, store.now() + seconds_later)


def with_a_graph(api, frames):
    """Serve a graph as `g`. Returns an input, and what one stream in this process makes of it."""
    ok(api.put_file("g", echoing()))
    x = np.random.default_rng(0).standard_normal((frames, 4), np.float32)
    return x, rnncell.Graph.from_bytes(echoing()).stream().step(x)


@asynccontextmanager
async def another_worker(store, **settings):
    """With its own view and lock of the journal. A process can open LMDB's file only once."""
    with closing(Ring(store._file.folder)) as ring:
        settings = store._settings.model_copy(update=settings)
        other = EmbeddedStore(settings, store._cells, store._file, Journal(ring), store._threads)
        try:
            yield other
        finally:
            await other.close()


async def stored_versions(store, name):
    return (await store.read_inventory(name)).versions
