"""What browsers need to get in: CORS and tokens."""

import json
import logging
import re
import time

import pytest
from pydantic import ValidationError

from rnnserve.http.routes import table
from rnnserve.support.logs import JsonFormatter
from rnnserve.support.settings import Settings
from tests.service.api import ok, refused
from tests.service.live.sockets import assert_opens, denial, open_socket
from tests.service.servers import wait_until
from tests.service.test_access import KEYS, X, using

PAGE = "https://app.example"


@pytest.fixture
def api(start_app):
    api = using(start_app(keys=KEYS), "root-1")
    api.serve("a")
    api.serve("b")
    return api


def new_token(api, key="ann-1", **fields):
    return ok(using(api, key).http.post("/v1/tokens", json={"model": "a"} | fields))


def preflight(api, origin):
    asked = {
        "access-control-request-method": "PUT",
        "access-control-request-headers": "authorization",
    }
    return api.http.options("/v1/cells/a/streams/s", headers={"origin": origin, **asked})


def test_cors_is_off_by_default(api):
    for reply in preflight(api, PAGE), api.http.get("/v1/cells", headers={"origin": PAGE}):
        assert not [name for name in reply.headers if name.startswith("access-control")]


def test_a_listed_origin_can_read_replies_and_refusals(start_app):
    api = start_app(keys=KEYS, allowed_origins=PAGE)
    allowed = preflight(api, PAGE)
    assert allowed.status_code == 200
    assert allowed.headers["access-control-allow-headers"] == "authorization"
    assert "access-control-allow-origin" not in preflight(api, f"{PAGE}.org").headers
    for key, status in ("wrong", 401), ("ann-1", 200):
        reply = using(api, key).http.get("/v1/cells", headers={"origin": PAGE})
        assert (reply.status_code, reply.headers["access-control-allow-origin"]) == (status, PAGE)
        assert "access-control-allow-credentials" not in reply.headers


def test_without_keys_only_listed_origins_get_in(start_app):
    api = start_app(allowed_origins=PAGE)
    api.serve("a")
    token = ok(api.http.post("/v1/tokens", json={"model": "a"}))["token"]
    for site in {}, {"sec-fetch-site": "cross-site"}:
        ok(api.http.get("/v1/cells", headers={"origin": PAGE, **site}))
        assert_opens(api, "a/live", headers={"origin": PAGE, **site})
        other = {"origin": "https://other.example", **site}
        refused(api.http.get("/v1/cells", headers=other), 403, "forbidden", "ALLOWED_ORIGINS")
        offer = [f"bearer.{token}"]
        assert denial(api, "a/live", headers=other, subprotocols=offer)["status"] == 403
    rebound = {"origin": PAGE, "host": "app.example"}
    refused(api.http.get("/v1/cells", headers=rebound), 403, "forbidden")
    ok(using(api, token).forward("a", x=X))
    refused(api.http.get("/v1/cells"), 403, "forbidden", "token")


def test_origins_as_people_type_them():
    typed = '"HTTPS://App.Example:443/, http://localhost:5173 http://[::1]:80,"'
    origins = Settings(allowed_origins=typed).allowed_origins
    assert origins == (PAGE, "http://localhost:5173", "http://[::1]")
    for origin in "app.example", "localhost:3000", "null", f"{PAGE}/page", "https://*.example":
        with pytest.raises(ValidationError, match="expected an origin"):
            Settings(allowed_origins=origin)
    with pytest.raises(ValidationError, match="only with keys"):
        Settings(allowed_origins="*")
    assert Settings(allowed_origins="*", admin_key="k").allowed_origins == ("*",)


def test_a_token_runs_its_model_and_does_nothing_else(api):
    using(api, new_token(api, "root-1")["token"])
    allowed = set()
    for route in table.ROUTES:
        if route.method == "WEBSOCKET" or route.role is table.PUBLIC:
            continue
        assert api.http.request(route.method, re.sub("{.*?}", "b", route.path)).status_code == 403
        if api.http.request(route.method, re.sub("{.*?}", "a", route.path)).status_code != 403:
            assert route.role is table.INFERENCE
            allowed.add(route.label)
    assert {"forward", "step", "open_stream", "infer", "show_cell"} < allowed
    assert not {"create_token", "list_cells", "metrics", "backward"} & allowed
    ok(api.forward("a", x=X))


@pytest.mark.parametrize("route", ["ws", "live"])
def test_a_socket_presents_a_token_as_a_subprotocol_or_a_header(api, route):
    token = new_token(api)["token"]
    offers = ["other", f"bearer.{token}"]
    with open_socket(api, f"a/{route}", subprotocols=offers) as socket:
        assert socket.subprotocol == offers[1]
    assert_opens(using(api, token), f"a/{route}")
    assert denial(api, f"b/{route}", subprotocols=offers)["status"] == 403
    assert denial(api, f"a/{route}", subprotocols=["bearer.ann-1"])["status"] == 401


def test_a_token_whose_terms_were_changed_is_refused(api):
    token = new_token(api)["token"]
    fields = token.split("~")
    for index, other in enumerate(["", "bob", "b", "0" * 32, "9999999999.0", "0" * 64]):
        changed = "~".join([*fields[:index], other, *fields[index + 1 :]])
        refused(using(api, changed).forward("a", x=X), 401, "unauthorized")


def test_expiry_refuses_requests_but_does_not_cut_a_call(api, monkeypatch):
    made = new_token(api, ttl=60)
    assert made["expires_at"] == pytest.approx(time.time() + 60, abs=30)
    with open_socket(using(api, made["token"]), "a/live") as socket:
        monkeypatch.setattr(time, "time", lambda: made["expires_at"])
        refused(api.forward("a", x=X), 401, "unauthorized", "expired")
        assert denial(api, "a/live")["status"] == 401
        socket.send(X[0, 0].tobytes())
        assert socket.recv(60)


@pytest.mark.parametrize(
    ("fields", "status"),
    [({"ttl": 0}, 422), ({"ttl": 1e6}, 422), ({"model": "a~b"}, 422), ({"model": "absent"}, 404)],
)
def test_bad_requests_for_a_token(api, fields, status):
    assert api.http.post("/v1/tokens", json={"model": "a"} | fields).status_code == status


def test_a_token_holds_on_any_server_with_its_secret_and_dies_with_it(api, start_app):
    kept, removed = (new_token(api, key)["token"] for key in ("ann-2", "ann-1"))
    api = start_app(keys="ann:inference:ann-2")
    ok(using(api, kept).forward("a", x=X))
    refused(using(api, removed).forward("a", x=X), 401, "unauthorized", "removed")


@pytest.mark.slow
def test_a_token_holds_in_both_workers_and_stays_out_of_their_log(start_server):
    server = start_server("--workers", 2, keys=KEYS, log_level="debug")
    api = using(server.api, "root-1")
    api.http.headers["connection"] = "close"  # so that any worker may get any request
    api.serve("a")
    api.serve("b")
    token = new_token(api)["token"]
    ok(using(api, token).open("a", "s"))
    offer = [f"bearer.{token}"]
    stepped_in, connected_to = [], []

    def worker_of(reply):
        return reply.headers["x-request-id"].partition("-")[0]  # each has its own prefix

    def has_reached_both():
        reply = api.step("a", "s", X[:1, 0], len(stepped_in) + 1)
        ok(reply)
        stepped_in.append(worker_of(reply))
        with open_socket(api, "a/live", subprotocols=offer) as socket:
            socket.send(X[0, 0].tobytes())
            assert socket.recv(60)
            connected_to.append(worker_of(socket.response))
        assert denial(api, "b/live", subprotocols=offer)["status"] == 403
        return len(set(stepped_in)) == len(set(connected_to)) == 2

    wait_until(has_reached_both)
    server.stop()
    log = server.log.read_text()
    assert "/v1/cells/a/live" in log
    assert token[-64:] not in log


def test_tokens_stay_out_of_the_log(api, caplog):
    caplog.set_level(logging.DEBUG, "rnnserve")
    token = new_token(api)["token"]
    assert_opens(api, "a/live", subprotocols=[f"bearer.{token}"])
    denial(api, "b/live", subprotocols=[f"bearer.{token}"])
    denial(api, f"a/live?token={token}")
    using(api, token[:-1]).forward("a", x=X)
    records = [record for record in caplog.records if record.name.startswith("rnnserve")]
    text = "\n".join(map(JsonFormatter().format, records))
    assert text.count('"code"') == 3
    assert token[-40:-1] not in text


def test_streams_are_opened_and_closed_on_the_step_socket(api):
    y = api.serve("c").forward(X).y[:, 0]
    messages = [
        {"open": "s", "ttl": 5, "epoch": 7},
        {"stream": "s", "x": X[:1, 0].tolist(), "seq": 1},
        {"stream": "s", "x": X[1:, 0].tolist(), "seq": 2},
        {"open": "s"},
        {"close": "s", "epoch": 8},
        {"close": "s", "epoch": 7},
        {"close": "s"},
        {"open": "no good"},
    ]
    with open_socket(api, "c/ws") as socket:
        for id, message in enumerate(messages):  # without waiting
            socket.send(json.dumps({"id": id, **message}))
        replies = sorted((json.loads(socket.recv(60)) for _ in messages), key=lambda r: r["id"])
    assert [reply.get("error", {}).get("code") for reply in replies] == [
        *(None, None, None, "stream_exists", "epoch_conflict", None),
        *("stream_not_found", "invalid_request"),
    ]
    assert replies[0].items() >= {"stream": "s", "seq": 0, "epoch": 7, "ttl": 5}.items()
    assert replies[2]["y"][0] == pytest.approx(y[1])


def test_a_token_has_its_own_stream_ids_which_a_renewal_can_keep(api):
    first = new_token(api)
    ok(using(api, first["token"]).open("a", "s"))
    ok(api.step("a", "s", X[:, 0], 1))
    strangers = [new_token(api), new_token(api, "bob-1", space=first["space"])]
    for stranger in "ann-1", *(each["token"] for each in strangers):
        assert ok(using(api, stranger).get("a/streams"))["streams"] == []
        refused(api.step("a", "s", X[:, 0], 2), 404, "stream_not_found")
        refused(api.open("a", "copy", fork_of="s"), 404, "stream_not_found")
        assert ok(api.open("a", "s"))["seq"] == 0

    using(api, new_token(api, "ann-2", space=first["space"])["token"])
    assert ok(api.step("a", "s", X[:, 0], 2))["seq"] == 2
    for request in api.get("a/streams/s", owner="ann"), api.delete("a/streams/s", owner="ann"):
        refused(request, 403, "forbidden")
