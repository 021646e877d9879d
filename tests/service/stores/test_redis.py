"""What the Redis store must do beyond the contract of `test_contract`."""

import asyncio
import os
import random
import re
import signal
import time
import traceback
from types import SimpleNamespace

import pytest

from rnnserve.service import Service
from rnnserve.stores import open_store
from rnnserve.stores.cells import CellRecord
from rnnserve.stores.redis import link as redis_link
from rnnserve.stores.redis.cells import PART
from rnnserve.stores.redis.scripts import PREFIX
from rnnserve.stores.streams import REMEMBER_EXPIRED
from rnnserve.streams.batching.sizes import MAX_ROWS
from rnnserve.support.keys import ANYONE
from rnnserve.support.settings import Settings
from rnnserve.wire.problems import Problem
from rnnserve.wire.requests import OpenStream, Step, StepMany
from tests import factories
from tests.service.api import assert_same_bits, ok, refused
from tests.service.cluster import PASSWORD, Wire, serving
from tests.service.direct import requester
from tests.service.servers import wait_until
from tests.service.stores.samples import NOW, ONE, TWO, all_at, at, commit, record, stored_versions

pytestmark = pytest.mark.anyio

CELL = factories.cell(factories.descriptor())
X = factories.inputs(CELL.descriptor, steps=4, batch=MAX_ROWS)["x"]
IDS = [f"s{i}" for i in range(MAX_ROWS)]
PATIENCE = 60  # seconds: each change waits for a disk that other tests keep busy


@pytest.fixture
def wire(redis):
    with serving(Wire(redis)) as wire:
        yield wire


@pytest.fixture
async def store(wire):
    async with open_store(Settings(store=wire.url, store_timeout=PATIENCE)) as store:
        yield store


@pytest.fixture
def api(start_app, wire):
    api = start_app(store=wire.url, store_timeout=PATIENCE)
    api.serve("a")
    for id in IDS[:2]:
        ok(api.open("a", id))
    return api


async def refusal_at_start(url, **settings):
    with pytest.raises(Problem) as caught:
        async with open_store(Settings(store=url, **settings)):
            pass
    return caught.value


async def test_a_batch_takes_two_round_trips_however_its_steps_came(store, wire):
    service = Service(Settings(), store)  # without its periodic chores
    await service.releases.put("a", CELL.to_bytes())
    for id in IDS:
        await service.streams.open("a", id, OpenStream(), ANYONE)
    steps, y = service.steps, CELL.forward(X).y

    wire.round_trips = 0
    many = StepMany(streams=IDS, x=X[:1].tolist(), seq=[1] * len(IDS))
    assert_same_bits(
        (await steps.reply(await steps.submit_many("a", many, requester(service))))["y"], y[:1]
    )
    assert wire.round_trips == 2

    singles = [Step(x=X[1:2, i].tolist(), seq=2) for i in range(len(IDS))]
    pending = [
        await steps.submit("a", *each, requester(service))
        for each in zip(IDS, singles, strict=True)
    ]
    assert_same_bits([(await steps.reply(step))["y"][0] for step in pending], y[1])
    assert wire.round_trips == 4


async def test_round_trips_do_not_grow_with_the_cells(store, wire):
    service, names = Service(Settings(), store), list("abcde")
    for name in names:
        await service.releases.put(name, CELL.to_bytes())
    shown = [await service.catalogue.show(name) for name in names]
    wire.round_trips = 0
    assert (await store.count_streams(), wire.round_trips) == (dict.fromkeys(names, 0), 1)
    assert (await service.catalogue.show_all(), wire.round_trips) == (shown, 2)


async def test_every_replica_serves_new_weights_once_the_put_returns(redis):
    settings = Settings(store=redis.url)
    async with open_store(settings) as one, open_store(settings) as other:
        replicas = [Service(settings, store) for store in (one, other)]
        for seed in range(4):
            cell = factories.cell(CELL.descriptor, factories.weights(CELL.descriptor, seed))
            await replicas[seed % 2].releases.put("a", cell.to_bytes())
            for i, replica in enumerate(replicas):
                assert (await replica.catalogue.current("a")).version == cell.version
                stream, _ = await replica.streams.open("a", f"s{seed}{i}", OpenStream(), ANYONE)
                assert stream["version"] == cell.version


async def test_a_store_that_was_emptied_repeats_no_revision(store, redis):
    revisions = set()
    for _ in range(2):
        redis.client.flushall()
        await store.create_cell(CellRecord("a", "{}"))
        revisions.add(await store.revision())
    assert len(revisions) == 2


async def test_a_replica_is_not_ready_until_it_has_fetched_the_cells(store, wire):
    await Service(Settings(), store).releases.put("a", CELL.to_bytes())
    replica = Service(Settings(), store)
    wire.break_once(b"LINDEX", delivers=False)
    with pytest.raises(Problem, match="unavailable"):
        await replica.refresh()
    assert not replica.ready
    await replica.refresh()
    assert replica.ready


@pytest.mark.parametrize("delivers", [False, True])
def test_an_unconfirmed_step_says_how_to_make_it_count_once(api, wire, delivers):
    y = CELL.forward(X).y
    wire.break_once(b"commit_streams", delivers=delivers)
    seq = refused(api.step("a", "s0", X[:1, 0], "any"), 503, "outcome_unknown")["seq"]
    assert (seq, ok(api.get("a/streams/s0"))["seq"]) == (1, delivers)
    assert_same_bits(ok(api.step("a", "s0", X[:1, 0], seq))["y"], y[:1, 0])
    assert_same_bits(ok(api.step("a", "s0", X[1:, 0], 2))["y"], y[1:, 0])


def test_errors_by_index_never_list_a_stream_that_may_have_moved(api, wire):
    ok(api.step("a", "s0", X[:1, 0], 1))
    wire.break_once(b"commit_streams", delivers=True)
    step = "a", IDS[:3], X[:1, :3], [1, 1, 1]  # a repeat, a new step, and a stream that is not open
    assert refused(api.step_many(*step), 503, "outcome_unknown")["seq"] == [1, 1, None]
    reply = ok(api.step_many(*step))
    assert reply["seq"] == [1, 1, None]
    assert_same_bits(reply["y"][:, :2], CELL.forward(X[:1, :2]).y)


def test_a_store_that_is_dead_or_silent_gives_503_and_loses_nothing(start_app, redis, monkeypatch):
    def timeout(seconds):
        """A store that is meant to answer may take longer than the second that it is given."""
        return asyncio.timeout(seconds if is_silent else PATIENCE)

    is_silent = False
    monkeypatch.setattr(redis_link, "asyncio", SimpleNamespace(timeout=timeout))
    api = start_app(store=redis.url, store_timeout=1)
    y = api.serve("a").forward(X).y[:, 0]
    ok(api.open("a", "s"))
    ok(api.step("a", "s", X[:1, 0], 1))

    redis.kill()
    for response in api.step("a", "s", X[1:, 0], 2), api.open("a", "t"), api.forward("a", x=X):
        refused(response, 503, "store_unavailable")
        assert response.headers["retry-after"]
    ok(api.http.get("/healthz"))
    redis.start()
    assert_same_bits(ok(api.step("a", "s", X[1:, 0], 2))["y"], y[1:])

    redis.process.send_signal(signal.SIGSTOP)
    os.waitpid(redis.process.pid, os.WUNTRACED)
    is_silent = True
    refused(api.step("a", "s", X[:1, 0], 3), 503, "store_unavailable", "within 1 s")
    is_silent = False
    redis.process.send_signal(signal.SIGCONT)
    wait_until(lambda: api.get("a/streams/s").is_success)
    assert ok(api.get("a/streams/s"))["seq"] == 2


def test_a_full_store_takes_nothing_new_and_live_streams_go_on(api, redis):
    redis.client.config_set("maxmemory", 1)
    refused(api.open("a", "new"), 507, "storage_full")
    refused(api.put_file("b", CELL.to_bytes()), 507, "storage_full")
    refused(api.create("b", CELL.descriptor), 507, "storage_full")
    ok(api.step("a", "s0", X[:, 0], 1))
    assert api.delete("a/streams/s0").status_code == api.delete("a").status_code == 204


def test_a_replica_whose_clock_is_wrong_expires_nothing(api, start_app, redis, monkeypatch):
    real = time.time
    monkeypatch.setattr(time, "time", lambda: real() + 1e7)
    api = start_app(store=redis.url)
    api.http.portal.call(api.http.app_state["service"].expire)
    ok(api.step("a", "s0", X[:, 0], 1))
    ok(api.open("a", "new"))
    streams = ok(api.get("a/streams"))["streams"]
    assert [s["expires_at"] - s["ttl"] for s in streams] == pytest.approx([real()] * 3, abs=60)


async def test_a_large_cell_travels_in_parts_and_appears_whole_or_not_at_all(store, redis, wire):
    redis.client.config_set("proto-max-bulk-len", PART)
    first, second = (random.Random(seed).randbytes(3 * PART + 1) for seed in range(2))
    await store.replace_cell(CellRecord("a", "{}", ONE), first)
    wire.break_once(second[2 * PART :][:16], delivers=False)
    with pytest.raises(Problem, match="unavailable"):
        await store.replace_cell(CellRecord("a", "{}", TWO), second)
    assert await stored_versions(store, "a") == [ONE]
    assert await store.read_version("a", ONE) == first
    kept, abandoned = sorted(map(redis.client.ttl, redis.client.keys(f"{PREFIX}saved:*")))
    assert kept == -1
    assert abandoned > 0

    upload = asyncio.create_task(store.replace_cell(CellRecord("a", "{}", ONE), second))
    while not upload.done():
        assert await store.read_version("a", ONE) in (first, second)
    assert await upload


async def test_more_streams_than_a_script_takes_at_once_and_nothing_left_behind(store, redis):
    await store.replace_cell(CellRecord("a", "{}", ONE), b"one")
    ids = [f"s{i}" for i in range(1100)]
    await asyncio.gather(*(store.open_stream("a", at(id), record(), NOW) for id in ids))
    stale = [0, 499, 500, 1099]
    before = [record(seq=i in stale) for i in range(len(ids))]
    after = [record(seq=2, deadline=NOW + 20 + REMEMBER_EXPIRED)] * len(ids)
    assert await store.commit_streams("a", commit(ids, before, after)) == stale
    await store.expire(NOW + 10)
    assert [i for i, fate in enumerate(await store.fates("a", all_at(ids))) if fate] == stale
    await store.delete_cell("a")
    assert set(redis.client.keys()) == {
        f"{PREFIX}{name}".encode() for name in ("count", "revision")
    }
    assert redis.client.get(f"{PREFIX}count") == b"0"


@pytest.mark.parametrize(
    ("name", "value", "can_be_accepted"),
    [
        ("appendonly", "no", True),
        ("appendfsync", "everysec", True),
        ("no-appendfsync-on-rewrite", "yes", True),
        ("maxmemory-policy", "allkeys-lru", False),
    ],
)
async def test_a_store_that_could_lose_data_is_refused(redis, name, value, can_be_accepted):
    redis.client.config_set(name, value)
    assert f"set '{name} " in str(await refusal_at_start(redis.url))
    if can_be_accepted:
        async with open_store(Settings(store=redis.url, allow_lossy_store=True)) as store:
            assert await store.list_cells() == []
    else:
        assert name in str(await refusal_at_start(redis.url, allow_lossy_store=True))


async def test_a_store_that_denies_config_is_checked_as_far_as_it_shows(redis, caplog):
    redis.client.execute_command(f"ACL SETUSER u on >{PASSWORD} ~rnnserve:* +@all -config")
    url = redis.url.replace("//", "//u")
    async with open_store(Settings(store=url)) as store:
        assert await store.replace_cell(CellRecord("a", "{}", ONE), b"one")
    assert "see that it has 'appendfsync always'" in caplog.text
    redis.client.config_set("appendonly", "no")
    assert "appendonly yes" in str(await refusal_at_start(url))


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("redis://:hunter2@{}", "invalid username-password"),
        ("redis://:hunter2/x@{}", "percent-encoded"),
        ("redis://:hunter2#x@{}", "percent-encoded"),
        ("redis://:[hunter2]@{}", "percent-encoded"),
        ("redis://{}?pasword=hunter2", "the option 'pasword'"),
        ("redis://:hunter2@{}?ssl_ca_certs=ca.pem", "redis:// URL .* 'ssl_ca_certs'"),
        ("redis://:hunter2@{}?db=one", "a URL like"),
        ("redis://:hunter2@{}/one", "a URL like"),
        ("rediss://:hunter2@{}?ssl_cert_reqs=maybe", "a URL like"),
        ("rediss://:hunter2@{}?ssl_ca_certs=missing.pem", "No such file"),
        ("postgres://:hunter2@{}", "a URL like"),
    ],
)
async def test_a_bad_url_is_explained_without_its_password(redis, url, cause):
    url = url.format(f"127.0.0.1:{redis.port}")
    problem = await refusal_at_start(url)
    assert re.search(cause, str(problem))
    assert "hunter2" not in "".join(traceback.format_exception(problem)) + repr(Settings(store=url))


@pytest.mark.parametrize("option", ["protocol=3", "decode_responses=yes", "socket_timeout=1e-9"])
async def test_options_that_tune_another_client_are_ignored(redis, option, caplog):
    url = f"redis://127.0.0.1:{redis.port}?password={PASSWORD}&db=2&client_name=ours&{option}"
    async with open_store(Settings(store=url)) as store:
        await store.replace_cell(CellRecord("a", "{}", ONE), b"\xff")
        assert await store.read_version("a", ONE) == b"\xff"
        assert ("ours", "2") in [(each["name"], each["db"]) for each in redis.client.client_list()]
    assert f"{option.partition('=')[0]!r} in the store's URL is ignored" in caplog.text
