"""A planned FAILOVER between two real servers. The wire stands for a name that is moved."""

import pytest

from rnnserve import service
from rnnserve.stores import open_store
from rnnserve.support.settings import Settings
from rnnserve.wire.problems import Problem
from tests import factories
from tests.service.api import assert_same_bits, ok, refused
from tests.service.cluster import PASSWORD, Redis, Wire, serving
from tests.service.servers import wait_until

X = factories.inputs(factories.descriptor(), steps=3, batch=1)["x"]


@pytest.fixture
def standby(redis, tmp_path):
    folder = tmp_path / "standby"
    folder.mkdir()
    with Redis(folder) as standby:
        for server in redis, standby:
            server.client.config_set("masterauth", PASSWORD)
            server.client.config_set("repl-diskless-sync-delay", 0)
        standby.client.replicaof("127.0.0.1", redis.port)
        yield standby


def fail_over(primary):
    wait_until(lambda: primary.client.info().get("slave0", {}).get("state") == "online")
    primary.client.execute_command("FAILOVER")
    wait_until(lambda: primary.client.info()["master_failover_state"] == "no-failover")
    assert primary.client.info()["role"] == "slave"


@pytest.mark.anyio
async def test_a_standby_is_refused_at_the_start(standby):
    with pytest.raises(Problem, match="read-only standby"):
        async with open_store(Settings(store=standby.url)):
            pass


@pytest.mark.slow
def test_a_replica_follows_a_failover(start_app, redis, standby, monkeypatch):
    monkeypatch.setattr(service, "CHORE_INTERVAL", 0.05)
    with serving(Wire(redis)) as wire:
        api = start_app(store=wire.url, store_timeout=60)
        y = api.serve("a").forward(X).y[:, 0]
        ok(api.open("a", "s"))
        ok(api.step("a", "s", X[:1, 0], 1))

        fail_over(redis)
        wait_until(lambda: api.http.get("/readyz").status_code == 503)  # without any traffic
        refused(api.step("a", "s", X[1:2, 0], 2), 503, "store_unavailable", "standby")
        refused(api.get("a/streams/s"), 503, "store_unavailable", "standby")

        wire.store = standby
        assert_same_bits(ok(api.step("a", "s", X[1:2, 0], 2))["y"], y[1:2])
        wait_until(lambda: api.http.get("/readyz").is_success)

        # Back again. This time the name moves first, so at most one attempt is refused.
        wire.store = redis
        fail_over(standby)
        api.step("a", "s", X[2:, 0], 3)
        assert_same_bits(ok(api.step("a", "s", X[2:, 0], 3))["y"], y[2:])
