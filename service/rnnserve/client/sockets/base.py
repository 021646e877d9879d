"""What the client needs of a WebSocket, whether it blocks or not."""

from collections.abc import Callable
from typing import Protocol

from websockets.exceptions import ConnectionClosed, InvalidHandshake

# The connections raise these errors of the `websockets` library, and the system's.
BROKEN = ConnectionClosed, InvalidHandshake, OSError, EOFError


class ClientSocket(Protocol):
    header: Callable[[str], str | None]  # of the handshake's reply

    async def send(self, message: bytes | str) -> None: ...

    async def receive(self, timeout: float) -> bytes | str:
        """After a `TimeoutError`, the socket can still be used."""

    async def close(self) -> None: ...


class StepSockets(Protocol):
    """The step sockets of one client, which are opened as they are needed."""

    async def exchange(self, path: str, id: int, message: bytes, timeout: float) -> bytes:
        """The reply to a message with this id."""

    async def close(self) -> None: ...
