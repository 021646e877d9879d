"""Small work runs on the event loop, where it is cheapest, and large work beside it."""

import asyncio
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

from anyio import CapacityLimiter, to_process

from rnnserve.support.memory_cap import parse_within
from rnnserve.support.problems import Problem
from rnnserve.wire import encodings
from rnnserve.wire.encodings import MSGPACK, Encoding
from rnnserve.wire.tensors import values_in

Result = TypeVar("Result")

# Costs are counted in multiply-adds. Each of these is a millisecond or two.
LOOP_COST = 2**26
LOOP_BODY_BYTES = 2**19
LOOP_JSON_VALUES = 2**16

# A quarter of that takes turns on the loop, or a crowd of them would hold it for seconds.
_TURN_JSON_BYTES = LOOP_BODY_BYTES // 4
_TURN_JSON_VALUES = LOOP_JSON_VALUES // 4
_POLLS_PER_TURN = 16  # of the sockets. The loop accepts only one connection in each.

_LONG_COST = 2**32  # some fifty milliseconds, for which a shorter job does not wait

COST_OF_VALUE = 64  # to convert, check or copy one number


class Offload:
    """Threads for work that releases the GIL, and processes for parsers, which do not."""

    def __init__(self, threads: int, max_jobs: int, max_bytes: int) -> None:
        # Short jobs come in crowds, and more of them than CPUs would starve the loop.
        self._short = ThreadPoolExecutor(threads, "rnnserve-short")
        self._long = ThreadPoolExecutor(max(3, threads), "rnnserve-long")
        self._processes = CapacityLimiter(max(2, threads))
        self._turn = asyncio.Lock()
        self._max_jobs, self._max_bytes = max_jobs, max_bytes
        self.jobs = 0

    def admit(self, cost: int = LOOP_COST + 1) -> None:
        """Refuse large work while the queue is full. What was admitted is always finished."""
        if cost > LOOP_COST and self.jobs >= self._max_jobs:
            raise Problem("overloaded", "too many large requests are waiting (max_queued_jobs)")

    async def run(self, cost: int, function: Callable[..., Result], *args: Any) -> Result:
        if cost <= LOOP_COST:
            return function(*args)
        threads = self._long if cost > _LONG_COST else self._short
        self.jobs += 1
        try:
            return await asyncio.get_running_loop().run_in_executor(threads, function, *args)
        finally:
            self.jobs -= 1

    async def parse(
        self, parser: Callable[..., Result], encoding: Encoding, body: bytes, *args: Any
    ) -> Result:
        """`parser(encoding, body, *args)`, all of which must be picklable."""
        if len(body) <= (LOOP_BODY_BYTES if encoding is MSGPACK else _TURN_JSON_BYTES):
            return parser(encoding, body, *args)
        self.admit()
        if len(body) <= LOOP_BODY_BYTES:
            return await self._in_turn(parser, encoding, body, *args)
        if encoding is MSGPACK and encodings.is_mostly_bytes(body):
            return await self.run(len(body) * COST_OF_VALUE // 4, parser, encoding, body, *args)
        job = partial(parse_within, self._max_bytes, parser, encoding, body, *args)
        self.jobs += 1
        try:
            return await to_process.run_sync(job, limiter=self._processes)
        finally:
            self.jobs -= 1

    async def encode(self, encoding: Encoding, message: Mapping[str, Any]) -> bytes:
        values = values_in(message.values())
        if values <= (LOOP_JSON_VALUES if encoding is MSGPACK else _TURN_JSON_VALUES):
            return encoding.encode(message)
        if encoding is MSGPACK:
            return await self.run(values * COST_OF_VALUE, encoding.encode, message)
        pieces, parts = encodings.json_pieces(message, _TURN_JSON_VALUES), list[bytes]()
        while await self._in_turn(_take_a_turns_worth, pieces, parts):
            pass
        return await self.run(values * COST_OF_VALUE * 4, b"".join, parts)

    async def _in_turn(self, function: Callable[..., Result], *args: Any) -> Result:
        self.jobs += 1
        try:
            async with self._turn:
                for _ in range(_POLLS_PER_TURN if self.jobs > 1 else 1):
                    await asyncio.sleep(0)
                return function(*args)
        finally:
            self.jobs -= 1

    async def close(self) -> None:
        """The loop goes on meanwhile, so that the last replies and closes leave."""
        for threads in self._short, self._long:
            await asyncio.to_thread(threads.shutdown)


def _take_a_turns_worth(pieces: Iterator[bytes], parts: list[bytes]) -> bool:
    """Whether there may be more."""
    size = 0
    for piece in pieces:
        parts.append(piece)
        if (size := size + len(piece)) > LOOP_BODY_BYTES:
            return True
    return False
