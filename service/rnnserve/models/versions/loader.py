"""Brings stored versions into this worker's memory, and takes out those that nothing needs."""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from functools import wraps
from time import monotonic
from typing import Any

import rnncell
from rnnserve.models.kinds import from_stored
from rnnserve.models.kinds.files import FileReader
from rnnserve.models.loaded import LoadedModels
from rnnserve.models.served import ServedModel
from rnnserve.stores.base import Store
from rnnserve.stores.cells import HistoryEntry, Inventory, VersionKey
from rnnserve.wire.problems import Problem

log = logging.getLogger(__name__)


SPARE_SECONDS = 30.0  # for which a spare version stays loaded after a request has used it


class _VersionMissing(Problem):
    """The store has removed it as unused, or has lost it."""


def again_if_removed[**Arguments, Outcome](
    use: Callable[Arguments, Coroutine[Any, Any, Outcome]],
) -> Callable[Arguments, Coroutine[Any, Any, Outcome]]:
    """For what learns of a version from the store and then loads it. It may be removed between.

    A version that the store still names, and still lacks, is damage.
    """

    @wraps(use)
    async def repeated(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Outcome:
        missed = None
        while True:
            try:
                return await use(*args, **kwargs)
            except _VersionMissing as missing:
                if missing.facts["version"] == missed:
                    raise
                missed = missing.facts["version"]

    return repeated


class VersionLoader:
    def __init__(self, store: Store, loaded: LoadedModels, files: FileReader) -> None:
        self._store = store
        self._loaded = loaded
        self._files = files
        self._loading: dict[VersionKey, asyncio.Task[ServedModel]] = {}
        self._loading_spare = asyncio.Lock()  # from a check for room until that room is taken
        self._older: set[VersionKey] = set()  # loaded, and not current
        self._wanted_until: dict[VersionKey, float] = {}  # of the spares among those
        self._unchecked: set[str] = set()  # models that may have changed while a version loaded

    async def load(self, name: str, version: str) -> ServedModel:
        """Any version that the store still holds. Its callers need `again_if_removed`."""
        if served := self._loaded.get(name, version):
            return served
        key = name, version
        if key not in self._loading:
            self._loading[key] = asyncio.create_task(self._load(name, version))
            self._loading[key].add_done_callback(lambda _: self._loading.pop(key))
        return await asyncio.shield(self._loading[key])

    async def load_spare(self, name: str, entry: HistoryEntry) -> ServedModel:
        """Unlike the versions that must be served, a spare is loaded only if it has room."""
        served = self._loaded.get(name, entry.version)
        if served is None:
            async with self._loading_spare:
                if not self._loaded.get(name, entry.version):
                    await self._make_room(entry)
                served = await self.load(name, entry.version)
        self._wanted_until[name, entry.version] = monotonic() + SPARE_SECONDS
        return served

    async def unload_unused(self, name: str) -> None:
        """Keep the model's current version, those with streams, and spares that are wanted."""
        loaded = self._loaded.versions(name)  # one that comes while the store answers stays
        inventory = await self._inventory(name)
        current = inventory.record.version
        for version in loaded:
            key = name, version
            is_wanted = self._is_wanted(key) and version in inventory.versions
            if version != current and (is_wanted or version in inventory.in_use):
                self._older.add(key)
                continue
            self._older.discard(key)
            self._wanted_until.pop(key, None)
            if version == current:
                self._loaded.prefer(name, version)
            else:
                self._loaded.remove(name, version)
                self._log("unloaded a version", key)

    async def unload_idle(self) -> None:
        """The store's revision does not tell when a version loses its last stream."""
        older = [key for key in self._older if not self._is_wanted(key)]
        if older:
            in_use = await self._store.are_in_use(older)
            idle = (name for (name, _), is_used in zip(older, in_use, strict=True) if not is_used)
            self._unchecked.update(idle)
        while self._unchecked:
            await self.unload_unused(self._unchecked.pop())
            await asyncio.sleep(0)  # a thousand models must not hold up the steps

    async def unload_spares(self) -> None:
        """However lately they were used."""
        self._wanted_until.clear()
        await self.unload_idle()

    async def close(self) -> None:
        tasks = list(self._loading.values())
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def _is_wanted(self, key: VersionKey) -> bool:
        return monotonic() < self._wanted_until.get(key, 0)

    async def _inventory(self, name: str) -> Inventory:
        return await self._store.read_inventory(name) or Inventory.absent(name)

    async def _make_room(self, entry: HistoryEntry) -> None:
        if not self._loaded.has_room_for(entry.held_bytes):
            await self.unload_spares()
        if not self._loaded.has_room_for(entry.held_bytes):
            detail = f"version {entry.version} does not fit beside those that are being served"
            raise Problem("limit_exceeded", f"{detail} (max_memory_bytes)")

    async def _load(self, name: str, version: str) -> ServedModel:
        data = await self._store.read_version(name, version)
        if data is None:
            detail = f"{name!r} cannot be loaded: its weights are missing"
            raise _VersionMissing("cell_damaged", detail, {"version": version})
        record = await self._store.read_cell(name)
        known = from_stored(record.descriptor) if record and record.version == version else None
        try:
            async with self._loaded.room_to_build(len(data), is_stored=True):
                outline, _, contents = await self._files.stored(data, known)
                served = await self._loaded.build(name, outline, contents or {})
        except rnncell.Error as error:
            code = "unsupported" if isinstance(error, rnncell.UnsupportedError) else "cell_damaged"
            raise Problem(code, f"{name!r} cannot be loaded: {error}") from None
        self._loaded.add(name, served, is_current=known is not None)
        self._unchecked.add(name)
        self._log("loaded a version", (name, version))
        return served

    def _log(self, message: str, key: VersionKey) -> None:
        name, version = key
        fields = {"cell": name, "version": version, "memory_weights": self._loaded.nbytes}
        log.info(message, extra={"fields": fields})
