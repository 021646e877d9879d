"""Sends requests to one server, and retries each for as long as that is safe and may help.

The async client and the blocking one differ only in how they send, connect and wait.
"""

import json
import os
import random
import ssl
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from itertools import count
from typing import Any, NamedTuple
from urllib.parse import quote, urlsplit

from websockets.exceptions import InvalidStatus

from rnnserve.client.errors import ClientError, Invalid, Unavailable, from_problem
from rnnserve.client.messages import Message, given
from rnnserve.client.messages import path as path_of
from rnnserve.client.sockets.base import BROKEN, ClientSocket, StepSockets
from rnnserve.wire.encodings import MSGPACK
from rnnserve.wire.quotes import unquoted

DEFAULT_URL = "http://127.0.0.1:8000"
FIRST_PAUSE = 0.02  # seconds before the first retry; each later pause is twice as long
LONGEST_PAUSE = 1.0
KEPT_SECONDS = 60  # for which an idle connection is reused; the server and HAProxy keep it longer

Progress = Callable[[int, int], None]  # bytes sent, and bytes in all

_CONNECT_SECONDS = 5
_TURNED_AWAY = 429, 503  # the statuses of a request that the server did not carry out
_PIECE = 2**20  # bytes of an upload that are sent at a time


class Body(NamedTuple):
    data: bytes
    progress: Progress | None = None
    media_type: str = "application/octet-stream"

    @property
    def is_streamed(self) -> bool:
        return len(self.data) > _PIECE or self.progress is not None

    def pieces(self) -> Iterator[bytes]:
        size = len(self.data)
        for start in range(0, size, _PIECE):
            yield self.data[start : start + _PIECE]
            if self.progress:
                self.progress(min(start + _PIECE, size), size)


class Response(NamedTuple):
    status: int
    header: Callable[[str], str | None]
    content: bytes


class NoReply(Exception):
    """No whole reply came. The error that it was raised from says why."""


class NeverSent(NoReply):
    """No connection could be made, so the request had no effect."""


class _Refused(Exception):
    def __init__(self, error: ClientError, retry_after: float = 0) -> None:
        self.error = error
        self.retry_after = retry_after


class Transport(ABC):
    steps_use_sockets = False
    _step_sockets: StepSockets

    def __init__(self, url: str | None, key: str | None, timeout: float, retry_for: float) -> None:
        self.url = (url or os.environ.get("RNNSERVE_URL") or DEFAULT_URL).rstrip("/")
        scheme, self._host, self._prefix = _parsed(self.url)
        # Loading the certificates takes longer than all else here, and plain HTTP needs none.
        self._tls = ssl.create_default_context() if scheme == "https" else None
        self._headers = {"accept": MSGPACK.media_type}
        key = unquoted(key or os.environ.get("RNNSERVE_KEY", ""))
        if key:
            if not (key.isascii() and key.isprintable()):
                raise Invalid("the key must be one line of ASCII")
            self._headers["authorization"] = f"Bearer {key}"
        self.timeout = timeout
        self._retry_for = retry_for
        self._connect_timeout = min(timeout, _CONNECT_SECONDS)
        self._message_ids = count()

    @abstractmethod
    async def _send(self, method: str, path: str, body: Body, once: bool) -> Response:
        """Make one attempt. Raises `NoReply` if it gets no response."""

    @abstractmethod
    async def _connect(self, url: str, **options: Any) -> ClientSocket:
        """The options are those of the `websockets` library."""

    @abstractmethod
    async def _sleep(self, seconds: float) -> None: ...

    @abstractmethod
    async def close(self) -> None: ...

    async def call(
        self, method: str, path: str, body: Message | Body | None = None, *, once: bool = False
    ) -> Any:
        """The reply's message. With `once`, a request that may have arrived is not repeated."""
        if not isinstance(body, Body):
            data = b"" if body is None else MSGPACK.encode(body)
            body = Body(data, media_type=MSGPACK.media_type)
        return await self._repeated(partial(self._request, method, path, body, once), once)

    async def step(self, cell: str, id: str | None, message: Message) -> Any:
        """A step on one stream, or without an id on the message's `streams`."""
        if not self.steps_use_sockets:
            target = path_of(cell, "step") if id is None else path_of(cell, "streams", id, "step")
            return await self.call("POST", target, message)
        number = next(self._message_ids)
        data = MSGPACK.encode({**message, "id": number} | given(stream=id))
        return await self._repeated(partial(self._step_on_socket, cell, number, data))

    async def open_socket(self, path: str) -> ClientSocket:
        return await self._repeated(partial(self._handshake, path))

    async def _request(self, method: str, path: str, body: Body, once: bool) -> Any:
        response = await self._send(method, self._prefix + path, body, once)
        if response.status >= 300:
            raise _Refused(self._error(response), _retry_after(response))
        return self._message(response)

    async def _step_on_socket(self, cell: str, id: int, message: bytes) -> Any:
        try:
            data = await self._step_sockets.exchange(path_of(cell, "ws"), id, message, self.timeout)
        except BROKEN as error:
            raise NoReply from error
        reply = MSGPACK.decode(data)
        if "error" in reply:
            raise _Refused(from_problem(reply["error"]))
        return reply

    async def _handshake(self, path: str) -> ClientSocket:
        try:
            return await self._connect(
                f"{'wss' if self._tls else 'ws'}://{self._host}{self._prefix}{path}",
                additional_headers=self._headers,
                ssl=self._tls,
                proxy=None,
                compression=None,
                open_timeout=self.timeout,
                ping_timeout=self.timeout,  # the server reads no ping while input is waiting
                max_size=None,
                max_queue=None,  # or sending all before receiving any would block both sides
            )
        except InvalidStatus as error:
            reply = error.response
            response = Response(reply.status_code, reply.headers.get, bytes(reply.body))
            raise _Refused(self._error(response), _retry_after(response)) from None
        except BROKEN as error:
            raise NeverSent from error

    async def _repeated[Value](
        self, attempt: Callable[[], Awaitable[Value]], once: bool = False
    ) -> Value:
        deadline = time.monotonic() + self._retry_for
        pause = FIRST_PAUSE
        while True:
            wait = pause * random.uniform(0.5, 1)  # so that clients do not all return at once
            try:
                return await attempt()
            except NoReply as failure:
                error = self._unreachable(failure.__cause__)
                had_no_effect = isinstance(failure, NeverSent)
            except _Refused as refusal:
                error = refusal.error
                if not isinstance(error, Unavailable):
                    raise error from None
                had_no_effect = error.status in _TURNED_AWAY and error.code != "outcome_unknown"
                wait += refusal.retry_after
            may_repeat = had_no_effect or not once
            if not may_repeat or time.monotonic() + wait > deadline:
                raise error
            await self._sleep(wait)
            pause = min(2 * pause, LONGEST_PAUSE)

    def _unreachable(self, cause: BaseException | None) -> ClientError:
        reason = str(cause) or type(cause).__name__
        error = Unavailable(f"no reply from {self.url}: {reason:.200}")
        error.__cause__ = cause
        return error

    def _headers_for(self, body: Body) -> dict[str, str]:
        size = str(len(body.data))
        return {"content-type": body.media_type, "content-length": size, **self._headers}

    def _message(self, response: Response) -> Any:
        if response.status == 204:
            return None
        if response.header("content-type") != MSGPACK.media_type:
            raise self._error(response)
        return MSGPACK.decode(response.content)

    def _error(self, response: Response) -> ClientError:
        if response.header("content-type") == "application/problem+json":
            return from_problem(json.loads(response.content))
        text = response.content.decode(errors="replace")
        detail = f"{self.url} answered {response.status}, and not as rnnserve does: {text!r:.120}"
        return from_problem({"status": response.status, "detail": detail})


def _parsed(url: str) -> tuple[str, str, str]:
    """The scheme, the host with any port, and the prefix of every path."""
    try:
        parts = urlsplit(url)
        if "@" in parts.netloc:
            raise Invalid("the URL holds a user or a password: give a key instead")
        host = parts.netloc.encode("idna").decode()
        _ = parts.port  # raises unless it is a number in range
    except ValueError as error:
        raise Invalid(f"{url!r:.200} is not a URL: {error}") from None
    is_plain = url.isprintable() and not (" " in host or parts.query or parts.fragment)
    if parts.scheme not in ("http", "https") or not parts.hostname or not is_plain:
        raise Invalid(f"expected a URL such as {DEFAULT_URL}, got {url!r:.200}")
    return parts.scheme, host, quote(parts.path, safe="/%")


def _retry_after(response: Response) -> float:
    seconds = response.header("retry-after") or ""
    return float(seconds) if seconds.isdecimal() else 0.0
