"""What an operator can set. Each field is also the variable RNNSERVE_<FIELD>."""

from collections.abc import Iterable
from ipaddress import ip_address
from pathlib import Path
from typing import Annotated, Literal, Self

from platformdirs import user_data_path
from pydantic import Field, FilePath, PositiveInt, SecretStr, field_validator, model_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict
from yarl import URL

from rnnserve.support import machine
from rnnserve.support.keys import Key, read_keys
from rnnserve.wire.quotes import unquoted

KIB, MIB, GIB = 2**10, 2**20, 2**30
ENV_PREFIX = "RNNSERVE_"
_OUTSIDE_BUDGET = 256 * MIB  # a worker's interpreter, libraries and compiled kernels
_LEAST_BUDGET = 64 * MIB

Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix=ENV_PREFIX, env_ignore_empty=True, frozen=True, hide_input_in_errors=True
    )

    host: str = "127.0.0.1"
    port: int = Field(8000, ge=0, le=65535)
    ssl_certfile: FilePath | None = None
    ssl_keyfile: FilePath | None = None  # unless the certificate's file holds the key too

    admin_key: SecretStr | None = None
    keys: SecretStr | None = None  # entries of NAME:ROLE:SECRET
    keys_file: Path | None = None
    allow_keyless: bool = False  # listen beyond loopback without any key
    allowed_hosts: Annotated[tuple[str, ...], NoDecode] = ()  # names of a server without keys
    allowed_origins: Annotated[tuple[str, ...], NoDecode] = ()  # whose pages may call the server

    workers: PositiveInt = 1
    threads: PositiveInt | None = None  # of each worker; by default its share of the CPUs
    device: str = "cpu"

    store: str = Field("embedded", repr=False)  # or a Redis URL, which may hold a password
    data_dir: Path = Field(default_factory=lambda: user_data_path("rnnserve"))
    sync: bool = True  # put each step on the disk before answering it
    store_timeout: Seconds = 5  # for Redis to answer
    allow_lossy_store: bool = False  # accept a Redis that acknowledges what is not on its disk

    log_level: Literal["debug", "info", "warning", "error"] = "info"
    stream_ttl: Seconds = 86_400  # idle
    client_timeout: Seconds = 30  # for a caller to send or take some more
    shutdown_timeout: Seconds = 30  # for accepted work to end
    graph_timeout: float = Field(30, ge=0.001, le=1e9)  # seconds, for one call of a graph

    max_memory_bytes: PositiveInt | None = None  # of one worker; see `memory_budget`
    max_head_bytes: PositiveInt = 64 * KIB  # of a request's target, headers and trailers
    max_body_bytes: PositiveInt = 128 * MIB  # of a message
    max_nesting: int = Field(32, ge=16, le=512)  # over any valid message's, and under the parsers'
    max_buffered_bytes: PositiveInt | None = None  # of all the large bodies in one worker
    max_connections: PositiveInt = 16_384  # of one worker
    max_cells: PositiveInt = 1024
    max_weight_bytes: PositiveInt = 2 * GIB  # of one model, in float32
    max_total_weight_bytes: PositiveInt | None = None  # of all versions in use, in float32
    max_steps: PositiveInt = 2**24  # of one request
    max_batch: PositiveInt = 2**20  # rows or streams of one request
    max_work: PositiveInt = 10**12  # multiply-adds of one request
    max_request_bytes: PositiveInt | None = None  # of one request's results and scratch
    max_graph_bytes: int | None = Field(None, ge=MIB, le=2**60)  # see `graph_memory`
    max_streams: PositiveInt = 1_000_000
    max_store_bytes: PositiveInt = 64 * GIB  # of the embedded store's streams
    max_queued_steps: PositiveInt = 65_536  # in one worker
    max_queued_jobs: PositiveInt = 64  # large requests in one worker

    _all_keys: list[Key] | None = None

    def memory_budget(self) -> int:
        """The bytes that one worker may spend on weights and requests."""
        if self.max_memory_bytes is not None:
            return self.max_memory_bytes
        # A quarter is left for the compiler, for sockets, and for what the allocator keeps.
        of_worker = machine.memory_bytes() * 3 // 4 // self.workers
        return max(of_worker - _OUTSIDE_BUDGET, _LEAST_BUDGET)

    def graph_memory(self) -> int:
        """The bytes that one graph's calls on ONNX Runtime may take at one time."""
        return self.max_graph_bytes or max(self.memory_budget() // 4, MIB)

    def key_count(self) -> int:
        """How many keys share the server. The secrets of one name are one key."""
        return len({caller.name for _, caller in self.all_keys()}) or 1

    def all_keys(self) -> list[Key]:
        """As they were at the start. A worker gets them with its copy of the settings."""
        if self._all_keys is None:
            admin_key = None if self.admin_key is None else self.admin_key.get_secret_value()
            keys = None if self.keys is None else self.keys.get_secret_value()
            self._all_keys = read_keys(admin_key, keys, self.keys_file)
        return self._all_keys

    @field_validator("allowed_hosts", mode="before")
    @classmethod
    def _split_names(cls, names: object) -> object:
        return names.lower().replace(",", " ").split() if isinstance(names, str) else names

    @field_validator("allowed_origins", mode="before")
    @classmethod
    def _read_origins(cls, origins: str | Iterable[str]) -> list[str]:
        if isinstance(origins, str):
            origins = unquoted(origins).replace(",", " ").split()
        return [_as_browsers_send(unquoted(origin)) for origin in origins]

    @model_validator(mode="after")
    def _require_key_for_all_origins(self) -> Self:
        if "*" in self.allowed_origins and not self.all_keys():
            raise ValueError("allowed_origins can be * only with keys: any site would be an admin")
        return self

    @model_validator(mode="after")
    def _require_certificate_with_its_key(self) -> Self:
        if self.ssl_keyfile and not self.ssl_certfile:
            raise ValueError("ssl_keyfile needs ssl_certfile")
        return self

    @model_validator(mode="after")
    def _require_key_beyond_loopback(self) -> Self:
        if not (self.all_keys() or self.allow_keyless or is_loopback(self.host)):
            raise ValueError(
                f"listening on {self.host!r} lets other machines in, so set {ENV_PREFIX}ADMIN_KEY "
                "to a secret that callers send as 'Authorization: Bearer', or pass --allow-keyless"
            )
        return self


def _as_browsers_send(origin: str) -> str:
    """In lower case, and without a default port or a closing slash."""
    if origin == "*":
        return origin
    url = URL(origin)
    if not (url.scheme and url.host) or url.path_qs != "/" or url.user or "*" in origin:
        raise ValueError(f"expected an origin such as https://app.example:8443, got {origin!r}")
    return str(url.origin())


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
