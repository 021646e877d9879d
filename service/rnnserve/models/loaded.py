"""The versions that this worker holds in memory, and the building of new ones."""

import asyncio
from collections.abc import AsyncIterator, Collection, Mapping
from contextlib import asynccontextmanager

import rnncell
from rnnserve.models.capacity import weight_bytes
from rnnserve.models.compiler import Compiler
from rnnserve.models.served import ServedModel, as_cell
from rnnserve.support.resources.budget import MemoryBudget, Reservation
from rnnserve.support.settings import Settings

VersionKey = tuple[str, str]  # a model's name and one of its versions

_BUILDS = "(builds)"  # the owner of their memory, which is no key's name
_COPIES_TO_BUILD = 3  # of the weights: as given, packed, and one in between


class LoadedModels:
    def __init__(self, budget: MemoryBudget, settings: Settings) -> None:
        self._budget = budget
        self._settings = settings
        self._compiler = Compiler(settings.device)
        self._models: dict[VersionKey, ServedModel] = {}
        self._latest: dict[str, ServedModel] = {}  # of each name, the one loaded last
        self._nbytes = 0

    def get(self, name: str, version: str) -> ServedModel | None:
        return self._models.get((name, version))

    def latest(self, name: str) -> ServedModel | None:
        return self._latest.get(name)

    def other_than(self, keys: Collection[tuple[str, str | None]]) -> dict[VersionKey, ServedModel]:
        return {key: served for key, served in self._models.items() if key not in keys}

    def versions(self, name: str) -> list[str]:
        return [version for each, version in self._models if each == name]

    def add(self, name: str, served: ServedModel) -> None:
        self.remove(name, served.version)
        self._models[name, served.version] = served
        self._latest[name] = served
        self._count(served.nbytes)

    def remove(self, name: str, version: str) -> None:
        served = self._models.pop((name, version), None)
        if served is None:
            return
        self._count(-served.nbytes)
        if served is self._latest[name]:
            del self._latest[name]
            if kept := self.versions(name):
                self._latest[name] = self._models[name, kept[-1]]

    @asynccontextmanager
    async def room_to_build(self, nbytes: int, *, is_stored: bool = False) -> AsyncIterator[None]:
        """Reserve what building weights of this size takes. What is stored is never refused."""
        memory = Reservation(self._budget, _BUILDS)
        if is_stored:
            memory.keep((_COPIES_TO_BUILD + 1) * nbytes)
        else:
            memory.check((_COPIES_TO_BUILD + 1) * nbytes)  # its request holds the file
            await memory.add(_COPIES_TO_BUILD * nbytes)
        try:
            yield
        finally:
            memory.release()

    async def build(
        self, name: str, descriptor: rnncell.Descriptor, arrays: Mapping[str, object]
    ) -> ServedModel:
        if not self._compiler.is_prepared(descriptor):
            await asyncio.to_thread(rnncell.Weights, descriptor, arrays)  # refuse before the wait
            await self._compiler.prepare(descriptor)
        return await asyncio.to_thread(self._build, name, descriptor, arrays)

    async def compile_for(self, descriptor: rnncell.Descriptor) -> None:
        await self._compiler.prepare(descriptor)

    async def prepare_backward(self, name: str, served: ServedModel) -> None:
        cell = as_cell(served.model, "backward")
        await self._compiler.prepare(cell.descriptor, backward=True)
        if not served.has_run_backward and self.get(name, served.version) is served:
            served.has_run_backward = True
            served.nbytes += cell.packed_nbytes  # from now on it keeps them transposed too
            self._count(cell.packed_nbytes)

    def _build(
        self, name: str, descriptor: rnncell.Descriptor, arrays: Mapping[str, object]
    ) -> ServedModel:
        earlier = self._latest.get(name)
        cell = earlier.model if earlier else None  # whose plans serve every version
        if not isinstance(cell, rnncell.Cell) or cell.descriptor != descriptor:
            cell = rnncell.Cell(descriptor, device=self._settings.device)
        cell = cell.with_weights(arrays)
        return ServedModel(cell, weight_bytes(descriptor), cell.packed_nbytes, self._settings)

    def _count(self, more_bytes: int) -> None:
        self._nbytes += more_bytes
        self._budget.set_weights(self._nbytes)
