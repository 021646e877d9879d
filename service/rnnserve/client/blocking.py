"""The blocking client: the async one's coroutines, over a transport that never suspends them."""

from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import wraps
from operator import attrgetter
from typing import Any, Concatenate, Literal, Self

from numpy.typing import ArrayLike

from rnnserve.client.cells import AsyncClient, Tensor
from rnnserve.client.messages import OutputDType
from rnnserve.client.sockets.live import AsyncLiveCall
from rnnserve.client.streams import AsyncStream
from rnnserve.client.transports.blocking import BlockingTransport
from rnnserve.wire.tensors import Array


def _finish[Value](operation: Awaitable[Value]) -> Value:
    """Run a coroutine that never suspends, and return its result."""
    try:
        next(operation.__await__())
    except StopIteration as done:
        value: Value = done.value
        return value
    raise AssertionError("an operation waited for something other than its transport")


def _blocking[**Arguments, Value](
    method: Callable[Concatenate[Any, Arguments], Awaitable[Value]],
) -> Callable[Concatenate[Any, Arguments], Value]:
    """The blocking form of an async method."""

    @wraps(method)
    def call(self: Any, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Value:
        return _finish(method(self._async, *args, **kwargs))

    return call


def _opening[**Arguments](
    method: Callable[Concatenate[Any, Arguments], Awaitable[AsyncStream]],
) -> Callable[Concatenate[Any, Arguments], Stream]:
    """The blocking form of an async method that opens a stream."""

    @wraps(method)
    def call(self: Any, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Stream:
        return Stream(_finish(method(self._async, *args, **kwargs)))

    return call


def _delegated(attribute: str) -> Any:
    return property(attrgetter(f"_async.{attribute}"))


class Stream:
    """A stored stream. As a context manager, it is closed at the end of the block."""

    cell: str = _delegated("cell")
    id: str = _delegated("id")
    version: str = _delegated("version")
    seq: int = _delegated("seq")
    epoch: int | str = _delegated("epoch")
    out: Any = _delegated("out")
    outputs: dict[str, Any] = _delegated("outputs")
    owner: str = _delegated("owner")

    def __init__(self, stream: AsyncStream) -> None:
        self._async = stream

    step = _blocking(AsyncStream.step)
    generate = _blocking(AsyncStream.generate)
    state = _blocking(AsyncStream.state)
    states = _blocking(AsyncStream.states)
    migrate = _blocking(AsyncStream.migrate)
    fork = _opening(AsyncStream.fork)
    close = _blocking(AsyncStream.close)
    __exit__ = _blocking(AsyncStream.__aexit__)

    def __enter__(self) -> Self:
        return self


class LiveCall:
    """A stream that ends with its socket. One thread may send while another receives."""

    version: str = _delegated("version")

    def __init__(self, stream: AsyncLiveCall) -> None:
        self._async = stream

    send = _blocking(AsyncLiveCall.send)
    receive = _blocking(AsyncLiveCall.receive)
    end = _blocking(AsyncLiveCall.end)
    finish = _blocking(AsyncLiveCall.finish)
    close = _blocking(AsyncLiveCall.close)
    __exit__ = _blocking(AsyncLiveCall.__aexit__)

    def __enter__(self) -> Self:
        return self

    def __iter__(self) -> Iterator[Array]:
        while (out := self.receive()) is not None:
            yield out


class _BlockingCalls(AsyncClient):
    """The async client, on the blocking transport."""

    @staticmethod
    def _transport_type() -> type[BlockingTransport]:
        return BlockingTransport


class Client:
    """`AsyncClient` without `await`. Threads may share one."""

    def __init__(
        self,
        url: str | None = None,
        key: str | None = None,
        *,
        timeout: float = 300,
        retry_for: float = 30,
        websocket: bool = False,
    ) -> None:
        self._async = _BlockingCalls(
            url, key, timeout=timeout, retry_for=retry_for, websocket=websocket
        )

    status = _blocking(AsyncClient.status)
    cells = _blocking(AsyncClient.cells)
    cell = _blocking(AsyncClient.cell)
    create = _blocking(AsyncClient.create)
    push = _blocking(AsyncClient.push)
    versions = _blocking(AsyncClient.versions)
    rollback = _blocking(AsyncClient.rollback)
    delete = _blocking(AsyncClient.delete)
    set_weights = _blocking(AsyncClient.set_weights)
    weights = _blocking(AsyncClient.weights)
    layouts = _blocking(AsyncClient.layouts)
    forward = _blocking(AsyncClient.forward)
    generate = _blocking(AsyncClient.generate)
    backward = _blocking(AsyncClient.backward)
    stream = _opening(AsyncClient.stream)
    resume = _opening(AsyncClient.resume)
    create_token = _blocking(AsyncClient.create_token)
    migrate = _blocking(AsyncClient.migrate)
    list_streams = _blocking(AsyncClient.list_streams)
    close = _blocking(AsyncClient.close)
    __exit__ = _blocking(AsyncClient.__aexit__)

    def __enter__(self) -> Self:
        return self

    def live(
        self, name: str, *, format: Literal["f32", "s16", "mulaw"] = "f32", rate: int | None = None
    ) -> LiveCall:
        """Open a live socket. `format` and `rate` are those of audio samples, both ways."""
        return LiveCall(_finish(self._async.live(name, format=format, rate=rate)))

    @contextmanager
    def streams(self, name: str, count: int, *, ttl: float | None = None) -> Iterator[list[Stream]]:
        """This many streams, for the length of a `with` block."""
        opener = self._async.streams(name, count, ttl=ttl)
        streams = _finish(opener.__aenter__())
        failure = None
        try:
            yield [Stream(stream) for stream in streams]
        except BaseException as error:
            failure = type(error)
            raise
        finally:
            _finish(opener.__aexit__(failure))

    def step(
        self,
        streams: Sequence[Stream],
        x: ArrayLike,
        lengths: Tensor = None,
        *,
        inputs: Mapping[str, ArrayLike] | None = None,
        attention: Tensor = None,
        end: bool | Sequence[bool] = False,
        output_dtype: OutputDType = None,
    ) -> Any:
        """Advance S streams of one cell in one request, as `AsyncClient.step` does."""
        inner = [stream._async for stream in streams]
        return _finish(
            self._async.step(
                inner,
                x,
                lengths,
                inputs=inputs,
                attention=attention,
                end=end,
                output_dtype=output_dtype,
            )
        )
