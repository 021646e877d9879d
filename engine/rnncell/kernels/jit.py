"""The compile policy: options, the disk cache, and when a kernel is compiled."""

import contextlib
import functools
import hashlib
import logging
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast, get_type_hints

import numba
from numba import types
from numba.core.caching import FunctionCache

from rnncell.kernels.cpu import TARGET
from rnncell.kernels.structs import numba_type

Function = TypeVar("Function", bound=Callable[..., Any])
Compiled = TypeVar("Compiled")

# Callees inherit unset options from their first caller, so all are set. No fast-math: it would
# reorder sums and hide NaN. No reference counts: kernels see addresses, not arrays.
_OPTIONS: dict[str, Any] = {"_nrt": False, "fastmath": False, "error_model": "numpy"}

_log = logging.getLogger("rnncell")
_compiling = threading.RLock()


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:12]


_SOURCES = _digest(b"".join(p.read_bytes() for p in sorted(Path(__file__).parent.glob("*.py"))))
_MARK = "__rnncell_"


def inlined(function: Function) -> Function:
    """A helper that is compiled into the kernels that call it."""
    options: dict[str, Any] = _OPTIONS | {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return cast(Function, numba.njit(forceinline=True, **options)(function))


def _compile(
    function: Callable[..., Any], name: str, build: Callable[[bool], Compiled]
) -> Compiled:
    """Run `build(cache)`, through the disk cache if that works."""
    # numba watches only the file that defines a function, and closures share a symbol. A name
    # that covers the variant, every kernel source and the CPU sets both right.
    function.__qualname__ = f"{name}{_MARK}{_SOURCES}_{_digest(repr(TARGET).encode())}"
    try:
        _prune(Path(FunctionCache(function).cache_path))
        return build(True)
    except Exception as error:  # unwritable, full or damaged; a fault of ours is raised below
        _log.info("compiling %s without the disk cache: %r", name, error)
        return build(False)


@functools.cache
def _prune(folder: Path) -> None:
    for path in folder.glob(f"*{_MARK}*"):
        if _SOURCES not in path.name:
            with contextlib.suppress(OSError):
                path.unlink()


class Kernel:
    """A function of words, which other kernels call by address. It is compiled on first use.

    Calling by address keeps compile time a sum over the time loop, the number types and the cell
    forms, where inlining would make it their product.
    """

    def __init__(self, function: Callable[..., None], name: str | None = None) -> None:
        self.function = function
        self.name = name or function.__name__
        self._compiled: Any = None

    @property
    def is_compiled(self) -> bool:
        return self._compiled is not None

    def compile(self) -> Any:
        if self._compiled is None:
            with _compiling:
                self._compiled = self._compiled or _compile(self.function, self.name, self._build)
        return self._compiled

    @property
    def address(self) -> int:
        return int(self.compile().address)

    @property
    def _arguments(self) -> list[types.Type]:
        hints = get_type_hints(self.function)
        return [numba_type(hint) for name, hint in hints.items() if name != "return"]

    def _build(self, cache: bool) -> Any:
        options = {"cache": cache, "forceinline": True, **_OPTIONS}  # into its C wrapper
        return numba.cfunc(types.void(*self._arguments), **options)(self.function)


class Entry(Kernel):
    """A kernel that Python calls. `compile()` gives a function that runs without the GIL."""

    def __init__(self, function: Callable[..., Any], *arguments: types.Type) -> None:
        super().__init__(function)
        self._signature = arguments

    def _build(self, cache: bool) -> Any:
        options = {"nogil": True, "cache": cache, "no_cfunc_wrapper": True, **_OPTIONS}
        self._dispatcher = numba.njit(**options)(self.function)
        # The entry point itself: the dispatcher would type the arguments on every call.
        return self._dispatcher.compile(self._signature)
