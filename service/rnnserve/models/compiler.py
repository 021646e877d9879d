"""Compiling holds the GIL for seconds, so another process does it and leaves the code on disk."""

import asyncio
import logging
import sys
from functools import partial

import anyio

import rnncell

log = logging.getLogger(__name__)

_MOST_REMEMBERED = 4096


class Compiler:
    def __init__(self, device: str) -> None:
        self._device = device
        # Forward and backward take turns apart, so that serving never waits for training.
        self._turns = {False: asyncio.Lock(), True: asyncio.Lock()}
        # Asking the engine means planning the cell, which takes milliseconds.
        self._prepared: set[tuple[rnncell.Descriptor, bool]] = set()

    def is_prepared(self, descriptor: rnncell.Descriptor, backward: bool = False) -> bool:
        if (descriptor, backward) in self._prepared:
            return True
        if is_compiled := rnncell.is_compiled(descriptor, backward, self._device):
            if len(self._prepared) >= _MOST_REMEMBERED:
                self._prepared.clear()
            self._prepared.add((descriptor, backward))
        return is_compiled

    async def prepare(self, descriptor: rnncell.Descriptor, backward: bool = False) -> None:
        """Return once this process has the kernels that such a cell needs."""
        if self.is_prepared(descriptor, backward):
            return
        load = partial(rnncell.load_cached, descriptor, backward, self._device)
        if await asyncio.to_thread(load):  # another worker, or an earlier run, has compiled them
            return
        async with self._turns[backward]:
            if await asyncio.to_thread(load):
                return
            command = [sys.executable, "-P", "-m", __name__, self._device, *["backward"] * backward]
            job = descriptor.model_dump_json().encode()
            process = await anyio.run_process(command, input=job, check=False)
            if process.returncode:  # this process then compiles by itself, which only costs time
                log.warning("the compiler failed: %s", process.stderr.decode(errors="replace"))
            await asyncio.to_thread(rnncell.precompile, descriptor, backward, self._device)


if __name__ == "__main__":
    wanted = rnncell.Descriptor.model_validate_json(sys.stdin.buffer.read())
    rnncell.precompile(wanted, "backward" in sys.argv, device=sys.argv[1])
