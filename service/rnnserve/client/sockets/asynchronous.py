"""WebSockets on asyncio."""

import asyncio
import math
from collections import defaultdict
from collections.abc import Awaitable, Callable

import msgspec
from websockets.asyncio.client import ClientConnection

from rnnserve.client.sockets.base import BROKEN, ClientSocket


class AsyncSocket:
    def __init__(self, connection: ClientConnection) -> None:
        assert connection.response is not None
        self.header: Callable[[str], str | None] = connection.response.headers.get
        self._connection = connection

    async def send(self, message: bytes | str) -> None:
        await self._connection.send(message)

    async def receive(self, timeout: float) -> bytes | str:
        async with asyncio.timeout(None if timeout == math.inf else timeout):
            return await self._connection.recv()

    async def close(self) -> None:
        await self._connection.close()


class _Numbered(msgspec.Struct):
    id: int | None


class _SharedSocket:
    """Any number of steps may wait on it. A task hands each reply to the step with its id."""

    def __init__(self, socket: ClientSocket) -> None:
        self._socket = socket
        self._waiting: dict[int, asyncio.Future[bytes]] = {}
        self.reader = asyncio.create_task(self._read())

    async def exchange(self, id: int, message: bytes) -> bytes:
        reply: asyncio.Future[bytes] = asyncio.get_running_loop().create_future()
        self._waiting[id] = reply
        try:
            await self._socket.send(message)
            return await reply
        finally:
            del self._waiting[id]
            reply.cancel()

    async def close(self) -> None:
        await self._socket.close()
        await asyncio.wait([self.reader])

    async def _read(self) -> None:
        try:
            while True:
                data = await self._socket.receive(math.inf)
                assert isinstance(data, bytes)
                id = msgspec.msgpack.decode(data, type=_Numbered).id
                if id in self._waiting and not self._waiting[id].done():
                    self._waiting[id].set_result(data)
        except BROKEN as error:
            for reply in self._waiting.values():
                if not reply.done():
                    reply.set_exception(error)


class SharedStepSockets:
    """One for each model. A socket works only on the loop that opened it."""

    def __init__(self, open_socket: Callable[[str], Awaitable[ClientSocket]]) -> None:
        self._open = open_socket
        self._sockets: dict[tuple[asyncio.AbstractEventLoop, str], _SharedSocket] = {}
        self._opening: dict[object, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def exchange(self, path: str, id: int, message: bytes, timeout: float) -> bytes:
        key = asyncio.get_running_loop(), path
        async with asyncio.timeout(timeout):
            async with self._opening[key]:
                if key not in self._sockets or self._sockets[key].reader.done():
                    self._sockets[key] = _SharedSocket(await self._open(path))
            return await self._sockets[key].exchange(id, message)

    async def close(self) -> None:
        while self._sockets:
            (loop, _), socket = self._sockets.popitem()
            if loop is asyncio.get_running_loop():
                await socket.close()
