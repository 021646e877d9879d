"""A model's last versions: keeping them, running on them, and rolling back. On both stores."""

import asyncio

import numpy as np
import pytest

import rnncell
from rnnserve.models.versions import loader
from rnnserve.service import Service
from rnnserve.stores import open_store
from rnnserve.support.settings import Settings
from rnnserve.wire.problems import Problem
from tests import factories
from tests.service import graphs
from tests.service.api import ok, refused

LSTM = factories.descriptor()
CELLS = [factories.cell(LSTM, factories.weights(LSTM, seed)) for seed in range(8)]
VERSIONS = [cell.version for cell in CELLS]
X = factories.inputs(LSTM)["x"]
SECRET = "s" * 32


@pytest.fixture(params=["embedded", "redis"])
def store_settings(request, data_dir):
    if request.param == "redis":
        return {"store": request.getfixturevalue("redis").url}
    return {"data_dir": data_dir}


@pytest.fixture
def api(store_settings, start_app):
    return start_app(**store_settings)


def push(api, *numbers, name="a"):
    for number in numbers:
        info = ok(api.put_file(name, CELLS[number].to_bytes()))
    return info


def roll_back(api, **fields):
    return api.http.post("/v1/cells/a/rollback", json=fields or None)


def walk_back(api):
    """The numbers of the versions that repeated rollbacks serve."""
    numbers = []
    while previous := ok(api.get("a"))["previous"]:
        assert ok(roll_back(api))["version"] == previous
        numbers.append(VERSIONS.index(previous))
        np.testing.assert_array_equal(
            ok(api.forward("a", x=X))["y"], CELLS[numbers[-1]].forward(X).y
        )
    refused(roll_back(api), 409, "version_conflict")
    return numbers


def test_the_last_five_versions_stay_with_their_origin(store_settings, start_app):
    keys = {"keys": f"deploys:admin:{SECRET}"}
    api = start_app(**store_settings, **keys)
    api.http.headers["authorization"] = f"Bearer {SECRET}"
    info = push(api, *range(6))
    assert ok(api.put_file("a", CELLS[5].to_bytes())) == info  # a repeat changes nothing

    info = ok(start_app(**store_settings).get("a"))
    assert info["versions"] == sorted(VERSIONS[1:6])
    history = info["history"]
    assert [entry["version"] for entry in history] == VERSIONS[5:0:-1]
    assert [entry["current"] for entry in history] == [True, False, False, False, False]
    assert {(entry["key"], entry["file"]) for entry in history} == {("deploys", None)}
    times = [entry["created_at"] for entry in history]
    assert times == sorted(times, reverse=True)


def test_rollbacks_walk_back_and_pass_over_what_was_rolled_back(api):
    push(api, 0, 1, 2)
    assert ok(roll_back(api))["version"] == VERSIONS[1]
    push(api, 3)
    assert walk_back(api) == [1, 0]
    assert ok(roll_back(api, version=VERSIONS[2]))["version"] == VERSIONS[2]
    assert walk_back(api) == [0]
    refused(roll_back(api, version="0" * 32), 409, "version_conflict")
    refused(roll_back(api, version=""), 409, "version_conflict")
    refused(api.http.post("/v1/cells/b/rollback"), 404, "cell_not_found")


def test_a_version_that_is_uploaded_again_is_the_latest(api):
    push(api, 0, 1, 2, 0)
    assert walk_back(api) == [2, 1]


def test_the_last_good_version_outlasts_any_number_of_bad_ones(api):
    push(api, 0)
    for number in range(1, 8):
        assert len(push(api, number)["versions"]) == min(number + 1, 5)
        assert ok(roll_back(api))["version"] == VERSIONS[0]


def test_streams_keep_a_version_beyond_the_five_and_it_can_be_made_current(api):
    push(api, 0)
    ok(api.open("a", "s"))
    assert len(push(api, *range(1, 7))["versions"]) == 6
    info = ok(roll_back(api, version=VERSIONS[0]))
    assert [entry["in_use"] for entry in info["history"] if entry["current"]] == [True]


def test_forward_runs_on_any_stored_version(api):
    push(api, 0, 1)
    for cell in CELLS[:2]:
        reply = ok(api.forward("a", x=X, use_version=cell.version, version=VERSIONS[1]))
        assert reply["version"] == cell.version
        np.testing.assert_array_equal(reply["y"], cell.forward(X).y)
    old = VERSIONS[0]
    for fields in {"version": old}, {"use_version": old, "version": old}, {"use_version": "../a"}:
        refused(api.forward("a", x=X, **fields), 409, "version_conflict")


@pytest.mark.slow
def test_a_version_may_be_of_another_kind(store_settings, start_app):
    api = start_app(**store_settings)
    graph = ok(api.put_file("a", graphs.COUNTER))
    (warning,) = push(api, 0)["warnings"]
    assert "signature has changed" in warning
    assert push(api, 1)["warnings"] == []

    api = start_app(**store_settings)
    assert ok(api.get("a"))["warnings"] == []
    assert ok(api.forward("a", x=2, use_version=graph["version"]))["out"] == 2
    info = ok(roll_back(api, version=graph["version"]))
    assert (info["type"], info["signature"]) == ("graph", graph["signature"])
    assert "signature has changed" in info["warnings"][-1]

    api = start_app(**store_settings)
    assert ok(api.forward("a", x=3))["out"] == 3
    assert ok(roll_back(api, version=VERSIONS[1]))["type"] == "cell"


def test_a_push_that_changes_a_shape_names_it(api):
    push(api, 0)
    wider = factories.cell(LSTM.replace(input_size=LSTM.input_size + 1))
    (warning,) = ok(api.put_file("a", wider.to_bytes()))["warnings"]
    assert warning.endswith(f"{LSTM.input_size + 1})")
    assert "input x was" in warning
    assert "output" not in warning


def test_a_cell_without_weights_can_be_rolled_back(api):
    push(api, 0)
    assert ok(api.put_file("a", rnncell.Cell(LSTM).to_bytes()))["version"] is None
    assert walk_back(api) == [0]


def test_deleting_a_model_forgets_its_history(api):
    push(api, 0, 1)
    api.http.delete("/v1/cells/a")
    assert push(api, 2)["versions"] == [VERSIONS[2]]
    assert walk_back(api) == []


def test_spares_give_way_to_the_limit_on_weights_but_not_to_a_refused_upload(
    store_settings, start_app
):
    size = 4 * sum(array.size for array in CELLS[0].weights().values())
    api = start_app(**store_settings, max_total_weight_bytes=3 * size)
    assert push(api, 0, 1, 2, 3)["versions"] == sorted(VERSIONS[1:4])
    ok(api.forward("a", x=X, use_version=VERSIONS[1]))

    large = factories.cell(LSTM.replace(hidden_size=4 * LSTM.hidden_size))
    refused(api.put_file("b", large.to_bytes()), 422, "limit_exceeded")
    assert len(ok(api.get("a"))["versions"]) == 3
    push(api, 4, name="b")
    assert ok(api.get("a"))["versions"] == sorted(VERSIONS[2:4])
    push(api, 5, name="c")
    assert ok(api.get("a"))["versions"] == [VERSIONS[3]]


def large_cells(count):
    """Of 2 MiB each."""
    descriptor = LSTM.replace(input_size=256, hidden_size=256)
    return [
        factories.cell(descriptor, factories.weights(descriptor, seed)) for seed in range(count)
    ]


def test_spares_give_way_on_a_full_disk(disk, start_app):
    api = start_app(data_dir=disk.folder / "data")
    cells = large_cells(5)
    for cell in cells[:4]:
        ok(api.put_file("a", cell.to_bytes()))
    disk.fill()
    ok(api.put_file("a", cells[4].to_bytes()))
    disk.fill()
    assert ok(roll_back(api))["version"] == cells[3].version


def test_spares_give_way_in_a_full_redis(redis, start_app):
    api = start_app(store=redis.url)
    cells = large_cells(5)
    for cell in cells[:4]:
        ok(api.put_file("a", cell.to_bytes()))
    redis.client.config_set("maxmemory", redis.client.info("memory")["used_memory"] - 2**20)
    info = ok(api.put_file("a", cells[4].to_bytes()))
    assert info["previous"] == cells[3].version
    assert cells[0].version not in info["versions"]
    assert len(redis.client.keys("*saved:*")) == len(info["versions"])


@pytest.fixture
async def workers(store_settings):
    """Two, without their periodic chores."""
    async with open_store(settings := Settings(**store_settings)) as store:
        yield Service(settings, store), Service(settings, store)


@pytest.mark.anyio
async def test_a_spare_takes_memory_only_while_it_is_used(workers, monkeypatch):
    first, second = workers
    for cell in CELLS[:3]:
        await first.releases.put("a", cell.to_bytes())
        await second.refresh()
    assert [worker.loaded.versions("a") for worker in workers] == [[VERSIONS[2]]] * 2

    await second.catalogue.stored("a", VERSIONS[0])
    await second.refresh()
    assert second.loaded.versions("a") == [VERSIONS[2], VERSIONS[0]]
    assert second.loaded.latest("a").version == VERSIONS[2]
    monkeypatch.setattr(loader, "monotonic", lambda: float("inf"))
    await second.refresh()
    assert second.loaded.nbytes == first.loaded.nbytes


@pytest.mark.anyio
async def test_spares_share_the_memory_that_is_left(workers):
    worker, _ = workers
    cells = large_cells(3)
    for cell in cells:
        await worker.releases.put("a", cell.to_bytes())
    worker.budget.limit = 3 * worker.loaded.nbytes  # of which weights may take seven eighths
    for cell in cells[:2]:
        await worker.catalogue.stored("a", cell.version)
        assert worker.loaded.versions("a") == [cells[2].version, cell.version]
    worker.budget.limit //= 2
    with pytest.raises(Problem, match="max_memory_bytes"):
        await worker.catalogue.stored("a", cells[0].version)
    assert (await worker.releases.roll_back("a", None))["version"] == cells[1].version


@pytest.mark.anyio
async def test_changes_that_meet_are_all_in_the_history(workers):
    uploads = [workers[i % 2].releases.put("a", CELLS[i].to_bytes()) for i in range(4)]
    await asyncio.gather(*uploads)
    history = (await workers[0].catalogue.show("a"))["history"]
    assert {entry["version"] for entry in history} == set(VERSIONS[:4])

    await asyncio.gather(*(worker.releases.roll_back("a", None) for worker in workers))
    for worker in workers:
        assert (await worker.catalogue.current("a")).version == history[2]["version"]


@pytest.mark.anyio
@pytest.mark.slow
async def test_a_spare_graph_needs_room_for_more_than_its_weights(data_dir):
    async with open_store(settings := Settings(data_dir=data_dir)) as store:
        worker = Service(settings, store)
        spare, _ = await worker.releases.put("a", graphs.smoother(0.1))
        await worker.releases.put("a", graphs.smoother(0.2))
        worker.budget.limit = 3 * worker.loaded.nbytes // 2
        with pytest.raises(Problem, match="max_memory_bytes"):
            await worker.catalogue.stored("a", spare["version"])
