"""Runs a graph on ONNX Runtime: within its limits, and with cells where they are given."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

import numpy as np
import onnx
import onnxruntime

from rnncell.cancellation import Cancellation, this_thread
from rnncell.errors import LimitError, ModelFileError
from rnncell.graphs.arguments import Feeds
from rnncell.graphs.limits import KEPT_BYTES, UNSIZED_SECONDS, GraphLimits, memory_in_use
from rnncell.graphs.running.isolated import IsolatedSession
from rnncell.graphs.running.sessions import release_memory_after, sessions_within
from rnncell.graphs.running.stages import CornerCaseError, StagedGraph, TooSmallError
from rnncell.graphs.running.watchdog import Watch
from rnncell.model.signature import Array, Model

_CHEAP_TO_COPY = 2**17  # bytes
_MOST_SHAPES = 1024


class RuntimeRunner:
    """`bytes_of` gives what a call needs, or None if that cannot be told from its shapes.

    Calls that are too short to gain from the cells go without them, unless `always_cut`.
    """

    def __init__(
        self,
        model: onnx.ModelProto,
        onnx_bytes: bytes,
        inputs: Sequence[str],
        cells: Mapping[str, Model],
        threads: int,
        limits: GraphLimits,
        bytes_of: Callable[[Feeds], int | None],
        *,
        always_cut: bool,
    ) -> None:
        self._seconds = limits.seconds
        self._memory = limits.memory
        self._bytes_of = bytes_of
        self._running: list[None] = []  # an item for each call, as a count that needs no lock
        self._overlaps = 0  # how often a call has begun while another ran
        self._isolated = IsolatedSession(onnx_bytes, threads, limits.memory)
        self._lent: dict[int, int] = {}  # the bytes of each result that still lies in the arena
        self._most_lent = limits.memory // 8
        self._too_small: set[tuple[object, ...]] = set()  # names and shapes of calls, for cells
        self._staged = None
        with sessions_within(limits.memory, threads) as new_session:
            self._whole = new_session(onnx_bytes)
            if cells:
                with suppress(ModelFileError):  # a part may lack types that the whole graph has
                    self._staged = StagedGraph(model, inputs, cells, new_session, always_cut)

    @property
    def uses_cells(self) -> bool:
        return self._staged is not None

    def run(self, feeds: Feeds, outputs: Sequence[str]) -> list[Array]:
        """For a graph whose sizes follow from its inputs' shapes."""
        if self._seconds is None and this_thread.block is None:
            return self._run(feeds, outputs, None)
        watch = Watch(self._seconds)
        if self._seconds is not None:
            nbytes = self._bytes_of(feeds)
            if nbytes is None:
                return self.run_isolated(feeds, outputs)
            if nbytes > KEPT_BYTES:
                release_memory_after(watch.run_options)
        if self._staged is None:
            with watch:
                return self._run(feeds, outputs, watch.run_options)
        watch.cells = Cancellation()
        with watch, watch.cells:
            return self._run(feeds, outputs, watch.run_options)

    def run_isolated(self, feeds: Feeds, outputs: Sequence[str]) -> list[Array]:
        return self._isolated.run(feeds, outputs, self._seconds or UNSIZED_SECONDS)

    def _run(
        self, feeds: Feeds, outputs: Sequence[str], options: onnxruntime.RunOptions | None
    ) -> list[Array]:
        overlaps_before = self._overlaps
        self._running.append(None)
        if len(self._running) > 1:
            self._overlaps += 1
        try:
            results = self._run_staged(feeds, outputs, options)
            if results is None:
                results = self._whole.run(feeds, outputs, options)
            return list(map(self._handed_over, results))
        except LimitError:  # the arena is full
            if self._overlaps != overlaps_before:
                raise memory_in_use(self._memory) from None
            raise
        finally:
            self._running.pop()

    def _run_staged(
        self, feeds: Feeds, outputs: Sequence[str], options: onnxruntime.RunOptions | None
    ) -> list[Array] | None:
        """None if the whole graph must run on ONNX Runtime."""
        if self._staged is None:
            return None
        shapes = (*feeds, *[array.shape for array in feeds.values()])
        if shapes in self._too_small:
            return None
        try:
            return self._staged.run(feeds, outputs, options)
        except TooSmallError:
            if len(self._too_small) >= _MOST_SHAPES:
                self._too_small.clear()
            self._too_small.add(shapes)
        except CornerCaseError:
            pass
        return None

    def _handed_over(self, result: Array) -> Array:
        """A result takes room in the arena for as long as the caller keeps it.

        So it is copied, unless that would take a while and there is room to spare.
        """
        if result.nbytes < _CHEAP_TO_COPY or not result.flags.c_contiguous:
            return result.copy()
        if sum(self._lent.values()) + result.nbytes > self._most_lent:
            return result.copy()
        owner = result.base if isinstance(result.base, np.ndarray) else result  # views keep it
        self._lent[id(owner)] = result.nbytes
        weakref.finalize(owner, self._lent.pop, id(owner), None)
        return result
