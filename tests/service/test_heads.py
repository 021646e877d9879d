"""Heads and trailers get one verdict, however the network cuts them into reads."""

import asyncio
import re
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import uvicorn
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from uvicorn.server import ServerState

from rnnserve.http.connections import HttpConnection
from rnnserve.support.settings import Settings
from tests.service.test_supervision import HANDSHAKE

pytestmark = pytest.mark.anyio

LIMIT = 2000
HEAD = b"PUT /later HTTP/1.1\r\n"
TO_TRAILER = HEAD + b"Transfer-Encoding: chunked\r\n\r\n2\r\n{}\r\n0\r\n"
EARLIER = b"PUT /earlier HTTP/1.1\r\nContent-Length: 5000\r\n\r\n" + b" " * 5000


def field(size):
    return b"X-Long: " + b"x" * size + b"\r\n\r\n"


@pytest.fixture(params=[1, 700, 1500, 5100, 10_000], ids="reads of {}".format)
async def link(request):
    """A connection on a mock transport. `served` has the headers of each request that ran."""
    served, state, transport = [], ServerState(), Mock(asyncio.Transport)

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
            if not transport.is_closing():
                connection.data_received(data[start : start + request.param])
        if transport.is_closing():
            connection.connection_lost(None)
        while state.tasks:
            await asyncio.wait_for(asyncio.gather(*state.tasks), 10)
            await asyncio.sleep(0)  # for their callbacks
        written = b"".join(call.args[0] for call in transport.write.call_args_list)
        return list(map(int, re.findall(rb"HTTP/1.1 (\d+)", written)))

    transport.is_closing.side_effect = lambda: transport.close.called
    transport.get_extra_info.return_value, transport.get_write_buffer_size.return_value = None, 0
    config = uvicorn.Config(app, log_config=None)
    settings = Settings(max_head_bytes=LIMIT)
    connection = HttpConnection(settings, config=config, server_state=state, app_state={})
    connection.connection_made(transport)
    yield SimpleNamespace(send=send, served=served, is_closed=transport.is_closing)
    connection.connection_lost(None)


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
    "refused",
    [
        pytest.param(HEAD + field(LIMIT), id="long head"),
        pytest.param(HEAD + field(20_000), id="head over many reads"),
        pytest.param(TO_TRAILER + field(LIMIT), id="long trailer"),
        pytest.param(TO_TRAILER.replace(b"\r\n0\r\n", b"\r\nzz\r\n"), id="bad chunk"),
        pytest.param(b"\x16\x03\x01", id="not HTTP"),
        pytest.param(HANDSHAKE, id="WebSocket"),
    ],
)
async def test_requests_pipelined_before_a_refused_one_get_their_replies(link, refused, count):
    assert await link.send(EARLIER * count + refused + EARLIER) == [200] * count
    assert [path for path, _ in link.served] == ["/earlier"] * count
    assert link.is_closed()


async def test_a_trailer_is_no_header(link):
    assert await link.send(TO_TRAILER + b"Host: elsewhere\r\n\r\n") == [200]
    assert link.served == [("/later", {b"transfer-encoding": b"chunked"})]


async def test_a_trailer_that_stops_the_parser_closes_the_connection(link):
    assert await link.send(TO_TRAILER + b"Connection: close\r\n\r\n" + EARLIER) == [200]
    assert link.is_closed()
