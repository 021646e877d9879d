"""What an operator can set. Each field is also the variable RNNSERVE_<FIELD>."""

from ipaddress import ip_address
from pathlib import Path
from typing import Self

from platformdirs import user_data_path
from pydantic import Field, PositiveInt, SecretStr, model_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

MIB, GIB = 2**20, 2**30
ENV_PREFIX = "RNNSERVE_"


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix=ENV_PREFIX, env_ignore_empty=True, frozen=True, hide_input_in_errors=True
    )

    host: str = "127.0.0.1"
    port: int = Field(8000, ge=0, le=65535)
    admin_key: SecretStr | None = Field(None, min_length=1)

    workers: PositiveInt = 1
    threads: PositiveInt | None = None  # of each worker; by default its share of the CPUs
    device: str = "cpu"

    store: str = Field("embedded", repr=False)  # or a Redis URL, which may hold a password
    data_dir: Path = Field(default_factory=lambda: user_data_path("rnnserve"))
    sync: bool = False  # put each step on the disk before answering it
    store_timeout: float = Field(5, gt=0, allow_inf_nan=False)  # seconds for Redis to answer
    allow_lossy_store: bool = False  # accept a Redis that acknowledges what is not on its disk

    stream_ttl: float = Field(86_400, gt=0, allow_inf_nan=False)  # idle seconds

    max_body_bytes: PositiveInt = 128 * MIB  # of a message
    max_weight_bytes: PositiveInt = 2 * GIB  # of one cell, in float32
    max_work: PositiveInt = 10**12  # multiply-adds of one request
    max_request_bytes: PositiveInt = 2 * GIB  # of one request's results and scratch
    max_streams: PositiveInt = 1_000_000
    max_store_bytes: PositiveInt = 64 * GIB  # of the embedded store's streams
    max_queued_steps: PositiveInt = 65_536  # in one worker
    max_queued_jobs: PositiveInt = 64  # large requests in one worker

    @model_validator(mode="after")
    def _require_key_beyond_loopback(self) -> Self:
        if self.admin_key is None and not is_loopback(self.host):
            raise ValueError(
                f"listening on {self.host!r} lets other machines in, so set {ENV_PREFIX}ADMIN_KEY "
                "to a secret that callers send as 'Authorization: Bearer'"
            )
        return self


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
