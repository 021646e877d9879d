"""A server's figures as a whole: for `/metrics`, for `/v1/status` and for the log."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from time import monotonic

from rnnserve.stores.base import Store
from rnnserve.stores.cells import Inventory
from rnnserve.support.metrics import Metrics, StoreFigures, WorkerUsage
from rnnserve.support.settings import Settings
from rnnserve.wire.problems import Problem
from rnnserve.wire.release import release
from rnnserve.wire.replies import ServerStatus

log = logging.getLogger(__name__)

_LOG_INTERVAL = 60.0  # seconds


class StatusReports:
    def __init__(
        self, store: Store, metrics: Metrics, usage: Callable[[], WorkerUsage], settings: Settings
    ) -> None:
        self._store = store
        self._metrics = metrics
        self._usage = usage
        self._store_kind = "embedded" if settings.store == "embedded" else "redis"
        self._logged: dict[str, int | None] = {}
        self._next_log = 0.0

    def sample(self) -> None:
        """Show this worker's figures to the others."""
        self._metrics.usage(self._usage())

    async def metrics_text(self) -> bytes:
        figures = StoreFigures(streams={})
        with suppress(Problem):  # while the store is away, the rest matters all the more
            streams = await self._store.count_streams()
            versions = _version_labels(await self._store.list_inventories())
            figures = StoreFigures(streams, versions, await self._store.size())
        return await asyncio.to_thread(self._metrics.text, figures)

    async def status(self, *, ready: bool) -> ServerStatus:
        self.sample()
        total = await asyncio.to_thread(self._metrics.total_usage)
        return {
            "release": release(),
            "ready": ready,
            "workers": total.workers,
            "connections": total.connections,
            "memory": {
                "limit": total.memory_limit,
                "weights": total.memory_weights,
                "requests": total.memory_requests,
                "states": total.memory_states,
            },
            "store": {"kind": self._store_kind, "bytes": await self._store.size()},
            "streams": await self._store.count_streams(),
        }

    async def log_usage(self) -> None:
        """At most once a minute, and only if anything has changed."""
        if monotonic() < self._next_log or not log.isEnabledFor(logging.INFO):
            return
        self._next_log = monotonic() + _LOG_INTERVAL
        fields = self._usage()._asdict() | {"store_bytes": await self._store.size()}
        del fields["workers"]
        if fields != self._logged:
            self._logged = fields
            log.info("usage", extra={"fields": fields})


def _version_labels(inventories: list[Inventory]) -> list[tuple[str, str, str]]:
    return [
        (inventory.record.name, version, inventory.role_of(version))
        for inventory in inventories
        for version in inventory.versions
    ]
