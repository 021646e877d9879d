"""The messages that the server sends. They are plain dicts, since nothing needs checking."""

from typing import Any, NotRequired, TypedDict

from pydantic import ConfigDict, with_config

from rnnserve.wire.requests import Epoch, ExactTensor, Tensor


@with_config(ConfigDict(extra="allow"))
class ProblemDetails(TypedDict):
    """RFC 9457. A conflict also gives the current `seq`, `epoch` or `version`."""

    type: str
    title: str
    status: int
    code: str
    detail: str


class SpecInfo(TypedDict):
    """A string in `shape` names a size that each call chooses."""

    dtype: str
    shape: list[int | str]
    optional: NotRequired[bool]


class SignatureInfo(TypedDict):
    """The first input and output are the main ones. `states` maps inputs to their outputs."""

    inputs: dict[str, SpecInfo]
    outputs: dict[str, SpecInfo]
    states: dict[str, str]


class VersionInfo(TypedDict):
    """`created_at` is in seconds since 1970. A version came by a `key` or from a `file`."""

    version: str
    created_at: float | None
    key: str | None
    file: str | None
    weight_bytes: int
    current: bool
    rolled_back: bool
    in_use: bool


class CellInfo(TypedDict):
    """`versions` lists all that are stored, and `history` the last five, with the latest first.

    `previous` is the version that a rollback would make current.
    `type` is `cell` or `graph`. A graph says what it `runs_on`, and `why`.
    """

    name: str
    type: str
    signature: SignatureInfo
    descriptor: dict[str, Any]
    warnings: list[str]
    runs_on: NotRequired[str]
    why: NotRequired[str]
    version: str | None
    versions: list[str]
    previous: str | None
    history: list[VersionInfo]


class CellList(TypedDict):
    cells: list[CellInfo]


class MemoryInfo(TypedDict):
    """In bytes. `limit` is the budget, which loaded weights, requests and cached states share."""

    limit: int
    weights: int
    requests: int
    states: int


class StoreInfo(TypedDict):
    """`kind` is `embedded` or `redis`. `bytes` is null where a store does not tell."""

    kind: str
    bytes: int | None


class ServerStatus(TypedDict):
    """Of all workers of one server. `streams` counts each model's stored streams."""

    release: str
    ready: bool
    workers: int
    connections: int
    memory: MemoryInfo
    store: StoreInfo
    streams: dict[str, int]


class LayoutInfo(TypedDict):
    name: str
    shape: list[int]
    axes: list[str]
    dtype: str
    format: str
    gates: list[str]
    blocks: dict[str, int]
    warnings: list[str]
    plain_shape: list[int]
    nbytes: int


class Layouts(TypedDict):
    """The sizes, in bytes, come where steps and batch are known."""

    layouts: dict[str, LayoutInfo]
    scratch_size: NotRequired[dict[str, int]]
    workspace_size: NotRequired[int]


@with_config(ConfigDict(extra="allow"))
class Outputs(TypedDict):
    """`outputs` answers `inputs`. Otherwise a cell's tensors come under their own names."""

    y: NotRequired[Tensor]
    out: NotRequired[Tensor]
    outputs: NotRequired[dict[str, ExactTensor]]
    version: str


@with_config(ConfigDict(extra="allow"))
class BackwardReply(TypedDict):
    """Each input's gradient comes under the input's name with a `d` before it."""

    dx: NotRequired[Tensor]
    weights: NotRequired[dict[str, Tensor]]
    version: str


@with_config(ConfigDict(extra="allow"))
class StreamInfo(TypedDict):
    """`expires_at` is in seconds since 1970. A read adds `states`, and a cell's `h_n` and `c_n`."""

    id: str
    seq: int
    epoch: Epoch
    version: str
    owner: str
    ttl: float
    expires_at: float
    states: NotRequired[dict[str, Tensor]]


class Migrated(TypedDict):
    """`migrated` counts the streams that this request moved to the version."""

    version: str
    migrated: int


class StreamPage(TypedDict):
    """Pass `next` as `after` for the following page; it is null on the last."""

    streams: list[StreamInfo]
    next: str | None


class Stepped(TypedDict):
    y: NotRequired[Tensor]
    out: NotRequired[Tensor]
    outputs: NotRequired[dict[str, Tensor]]
    seq: int


class SteppedMany(TypedDict):
    """A stream that failed has a null `seq`, zero output and an entry in `errors`, by index."""

    y: NotRequired[Tensor]
    out: NotRequired[Tensor]
    outputs: NotRequired[dict[str, Tensor]]
    out_lengths: NotRequired[list[int]]  # for audio: how much of `out` each stream gave
    seq: list[int | None]
    errors: dict[str, ProblemDetails]


class TokenInfo(TypedDict):
    """`expires_at` is in seconds since 1970. A renewal that names `space` keeps the streams."""

    token: str
    expires_at: float
    space: str


class LiveInfo(TypedDict):
    """The sizes count the numbers in a frame, and are 1 for samples. Only audio has a `rate`."""

    version: str
    input_size: int
    output_size: int
    rate: int | None
    hop: int | None
    gives_samples: bool
