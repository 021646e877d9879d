"""Compiling holds the GIL for seconds, so another process does it and leaves the code on disk."""

import asyncio
import logging
import sys
from collections.abc import Callable
from functools import partial

import anyio

import rnncell
from rnncell.kernel_cache import announce_compiling
from rnnserve.models.kinds import Outline, from_stored

log = logging.getLogger(__name__)

_MOST_REMEMBERED = 4096

# What the other process compiles.
_FORWARD = "forward"
_BACKWARD = "backward"
_GENERATION = "generation"


class Compiler:
    def __init__(self, device: str) -> None:
        self._device = device
        # Each job has its own lock, so that serving never waits for training.
        self._locks = {job: asyncio.Lock() for job in (_FORWARD, _BACKWARD, _GENERATION)}
        # Asking the engine means planning the model, which takes milliseconds.
        self._prepared: set[tuple[str, bool]] = set()
        self._has_generation = False

    def is_prepared(self, outline: Outline, backward: bool = False) -> bool:
        return (outline.stored, backward) in self._prepared

    async def prepare(self, outline: Outline, backward: bool = False) -> None:
        """Return once this process has the kernels that such a model needs."""
        if self.is_prepared(outline, backward):
            return
        if not await asyncio.to_thread(outline.is_compiled, backward, self._device):
            load = partial(outline.load_cached, backward, self._device)
            precompile = partial(outline.precompile, backward, self._device)
            job = _BACKWARD if backward else _FORWARD
            await self._load_or_compile(job, load, precompile, outline.stored)
        if len(self._prepared) >= _MOST_REMEMBERED:
            self._prepared.clear()
        self._prepared.add((outline.stored, backward))

    async def prepare_generation(self) -> None:
        """Return once this process has the loop that feeds outputs back."""
        if not self._has_generation:
            generator = rnncell.Generator
            await self._load_or_compile(_GENERATION, generator.load_cached, generator.precompile)
            self._has_generation = True

    async def _load_or_compile(
        self, job: str, load: Callable[[], bool], precompile: Callable[[], None], stored: str = ""
    ) -> None:
        if await asyncio.to_thread(load):  # another worker, or an earlier run, has compiled them
            return
        async with self._locks[job]:
            if await asyncio.to_thread(load):
                return
            announce_compiling()
            command = [sys.executable, "-P", "-m", __name__, self._device, job]
            process = await anyio.run_process(command, input=stored.encode(), check=False)
            if process.returncode:  # this process then compiles by itself, which only costs time
                log.warning("the compiler failed: %s", process.stderr.decode(errors="replace"))
            await asyncio.to_thread(precompile)


def _main(device: str, job: str) -> None:
    if job == _GENERATION:
        rnncell.Generator.precompile()
    else:
        outline = from_stored(sys.stdin.buffer.read().decode())
        outline.precompile(job == _BACKWARD, device=device)


if __name__ == "__main__":
    _main(*sys.argv[1:])
