"""Heads and trailers get one verdict, however the network cuts them into reads."""

from types import SimpleNamespace

import pytest
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from rnnserve.http.connections.http_protocol import MAX_PIPELINED
from tests.service.links import HANDSHAKE, Link

pytestmark = pytest.mark.anyio

LIMIT = 2000
HEAD = b"PUT /later HTTP/1.1\r\nHost: a\r\n"
TO_TRAILER = HEAD + b"Transfer-Encoding: chunked\r\n\r\n2\r\n{}\r\n0\r\n"
EARLIER = b"PUT /earlier HTTP/1.1\r\nHost: a\r\nContent-Length: 5000\r\n\r\n" + b" " * 5000


def field(size):
    return b"X-Long: " + b"x" * size + b"\r\n\r\n"


@pytest.fixture(params=[1, 700, 1500, 5100, 10_000], ids="reads of {}".format)
async def link(request):
    """`served` has the headers of each request that ran."""
    served = []

    async def app(scope, receive, send):
        try:
            await Request(scope, receive).body()
        except ClientDisconnect:
            return
        served.append((scope["path"], dict(scope["headers"])))
        await Response()(scope, receive, send)

    async def send(data):
        """The statuses of all replies so far."""
        for start in range(0, len(data), request.param):
            if not link.is_closed:
                link.send(data[start : start + request.param])
        await link.idle()
        return link.statuses()

    link = Link(app, max_head_bytes=LIMIT)
    yield SimpleNamespace(send=send, served=served, is_closed=link.is_closing)
    link.close()
    await link.idle()


@pytest.mark.parametrize("start", [HEAD, TO_TRAILER], ids=["head", "trailer"])
class TestTheLimit:
    async def test_within_it_is_served(self, link, start):
        assert await link.send((EARLIER + start + field(LIMIT - 100)) * 2) == [200] * 4
        assert not link.is_closed()

    async def test_beyond_it_is_refused(self, link, start):
        assert await link.send(start + field(LIMIT)) == [431]
        assert link.is_closed()
        assert not link.served

    async def test_a_field_without_end_is_refused(self, link, start):
        assert await link.send(start + b"X-Long: " + b"x" * 20_000) == [431]
        assert link.is_closed()


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize(
    ("refused", "status"),
    [
        pytest.param(HEAD + field(LIMIT), 431, id="long head"),
        pytest.param(HEAD + field(20_000), 431, id="head over many reads"),
        pytest.param(TO_TRAILER + field(LIMIT), 431, id="long trailer"),
        pytest.param(TO_TRAILER.replace(b"\r\n0\r\n", b"\r\nzz\r\n"), 400, id="bad chunk"),
        pytest.param(b"\x16\x03\x01", 400, id="not HTTP"),
        pytest.param(HANDSHAKE, 400, id="WebSocket"),
        pytest.param(b"CONNECT a:80 HTTP/1.1\r\nHost: a\r\n\r\n", 405, id="CONNECT"),
    ],
)
async def test_requests_pipelined_before_a_refused_one_get_their_replies(
    link, refused, status, count
):
    assert await link.send(EARLIER * count + refused + EARLIER) == [200] * count + [status]
    assert [path for path, _ in link.served] == ["/earlier"] * count
    assert link.is_closed()


async def test_a_trailer_is_no_header(link):
    assert await link.send(TO_TRAILER + b"Host: elsewhere\r\n\r\n") == [200]
    assert link.served == [("/later", {b"host": b"a", b"transfer-encoding": b"chunked"})]


async def test_a_trailer_that_stops_the_parser_closes_the_connection(link):
    assert await link.send(TO_TRAILER + b"Connection: close\r\n\r\n" + EARLIER) == [200]
    assert link.is_closed()


async def test_pipelined_requests_are_bounded():
    request = HEAD + b"\r\n"
    link = Link(Response())
    link.send(request * 2)
    link.send(request * MAX_PIPELINED)
    assert link.is_paused
    await link.idle()
    assert link.statuses() == [200] * MAX_PIPELINED + [503]
    assert link.is_closed


async def test_a_handshake_whose_target_is_not_ascii_is_refused(link):
    assert await link.send(HANDSHAKE.replace(b"/ws", b"/ws?\xff")) == [400]
