"""The versions that this worker holds in memory, and the building of new ones."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from typing import Any

# The engine would import these at the first upload. Loading numba, onnx and ONNX Runtime holds
# the GIL, and so would stall the requests of a worker that is already serving.
import rnncell.cpu.passes
import rnncell.graphs.planning
import rnncell.importers.onnx.whole
from rnnserve.models.compiler import Compiler
from rnnserve.models.kinds import Outline
from rnnserve.models.served import ServedModel, as_cell
from rnnserve.stores.cells import CellRecord, VersionKey
from rnnserve.support.resources.budget import MemoryBudget, Reservation, weights_limit
from rnnserve.support.settings import Settings

_BUILDS = "(builds)"  # the owner of their memory, which is no key's name
_COPIES_TO_BUILD = 3  # of the weights: as given, packed, and one in between


class LoadedModels:
    def __init__(self, budget: MemoryBudget, settings: Settings) -> None:
        self._budget = budget
        self._settings = settings
        self._compiler = Compiler(settings.device)
        self._models: dict[VersionKey, ServedModel] = {}
        self._latest: dict[str, ServedModel] = {}  # of each name, the current one if loaded
        self.nbytes = 0

    def get(self, name: str, version: str) -> ServedModel | None:
        return self._models.get((name, version))

    def latest(self, name: str) -> ServedModel | None:
        return self._latest.get(name)

    def retired(self, cells: Iterable[CellRecord]) -> dict[VersionKey, ServedModel]:
        """The loaded versions that are not the current one of any of these."""
        current = {(cell.name, cell.version) for cell in cells}
        return {key: served for key, served in self._models.items() if key not in current}

    def versions(self, name: str) -> list[str]:
        return [version for each, version in self._models if each == name]

    def add(self, name: str, served: ServedModel, *, is_current: bool = True) -> None:
        self.remove(name, served.version)
        self._models[name, served.version] = served
        if is_current or name not in self._latest:
            self._latest[name] = served
        self._count(served.nbytes)

    def prefer(self, name: str, version: str) -> None:
        """Make it the `latest`, if it is loaded."""
        if served := self.get(name, version):
            self._latest[name] = served

    def has_room_for(self, nbytes: int) -> bool:
        return self.nbytes + nbytes <= weights_limit(self._budget.limit)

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
    async def room_to_build(
        self, nbytes: int, *, is_stored: bool = False
    ) -> AsyncIterator[Reservation]:
        """Reserve what building weights of this size takes. What is stored is never refused."""
        memory = Reservation(self._budget, _BUILDS)
        if is_stored:
            memory.keep((_COPIES_TO_BUILD + 1) * nbytes)
        else:
            memory.check((_COPIES_TO_BUILD + 1) * nbytes)  # its request holds the file
            await memory.add(_COPIES_TO_BUILD * nbytes)
        try:
            yield memory
        finally:
            memory.release()

    async def build(self, name: str, outline: Outline, contents: Any) -> ServedModel:
        if not self._compiler.is_prepared(outline):
            await asyncio.to_thread(outline.check_contents, contents)  # refuse before the wait
            await self._compiler.prepare(outline)
        return await asyncio.to_thread(self._build, name, outline, contents)

    async def compile_for(self, outline: Outline) -> None:
        await self._compiler.prepare(outline)

    async def prepare_backward(self, name: str, served: ServedModel) -> None:
        cell = as_cell(served.model, "backward")
        await self._compiler.prepare(served.outline, backward=True)
        self._count_kept(name, served, cell.packed_nbytes)  # its weights, transposed

    async def prepare_generation(self) -> None:
        await self._compiler.prepare_generation()

    def count_call(self, name: str, served: ServedModel, cost: rnncell.Cost) -> None:
        """Count the working memory that the model keeps from such a call on."""
        self._count_kept(name, served, served.outline.kept_after(cost))

    def _count_kept(self, name: str, served: ServedModel, nbytes: int) -> None:
        more = nbytes - served.kept_bytes
        if more > 0 and self.get(name, served.version) is served:
            served.kept_bytes = nbytes
            served.nbytes += more
            self._count(more)

    def _build(self, name: str, outline: Outline, contents: Any) -> ServedModel:
        earlier = self._latest.get(name)
        model, nbytes = outline.build(contents, earlier.model if earlier else None, self._settings)
        return ServedModel(model, nbytes, self._settings)

    def _count(self, more_bytes: int) -> None:
        self.nbytes += more_bytes
        self._budget.set_weights(self.nbytes)
