"""Requests on aiohttp."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

import aiohttp
from websockets.asyncio.client import connect
from yarl import URL

from rnnserve.client.sockets.asynchronous import AsyncSocket, SharedStepSockets
from rnnserve.client.transports.base import (
    KEPT_SECONDS,
    Body,
    NeverSent,
    NoReply,
    Response,
    Transport,
)

MAX_IN_FLIGHT = 128


class AsyncTransport(Transport):
    def __init__(self, url: str | None, key: str | None, timeout: float, retry_for: float) -> None:
        super().__init__(url, key, timeout, retry_for)
        self._origin = f"{'https' if self._tls else 'http'}://{self._host}"
        self._sessions: dict[asyncio.AbstractEventLoop, aiohttp.ClientSession] = {}
        self._step_sockets = SharedStepSockets(self._handshake)

    async def _send(self, method: str, path: str, body: Body, once: bool) -> Response:
        loop = asyncio.get_running_loop()
        if loop not in self._sessions:  # a session works only on the loop that made it
            self._sessions[loop] = self._new_session()
        session = self._sessions[loop]
        limit = asyncio.timeout(self.timeout)
        try:
            async with (
                limit,
                session.request(
                    method,
                    URL(self._origin + path, encoded=True),
                    data=self._streamed(body, limit) if body.is_streamed else body.data,
                    headers=self._headers_for(body),
                    allow_redirects=False,
                    middlewares=(_never_repeated,) if once else (),
                ) as reply,
            ):
                return Response(reply.status, reply.headers.get, await reply.read())
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            raise NeverSent from error
        except (aiohttp.ClientError, OSError) as error:
            raise NoReply from error

    async def _streamed(self, body: Body, limit: asyncio.Timeout) -> AsyncIterator[bytes]:
        """Restart the time-out after each piece, so that a long upload is not cut short."""
        for piece in body.pieces():
            yield piece
            limit.reschedule(asyncio.get_running_loop().time() + self.timeout)

    def _new_session(self) -> aiohttp.ClientSession:
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(
                ssl=self._tls or True, limit=MAX_IN_FLIGHT, keepalive_timeout=KEPT_SECONDS
            ),
            timeout=aiohttp.ClientTimeout(sock_connect=self._connect_timeout),
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=["Accept-Encoding", "User-Agent"],
        )

    async def _connect(self, url: str, **options: Any) -> AsyncSocket:
        return AsyncSocket(await connect(url, **options))

    async def _sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def close(self) -> None:
        await self._step_sockets.close()
        while self._sessions:
            _, session = self._sessions.popitem()
            await session.close()


async def _never_repeated(
    request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
) -> aiohttp.ClientResponse:
    """Hide a broken connection from aiohttp, which would repeat a DELETE by itself."""
    try:
        return await send(request)
    except aiohttp.ClientConnectorError:
        raise
    except (aiohttp.ClientOSError, aiohttp.ServerDisconnectedError) as error:
        raise NoReply from error
