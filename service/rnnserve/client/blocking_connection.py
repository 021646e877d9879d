"""Requests on the standard library's client: httpx and urllib3 add as much as a step takes."""

import selectors
import time
from contextlib import suppress
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from ssl import SSLError

from rnnserve.client.connection import KEPT_SECONDS, Body, Connection, NeverSent, NoReply, Response


class BlockingConnection(Connection):
    """Its coroutines never suspend, so they need no event loop."""

    def __init__(self, url: str | None, key: str | None, timeout: float, retry_for: float) -> None:
        super().__init__(url, key, timeout, retry_for)
        self._idle: list[tuple[HTTPConnection, float]] = []  # each with the end of its keeping

    async def _send(self, method: str, path: str, body: Body, once: bool) -> Response:
        link, headers = self._idle_link() or self._new_link(), self._headers_for(body)
        data = body.pieces() if body.is_streamed else body.data
        try:
            with suppress(ConnectionError, SSLError):  # a refusal may have cut it short
                link.request(method, path, data, headers)
            reply = link.getresponse()
            response = Response(reply.status, reply.headers.get, reply.read())
        except BaseException as error:
            link.close()
            if isinstance(error, OSError | HTTPException):
                raise NoReply from error
            raise
        if link.sock:
            self._idle.append((link, time.monotonic() + KEPT_SECONDS))
        return response

    def _idle_link(self) -> HTTPConnection | None:
        with suppress(IndexError):  # another thread may take the last
            while True:
                link, kept_until = self._idle.pop()
                if time.monotonic() < kept_until and not _was_closed(link):
                    return link
                link.close()
        return None

    def _new_link(self) -> HTTPConnection:
        host, patience = self._host, self._connect_timeout
        if self._tls:
            link: HTTPConnection = HTTPSConnection(host, timeout=patience, context=self._tls)
        else:
            link = HTTPConnection(host, timeout=patience)
        try:
            link.connect()
        except OSError as error:
            link.close()
            raise NeverSent from error
        link.sock.settimeout(self._timeout)
        return link

    async def _sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    async def close(self) -> None:
        while link := self._idle_link():
            link.close()


def _was_closed(link: HTTPConnection) -> bool:
    """An idle connection has nothing else to read."""
    with selectors.PollSelector() as selector:
        selector.register(link.sock, selectors.EVENT_READ)
        return bool(selector.select(0))
