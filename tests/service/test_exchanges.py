"""What an ASGI application's messages become on the wire, as h11's client reads them."""

import asyncio

import h11
import pytest
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response, StreamingResponse

from rnnserve.http.reply import Reply
from tests.service.links import HANDSHAKE, Link

pytestmark = pytest.mark.anyio

GET = b"GET / HTTP/1.1\r\nHost: a\r\n\r\n"
PUT = b"PUT / HTTP/1.1\r\nHost: a\r\nContent-Length: 4\r\n"
EXPECT = b"Expect: 100-Continue\r\n\r\n"


async def answered(app, data):
    link = Link(app)
    link.send(data)
    await link.idle()
    return link


def reply_on(link, method="GET"):
    """The status, headers and body of the one whole reply that was written."""
    client = h11.Connection(h11.CLIENT)
    client.send(h11.Request(method=method, target="/", headers=[("host", "a")]))
    client.send(h11.EndOfMessage())
    client.receive_data(bytes(link.written))
    if link.is_closed:
        client.receive_data(b"")
    head, body = client.next_event(), b""
    while isinstance(event := client.next_event(), h11.Data):
        body += event.data
    assert isinstance(event, h11.EndOfMessage)
    assert not client.trailing_data[0]
    return head.status_code, dict(head.headers), body


async def echo(scope, receive, send):
    await Response(await Request(scope, receive).body())(scope, receive, send)


async def test_the_scope_describes_the_request():
    scopes = []

    async def app(scope, receive, send):
        scopes.append(scope)
        await Response()(scope, receive, send)

    await answered(app, b"DELETE /a%20b?c=%20 HTTP/1.0\r\nX-Name:  Value \t\r\n\r\n" + GET)
    (scope,) = scopes
    assert (scope["method"], scope["http_version"], scope["scheme"]) == ("DELETE", "1.0", "http")
    assert (scope["path"], scope["raw_path"], scope["query_string"]) == (
        "/a b",
        b"/a%20b",
        b"c=%20",
    )
    assert list(scope["headers"]) == [(b"x-name", b"Value")]


@pytest.mark.parametrize(("target", "path"), [(b"http://a/b", b"/b"), (b"http://a", b"/")])
async def test_a_target_may_be_a_whole_url(target, path):
    async def app(scope, receive, send):
        await Response(scope["path"])(scope, receive, send)

    link = await answered(app, GET.replace(b" / ", b" %s " % target))
    assert reply_on(link)[2] == path


@pytest.mark.parametrize("size", [0, 100, 2**18, 2**18 + 1, 2**20])
@pytest.mark.parametrize("method", ["GET", "HEAD"])
@pytest.mark.parametrize("closes", [False, True])
async def test_a_reply_of_any_size_arrives_whole(size, method, closes):
    body = (bytes(range(251)) * (size // 251 + 1))[:size]
    request = f"{method} / HTTP/1.1\r\nHost: a\r\n{'Connection: close' if closes else 'A: b'}"
    link = await answered(Reply(body, "a/b"), request.encode() + b"\r\n\r\n")
    status, headers, received = reply_on(link, method)
    assert (status, int(headers[b"content-length"])) == (200, size)
    assert received == (body if method == "GET" else b"")
    assert link.is_closed == closes == (b"connection" in headers)


@pytest.mark.parametrize("size", [2**15, 2**20])
async def test_sending_lasts_until_the_client_has_read(size):
    link = Link(Reply(bytes(size), "a/b"))
    link.reads = False
    link.send(GET)
    for _ in range(20):
        await asyncio.sleep(0)
    assert link.server.tasks
    link.read_all()
    await link.idle()
    assert reply_on(link)[2] == bytes(size)


async def test_a_reply_without_a_length_ends_with_its_connection():
    link = await answered(StreamingResponse(iter([b"ab", b"c"])), GET)
    assert reply_on(link)[2] == b"abc"


async def test_a_reply_without_a_body_needs_no_length():
    link = await answered(Response(status_code=204), GET * 2)
    assert link.statuses() == [204, 204]
    assert not link.is_closed


@pytest.mark.parametrize("length", ["2", "4"])
async def test_nothing_follows_a_body_of_the_wrong_length(length):
    link = await answered(Response(b"abc", headers={"content-length": length}), GET * 2)
    assert link.statuses() == [200]
    assert link.is_closed


async def test_a_header_cannot_break_its_line(caplog):
    link = await answered(Response(headers={"a": "b\r\nc: d"}), GET)
    status, headers, _ = reply_on(link)
    assert (status, headers.get(b"c")) == (500, None)
    assert link.is_closed
    assert "control character" in caplog.text


async def test_a_failure_amid_a_reply_only_cuts_it_short():
    async def app(scope, receive, send):
        await send({"type": "http.response.start", "status": 200, "headers": []})
        await send({"type": "http.response.body", "body": b"ab", "more_body": True})
        raise RuntimeError

    link = await answered(app, GET)
    assert link.statuses() == [200]
    assert link.is_closed


async def test_a_client_that_expects_it_is_told_to_continue():
    link = Link(echo)
    link.send(PUT + EXPECT)
    await asyncio.sleep(0)
    assert link.written == b"HTTP/1.1 100 Continue\r\n\r\n"
    link.written.clear()
    for part in b"ab", b"cd":
        link.send(part)
        await asyncio.sleep(0)
    await link.idle()
    assert reply_on(link)[2] == b"abcd"


async def test_a_client_of_http_1_0_is_not_told_to_continue():
    link = Link(echo)
    link.send(PUT.replace(b"1.1", b"1.0") + EXPECT)
    await asyncio.sleep(0)
    link.send(b"abcd")
    await link.idle()
    assert link.statuses() == [200]


@pytest.mark.parametrize("status", [200, 401])
@pytest.mark.parametrize("body", [b"", b"abcd"], ids=["withheld", "sent"])
@pytest.mark.parametrize("later", [GET, HANDSHAKE], ids=["request", "handshake"])
async def test_a_reply_in_place_of_continue_is_the_last(status, body, later):
    """Nobody could tell whether the next bytes are the body or another request."""
    served = []

    async def app(scope, receive, send):
        served.append(scope["type"])
        await Reply(b"no", "a/b", status)(scope, receive, send)

    link = await answered(app, PUT + EXPECT)
    link.send(body + later)
    await link.idle()
    assert reply_on(link)[1][b"connection"] == b"close"
    assert served == ["http"]
    assert link.is_closed


async def test_a_last_reply_that_comes_early_lets_its_client_finish_sending():
    link = await answered(PlainTextResponse("no", 413), PUT + b"Connection: close\r\n\r\nab")
    assert link.statuses() == [413]
    assert not link.is_closed
    link.send(b"cd")
    assert link.is_closed


async def test_the_rest_of_a_body_is_skipped_after_an_early_reply():
    link = await answered(PlainTextResponse("no", 413), PUT + b"\r\nab")
    link.send(b"cd" + GET)
    await link.idle()
    assert link.statuses() == [413, 413]


async def test_a_body_is_read_no_faster_than_it_is_taken():
    may_read = asyncio.Event()

    async def app(scope, receive, send):
        await may_read.wait()
        await echo(scope, receive, send)

    link = Link(app)
    link.send(PUT.replace(b"4", b"150000") + b"\r\n")
    for _ in range(3):
        link.send(bytes(50_000))
    assert link.is_paused
    may_read.set()
    await link.idle()
    assert not link.is_paused
    assert reply_on(link)[2] == bytes(150_000)
