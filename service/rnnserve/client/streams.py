"""A live stream, which knows its `seq` and epoch and so makes every step safe to repeat."""

import secrets
import threading
from collections.abc import Awaitable, Callable, Coroutine, Generator, Sequence
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar
from urllib.parse import urlencode

from numpy.typing import ArrayLike

from rnnserve.client import messages
from rnnserve.client.connection import Connection
from rnnserve.client.errors import (
    Conflict,
    Error,
    Gone,
    Invalid,
    NotFound,
    StepsFailed,
    from_problem,
)
from rnnserve.client.messages import Message, OutputDType, State

if TYPE_CHECKING:
    from rnnserve.wire.replies import StreamInfo

Resource = TypeVar("Resource")


class Opening(Generic[Resource]):
    """Await it for the resource, or enter it with `async with` to have that closed too."""

    def __init__(
        self, opening: Coroutine[Any, Any, Resource], close: Callable[[Resource], Awaitable[None]]
    ) -> None:
        self._opening, self._close = opening, close

    def __await__(self) -> Generator[Any, None, Resource]:
        return self._opening.__await__()

    async def __aenter__(self) -> Resource:
        self._resource = await self._opening
        return self._resource

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        await close_after(kind, self._close(self._resource))


async def close_after(failure: type[BaseException] | None, closing: Awaitable[None]) -> None:
    """An error in closing must not hide the one that ended the block."""
    with suppress(*[Error] if failure else []):
        await closing


class AsyncStream:
    def __init__(self, connection: Connection, cell: str, info: "StreamInfo") -> None:
        self.cell, self.id, self.version = cell, info["id"], info["version"]
        self.seq, self.epoch = info["seq"], info["epoch"]
        self._connection, self._path = connection, messages.path(cell, "streams", self.id)
        self._own_path = f"{self._path}?{urlencode({'epoch': self.epoch})}"
        self._stepping = threading.Lock()

    async def step(
        self, x: ArrayLike, *, attention: ArrayLike | None = None, output_dtype: OutputDType = None
    ) -> Any:
        """Advance by a chunk, (T, C) or (T) ids, and return its `out`, or `y` if there is none.

        After `Unavailable` or a cancellation, step with the same chunk again: it counts once.
        """
        message = messages.arrays(x=x, attention=attention)
        message |= messages.given(output_dtype=output_dtype, epoch=self.epoch)
        self._begin_step()
        try:
            message["seq"] = self.seq + 1
            reply = await self._connection.call("POST", f"{self._path}/step", message)
            self.seq = reply["seq"]
        finally:
            self._stepping.release()
        return _output(reply)

    async def state(self) -> State:
        info = await self._connection.call("GET", self._own_path)
        return State(messages.tensor(info["h_n"]), messages.tensor(info.get("c_n")))

    def fork(self, id: str | None = None, *, ttl: float | None = None) -> Opening["AsyncStream"]:
        """A new stream that begins with this one's state and version."""
        fields = messages.given(fork_of=self.id, fork_epoch=self.epoch, ttl=ttl)
        return Opening(open_stream(self._connection, self.cell, id, fields), AsyncStream.close)

    async def close(self) -> None:
        """A stream that has ended already, or whose id another has taken, needs no closing."""
        with suppress(NotFound, Gone, Conflict):
            await self._connection.call("DELETE", self._own_path)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        await close_after(kind, self.close())

    def _begin_step(self) -> None:
        # Two steps at once would share a seq, and equal ones would silently count as one.
        if not self._stepping.acquire(blocking=False):
            raise Invalid(f"stream {self.id!r} takes one step at a time, and is in one already")


async def open_stream(
    connection: Connection, cell: str, id: str | None, fields: Message
) -> AsyncStream:
    path = messages.path(cell, "streams", secrets.token_hex(12) if id is None else id)
    epoch = secrets.randbits(53)  # ours, so that the server knows a repeat of this request
    info = await connection.call("PUT", path, {**fields, "epoch": epoch})
    return AsyncStream(connection, cell, info)


async def step_together(
    connection: Connection, streams: Sequence[AsyncStream], message: Message
) -> Any:
    if len(cells := {stream.cell for stream in streams}) != 1:
        raise Invalid(f"a step takes streams of one cell, got streams of {len(cells)}")
    with ExitStack() as stepping:
        for stream in streams:
            stream._begin_step()
            stepping.callback(stream._stepping.release)
        message["streams"] = [stream.id for stream in streams]
        message["seq"] = [stream.seq + 1 for stream in streams]
        message["epoch"] = [stream.epoch for stream in streams]
        reply = await connection.call("POST", messages.path(cells.pop(), "step"), message)
        for stream, seq in zip(streams, reply["seq"], strict=True):
            stream.seq = seq or stream.seq
    if errors := {int(index): from_problem(each) for index, each in reply["errors"].items()}:
        raise StepsFailed(_output(reply), errors)
    return _output(reply)


def _output(reply: Message) -> Any:
    return messages.tensor(reply.get("out") or reply["y"])
