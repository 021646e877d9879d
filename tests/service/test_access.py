"""Keys, roles, whose a stream is, and keeping web pages from a server without keys."""

import re
import ssl
import subprocess
from unittest.mock import Mock

import httpx
import pytest
from pydantic import ValidationError
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from rnnserve.http import access
from rnnserve.support.keys import Caller
from rnnserve.support.settings import Settings
from rnnserve.wire.problems import Problem
from tests import factories, optional
from tests.service.api import ok, refused

KEYS = "ann:inference:ann-1, ann:inference:ann-2, bob:inference:bob-1, root:admin:root-1"
X = factories.inputs(factories.descriptor(), steps=2, batch=2)["x"]
SOCKET = "ws://127.0.0.1/v1/cells/a/ws"


def using(api, key):
    api.http.headers["authorization"] = f"Bearer {key}"
    return api


@pytest.fixture
def api(start_app):
    api = using(start_app(keys=KEYS), "root-1")
    api.serve("a")
    return api


def operations(api):
    paths = ok(api.http.get("/openapi.json"))["paths"]
    return {
        operation["operationId"]: (method, re.sub("{.*?}", "a", path))
        for path in paths
        for method, operation in paths[path].items()
        if "security" in operation
    }


def socket_denial(api, **headers):
    with (
        pytest.raises(InvalidStatus) as denial,
        api.http.websocket_connect(SOCKET, headers=headers),
    ):
        pass
    return denial.value.response.status_code


def in_sequence(api, id, **flags):
    x = {"name": "x", "shape": [2, 1, 5], "datatype": "FP32", "data": X[:, :1].tolist()}
    message = {"inputs": [x], "parameters": {"sequence_id": id, **flags}}
    return api.http.post("/v2/models/a/infer", json=message)


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "192.0.2.1", "example.org"])
def test_beyond_loopback_needs_a_key_or_leave(host, monkeypatch):
    monkeypatch.setenv("RNNSERVE_ADMIN_KEY", "")
    with pytest.raises(ValidationError, match="RNNSERVE_ADMIN_KEY"):
        Settings(host=host)
    assert not Settings(host=host, allow_keyless=True).all_keys()
    assert "hush" not in repr(Settings(host=host, admin_key="hush", keys="a:admin:hush-2"))


def test_one_comparison_in_constant_time_decides_among_many_keys(monkeypatch):
    guard = access.Access(Settings(keys=",".join(f"k{i}:admin:secret-{i}" for i in range(100))))
    monkeypatch.setattr(access, "compare_digest", compare := Mock(wraps=access.compare_digest))
    assert guard.identify({b"authorization": b"Bearer secret-7"}).name == "k7"
    compare.assert_called_once_with(b"secret-7", b"secret-7")
    for given, is_equal in (b"secret-7", False), (b"secret-", True), (b"", True):
        compare.return_value = is_equal
        with pytest.raises(Problem, match="valid key"):
            guard.identify({b"authorization": b"Bearer " + given})


def test_a_file_of_keys_as_people_save_it(tmp_path):
    file = tmp_path / "keys"
    file.write_text("# ours, b\n a:admin:x:1 \n\nb:inference:y\n", "utf-8-sig", newline="\r\n")
    assert Settings(keys_file=file, admin_key="z\n").all_keys() == [
        (b"z", Caller("admin", True)),
        (b"x:1", Caller("a", True)),
        (b"y", Caller("b", False)),
    ]
    file.write_text("# none yet\n")
    for path, cause in (file, "holds no key"), (tmp_path / "absent", "cannot be read"):
        with pytest.raises(ValidationError, match=cause):
            Settings(keys_file=path)


@pytest.mark.parametrize(
    "keys", ["hush", "a:hush", "a:root:hush", "a:admin:", "a:admin:hush,b:inference:hush", " "]
)
def test_bad_keys_are_refused_without_showing_them(keys):
    with pytest.raises(ValidationError, match=r"KEYS|same secret") as refusal:
        Settings(keys=keys)
    assert "hush" not in str(refusal.value)


def test_a_key_guards_every_way_in(api):
    guarded = operations(api)
    assert {"metrics", "step", "put_cell"} < guarded.keys()
    for authorization in "", "Bearer wrong", "Bearer", "Basic root-1", "root-1":
        api.http.headers["authorization"] = authorization
        for method, path in guarded.values():
            response = api.http.request(method, path)
            refused(response, 401, "unauthorized")
            assert response.headers["www-authenticate"] == "Bearer"
        assert in_sequence(api, 1, sequence_start=True).status_code == 401
        assert socket_denial(api) == 401
    ok(api.http.get("/healthz"))


def test_an_inference_key_neither_changes_cells_nor_learns_their_weights(api):
    using(api, "ann-1")
    statuses = {name: api.http.request(*call).status_code for name, call in operations(api).items()}
    assert {name for name, status in statuses.items() if status == 403} == {
        "rollback",
        "migrate_stream",
        "migrate_all",
        *("create_cell", "put_cell", "delete_cell"),
        *("upload_weights", "download_weights", "backward"),
    }
    refused(api.http.get("/v1/cells/a%2Fweights"), 403, "forbidden", "admin")
    ok(api.forward("a", x=X))


@pytest.mark.parametrize("intruder", ["bob-1", "root-1"])
def test_only_its_owner_moves_a_stream(api, intruder):
    ok(in_sequence(using(api, "ann-1"), "s", sequence_start=True))
    before = ok(api.http.get("/v1/cells/a/streams/s"))
    assert before["owner"] == "ann"

    ok(using(api, intruder).open("a", "own"))
    for seq in 1, 2, 9, "any":  # a repeat would give away the output, and a conflict the seq
        assert "seq" not in refused(api.step("a", "s", X[:, 0], seq), 404, "stream_not_found")
    many = ok(api.step_many("a", ["own", "s"], X, "any"))
    assert (many["seq"], many["errors"]["1"]["code"]) == ([1, None], "stream_not_found")
    with api.http.websocket_connect(SOCKET) as socket:
        socket.send_json({"stream": "s", "x": X[:, 0].tolist(), "seq": 2})
        assert socket.receive_json()["error"]["code"] == "stream_not_found"
    for flags in {}, {"sequence_end": True}:
        assert "START flag" in in_sequence(api, "s", **flags).text
    for flags in {"sequence_start": True}, {"sequence_start": True}, {"sequence_end": True}:
        ok(in_sequence(api, "s", **flags))  # a sequence of its own
    assert api.open("a", "s", epoch=before["epoch"], resume=True).status_code == 201

    assert ok(using(api, "ann-2").http.get("/v1/cells/a/streams/s")) == before
    ok(api.step("a", "s", X[:, 0], 2))


def test_only_its_owner_and_admins_see_fork_and_close_a_stream(api):
    for i in range(6):
        ok(using(api, "ann-1" if i % 3 else "bob-1").open("a", f"s{i}"))

    def page(**query):
        reply = ok(api.get("a/streams", **query))
        return [stream["id"] for stream in reply["streams"]], reply["next"]

    using(api, "bob-1")
    assert (page(limit=1), page(limit=1, after="s0")) == ((["s0"], "s0"), (["s3"], None))
    for id in "s1", "never-opened":
        refused(api.get(f"a/streams/{id}"), 404, "stream_not_found")
        refused(api.open("a", "copy", fork_of=id), 404, "stream_not_found")
        refused(api.delete(f"a/streams/{id}"), 404, "stream_not_found")
        refused(api.get(f"a/streams/{id}", owner="ann"), 403, "forbidden")
        refused(api.open("a", "copy", fork_of=id, fork_owner="ann"), 403, "forbidden")
        refused(api.send("POST", f"a/streams/{id}/migrate", {}), 403, "forbidden")
    refused(api.get("a/streams", owner="ann"), 403, "forbidden")

    using(api, "root-1")
    assert len(page()[0]) == 6
    assert ok(api.get("a/streams/s1"))["owner"] == "ann"
    assert ok(api.open("a", "copy", fork_of="s1"))["owner"] == "root"
    assert api.delete("a/streams/s1").status_code == 204


def test_to_an_admin_an_id_is_their_own_or_the_only_one_or_needs_an_owner(api):
    for key in "ann-1", "bob-1":
        ok(using(api, key).open("a", "s"))
    ok(api.open("a", "s-2"))

    using(api, "root-1")
    for response in api.get("a/streams/s"), api.delete("a/streams/s"):
        assert refused(response, 409, "ambiguous_stream", "?owner=")["owners"] == ["ann", "bob"]
    assert ok(api.get("a/streams/s", owner="bob"))["owner"] == "bob"
    ok(api.open("a", "s", fork_of="s", fork_owner="ann"))
    assert ok(api.get("a/streams/s"))["owner"] == "root"

    listed, after = [], ""
    while after is not None:
        page = ok(api.get("a/streams", limit=1, after=after))
        listed += [(stream["id"], stream["owner"]) for stream in page["streams"]]
        after = page["next"]
    assert listed == [("s", "ann"), ("s", "bob"), ("s", "root"), ("s-2", "bob")]
    assert len(ok(api.get("a/streams", owner="bob"))["streams"]) == 2

    assert api.delete("a/streams/s").status_code == 204
    assert api.delete("a/streams/s", owner="ann").status_code == 204
    assert ok(api.get("a/streams/s"))["owner"] == "bob"


def test_without_keys_other_sites_pages_are_kept_out(start_app):
    api = start_app(allowed_hosts="Models.internal, other")
    api.serve("a")
    for headers in [
        {"host": "rebound.example:8000"},
        {"host": "localhost.example", "origin": "http://localhost.example"},
        {"host": "["},
        {"origin": "https://page.example"},
        {"origin": "http://192.0.2.1"},
        {"origin": "null"},
        {"origin": "http://127.0.0.1:3000", "sec-fetch-site": "same-site"},
        {"sec-fetch-site": "cross-site"},
    ]:
        for path in "/v1/cells", "/v1/cells/a/step", "/v2/models/a/infer":
            assert api.http.post(path, headers=headers).status_code == 403, headers
        if headers != {"host": "["}:  # which no WebSocket client would send
            assert socket_denial(api, **headers) == 403
        ok(api.http.get("/healthz", headers=headers))
    for headers in [
        {"host": "localhost:9000", "origin": "http://localhost:9000"},
        {"host": "127.0.0.1:8000", "origin": "http://localhost:9000"},  # a proxy that sets Host
        {"host": "[::1]:9000", "sec-fetch-site": "none"},
        {"host": "192.0.2.1:8000", "origin": "http://192.0.2.1:8000"},
        {"host": "models.internal", "origin": "https://models.internal"},
    ]:
        ok(api.http.get("/v1/cells", headers=headers))


@pytest.mark.slow
def test_tls(start_server, tmp_path):
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    request = "req -x509 -newkey ed25519 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    command = [optional.program("openssl"), *request.split(), "-out", certificate, "-keyout", key]
    subprocess.run(command, check=True, capture_output=True)
    trust = ssl.create_default_context(cafile=certificate)
    server = start_server("--ssl-certfile", certificate, "--ssl-keyfile", key, trust=trust)
    server.api.serve("a")
    ok(server.api.open("a", "s"))
    with connect(f"wss://127.0.0.1:{server.port}/v1/cells/a/ws", ssl=trust, proxy=None) as socket:
        socket.send('{"stream": "s", "x": [[1, 2, 3, 4, 5]], "seq": 1}')
        assert '"seq":1' in socket.recv(30)
    with pytest.raises(httpx.TransportError):
        httpx.get(f"http://127.0.0.1:{server.port}/healthz", trust_env=False)
