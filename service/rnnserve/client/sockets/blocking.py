"""WebSockets whose coroutines never suspend, for the blocking client."""

from collections import defaultdict
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from typing import Any

from websockets.sync.client import ClientConnection, connect

from rnnserve.client.sockets.base import ClientSocket


class BlockingSocket:
    def __init__(self, url: str, **options: Any) -> None:
        self._lifetime = ExitStack()
        self._connection: ClientConnection = self._lifetime.enter_context(connect(url, **options))
        assert self._connection.response is not None
        self.header: Callable[[str], str | None] = self._connection.response.headers.get

    async def send(self, message: bytes | str) -> None:
        self._connection.send(message)

    async def receive(self, timeout: float) -> bytes | str:
        return self._connection.recv(timeout)

    async def close(self) -> None:
        self._lifetime.close()


class StepSocketPool:
    """Each step has a socket to itself, so threads need not sort out each other's replies."""

    def __init__(self, open_socket: Callable[[str], Awaitable[ClientSocket]]) -> None:
        self._open = open_socket
        self._idle: dict[str, list[ClientSocket]] = defaultdict(list)  # by path

    async def exchange(self, path: str, id: int, message: bytes, timeout: float) -> bytes:
        try:
            socket = self._idle[path].pop()
        except IndexError:
            socket = await self._open(path)
        try:
            await socket.send(message)
            reply = await socket.receive(timeout)
        except BaseException:
            await socket.close()
            raise
        self._idle[path].append(socket)
        assert isinstance(reply, bytes)
        return reply

    async def close(self) -> None:
        while self._idle:
            for socket in self._idle.popitem()[1]:
                await socket.close()
