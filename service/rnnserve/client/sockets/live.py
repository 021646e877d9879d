"""A stream that lasts as long as its socket. Nothing is stored, so nothing can be retried."""

import json
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from websockets.exceptions import ConnectionClosed

from rnnserve.client import messages
from rnnserve.client.errors import ClientError, Invalid, Unavailable, from_problem
from rnnserve.client.sockets.base import ClientSocket
from rnnserve.wire.problems import STATUS_OF_CODE
from rnnserve.wire.tensors import Array

_NORMAL_CLOSE = 1000
_PIECE = 2**18  # bytes that are sent in one message
_DTYPES: dict[str, np.dtype[Any]] = {
    "f32": np.dtype("<f4"),
    "s16": np.dtype("<i2"),
    "mulaw": np.dtype("u1"),
}


class AsyncLiveCall:
    """One task may send while another receives. Output that is not received yet is kept."""

    def __init__(self, socket: ClientSocket, format: str, timeout: float) -> None:
        self.version = socket.header("rnnserve-version")
        self._socket = socket
        self._timeout = timeout
        self._format = format
        self._is_audio = socket.header("rnnserve-rate") is not None
        self._input_size = int(socket.header("rnnserve-input-size") or 1)
        values = socket.header("rnnserve-values")  # absent if the output is samples
        self._output: np.dtype[Any] = (
            np.dtype(("<f4", (int(values),))) if values else _DTYPES[format]
        )
        self._is_ended = False
        self._error: ClientError | None = None

    async def send(self, x: ArrayLike | bytes) -> None:
        """Frames (T, C), ids (T) or samples (N), or any number of their bytes."""
        if self._is_ended:
            raise Invalid("this live stream has been ended")
        data = bytes(x) if isinstance(x, bytes | bytearray | memoryview) else self._bytes_of(x)
        try:
            for start in range(0, len(data), _PIECE):
                await self._socket.send(data[start : start + _PIECE])
        except ConnectionClosed as closed:
            raise _cut_off(closed) from None

    async def receive(self, timeout: float | None = None) -> Array | None:
        """The next output: samples (N) or rows (T, K). None after the last.

        Raises `TimeoutError` if none comes in `timeout` seconds. The stream goes on after that.
        """
        if self._error is None:
            try:
                message = await self._socket.receive(self._timeout if timeout is None else timeout)
            except ConnectionClosed as closed:
                if closed.rcvd and closed.rcvd.code == _NORMAL_CLOSE:
                    return None
                raise _cut_off(closed) from None
            if isinstance(message, bytes):
                return np.frombuffer(message, self._output).copy()
            self._error = from_problem(json.loads(message)["error"])
        raise self._error

    async def end(self) -> None:
        """Say that the input is complete, so that the rest of the output comes."""
        self._is_ended = True
        with suppress(ConnectionClosed):  # `receive` says why
            await self._socket.send('{"end": true}')

    async def finish(self) -> Array:
        """End, and return all the output that has not been received."""
        await self.end()
        return np.concatenate([np.empty(0, self._output), *[out async for out in self]])

    async def close(self) -> None:
        await self._socket.close()

    async def __aiter__(self) -> AsyncIterator[Array]:
        while (out := await self.receive()) is not None:
            yield out

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def _bytes_of(self, x: ArrayLike) -> bytes:
        array = np.asarray(messages.as_tensor("x", x))
        dtype = _DTYPES[self._format]
        if self._is_audio and dtype.kind == "f" and array.dtype.kind in "iu":
            raise Invalid(f"format 'f32' takes floats, got {array.dtype}: for int16 use 's16'")
        if dtype.kind != "f" and np.asarray(x).dtype.char != dtype.char:
            raise Invalid(f"format {self._format!r} takes {dtype}, got {np.asarray(x).dtype}")
        if array.ndim > 2 or (array.ndim == 2 and array.shape[1] != self._input_size):
            expected = "one channel" if self._is_audio else f"{self._input_size} numbers a frame"
            raise Invalid(f"x must hold {expected}, got shape {array.shape}")
        return array.astype(dtype, copy=False).tobytes()


def _cut_off(closed: ConnectionClosed) -> ClientError:
    """The server gives a problem's code as its reason for closing."""
    code = closed.rcvd.reason if closed.rcvd else ""
    if code in STATUS_OF_CODE:
        detail = f"the server has ended the live stream ({code}); `receive` gives the details"
        return from_problem({"status": STATUS_OF_CODE[code], "code": code, "detail": detail})
    return Unavailable(f"the live stream was cut off: {closed}")
