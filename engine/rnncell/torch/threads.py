"""Lends PyTorch's OpenMP threads to the engine, so that the two never fight over the cores."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import torch

from rnncell.cpu.guests import HOST

# Symbols are looked up through PyTorch's library, to find the OpenMP that it uses.
_library = ctypes.CDLL(torch._C.__file__)
_can_lend = hasattr(_library, "GOMP_parallel_start")


def _stop_lending() -> None:
    """A forked child lacks its parent's threads, and GNU OpenMP would wait for them for ever."""
    global _can_lend
    _can_lend = False


os.register_at_fork(after_in_child=_stop_lending)


@contextmanager
def _parallel_region(function: int, argument: int) -> Iterator[None]:
    threads = torch.get_num_threads()  # with fewer, OpenMP would end the others
    _library.GOMP_parallel_start(ctypes.c_void_p(function), ctypes.c_void_p(argument), threads)
    try:
        yield
    finally:
        _library.GOMP_parallel_end()


def on_pytorchs_threads() -> AbstractContextManager[None]:
    """A block for the engine's calls. Without OpenMP, they run on the engine's own pool."""
    return HOST.borrowing(_parallel_region if _can_lend else None)
