"""Keeps the event loop awake for a client that sends each request right after the last reply.

A core that has slept wakes slowly, and with cold caches. That is a quarter of a small round trip.
"""

import asyncio
from time import perf_counter

PROMPT_SECONDS = 0.0002  # within which a prompt request follows a reply
PROMPT_RUN = 8  # of prompt requests, after which the next is expected to be one too


class Poller:
    """One connection's. A client that pauses costs one wait, and must then be prompt again."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._due: float | None = None  # when a prompt request will have come, after a reply
        self._run = 0
        self._is_polling = False

    def on_read(self) -> None:
        if self._due is not None:
            self._run = self._run + 1 if perf_counter() < self._due else 0
            self._due = None

    def on_write(self) -> None:
        self._due = perf_counter() + PROMPT_SECONDS
        if self._run >= PROMPT_RUN and not self._is_polling:
            self._poll()

    def _poll(self) -> None:
        """While a callback is ready, the loop looks at its sockets without sleeping."""
        self._is_polling = self._due is not None and perf_counter() < self._due
        if self._is_polling:
            self._loop.call_soon(self._poll)
