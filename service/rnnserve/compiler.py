"""Compiling holds the GIL for seconds, so another process does it and leaves the code on disk."""

import asyncio
import logging
import sys

import anyio

import rnncell

log = logging.getLogger(__name__)


class Compiler:
    def __init__(self) -> None:
        # Forward and backward take turns apart, so that serving never waits for training.
        self._turns = {False: asyncio.Lock(), True: asyncio.Lock()}

    async def prepare(self, descriptor: rnncell.Descriptor, backward: bool = False) -> None:
        """Return once this process has the kernels that such a cell needs."""
        if rnncell.is_compiled(descriptor, backward):
            return
        async with self._turns[backward]:
            if rnncell.is_compiled(descriptor, backward):
                return
            command = [sys.executable, "-P", "-m", __name__, *["backward"] * backward]
            job = descriptor.model_dump_json().encode()
            process = await anyio.run_process(command, input=job, check=False)
            if process.returncode:  # this process then compiles by itself, which only costs time
                log.warning("the compiler failed: %s", process.stderr.decode(errors="replace"))
            await asyncio.to_thread(rnncell.precompile, descriptor, backward)


if __name__ == "__main__":
    rnncell.precompile(
        rnncell.Descriptor.model_validate_json(sys.stdin.buffer.read()), "backward" in sys.argv
    )
