"""A stored stream, which knows its `seq` and epoch and so makes every step safe to repeat."""

from __future__ import annotations  # or `inspect.signature` fails on names not imported

import secrets
import threading
from collections.abc import Awaitable, Callable, Coroutine, Generator, Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, Any, Self, Unpack
from urllib.parse import urlencode

from numpy.typing import ArrayLike

from rnnserve.client import messages
from rnnserve.client.errors import (
    ClientError,
    Conflict,
    Gone,
    Invalid,
    NotFound,
    StepsFailed,
    from_problem,
)
from rnnserve.client.generation import (
    GenerateKeywords,
    GenerateResult,
    generated,
    generation_fields,
)
from rnnserve.client.messages import Message, OutputDType, State
from rnnserve.client.transports.base import Transport
from rnnserve.wire.tensors import Array, Quantized

if TYPE_CHECKING:
    from rnnserve.wire.replies import StreamInfo


class Opener[Resource]:
    """Await it to open the resource. With `async with`, the resource is also closed at the end."""

    def __init__(
        self, opening: Coroutine[Any, Any, Resource], close: Callable[[Resource], Awaitable[None]]
    ) -> None:
        self._opening = opening
        self._close = close

    def __await__(self) -> Generator[Any, None, Resource]:
        return self._opening.__await__()

    async def __aenter__(self) -> Resource:
        self._resource = await self._opening
        return self._resource

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        await close_after(kind, self._close(self._resource))


async def close_after(failure: type[BaseException] | None, closing: Awaitable[None]) -> None:
    """Close at the end of a block. If the block failed, an error here must not hide that one."""
    try:
        await closing
    except ClientError:
        if failure is None:
            raise


class AsyncStream:
    def __init__(self, transport: Transport, cell: str, info: StreamInfo) -> None:
        self.cell = cell
        self.id = info["id"]
        self.version = info["version"]
        self.seq = info["seq"]
        self.epoch = info["epoch"]
        self.owner = info["owner"]
        # Of the latest step that this object took. At first, the last frame that a read gave.
        fields: Message = dict(info)
        self.out: Any = _output(fields) if "out" in fields or "y" in fields else None
        self.outputs: dict[str, Any] = messages.named_tensors(fields.get("outputs", {}))
        self._transport = transport
        self._path = messages.stream_path(cell, self.id)
        # With the epoch, a request cannot reach a later stream that has taken the same id.
        self._query = urlencode({"epoch": self.epoch, "owner": self.owner})
        self._path_with_epoch = f"{self._path}?{self._query}"
        self._stepping = threading.Lock()

    async def step(
        self,
        x: ArrayLike,
        inputs: Mapping[str, ArrayLike] | None = None,
        *,
        attention: ArrayLike | None = None,
        end: bool = False,
        output_dtype: OutputDType = None,
    ) -> Any:
        """Advance by a chunk, (T, C) or (T) ids, and return its `out`, or `y` if there is none.

        `inputs` holds the model's further inputs, and `outputs` then has its further outputs.
        An audio model takes any number of samples. With `end`, it gives all that it still owes.
        After `Unavailable` or a cancellation, step with the same chunk again: it counts once.
        """
        message = messages.arrays(x=x, attention=attention) | messages.tensor_map(inputs=inputs)
        message |= messages.given(output_dtype=messages.readable(output_dtype))
        message |= messages.given(epoch=self.epoch, end=end or None)
        self._begin_step()
        try:
            message["seq"] = self.seq + 1
            reply = await self._transport.step(self.cell, self.id, message)
            self.seq = reply["seq"]
        finally:
            self._stepping.release()
        self.out = _output(reply)
        self.outputs = messages.named_tensors(reply.get("outputs", {}))
        return self.out

    async def generate(
        self, x: ArrayLike | None = None, *, steps: int, **options: Unpack[GenerateKeywords]
    ) -> GenerateResult:
        """Go on by feeding the output back, after a further prompt `x`. It does not move."""
        message = messages.arrays(x=x) | messages.given(epoch=self.epoch, owner=self.owner)
        message |= generation_fields(steps, options)
        return generated(await self._transport.call("POST", f"{self._path}/generate", message))

    async def states(self) -> dict[str, Array]:
        """All its states, by their inputs' names, as `Client.stream` takes them."""
        info = await self._transport.call("GET", self._path_with_epoch)
        return messages.named_tensors(info["states"])

    async def state(self) -> State:
        """A cell's `h` and `c`."""
        info = await self._transport.call("GET", self._path_with_epoch)
        if "h_n" not in info:
            raise Invalid("a graph's states have names of their own: call `states()`")
        return State(messages.tensor(info["h_n"]), messages.tensor(info.get("c_n")))

    async def migrate(self, version: str | None = None) -> None:
        """Move it to a stored version, or the current one. This needs an admin key."""
        message = messages.given(version=version)
        info = await self._transport.call("POST", f"{self._path}/migrate?{self._query}", message)
        self.version = info["version"]

    def fork(self, id: str | None = None, *, ttl: float | None = None) -> Opener[AsyncStream]:
        """A new stream that begins with this one's state and version."""
        fields = messages.given(
            fork_of=self.id, fork_epoch=self.epoch, fork_owner=self.owner, ttl=ttl
        )
        return Opener(open_stream(self._transport, self.cell, id, fields), AsyncStream.close)

    async def close(self) -> None:
        """A stream that has ended already, or whose id another has taken, needs no closing."""
        with suppress(NotFound, Gone, Conflict):
            await self._transport.call("DELETE", self._path_with_epoch)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        await close_after(kind, self.close())

    def _begin_step(self) -> None:
        # Two steps at once would share a seq, and equal ones would silently count as one.
        if not self._stepping.acquire(blocking=False):
            raise Invalid(f"stream {self.id!r} takes one step at a time, and is in one already")


async def open_stream(
    transport: Transport, cell: str, id: str | None, fields: Message
) -> AsyncStream:
    path = messages.stream_path(cell, secrets.token_hex(12) if id is None else id)
    epoch = secrets.randbits(53)  # chosen here, so that the server can recognise a retry
    info = await transport.call("PUT", path, {**fields, "epoch": epoch})
    return AsyncStream(transport, cell, info)


async def step_together(
    transport: Transport, streams: Sequence[AsyncStream], message: Message
) -> Any:
    cells = {stream.cell for stream in streams}
    if len(cells) != 1:
        raise Invalid(f"a step takes streams of one cell, got streams of {len(cells)}")
    with ExitStack() as stepping:
        for stream in streams:
            stream._begin_step()
            stepping.callback(stream._stepping.release)
        message["streams"] = [stream.id for stream in streams]
        message["seq"] = [stream.seq + 1 for stream in streams]
        message["epoch"] = [stream.epoch for stream in streams]
        reply = await transport.step(cells.pop(), None, message)
        out = _output(reply)
        outputs = messages.named_tensors(reply.get("outputs", {}))
        out_lengths = reply.get("out_lengths") or [None] * len(streams)
        for column, (stream, seq) in enumerate(zip(streams, reply["seq"], strict=True)):
            if seq is not None:  # None marks a stream that failed
                stream.seq = seq
                stream.out = _column(out, column, out_lengths[column])
                stream.outputs = {name: _column(each, column) for name, each in outputs.items()}
    errors = {int(index): from_problem(problem) for index, problem in reply["errors"].items()}
    if errors:
        raise StepsFailed(out, errors)
    return out


def _column(tensor: Array | Quantized, column: int, length: int | None = None) -> Array | Quantized:
    if isinstance(tensor, Quantized):
        return Quantized(tensor.values[:length, column], tensor.scale, tensor.shift)
    return tensor[:length, column]


def _output(reply: Message) -> Any:
    return messages.tensor(reply.get("out") or reply["y"])
