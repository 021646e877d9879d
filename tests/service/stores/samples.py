"""Records for a store alone, and a stream for a whole service."""

from rnnserve.stores import records
from tests import factories
from tests.service.api import ok

NOW = 2e9
ONE, TWO = "1" * 32, "2" * 32  # versions

X = factories.inputs(factories.descriptor(), steps=8, batch=1)["x"]


def record(seq=0, version=ONE, deadline=NOW + 10, epoch=5, owner="owner", state=b"state"):
    return records.Header(seq, deadline, 10.0, version, epoch, owner).pack() + state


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
