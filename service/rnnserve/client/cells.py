"""Every operation of the client, written once, as a coroutine."""

from __future__ import annotations  # or `inspect.signature` fails on names not imported

import json
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, Self, Unpack
from urllib.parse import urlencode

import numpy as np
import safetensors.numpy
from numpy.typing import ArrayLike
from pydantic import BaseModel

from rnnserve.client import messages, uploads
from rnnserve.client.generation import (
    GenerateKeywords,
    GenerateResult,
    generated,
    generation_fields,
)
from rnnserve.client.messages import BackwardResult, ForwardResult, OutputDType, path
from rnnserve.client.sockets.live import AsyncLiveCall
from rnnserve.client.streams import AsyncStream, Opener, close_after, open_stream, step_together
from rnnserve.client.transports.base import Body, Progress, Transport
from rnnserve.wire.requests import Naming
from rnnserve.wire.tensors import Array, Quantized

if TYPE_CHECKING:
    import torch

    import rnncell
    from rnnserve.wire.replies import (
        CellInfo,
        Layouts,
        ServerStatus,
        StreamInfo,
        TokenInfo,
        VersionInfo,
    )

Tensor = ArrayLike | None

_LARGE_BYTES = 2**20  # which take longer to send than another request does


class AsyncClient:
    """`url` and `key` default to RNNSERVE_URL and RNNSERVE_KEY, and then to a local server.

    `timeout` bounds the wait for one reply. A request that finds the server away or overloaded is
    repeated for `retry_for`. Both are in seconds. With `websocket`, steps use the step socket.
    """

    def __init__(
        self,
        url: str | None = None,
        key: str | None = None,
        *,
        timeout: float = 300,
        retry_for: float = 30,
        websocket: bool = False,
    ) -> None:
        self._transport = self._transport_type()(url, key, timeout, retry_for)
        self._transport.steps_use_sockets = websocket
        self._call = self._transport.call

    @staticmethod
    def _transport_type() -> type[Transport]:
        try:
            from rnnserve.client.transports.asynchronous import AsyncTransport  # slow to import
        except ModuleNotFoundError as error:  # the client that is installed alone leaves it out
            raise ImportError("AsyncClient needs aiohttp: pip install aiohttp") from error
        return AsyncTransport

    async def close(self) -> None:
        """Close the connections. Streams stay open on the server."""
        await self._transport.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def status(self) -> ServerStatus:
        """The server's release, memory, connections, store and streams."""
        status: ServerStatus = await self._call("GET", "/v1/status")
        return status

    async def cells(self) -> list[CellInfo]:
        cells: list[CellInfo] = (await self._call("GET", "/v1/cells"))["cells"]
        return cells

    async def cell(self, name: str) -> CellInfo:
        info: CellInfo = await self._call("GET", path(name))
        return info

    async def create(
        self, name: str, descriptor: rnncell.Descriptor | Mapping[str, Any]
    ) -> CellInfo:
        """A new cell, which serves once it has weights."""
        fields = descriptor.model_dump() if isinstance(descriptor, BaseModel) else descriptor
        info: CellInfo = await self._call("POST", "/v1/cells", {**fields, "name": name}, once=True)
        return info

    async def push(
        self,
        name: str,
        cell: rnncell.Model | torch.nn.Module | bytes | str | os.PathLike[str],
        progress: Progress | None = None,
        *,
        descriptor: Mapping[str, Any] | None = None,
        graph: bool = False,
        example: object = None,
    ) -> CellInfo:
        """Create or replace a model from a `Cell`, a `Graph`, a file's bytes or path, or a module.

        The file is a saved model, or ONNX without external data. `descriptor` and `graph` say
        how to read it, as in `rnncell.load`. A PyTorch module needs an `example` of its input, and
        is exported in this process by `rnncell.from_torch`.
        """
        if example is None:
            data = uploads.model_bytes(cell)
            fields = None if descriptor is None else json.dumps(dict(descriptor))
            query = _query(descriptor=fields, graph=graph or None)
        else:
            data = uploads.module_bytes(cell, example, descriptor, graph)
            query = ""
        info: CellInfo = await self._call("PUT", path(name) + query, Body(data, progress))
        return info

    async def versions(self, name: str) -> list[VersionInfo]:
        """The model's last five versions, with the latest first."""
        return (await self.cell(name))["history"]

    async def rollback(self, name: str, version: str | None = None) -> CellInfo:
        """Make the version before the current one current, or else this stored one."""
        message = messages.given(version=version)
        walks_back = version is None  # so a repeat would go back a second time
        info: CellInfo = await self._call("POST", path(name, "rollback"), message, once=walks_back)
        return info

    async def delete(self, name: str) -> None:
        """Destroy the cell and end its streams."""
        await self._call("DELETE", path(name), once=True)

    async def set_weights(self, name: str, weights: Mapping[str, ArrayLike]) -> CellInfo:
        """Replace all weights, given by native or by PyTorch's names. Open streams keep theirs."""
        arrays = {
            key: np.ascontiguousarray(messages.as_tensor(key, value), np.float32)
            for key, value in weights.items()
        }
        file = Body(safetensors.numpy.save(arrays))  # a file may be larger than a message
        info: CellInfo = await self._call("PUT", path(name, "weights"), file)
        return info

    async def weights(self, name: str, naming: Naming = "native") -> dict[str, Array]:
        reply = await self._call("GET", path(name, "weights") + _query(naming=naming))
        return messages.named_tensors(reply)

    async def layouts(
        self, name: str, steps: int | None = None, batch: int | None = None
    ) -> Layouts:
        query = _query(steps=steps, batch=batch)
        layouts: Layouts = await self._call("GET", path(name, "layouts") + query)
        return layouts

    async def forward(
        self,
        name: str,
        x: Tensor = None,
        h0: Tensor = None,
        c0: Tensor = None,
        lengths: Tensor = None,
        *,
        inputs: Mapping[str, ArrayLike] | None = None,
        attention: Tensor = None,
        outputs: Sequence[str] | None = None,
        output_dtype: OutputDType = None,
        version: str | None = None,
        use_version: str | None = None,
    ) -> ForwardResult:
        """Run a batch of sequences on a cell, or run a graph once.

        `x` is the main input, and `inputs` holds any by the model's own names. `outputs` picks
        among the model's outputs and a cell's gates. `version` must be the current version, and
        `use_version` runs on any stored one.
        """
        message = messages.arrays(h0=h0, c0=c0, lengths=lengths, attention=attention)
        if x is not None and use_version is not None:  # which may be of another kind
            message["x"] = messages.as_exact_tensor("x", x)
        elif x is not None:
            message["x"] = await self._main_input(name, x)
        if inputs is not None:
            message["inputs"] = {
                key: messages.as_exact_tensor(key, value) for key, value in inputs.items()
            }
        message |= messages.given(outputs=outputs, output_dtype=messages.readable(output_dtype))
        message |= messages.given(version=version, use_version=use_version)
        return messages.result(await self._call("POST", path(name, "forward"), message))

    async def generate(
        self,
        name: str,
        x: Tensor = None,
        h0: Tensor = None,
        c0: Tensor = None,
        lengths: Tensor = None,
        *,
        steps: int,
        inputs: Mapping[str, ArrayLike] | None = None,
        version: str | None = None,
        use_version: str | None = None,
        **options: Unpack[GenerateKeywords],
    ) -> GenerateResult:
        """Run prompts, given as for `forward`, and go on by feeding the output back."""
        message = messages.arrays(x=x, h0=h0, c0=c0, lengths=lengths)
        message |= messages.tensor_map(inputs=inputs)
        message |= messages.given(version=version, use_version=use_version)
        message |= generation_fields(steps, options)
        return generated(await self._call("POST", path(name, "generate"), message))

    async def _main_input(self, name: str, x: ArrayLike) -> Array | Quantized:
        """A graph may take float64. A cell does not, so a large x goes in half the bytes."""
        tensor = messages.as_exact_tensor("x", x)
        is_float64 = isinstance(tensor, np.ndarray) and tensor.dtype == np.float64
        is_large = is_float64 and 8 * tensor.size > _LARGE_BYTES
        if is_large and (await self.cell(name)).get("type") != "graph":
            return messages.as_tensor("x", tensor)
        return tensor

    async def backward(
        self,
        name: str,
        x: ArrayLike,
        h0: Tensor = None,
        c0: Tensor = None,
        lengths: Tensor = None,
        *,
        version: str,
        attention: Tensor = None,
        dy: Tensor = None,
        dout: Tensor = None,
        dh_n: Tensor = None,
        dc_n: Tensor = None,
        kind: Literal["all", "data", "weights"] = "all",
        naming: Naming = "native",
    ) -> BackwardResult:
        """The gradients through a forward, given its inputs and the `version` that it gave."""
        message = messages.arrays(x=x, h0=h0, c0=c0, lengths=lengths, attention=attention)
        message |= messages.arrays(dy=dy, dout=dout, dh_n=dh_n, dc_n=dc_n)
        message |= {"version": version, "kind": kind, "naming": naming}
        return messages.gradients(await self._call("POST", path(name, "backward"), message))

    def stream(
        self,
        name: str,
        id: str | None = None,
        *,
        states: Mapping[str, ArrayLike] | None = None,
        h0: Tensor = None,
        c0: Tensor = None,
        version: str | None = None,
        ttl: float | None = None,
        resume: bool = False,
    ) -> Opener[AsyncStream]:
        """Open a stream, from zero or from a state. `ttl` is how many seconds it may stay idle.

        With `resume`, a stream that is open under this id is taken over instead.
        """
        fields = messages.arrays(h0=h0, c0=c0) | messages.given(version=version, ttl=ttl)
        fields |= messages.tensor_map(states=states)
        if resume:
            fields["resume"] = True
        return Opener(open_stream(self._transport, name, id, fields), AsyncStream.close)

    def streams(
        self, name: str, count: int, *, ttl: float | None = None
    ) -> Opener[list[AsyncStream]]:
        """Open this many streams, or none."""

        async def open_all() -> list[AsyncStream]:
            streams: list[AsyncStream] = []
            try:
                while len(streams) < count:
                    streams.append(await self.stream(name, ttl=ttl))
            except BaseException as error:  # a cancellation or an interrupt too
                await close_after(type(error), close_all(streams))
                raise
            return streams

        async def close_all(streams: list[AsyncStream]) -> None:
            for stream in streams:
                await stream.close()

        return Opener(open_all(), close_all)

    def resume(self, name: str, id: str, *, owner: str | None = None) -> Opener[AsyncStream]:
        """Take over a stream that is open already, at the `seq` that it has reached."""

        async def read() -> AsyncStream:
            info = await self._call("GET", messages.stream_path(name, id) + _query(owner=owner))
            return AsyncStream(self._transport, name, info)

        return Opener(read(), AsyncStream.close)

    async def step(
        self,
        streams: Sequence[AsyncStream],
        x: ArrayLike,
        lengths: Tensor = None,
        *,
        inputs: Mapping[str, ArrayLike] | None = None,
        attention: Tensor = None,
        end: bool | Sequence[bool] = False,
        output_dtype: OutputDType = None,
    ) -> Any:
        """Advance S streams of one cell in one request: x is (T, S, C), or (T, S) ids or samples.

        Audio's result is padded with zeros, and each stream's `out` is its own part of it.
        """
        message = messages.arrays(x=x, lengths=lengths, attention=attention)
        if end is not False:
            message["end"] = np.asarray(end).tolist()
        message |= messages.tensor_map(inputs=inputs)
        message |= messages.given(output_dtype=messages.readable(output_dtype))
        return await step_together(self._transport, streams, message)

    def live(
        self, name: str, *, format: Literal["f32", "s16", "mulaw"] = "f32", rate: int | None = None
    ) -> Opener[AsyncLiveCall]:
        """Open a live socket. `format` and `rate` are those of audio samples, both ways."""

        async def connect() -> AsyncLiveCall:
            target = path(name, "live") + _query(format=format, rate=rate)
            socket = await self._transport.open_socket(target)
            return AsyncLiveCall(socket, format, self._transport.timeout)

        return Opener(connect(), AsyncLiveCall.close)

    async def create_token(
        self, name: str, *, ttl: float | None = None, space: str | None = None
    ) -> TokenInfo:
        """A short-lived token for one model. Tokens with the same `space` share their streams."""
        message = messages.given(model=name, ttl=ttl, space=space)
        token: TokenInfo = await self._call("POST", "/v1/tokens", message)
        return token

    async def migrate(self, name: str, version: str | None = None) -> int:
        """Move all of a model's streams to a stored version, or the current one. Gives how many."""
        reply = await self._call("POST", path(name, "migrate"), messages.given(version=version))
        return int(reply["migrated"])

    async def list_streams(self, name: str) -> list[StreamInfo]:
        found: list[StreamInfo] = []
        after: str | None = ""
        while after is not None:
            page = await self._call("GET", path(name, "streams") + _query(after=after, limit=1000))
            found += page["streams"]
            after = page["next"]
        return found


def _query(**parameters: object) -> str:
    given = messages.given(**parameters)
    return "?" + urlencode(given) if given else ""
