"""A worker's live streams: admitting them, counting them, and ending those that must end."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter

from rnnserve.models.catalogue import Catalogue, cell_not_found
from rnnserve.models.loaded import LoadedModels
from rnnserve.models.served import ServedModel
from rnnserve.stores.base import Store
from rnnserve.streams.live.batcher import LiveBatcher
from rnnserve.streams.live.formats import FORMATS
from rnnserve.streams.live.model import LiveModel
from rnnserve.streams.live.stream import LiveStream
from rnnserve.support.metrics import Metrics
from rnnserve.support.resources import shares
from rnnserve.support.resources.budget import MemoryBudget, Reservation
from rnnserve.support.resources.offload import Offload
from rnnserve.support.settings import Settings
from rnnserve.wire.problems import Problem
from rnnserve.wire.requests import LiveOptions

_LIVE = "(live)"  # the owner of what streams share, which is no key's name


class _LiveVersion:
    """One version of a model, for as long as it has live streams."""

    def __init__(self, model: LiveModel, batcher: LiveBatcher, weights: Reservation) -> None:
        self.model = model
        self.batcher = batcher
        self.weights = weights  # once only these streams keep them in memory
        self.streams: set[LiveStream] = set()


class LiveStreams:
    def __init__(
        self,
        store: Store,
        catalogue: Catalogue,
        loaded: LoadedModels,
        budget: MemoryBudget,
        offload: Offload,
        metrics: Metrics,
        settings: Settings,
    ) -> None:
        self._store = store
        self._catalogue = catalogue
        self._loaded = loaded
        self._budget = budget
        self._offload = offload
        self._metrics = metrics
        self._settings = settings
        self._versions: dict[tuple[str, ServedModel], _LiveVersion] = {}
        self._by_owner: Counter[str] = Counter()

    async def admit(self, name: str, options: LiveOptions, owner: str) -> LiveModel:
        """The model that a new stream would run on. `opened` must follow without a wait."""
        served = await self._catalogue.current(name)
        model = LiveModel(served)
        if model.audio is None and (options.format != "f32" or options.rate is not None):
            detail = f"{name!r} is no audio model, so it takes format=f32 and no rate"
            raise Problem("invalid_request", detail)
        served.check_limits(model.frame_cost)
        await self._check_room(owner)
        return model

    async def check_room_for_stored(self, owner: str) -> None:
        """The store checks `max_streams` too, but knows nothing of live streams."""
        if self._versions:
            await self._check_room(owner)

    @contextmanager
    def opened(
        self, name: str, model: LiveModel, options: LiveOptions, memory: Reservation
    ) -> Iterator[LiveStream]:
        """Its memory is added to `memory`, which the caller releases."""
        key = name, model.served
        version = self._versions.get(key) or self._new_version(name, model)
        format = FORMATS[options.format]
        stream = LiveStream(version.model, format, options.rate, memory, version.batcher.enqueue)
        self._versions[key] = version
        version.streams.add(stream)
        self._by_owner[stream.owner] += 1
        try:
            yield stream
        finally:
            stream.close()
            self._by_owner[stream.owner] -= 1
            version.streams.remove(stream)
            if not version.streams:
                version.batcher.cancel()
                version.weights.release()
                del self._versions[key]

    def by_cell(self) -> Counter[str]:
        counts: Counter[str] = Counter()
        for (name, _), version in self._versions.items():
            counts[name] += len(version.streams)
        return counts

    def tidy(self) -> None:
        """End the streams that are idle or whose model is deleted, and count replaced weights."""
        oldest = perf_counter() - self._settings.stream_ttl
        for (name, served), version in self._versions.items():
            if self._loaded.get(name, served.version) is not served:
                version.weights.keep(served.nbytes)
            for stream in version.streams:
                if name not in self._catalogue.names:
                    stream.finish(cell_not_found(name))
                elif stream.ready_at < oldest:
                    stream.finish(Problem("stream_expired", "no frame came for stream_ttl seconds"))

    def _new_version(self, name: str, model: LiveModel) -> _LiveVersion:
        memory = Reservation(self._budget, _LIVE)
        batcher = LiveBatcher(name, model, memory, self._offload, self._metrics)
        return _LiveVersion(model, batcher, Reservation(self._budget, _LIVE))

    async def _check_room(self, owner: str) -> None:
        limit = self._settings.max_streams
        stored = await self._store.count_streams()
        total = sum(stored.values()) + self._by_owner.total()
        if total >= limit:
            raise Problem("too_many_streams", f"{limit} streams are open (max_streams)")
        if total >= shares.ceiling(limit, self._settings.key_count(), self._by_owner[owner] + 1):
            detail = "this key is over its share, and the rest is held back for other keys"
            raise Problem("too_many_streams", f"{detail} (max_streams)")
