"""Commands to Redis or Valkey. A failure is a refusal that says whether a change may have lasted.

Nothing is sent twice, and no message holds the URL, which may hold a password.
"""

import asyncio
import hashlib
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any
from urllib.parse import urlsplit

from redis import exceptions
from redis.asyncio import BlockingConnectionPool

from rnnserve.support.problems import Problem

Argument = bytes | memoryview | str | int | float

MAX_CONNECTIONS = 32  # of one worker
REST = 0.5  # seconds without commands after a time-out, so that what has queued is refused at once


class Script:
    def __init__(self, source: str) -> None:
        self.source = source
        self.sha = hashlib.sha1(source.encode(), usedforsecurity=False).hexdigest()


class Denied(Problem):
    """The store answered, and did not run the command."""


@asynccontextmanager
async def linked(url: str, timeout: float) -> AsyncIterator["Link"]:
    try:
        if url.count("@") != urlsplit(url).netloc.count("@"):
            raise ValueError  # or a part of the password is taken for the address
        pool = BlockingConnectionPool.from_url(
            url,
            max_connections=MAX_CONNECTIONS,
            protocol=2,
            timeout=None,  # `Link` has one deadline for a whole command, which is cheaper
            socket_timeout=None,
            socket_connect_timeout=timeout,
        )
        pool.make_connection()  # type: ignore[no-untyped-call]  # refuses unknown options
    except (ValueError, TypeError, exceptions.RedisError):
        raise Problem(
            "store_unavailable",
            "the store must be 'embedded' or a URL like redis://[[USER]:PASSWORD@]HOST[:PORT][/DB] "
            "(rediss:// for TLS), with any of / ? # [ ] % in the password percent-encoded",
        ) from None
    try:
        yield Link(pool, timeout)
    finally:
        await pool.aclose()


class Link:
    def __init__(self, pool: BlockingConnectionPool, timeout: float) -> None:
        self._pool, self._timeout = pool, timeout
        self._silence = f"it did not answer within {timeout:g} s (store_timeout)"
        self._resting_until = 0.0

    async def call(self, *command: Argument, changes: bool = False) -> Any:
        """The reply, as RESP2 gives it."""
        try:
            return await self._send(command, changes)
        except exceptions.ResponseError as error:
            raise _denial(error) from None

    async def run(self, script: Script, *arguments: Argument, changes: bool = False) -> Any:
        try:
            try:
                return await self._send(("EVALSHA", script.sha, 0, *arguments), changes)
            except exceptions.NoScriptError:  # the store forgets scripts when it restarts
                return await self._send(("EVAL", script.source, 0, *arguments), changes)
        except exceptions.ResponseError as error:
            raise _denial(error) from None

    async def _send(self, command: tuple[Argument, ...], changes: bool) -> Any:
        if time.monotonic() < self._resting_until:
            raise _unavailable(self._silence)
        connection = None
        try:
            async with asyncio.timeout(self._timeout):
                connection = await self._pool.get_connection()  # type: ignore[no-untyped-call]
                await connection.send_command(*command)
                return await connection.read_response()
        except (exceptions.BusyLoadingError, exceptions.AuthenticationError) as error:
            raise _unavailable(str(error)) from None
        except (TimeoutError, exceptions.TimeoutError):
            self._resting_until = time.monotonic() + REST
            cause = self._silence
        except (OSError, exceptions.ConnectionError, exceptions.InvalidResponse) as error:
            cause = str(error).rstrip(".")
        finally:
            if connection is not None:
                await self._pool.release(connection)
        if changes and connection is not None:
            raise Problem(
                "outcome_unknown",
                f"the store did not confirm this change, and may or may not have made it: {cause}",
            )
        raise _unavailable(cause)


def _unavailable(cause: str) -> Problem:
    return Problem("store_unavailable", f"the store is unavailable: {cause}")


def _denial(error: exceptions.ResponseError) -> Problem:
    if isinstance(error, exceptions.OutOfMemoryError):
        return Denied(
            "storage_full", "the store has reached maxmemory, so this change was not made"
        )
    return Denied("store_unavailable", f"the store refused a command: {error}")
