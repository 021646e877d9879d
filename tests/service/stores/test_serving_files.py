"""When `serve FILE` changes the current version of a cell, and when it must not."""

import asyncio

import pytest

from rnnserve import startup
from rnnserve.service import Service
from rnnserve.stores import open_store
from rnnserve.support.settings import Settings
from rnnserve.wire.problems import Problem
from tests import factories
from tests.service.api import ok

LSTM = factories.descriptor()
FIRST, SECOND, THIRD = (factories.cell(LSTM, factories.weights(LSTM, seed)) for seed in range(3))


@pytest.fixture
def settings(data_dir):
    return Settings(data_dir=data_dir)


@pytest.fixture(params=["beside a server", "redis"])
def shared_settings(request, settings):
    if request.param == "redis":
        yield Settings(store=request.getfixturevalue("redis").url)
    else:
        with startup.prepared(settings, {}):
            yield settings


def in_a_worker(settings, call):
    async def run():
        async with open_store(settings) as store:
            return await call(Service(settings, store))

    return asyncio.run(run())


def current(settings):
    return in_a_worker(settings, lambda worker: worker.catalogue.current("a")).version


def serve(settings, cell, *, replace=False):
    """Returns the version that is served then."""
    with startup.prepared(settings, {"a": cell}, replace=replace):
        return current(settings)


def test_a_lone_server_serves_the_file_that_it_is_given(settings):
    for cell in FIRST, FIRST, SECOND, FIRST:
        assert serve(settings, cell) == cell.version


def test_where_others_serve_a_new_file_needs_replace(shared_settings):
    assert [serve(shared_settings, FIRST) for _ in range(2)] == [FIRST.version] * 2
    with pytest.raises(Problem, match=r"other servers share.*--replace"):
        serve(shared_settings, SECOND)
    assert current(shared_settings) == FIRST.version
    assert serve(shared_settings, SECOND, replace=True) == SECOND.version


def test_a_restart_with_an_older_file_rolls_nobody_back(shared_settings, caplog):
    for cell in FIRST, SECOND, THIRD:
        serve(shared_settings, cell, replace=True)
    assert [serve(shared_settings, cell) for cell in (FIRST, SECOND)] == [THIRD.version] * 2
    assert [each.levelname for each in caplog.records if "served before" in each.message] == [
        "WARNING"
    ] * 2
    assert serve(shared_settings, FIRST, replace=True) == FIRST.version


def test_no_file_replaces_an_upload_unasked(settings):
    serve(settings, FIRST)
    in_a_worker(settings, lambda worker: worker.releases.put("a", SECOND.to_bytes()))
    assert serve(settings, FIRST) == SECOND.version
    with pytest.raises(Problem, match=r"uploaded weights.*--replace"):
        serve(settings, THIRD)
    assert serve(settings, SECOND) == SECOND.version  # which makes it a file's
    assert serve(settings, THIRD) == THIRD.version


def test_a_refused_start_stores_none_of_its_files(shared_settings):
    serve(shared_settings, FIRST)
    with pytest.raises(Problem), startup.prepared(shared_settings, {"b": THIRD, "a": SECOND}):
        pass
    assert len(in_a_worker(shared_settings, lambda worker: worker.catalogue.show_all())) == 1


def test_a_restart_repairs_the_stored_copy_of_its_file(settings, data_dir):
    serve(settings, FIRST)
    (weights,) = data_dir.glob("cells/*/*.safetensors")
    weights.write_bytes(weights.read_bytes()[:-4] + b"oops")
    assert serve(settings, FIRST) == FIRST.version

    (weights.parent / "cell.json").write_text("{}")
    with pytest.raises(Problem, match=r"damaged.*--replace"):
        serve(settings, FIRST)
    assert serve(settings, FIRST, replace=True) == FIRST.version


@pytest.mark.slow
def test_a_second_server_does_not_change_what_the_first_answers(start_server, tmp_path):
    files = []
    for folder, cell in ("one", FIRST), ("other", SECOND):
        (tmp_path / folder).mkdir()
        files.append(tmp_path / folder / "a.safetensors")
        cell.save(files[-1])
    first = start_server(files[0])
    with pytest.raises(AssertionError, match="--replace"):  # the log of a server that has ended
        start_server(files[1])
    assert ok(first.api.get("a"))["version"] == FIRST.version
    first.kill()
    assert ok(start_server(files[1]).api.get("a"))["version"] == SECOND.version


def roll_back(settings):
    return in_a_worker(settings, lambda worker: worker.releases.roll_back("a", None))["version"]


def check_that_a_rollback_outlasts_a_restart(settings):
    for cell in FIRST, SECOND, THIRD:
        serve(settings, cell, replace=True)
    for cell in SECOND, FIRST:
        assert roll_back(settings) == cell.version
        assert serve(settings, THIRD) == cell.version
    assert [serve(settings, cell) for cell in (FIRST, THIRD)] == [FIRST.version] * 2
    assert serve(settings, THIRD, replace=True) == THIRD.version


def test_a_rollback_outlasts_a_restart_of_a_lone_server(settings):
    check_that_a_rollback_outlasts_a_restart(settings)


def test_a_rollback_outlasts_a_restart_beside_others(shared_settings):
    check_that_a_rollback_outlasts_a_restart(shared_settings)


def test_a_lone_server_takes_a_new_file_after_a_rollback(settings):
    for cell in FIRST, SECOND:
        serve(settings, cell)
    roll_back(settings)
    with startup.prepared(settings, {"a": THIRD}, {"a": "third.onnx"}):
        info = in_a_worker(settings, lambda worker: worker.catalogue.show("a"))
    assert (info["version"], info["previous"]) == (THIRD.version, FIRST.version)
    assert (info["history"][0]["file"], info["history"][0]["key"]) == ("third.onnx", None)
