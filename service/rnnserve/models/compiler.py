"""Compiling holds the GIL for seconds, so another process does it and leaves the code on disk."""

import asyncio
import logging
import sys
from functools import partial

import anyio

from rnnserve.models.kinds import Outline, from_stored

log = logging.getLogger(__name__)

_MOST_REMEMBERED = 4096


class Compiler:
    def __init__(self, device: str) -> None:
        self._device = device
        # Forward and backward have a lock each, so that serving never waits for training.
        self._locks = {False: asyncio.Lock(), True: asyncio.Lock()}
        # Asking the engine means planning the model, which takes milliseconds.
        self._prepared: set[tuple[str, bool]] = set()

    def is_prepared(self, outline: Outline, backward: bool = False) -> bool:
        return (outline.stored, backward) in self._prepared

    async def prepare(self, outline: Outline, backward: bool = False) -> None:
        """Return once this process has the kernels that such a model needs."""
        if self.is_prepared(outline, backward):
            return
        if not await asyncio.to_thread(outline.is_compiled, backward, self._device):
            await self._load_or_compile(outline, backward)
        if len(self._prepared) >= _MOST_REMEMBERED:
            self._prepared.clear()
        self._prepared.add((outline.stored, backward))

    async def _load_or_compile(self, outline: Outline, backward: bool) -> None:
        load = partial(outline.load_cached, backward, self._device)
        if await asyncio.to_thread(load):  # another worker, or an earlier run, has compiled them
            return
        async with self._locks[backward]:
            if await asyncio.to_thread(load):
                return
            command = [sys.executable, "-P", "-m", __name__, self._device]
            if backward:
                command.append("backward")
            process = await anyio.run_process(command, input=outline.stored.encode(), check=False)
            if process.returncode:  # this process then compiles by itself, which only costs time
                log.warning("the compiler failed: %s", process.stderr.decode(errors="replace"))
            await asyncio.to_thread(outline.precompile, backward, self._device)


if __name__ == "__main__":
    wanted = from_stored(sys.stdin.buffer.read().decode())
    wanted.precompile("backward" in sys.argv, device=sys.argv[1])
