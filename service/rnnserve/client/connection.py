"""Requests to one server, each repeated for as long as that is safe and may help.

Only two things differ between the async client and the blocking one: how to send, and how to wait.
"""

import os
import random
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Iterator
from functools import lru_cache
from typing import Any

import anyio
import httpx

from rnnserve.client.errors import Error, Invalid, Unavailable, from_problem
from rnnserve.client.messages import Message
from rnnserve.wire.encodings import MSGPACK

DEFAULT_URL = "http://127.0.0.1:8000"
FIRST_PAUSE, LONGEST_PAUSE = 0.02, 1.0  # seconds

Progress = Callable[[int, int], None]  # bytes sent, and bytes in all

_NEVER_SENT = httpx.ConnectError, httpx.ConnectTimeout, httpx.PoolTimeout
_REFUSED_UNREAD = 429, 503
_KEPT_SECONDS = 60  # an idle connection; the server keeps it longer


class Upload(httpx.SyncByteStream, httpx.AsyncByteStream):
    """A file as a body, which can be sent again."""

    def __init__(self, data: bytes, progress: Progress | None = None) -> None:
        self.data, self._progress = data, progress

    def __iter__(self) -> Iterator[bytes]:
        size, piece = len(self.data), 2**20
        for start in range(0, size, piece):
            yield self.data[start : start + piece]
            if self._progress:
                self._progress(min(start + piece, size), size)

    async def __aiter__(self) -> AsyncIterator[bytes]:
        for piece in self:
            yield piece


class Connection(ABC):
    """On httpx's transports, since its clients' cookies and redirects cost more than a step."""

    def __init__(self, url: str | None, key: str | None, timeout: float, retry_for: float) -> None:
        self.url = (url or os.environ.get("RNNSERVE_URL") or DEFAULT_URL).rstrip("/")
        self._base = _parsed(self.url)
        self._headers = {"host": self._base.netloc.decode(), "accept": MSGPACK.media_type}
        if key := (key or os.environ.get("RNNSERVE_KEY", "")).strip():
            if not (key.isascii() and key.isprintable()):
                raise Invalid("the key must be one line of ASCII")
            self._headers["authorization"] = f"Bearer {key}"
        self._extensions = {"timeout": httpx.Timeout(timeout, connect=min(timeout, 5)).as_dict()}
        self._retry_for = retry_for

    @property
    def _transport_options(self) -> dict[str, Any]:
        # Loading the certificates takes longer than all else here, and plain HTTP needs none.
        limits = httpx.Limits(max_connections=None, keepalive_expiry=_KEPT_SECONDS)
        return {"verify": self._base.scheme == "https", "limits": limits}

    @abstractmethod
    async def _send(self, request: httpx.Request) -> httpx.Response: ...

    @abstractmethod
    async def _sleep(self, seconds: float) -> None: ...

    @abstractmethod
    async def close(self) -> None: ...

    async def call(
        self, method: str, path: str, body: Message | Upload | None = None, *, once: bool = False
    ) -> Any:
        """The reply's message. With `once`, a request that may have arrived is not repeated."""
        request = self._request(method, path, body)
        deadline, pause = time.monotonic() + self._retry_for, FIRST_PAUSE
        while True:
            try:
                response = await self._send(request)
            except httpx.TransportError as cause:
                error: Error = Unavailable(f"no reply from {self.url}: {_describe(cause)}")
                error.__cause__ = cause
                had_no_effect, asked_pause = isinstance(cause, _NEVER_SENT), 0.0
            else:
                if response.is_success:
                    return self._message(response)
                if not isinstance(error := self._refusal(response), Unavailable):
                    raise error
                had_no_effect = error.status in _REFUSED_UNREAD and error.code != "outcome_unknown"
                asked_pause = _retry_after(response)
            wait = asked_pause + pause * random.uniform(0.5, 1)  # so that clients return apart
            if (once and not had_no_effect) or time.monotonic() + wait > deadline:
                raise error
            await self._sleep(wait)
            pause = min(2 * pause, LONGEST_PAUSE)

    def _request(self, method: str, path: str, body: Message | Upload | None) -> httpx.Request:
        if isinstance(body, Upload):
            media_type, data = "application/octet-stream", body.data
        else:
            media_type, data = MSGPACK.media_type, b"" if body is None else MSGPACK.encode(body)
        return httpx.Request(
            method,
            _parsed(self.url + path),
            headers={"content-type": media_type, "content-length": str(len(data)), **self._headers},
            stream=body if isinstance(body, Upload) else httpx.ByteStream(data),
            extensions=self._extensions,
        )

    def _message(self, response: httpx.Response) -> Any:
        if response.status_code == 204:
            return None
        if response.headers.get("content-type") != MSGPACK.media_type:
            raise self._refusal(response)
        return MSGPACK.decode(response.content)

    def _refusal(self, response: httpx.Response) -> Error:
        if response.headers.get("content-type") == "application/problem+json":
            return from_problem(response.json())
        status = f"{response.status_code} {response.reason_phrase}"
        detail = f"{self.url} answered {status}, and not as rnnserve does: {response.text!r:.120}"
        return from_problem({"status": response.status_code, "detail": detail})


class BlockingConnection(Connection):
    """Its coroutines never suspend, so they need no event loop."""

    def __init__(self, url: str | None, key: str | None, timeout: float, retry_for: float) -> None:
        super().__init__(url, key, timeout, retry_for)
        self._transport = httpx.HTTPTransport(**self._transport_options)

    async def _send(self, request: httpx.Request) -> httpx.Response:
        response = self._transport.handle_request(request)
        try:
            response.read()
        finally:
            response.close()
        return response

    async def _sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    async def close(self) -> None:
        self._transport.close()


class AsyncConnection(Connection):
    """Each request in flight has a transport to itself.

    One shared transport would poll all its connections for every request, which at 64 of them
    takes many times longer than the request.
    """

    MAX_IN_FLIGHT = 128

    def __init__(self, url: str | None, key: str | None, timeout: float, retry_for: float) -> None:
        super().__init__(url, key, timeout, retry_for)
        self._options = self._transport_options
        self._options["verify"] = httpx.create_ssl_context(self._options["verify"])
        self._idle: list[httpx.AsyncHTTPTransport] = []
        self._turns = anyio.Semaphore(self.MAX_IN_FLIGHT, fast_acquire=True)

    async def _send(self, request: httpx.Request) -> httpx.Response:
        async with self._turns:
            transport = (
                self._idle.pop() if self._idle else httpx.AsyncHTTPTransport(**self._options)
            )
            try:
                response = await transport.handle_async_request(request)
                try:
                    await response.aread()
                finally:
                    await response.aclose()
            finally:
                self._idle.append(transport)
        return response

    async def _sleep(self, seconds: float) -> None:
        await anyio.sleep(seconds)

    async def close(self) -> None:
        while self._idle:
            await self._idle.pop().aclose()


@lru_cache(maxsize=4096)
def _parsed(url: str) -> httpx.URL:
    try:
        parsed = httpx.URL(url)
    except httpx.InvalidURL as error:
        raise Invalid(f"{url!r:.200} is not a URL: {error}") from None
    if parsed.userinfo:
        raise Invalid("the URL holds a user or a password: give a key instead")
    if parsed.scheme not in ("http", "https") or not parsed.host or (parsed.port or 0) > 65535:
        raise Invalid(f"expected a URL such as {DEFAULT_URL}, got {url!r:.200}")
    return parsed


def _describe(error: Exception) -> str:
    return str(error) or type(error).__name__


def _retry_after(response: httpx.Response) -> float:
    seconds = response.headers.get("retry-after", "")
    return float(seconds) if seconds.isdecimal() else 0.0
