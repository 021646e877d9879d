"""The Python client: numpy in and out. It does not load the engine."""

from rnnserve.client.blocking import Client, LiveCall, Stream
from rnnserve.client.cells import AsyncClient
from rnnserve.client.errors import ClientError as Error
from rnnserve.client.errors import (
    Conflict,
    Gone,
    Invalid,
    NotFound,
    StepsFailed,
    Unauthorized,
    Unavailable,
)
from rnnserve.client.generation import GenerateResult
from rnnserve.client.messages import BackwardResult as Gradients
from rnnserve.client.messages import ForwardResult as Result
from rnnserve.client.messages import State
from rnnserve.client.sockets.live import AsyncLiveCall
from rnnserve.client.streams import AsyncStream
from rnnserve.wire.tensors import Quantized

__all__ = [
    "AsyncClient",
    "AsyncLiveCall",
    "AsyncStream",
    "Client",
    "Conflict",
    "Error",
    "GenerateResult",
    "Gone",
    "Gradients",
    "Invalid",
    "LiveCall",
    "NotFound",
    "Quantized",
    "Result",
    "State",
    "StepsFailed",
    "Stream",
    "Unauthorized",
    "Unavailable",
]
