"""The compile policy: options, the disk cache, and when a kernel is compiled."""

import contextlib
import functools
import gc
import logging
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, ClassVar, cast, get_type_hints

import numba
from numba.core.caching import FunctionCache
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target

from rnncell.cpu.emit.host import TARGET
from rnncell.cpu.emit.pipeline import HelperCompiler, KernelCompiler
from rnncell.cpu.emit.structs import numba_type
from rnncell.kernel_cache import announce_compiling, digest, digest_files, remove_stale

# Callees inherit unset options from their first caller, so all are set. No fast-math: it would
# reorder sums and hide NaN. No reference counts: kernels see addresses, not arrays.
_OPTIONS: dict[str, Any] = {
    "_nrt": False,
    "fastmath": False,
    "error_model": "numpy",
    "no_cpython_wrapper": True,
    "no_cfunc_wrapper": True,
}

_log = logging.getLogger("rnncell")
_compiling = threading.RLock()


def _compiled_sources() -> list[Path]:
    """Every file whose text may end up in a kernel."""
    cpu = Path(__file__).parents[1]
    files = [cpu / "targets.py", cpu.parent / "model" / "equations.py"]
    for package in "emit", "kernels", "runtime":
        files += sorted((cpu / package).rglob("*.py"))
    return files


_SOURCES = digest_files(_compiled_sources())
_MARK = "__rnncell_"


def inlined[Function: Callable[..., Any]](function: Function) -> Function:
    """A helper that is compiled into the kernels that call it."""
    decorator = numba.njit(forceinline=True, pipeline_class=HelperCompiler, **_OPTIONS)
    return cast(Function, decorator(function))


def _cache(function: Callable[..., Any], name: str, sources: str) -> Any:
    # numba watches only the file that defines a function, and closures share a symbol. A name
    # that covers the variant, every kernel source and the CPU sets both right.
    function.__qualname__ = f"{name}{_MARK}{sources}_{digest(repr(TARGET).encode())}"
    return FunctionCache(function)


def _compile[Compiled](
    function: Callable[..., Any], name: str, sources: str, build: Callable[[bool], Compiled]
) -> Compiled:
    """Run `build(cache)`, through the disk cache if that works."""
    try:
        _prune(Path(_cache(function, name, sources).cache_path), sources)
        return build(True)
    except Exception as error:  # unwritable, full or damaged; a fault of ours is raised below
        _log.info("compiling %s without the disk cache: %r", name, error)
        return build(False)


@contextlib.contextmanager
def _without_collecting() -> Iterator[None]:
    """The compiler makes millions of objects, and searching them for cycles takes a second."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@functools.cache
def _prune(folder: Path, sources: str) -> None:
    remove_stale(folder, f"*{_MARK}*", sources)


class Kernel:
    """A function that other kernels call by address. It is compiled on first use.

    Its annotations give its signature: words, structs, lists and named tuples (see `structs.py`).

    Calling by address keeps compile time a sum over the time loop, the number types and the cell
    forms, where inlining would make it their product.
    """

    options: ClassVar = _OPTIONS

    def __init__(
        self, function: Callable[..., int | None], name: str | None = None, own_sources: str = ""
    ) -> None:
        """`own_sources` is a digest of further files, which all kernels in its folder share."""
        self.function = function
        self.name = name or function.__name__
        self._sources = _SOURCES + own_sources
        self._compiled: Any = None

    @property
    def is_compiled(self) -> bool:
        return self._compiled is not None

    def compile(self) -> Any:
        """numba's record of the compiled function."""
        if self._compiled is None:
            with _compiling, _without_collecting():
                if not self.load_cached():  # which also tells if another thread has come first
                    announce_compiling()
                    self._compiled = _compile(self.function, self.name, self._sources, self._build)
        return self._compiled

    def load_cached(self) -> bool:
        """Whether it is ready, after a look in the disk cache. This never compiles."""
        # `compile` deals with a cache that is unusable.
        with _compiling, global_compiler_lock, contextlib.suppress(Exception):
            if self._compiled is None:
                cache = _cache(self.function, self.name, self._sources)
                self._compiled = cache.load_overload(self._arguments, cpu_target.target_context)
        return self.is_compiled

    @functools.cached_property
    def address(self) -> int:
        """Under numba's own calling convention: its C wrapper doubles the cost of a call."""
        compiled = self.compile()
        return int(compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name))

    @property
    def _arguments(self) -> tuple[Any, ...]:
        hints = get_type_hints(self.function, include_extras=True)
        return tuple(numba_type(hint) for name, hint in hints.items() if name != "return")

    def _build(self, cache: bool) -> Any:
        dispatcher = numba.njit(cache=cache, pipeline_class=KernelCompiler, **self.options)(
            self.function
        )
        dispatcher.compile(self._arguments)
        return dispatcher.overloads[self._arguments]


class Entry(Kernel):
    """A kernel that Python calls."""

    options: ClassVar = {**_OPTIONS, "nogil": True, "no_cpython_wrapper": False}

    @functools.cached_property
    def run(self) -> Callable[..., int]:
        """The entry point itself: a dispatcher would type the arguments on every call."""
        return cast(Callable[..., int], self.compile().entry_point)


class EntryWithGil(Entry):
    """One that looks at Python's objects."""

    options: ClassVar = {**Entry.options, "nogil": False}
