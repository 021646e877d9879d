"""The service without a transport: its parts, wired together, and their lifetime."""

import asyncio
import logging
import warnings
from collections.abc import AsyncIterator, Awaitable, Callable, Sized
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

import rnncell
from rnnserve.models.catalogue import Catalogue
from rnnserve.models.inference import Inference
from rnnserve.models.kinds.files import FileReader
from rnnserve.models.loaded import LoadedModels
from rnnserve.models.versions.loader import VersionLoader
from rnnserve.models.versions.releases import Releases
from rnnserve.status import StatusReports
from rnnserve.stores import open_store
from rnnserve.stores.base import StandbyStore, Store
from rnnserve.streams.batching.runner import BatchRunner
from rnnserve.streams.generation import Generation
from rnnserve.streams.lifecycle import Streams
from rnnserve.streams.live.registry import LiveStreams
from rnnserve.streams.lookup import StreamLookup
from rnnserve.streams.migration import Migration
from rnnserve.streams.states.cache import StateCache
from rnnserve.streams.states.replay import Replayer
from rnnserve.streams.steps import StepQueue
from rnnserve.support.metrics import Metrics, WorkerUsage
from rnnserve.support.resources.budget import MemoryBudget
from rnnserve.support.resources.messages import Messages
from rnnserve.support.resources.offload import Offload
from rnnserve.support.settings import Settings
from rnnserve.wire.problems import Problem

log = logging.getLogger(__name__)

CHORE_INTERVAL = 2.0  # seconds


class Service:
    def __init__(
        self,
        settings: Settings,
        store: Store,
        metrics_folder: Path | None = None,
        connections: Sized = (),
    ) -> None:
        self.settings = settings
        self.store = store
        self.budget = MemoryBudget(settings)
        self.offload = Offload(rnncell.get_num_threads(), settings.max_queued_jobs)
        self.messages = Messages(self.offload, settings.max_request_bytes)

        self.loaded = LoadedModels(self.budget, settings)
        files = FileReader(settings)
        loader = VersionLoader(store, self.loaded, files)
        self.catalogue = Catalogue(store, self.loaded, loader)
        self.releases = Releases(store, self.catalogue, self.loaded, loader, files, settings)
        self.metrics = Metrics(metrics_folder, self.catalogue.names)
        self.inference = Inference(self.catalogue, self.loaded, self.offload)

        self.state_cache = StateCache(self.budget)
        replayer = Replayer(self.offload, self.budget)
        runner = BatchRunner(
            store,
            self.catalogue,
            self.loaded,
            self.state_cache,
            replayer,
            self.offload,
            self.metrics,
        )
        self.steps = StepQueue(runner, self.catalogue, self.loaded, self.offload, settings)
        self.live = LiveStreams(
            store, self.catalogue, self.loaded, self.budget, self.offload, self.metrics, settings
        )
        lookup = StreamLookup(store, self.catalogue, replayer)
        self.streams = Streams(
            store, self.catalogue, lookup, self.steps, self.live, self.state_cache, settings
        )
        self.generation = Generation(self.catalogue, self.loaded, lookup, self.inference, settings)
        self.migration = Migration(store, self.catalogue, lookup)
        self._connections = connections
        self.reports = StatusReports(store, self.metrics, self._usage, settings)
        self.ready = False  # until every stored cell that has weights has been loaded once

    async def refresh(self) -> None:
        try:
            await self.catalogue.refresh()
        except StandbyStore:
            self.ready = False
            raise
        self.ready = True

    async def compile_ahead(self) -> None:
        await self.catalogue.compile_ahead()

    async def expire(self) -> None:
        self.live.tidy()
        self.state_cache.drop_unused()
        await self.store.expire(self.store.now())

    async def sample_queues(self) -> None:
        self.metrics.queues(self.steps.by_cell(), self.offload.jobs, self.live.by_cell())
        self.reports.sample()

    async def report(self) -> bytes:
        """The metrics in Prometheus' text format."""
        await self.sample_queues()
        return await self.reports.metrics_text()

    def _usage(self) -> WorkerUsage:
        return WorkerUsage(
            memory_limit=self.budget.limit,
            memory_weights=self.loaded.nbytes,
            memory_requests=self.budget.used,
            memory_states=self.budget.cached,
            connections=len(self._connections),
        )


@asynccontextmanager
async def running(
    settings: Settings, metrics_folder: Path | None = None, connections: Sized = ()
) -> AsyncIterator[Service]:
    """Several workers share their metrics through `metrics_folder`."""
    rnncell.set_num_threads(
        settings.threads or max(1, rnncell.available_cpus() // settings.workers)
    )
    warnings.simplefilter("ignore", rnncell.BlockingWarning)  # callers get them in replies
    async with AsyncExitStack() as stack:
        store = await stack.enter_async_context(open_store(settings))
        service = Service(settings, store, metrics_folder, connections)
        stack.callback(service.metrics.close)
        stack.push_async_callback(service.offload.close)
        stack.push_async_callback(service.catalogue.close)
        stack.push_async_callback(service.steps.close)
        chores = (
            service.refresh,
            service.compile_ahead,
            service.expire,
            service.sample_queues,
            service.reports.log_usage,
        )
        for chore in chores:
            stack.push_async_callback(_stop, asyncio.create_task(_repeat(chore)))
        yield service


async def _repeat(chore: Callable[[], Awaitable[None]]) -> None:
    while True:
        try:
            await chore()
        except Problem as problem:
            log.warning("the periodic %s failed: %s", chore.__name__, problem)
        except Exception:
            log.exception("the periodic %s failed", chore.__name__)
        await asyncio.sleep(CHORE_INTERVAL)


async def _stop(task: asyncio.Task[None]) -> None:
    task.cancel()
    await asyncio.wait([task])
