"""Taking over a stream, and moving streams to another version."""

import hashlib

import numpy as np
import pytest

from rnnserve.http.v2.calls import stream_id
from tests import factories
from tests.service.api import assert_same_bits, ok, refused
from tests.service.graphs import smoother

LSTM = factories.descriptor("lstm", 2, 16, num_layers=2)
X = factories.inputs(LSTM, steps=60, batch=1)["x"]


@pytest.fixture(params=["embedded", "redis"])
def api(request, start_app):
    if request.param == "redis":
        return start_app(store=request.getfixturevalue("redis").url)
    return start_app()


def migrate(api, path, **message):
    return api.send("POST", f"{path}/migrate", message)


@pytest.mark.parametrize(("frames", "keeps_reply"), [(3, True), (40, False)])
def test_a_migrated_stream_keeps_its_state_and_seq_and_goes_on_with_new_weights(
    api, frames, keeps_reply
):
    old = api.serve("a", LSTM)
    opened = ok(api.open("a", "s"))
    first = ok(api.step("a", "s", X[:frames, 0], 1))
    before = ok(api.get("a/streams/s"))
    new = api.serve("a", LSTM, seed=1)

    for _ in range(2):
        moved = ok(migrate(api, "a/streams/s"))
        assert (moved["version"], moved["seq"], moved["epoch"]) == (new.version, 1, opened["epoch"])
    after = ok(api.get("a/streams/s"))
    for name in "h_n", "c_n", "y":
        assert_same_bits(after[name], before[name])
    repeat = api.step("a", "s", X[:frames, 0], 1)
    if keeps_reply:
        assert_same_bits(ok(repeat)["y"], first["y"])
    else:
        assert refused(repeat, 409, "seq_conflict", "migrated")["seq"] == 1

    state = old.forward(X[:frames])
    expected = new.forward(X[frames:], h0=state.h_n, c0=state.c_n).y[:, 0]
    assert_same_bits(ok(api.step("a", "s", X[frames:, 0], 2))["y"], expected)
    assert ok(migrate(api, "a/streams/s", version=old.version))["version"] == old.version
    refused(migrate(api, "a/streams/s", version="0" * 32), 409, "version_conflict")
    refused(migrate(api, "a/streams/t"), 404, "stream_not_found")


def test_all_streams_that_fit_are_migrated_and_the_others_stay(api):
    api.serve("a", LSTM)
    for i in range(35):
        ok(api.open("a", f"s{i:02}"))
    # Its state is as large, but has other shapes.
    other = api.serve("a", LSTM.replace(hidden_size=32, num_layers=1))
    ok(api.open("a", "odd"))
    new = api.serve("a", LSTM, seed=1)

    refused(migrate(api, "a/streams/odd"), 409, "version_conflict", "(1, 32)")
    problem = refused(migrate(api, "a"), 409, "version_conflict", "'odd'")
    assert (problem["migrated"], problem["refused"]) == (35, 1)
    versions = [stream["version"] for stream in ok(api.get("a/streams"))["streams"]]
    assert versions == [other.version] + [new.version] * 35
    api.delete("a/streams/odd")
    assert ok(migrate(api, "a")) == {"version": new.version, "migrated": 0}


def test_a_graphs_streams_migrate(api):
    ok(api.put_file("a", smoother(0.5)))
    ok(api.open("a", "s"))
    frame = np.float32([[8, 8, 8, 8]])
    ok(api.step("a", "s", frame, 1))
    ok(api.put_file("a", smoother(0.25)))
    assert ok(migrate(api, "a"))["migrated"] == 1
    assert ok(api.step("a", "s", frame, 2))["out"].tolist() == [[4, 4, 4, 4]]
    assert ok(api.get("a/streams/s"))["states"]["level"].tolist() == [[5, 5, 5, 5]]


def test_an_open_may_resume_and_an_id_may_hold_colons_and_at_signs(api):
    y = api.serve("a", LSTM).forward(X).y[:, 0]
    id = "site:7@plant"
    opened = api.open("a", id, resume=True)
    assert opened.status_code == 201
    ok(api.step("a", id, X[:2, 0], 1))
    resumed = api.open("a", id, resume=True, epoch="other", ttl=5)
    assert (resumed.status_code, ok(resumed)["seq"]) == (200, 1)
    assert ok(resumed)["epoch"] == ok(opened)["epoch"]
    assert_same_bits(ok(api.step_many("a", [id], X[2:], [2]))["y"][:, 0], y[2:])
    assert ok(api.get("a/streams", after="site:6"))["streams"][0]["id"] == id
    assert stream_id(id) == "sha256-" + hashlib.sha256(id.encode()).hexdigest()


def test_a_forwards_final_states_open_a_stream_if_they_are_a_batch_of_one(api):
    cell = api.serve("a", LSTM)
    past = ok(api.forward("a", x=X[:9]))
    ok(api.open("a", "s", h0=past["h_n"], c0=past["c_n"]))
    assert_same_bits(ok(api.step("a", "s", X[9:, 0], 1))["y"], cell.forward(X).y[9:, 0])
    refused(api.open("a", "t", h0=past["h_n"].repeat(2, 1)), 422, "invalid_tensor", "(2, 16)")
