import logging
import re

import pytest
from pydantic import TypeAdapter
from starlette.middleware.cors import CORSMiddleware

from rnnserve.http.app import create_app
from rnnserve.http.routes import openapi, table
from rnnserve.support import failures
from rnnserve.support.logs import JsonFormatter
from rnnserve.support.settings import Settings
from tests import factories
from tests.service.api import JSON, MSGPACK, Api, ok, pack, refused
from tests.service.in_process import serving
from tests.service.servers import wait_until

FORWARD = "/v1/cells/a/forward"
X = factories.inputs(factories.descriptor(), steps=2, batch=1)["x"]

BY_SIGNATURE = "h_n", "c_n", "dh0", "dc0"


def test_probes(api):
    ok(api.http.get("/healthz"))
    wait_until(lambda: api.http.get("/readyz").is_success)


def test_unknown_routes_and_methods_are_problems(api):
    refused(api.http.get("/v1/nothing"), 404, "not_found")
    response = api.http.get(FORWARD)
    refused(response, 405, "method_not_allowed")
    assert response.headers["allow"] == "POST"
    refused(api.http.post("/v1/cells/-a/forward", json={}), 422, "invalid_request", "name")


@pytest.mark.parametrize(
    ("body", "media_type", "status", "code", "cause"),
    [
        (b'{"x": [[[1.0', JSON, 400, "malformed_body", "JSON"),
        (b'{"x": [[[NaN]]]}', JSON, 400, "malformed_body", "NaN"),
        ('{"x": []}'.encode("utf-16"), JSON, 400, "malformed_body", "UTF-8"),
        (b"[" * 100_000, JSON, 400, "malformed_body", "JSON"),
        (b"\x91" * 100_000, MSGPACK, 400, "malformed_body", "MessagePack"),
        (pack({"x": [1.0]})[:-1], MSGPACK, 400, "malformed_body", "truncated"),
        (b"[]", JSON, 422, "invalid_request", "dictionary"),
        (b"", JSON, 422, "invalid_request", "x: Field required"),
        (b"x=1", "text/plain", 415, "unsupported_media_type", "text/plain"),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_bad_bodies(api, body, media_type, status, code, cause):
    response = api.http.post(FORWARD, content=body, headers={"content-type": media_type})
    refused(response, status, code, cause)


def test_the_body_limit_holds_with_and_without_a_declared_length(start_app):
    api = start_app(max_body_bytes=100)
    refused(api.http.post(FORWARD, content=b" " * 101), 413, "body_too_large", "100 bytes")
    refused(api.http.post(FORWARD, content=iter([b" " * 60] * 2)), 413, "body_too_large")
    refused(api.http.post(FORWARD, content=b" " * 100), 400, "malformed_body")


def test_the_docs_page_needs_nothing_from_elsewhere(api):
    page = api.http.get("/docs").text
    links = re.findall(r'(?:src|href)="(.*?)"', page)
    assert len(links) >= 2
    assert "://" not in page
    for link in links:
        assert api.http.get(link).is_success


def test_the_examples_run_from_the_top_and_replies_match_their_models(api):
    document = ok(api.http.get("/openapi.json"))
    for name in re.findall(r"#/components/schemas/([^']+)", str(document)):
        assert name in document["components"]["schemas"]
    models = {
        route.label: openapi.description_of(route.handler).get("response_model")
        for route in table.ROUTES
        if route.path.startswith("/v1") and route.method != "WEBSOCKET"
    }
    sections = {tag["name"]: [] for tag in document["tags"]}  # as the page shows them
    for path, methods in document["paths"].items():
        for method, operation in methods.items():
            if operation["operationId"] in models:
                sections[operation["tags"][0]].append((method, path, operation))

    ran = set()
    for method, path, operation in (each for section in sections.values() for each in section):
        bodies = operation.get("requestBody", {"content": {JSON: {}}})["content"]
        if JSON not in bodies:
            continue  # it takes a file
        names = [p for p in operation.get("parameters", []) if p["in"] == "path"]
        url = path.format(**{p["name"]: next(iter(p["examples"].values()))["value"] for p in names})
        response = api.http.request(
            method, url, json=bodies[JSON].get("example"), headers={"accept": JSON}
        )
        assert response.is_success, (method, url, response.text)
        assert str(response.status_code) in operation["responses"]
        if model := models[operation["operationId"]]:
            # The states come under the names of the cell's signature, which no schema lists.
            reply = {k: v for k, v in response.json().items() if k not in BY_SIGNATURE}
            TypeAdapter(model).validate_python(reply, extra="forbid")
        assert not (response.content and response.json().get("errors"))
        ran.add(operation["operationId"])
    assert models.keys() - ran == {"put_cell"}


def test_a_failure_is_answered_without_reaching_the_server(api, monkeypatch, caplog):
    """uvicorn would log it again, and drop the connection."""
    monkeypatch.setattr("rnnserve.models.catalogue.Catalogue.show_all", lambda _: 1 / 0)
    refused(api.http.get("/v1/cells"), 500, "internal_error")
    ok(api.http.get("/healthz"))
    assert [record.name for record in caplog.records if record.exc_info] == [failures.log.name]


def test_a_refusal_names_fields_and_not_pydantics_types(api):
    api.serve("a")
    fields = {"epoch": [1.5], "output_dtype": {"dtype": "int8", "scale": 1, "Extra": 1}}
    reply = api.step_many("a", ["s"], [[[0.5]]], "any", **fields)
    assert _fields_in(reply) == {"epoch.0", "output_dtype", "output_dtype.Extra"}
    assert _fields_in(api.step_many("a", ["s"], [[[0.5]]], ["next"])) == {"seq", "seq.0"}


def _fields_in(reply):
    causes = refused(reply, 422, "invalid_request")["detail"].split("; ")
    return {cause.partition(": ")[0] for cause in causes}


def test_middleware_covers_every_route(data_dir):
    settings, origin = Settings(data_dir=data_dir, admin_key="k"), "https://page.example"
    app = CORSMiddleware(create_app(settings), allow_origins=[origin], allow_methods=["*"])
    with serving(settings, app) as http:
        http.headers.update({"origin": origin, "authorization": "Bearer k"})
        api = Api(http)
        api.serve("a")
        ok(api.open("a", "s"))
        step = api.step("a", "s", X[:, 0], 1)
        assert ok(step)["seq"] == 1
        assert step.headers["access-control-allow-origin"] == origin
        for route in table.ROUTES:
            if route.method != "WEBSOCKET":
                reply = http.request(route.method, re.sub("{.*?}", "a", route.path))
                assert reply.headers["access-control-allow-origin"] == origin, route


def test_every_route_is_counted_under_its_label(api):
    routes = [route for route in table.ROUTES if route.method != "WEBSOCKET"]
    for route in routes:
        reply = api.http.request(route.method, re.sub("{.*?}", "a", route.path))
        assert "nothing answers" not in reply.text or route.handler is None
    counted = set(re.findall(r'route="(\w+)"', api.http.get("/metrics").text))
    assert counted == {route.label for route in routes}


@pytest.mark.parametrize("name", [MSGPACK, "application/vnd.msgpack", "application/x-msgpack"])
def test_messagepack_goes_by_all_its_names(api, name):
    y = api.serve("a").forward(X).y
    sent = api.http.post(FORWARD, content=pack({"x": X}), headers={"content-type": name})
    accepted = api.http.post(FORWARD, json={"x": X.tolist()}, headers={"accept": name})
    for reply in sent, accepted:
        assert ok(reply)["y"].tobytes() == y.tobytes()


def test_refusals_log_nothing_of_headers_queries_and_bodies(api, caplog):
    caplog.set_level(logging.DEBUG, "rnnserve")
    api.serve("a")
    infer = "/v2/models/a/infer"
    tensor = {"name": "hush", "shape": [1], "datatype": "FP32", "data": [1]}
    replies = [
        api.http.post(FORWARD, content=b"{}", headers={"content-type": "hush"}),
        api.http.post(FORWARD, headers={"host": "hush.example"}),
        api.http.post(FORWARD, content=b'{"x": hush}'),
        api.http.post(FORWARD, json={"hush": 1}),
        api.forward("a", x=X, outputs=["hush"]),
        api.forward("a", x=X, version="hush"),
        api.open("a", "s", fork_of="hush"),
        api.send("PUT", "a/weights", {"hush": X}),
        api.http.post("/v1/tokens", json={"model": "hush"}),
        api.http.post(infer, headers={"content-encoding": "hush"}),
        api.http.post(infer, content=b"{}", headers={"inference-header-content-length": "hush"}),
        api.http.post(infer, json={"inputs": [tensor]}),
    ]
    assert all("hush" in reply.text for reply in replies)  # the caller is told
    records = [record for record in caplog.records if record.name.startswith(("rnn", "uvicorn"))]
    lines = list(map(JsonFormatter().format, records))
    assert sum('"code"' in line for line in lines) == len(replies)
    assert not [line for line in lines if "hush" in line]
