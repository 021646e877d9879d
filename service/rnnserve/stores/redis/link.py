"""Commands to Redis or Valkey. A failure is a refusal that says whether a change may have lasted.

Nothing is sent twice, and no message holds the URL, which may hold a password.
"""

import asyncio
import hashlib
import time
from typing import Any

from redis import exceptions
from redis.asyncio import BlockingConnectionPool
from redis.asyncio.connection import AbstractConnection

from rnnserve.stores.base import StandbyStore
from rnnserve.stores.redis.url import connection_arguments, malformed_url
from rnnserve.wire.problems import Problem

Argument = bytes | memoryview | str | int | float

MAX_CONNECTIONS = 32  # of one worker
REST = 0.5  # seconds without commands after a time-out, so that what has queued is refused at once


class Script:
    def __init__(self, source: str) -> None:
        self.source = source
        self.sha = hashlib.sha1(source.encode(), usedforsecurity=False).hexdigest()


class Denied(Problem):
    """The store answered, and did not run the command."""


class Link:
    """One worker's connections to the primary server. It never uses a standby."""

    def __init__(self, url: str, timeout: float) -> None:
        self._timeout = timeout
        self._silence = f"it did not answer within {timeout:g} s (store_timeout)"
        self._resting_until = 0.0
        self._to_primary: set[AbstractConnection] = set()  # checked since the last failover
        try:
            self._pool = BlockingConnectionPool(
                **connection_arguments(url),
                max_connections=MAX_CONNECTIONS,
                protocol=2,
                timeout=None,  # `_send` has one deadline for a whole command, which is cheaper
                socket_timeout=None,
                socket_connect_timeout=timeout,
                redis_connect_func=self._greet,
            )
            self._pool.make_connection()  # type: ignore[no-untyped-call]  # checks the values
        except ValueError, TypeError, exceptions.RedisError:
            raise malformed_url() from None

    async def aclose(self) -> None:
        await self._pool.aclose()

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
        is_sent = False
        try:
            async with asyncio.timeout(self._timeout):
                connection = await self._pool.get_connection()  # type: ignore[no-untyped-call]
                if connection not in self._to_primary:
                    await connection.disconnect()
                    await connection.connect()
                is_sent = True
                await connection.send_command(*command)
                return await connection.read_response()
        except exceptions.ReadOnlyError, exceptions.MasterDownError:
            # A failover leaves connections open to what is now a standby. New ones look up the
            # store's name again, and so reach the new primary.
            self._to_primary.clear()
            raise _standby() from None
        except (exceptions.BusyLoadingError, exceptions.AuthenticationError) as error:
            raise _unavailable(str(error)) from None
        except TimeoutError, exceptions.TimeoutError:
            self._resting_until = time.monotonic() + REST
            cause = self._silence
        except (OSError, exceptions.ConnectionError, exceptions.InvalidResponse) as error:
            cause = str(error).rstrip(".")
        finally:
            if connection is not None:
                await self._pool.release(connection)
        if changes and is_sent:
            raise Problem(
                "outcome_unknown",
                f"the store did not confirm this change, and may or may not have made it: {cause}",
            )
        raise _unavailable(cause)

    async def _greet(self, connection: AbstractConnection) -> None:
        """Log in, and refuse a standby: it takes no changes, and its reads may be out of date."""
        await connection.on_connect()
        await connection.send_command("HELLO", 2)  # unlike ROLE and INFO, no ACL can deny it
        reply = await connection.read_response()
        server = dict(zip(reply[::2], reply[1::2], strict=True))
        if server.get(b"role") == b"replica":
            raise _standby()
        self._to_primary.add(connection)


def _standby() -> Problem:
    detail = "the store is a read-only standby: its address must lead to the primary"
    return StandbyStore("store_unavailable", detail)


def _unavailable(cause: str) -> Problem:
    return Problem("store_unavailable", f"the store is unavailable: {cause}")


def _denial(error: exceptions.ResponseError) -> Problem:
    if isinstance(error, exceptions.OutOfMemoryError):
        return Denied(
            "storage_full", "the store has reached maxmemory, so this change was not made"
        )
    return Denied("store_unavailable", f"the store refused a command: {error}")
