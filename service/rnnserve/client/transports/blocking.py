"""Requests on `http.client`. httpx or urllib3 would double the time that a step takes."""

import selectors
import time
from contextlib import suppress
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from ssl import SSLError
from typing import Any

from rnnserve.client.sockets.blocking import BlockingSocket, StepSocketPool
from rnnserve.client.transports.base import (
    KEPT_SECONDS,
    Body,
    NeverSent,
    NoReply,
    Response,
    Transport,
)


class BlockingTransport(Transport):
    """Its coroutines never suspend, so they need no event loop."""

    def __init__(self, url: str | None, key: str | None, timeout: float, retry_for: float) -> None:
        super().__init__(url, key, timeout, retry_for)
        self._idle: list[tuple[HTTPConnection, float]] = []  # each with the time when it expires
        self._step_sockets = StepSocketPool(self._handshake)

    async def _send(self, method: str, path: str, body: Body, once: bool) -> Response:
        connection = self._idle_connection() or self._new_connection()
        data = body.pieces() if body.is_streamed else body.data
        try:
            # The server may refuse a body and close before all is sent. Its reply says why.
            with suppress(ConnectionError, SSLError):
                connection.request(method, path, data, self._headers_for(body))
            reply = connection.getresponse()
            response = Response(reply.status, reply.headers.get, reply.read())
        except BaseException as error:
            connection.close()
            if isinstance(error, OSError | HTTPException):
                raise NoReply from error
            raise
        if connection.sock:
            self._idle.append((connection, time.monotonic() + KEPT_SECONDS))
        return response

    def _idle_connection(self) -> HTTPConnection | None:
        with suppress(IndexError):  # another thread may take the last
            while True:
                connection, kept_until = self._idle.pop()
                if time.monotonic() < kept_until and not _was_closed(connection):
                    return connection
                connection.close()
        return None

    def _new_connection(self) -> HTTPConnection:
        connection: HTTPConnection
        if self._tls:
            connection = HTTPSConnection(
                self._host, timeout=self._connect_timeout, context=self._tls
            )
        else:
            connection = HTTPConnection(self._host, timeout=self._connect_timeout)
        try:
            connection.connect()
        except OSError as error:
            connection.close()
            raise NeverSent from error
        connection.sock.settimeout(self.timeout)
        return connection

    async def _connect(self, url: str, **options: Any) -> BlockingSocket:
        return BlockingSocket(url, **options)

    async def _sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    async def close(self) -> None:
        await self._step_sockets.close()
        while connection := self._idle_connection():
            connection.close()


def _was_closed(connection: HTTPConnection) -> bool:
    """An idle connection becomes readable only when the server closes it."""
    with selectors.PollSelector() as selector:
        selector.register(connection.sock, selectors.EVENT_READ)
        return bool(selector.select(0))
