"""Requests to one server, each repeated for as long as that is safe and may help.

Only two things differ between the async client and the blocking one: how to send, and how to wait.
"""

import json
import os
import random
import ssl
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from urllib.parse import quote, urlsplit

from rnnserve.client.errors import Error, Invalid, Unavailable, from_problem
from rnnserve.client.messages import Message
from rnnserve.wire.encodings import MSGPACK

DEFAULT_URL = "http://127.0.0.1:8000"
FIRST_PAUSE, LONGEST_PAUSE = 0.02, 1.0  # seconds
KEPT_SECONDS = 60  # an idle connection; the server keeps it longer

Progress = Callable[[int, int], None]  # bytes sent, and bytes in all

_CONNECT_SECONDS = 5
_REFUSED_UNREAD = 429, 503
_PIECE = 2**20  # bytes


class Body(NamedTuple):
    data: bytes
    progress: Progress | None = None
    media_type: str = "application/octet-stream"

    @property
    def is_streamed(self) -> bool:
        return len(self.data) > _PIECE or self.progress is not None

    def pieces(self) -> Iterator[bytes]:
        for start in range(0, size := len(self.data), _PIECE):
            yield self.data[start : start + _PIECE]
            if self.progress:
                self.progress(min(start + _PIECE, size), size)


class Response(NamedTuple):
    status: int
    header: Callable[[str], str | None]
    content: bytes


class NoReply(Exception):
    """Its cause says why."""


class NeverSent(NoReply):
    pass


class Connection(ABC):
    def __init__(self, url: str | None, key: str | None, timeout: float, retry_for: float) -> None:
        self.url = (url or os.environ.get("RNNSERVE_URL") or DEFAULT_URL).rstrip("/")
        scheme, self._host, self._prefix = _parsed(self.url)
        # Loading the certificates takes longer than all else here, and plain HTTP needs none.
        self._tls = ssl.create_default_context() if scheme == "https" else None
        self._headers = {"accept": MSGPACK.media_type}
        if key := (key or os.environ.get("RNNSERVE_KEY", "")).strip():
            if not (key.isascii() and key.isprintable()):
                raise Invalid("the key must be one line of ASCII")
            self._headers["authorization"] = f"Bearer {key}"
        self._timeout, self._retry_for = timeout, retry_for
        self._connect_timeout = min(timeout, _CONNECT_SECONDS)

    @abstractmethod
    async def _send(self, method: str, path: str, body: Body, once: bool) -> Response:
        """Fails with `NoReply`."""

    @abstractmethod
    async def _sleep(self, seconds: float) -> None: ...

    @abstractmethod
    async def close(self) -> None: ...

    async def call(
        self, method: str, path: str, body: Message | Body | None = None, *, once: bool = False
    ) -> Any:
        """The reply's message. With `once`, a request that may have arrived is not repeated."""
        if not isinstance(body, Body):
            body = Body(b"" if body is None else MSGPACK.encode(body), None, MSGPACK.media_type)
        deadline, pause = time.monotonic() + self._retry_for, FIRST_PAUSE
        while True:
            try:
                response = await self._send(method, self._prefix + path, body, once)
            except NoReply as failure:
                cause = failure.__cause__
                error: Error = Unavailable(f"no reply from {self.url}: {_describe(cause)}")
                error.__cause__ = cause
                had_no_effect, asked_pause = isinstance(failure, NeverSent), 0.0
            else:
                if response.status < 300:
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

    def _headers_for(self, body: Body) -> dict[str, str]:
        size = str(len(body.data))
        return {"content-type": body.media_type, "content-length": size, **self._headers}

    def _message(self, response: Response) -> Any:
        if response.status == 204:
            return None
        if response.header("content-type") != MSGPACK.media_type:
            raise self._refusal(response)
        return MSGPACK.decode(response.content)

    def _refusal(self, response: Response) -> Error:
        if response.header("content-type") == "application/problem+json":
            return from_problem(json.loads(response.content))
        status, text = response.status, response.content.decode(errors="replace")
        detail = f"{self.url} answered {status}, and not as rnnserve does: {text!r:.120}"
        return from_problem({"status": status, "detail": detail})


def _parsed(url: str) -> tuple[str, str, str]:
    """The scheme, the host with any port, and the prefix of every path."""
    try:
        parts = urlsplit(url)
        if "@" in parts.netloc:
            raise Invalid("the URL holds a user or a password: give a key instead")
        host, _ = parts.netloc.encode("idna").decode(), parts.port
    except ValueError as error:
        raise Invalid(f"{url!r:.200} is not a URL: {error}") from None
    is_plain = url.isprintable() and not (" " in host or parts.query or parts.fragment)
    if parts.scheme not in ("http", "https") or not parts.hostname or not is_plain:
        raise Invalid(f"expected a URL such as {DEFAULT_URL}, got {url!r:.200}")
    return parts.scheme, host, quote(parts.path, safe="/%")


def _describe(error: BaseException | None) -> str:
    return f"{str(error) or type(error).__name__:.200}"


def _retry_after(response: Response) -> float:
    seconds = response.header("retry-after") or ""
    return float(seconds) if seconds.isdecimal() else 0.0
