"""Runs a graph on ONNX Runtime: within its limits, and with cells where they are given."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import onnx
import onnxruntime

from rnncell.cancellation import Cancellation, this_thread
from rnncell.errors import LimitError, ModelFileError
from rnncell.graphs.arguments import Feeds
from rnncell.graphs.limits import KEPT_BYTES, UNSIZED_SECONDS, GraphLimits, memory_in_use
from rnncell.graphs.running.isolated import IsolatedSession
from rnncell.graphs.running.rewriting.zeros import without_zero_states
from rnncell.graphs.running.sessions import release_memory_after, sessions_within
from rnncell.graphs.running.stages import CornerCaseError, StagedGraph, TooSmallError
from rnncell.graphs.running.watchdog import Watch
from rnncell.model.signature import Array, Model

_CHEAP_TO_COPY = 2**17  # bytes
_MOST_KINDS = 1024

_CallKind = tuple[object, ...]


def _kind_of(inputs: Mapping[str, Any]) -> _CallKind:
    """All that a call's checks and its way depend on."""
    kind: _CallKind = ()
    for name, array in inputs.items():
        kind += (name, type(array), array.dtype, array.shape)
    return kind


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
        self._uncut: set[_CallKind] = set()  # of the calls that have gone without cells
        self._staged = None
        with sessions_within(limits.memory, threads) as new_session:
            lean = without_zero_states(model)
            self._whole = new_session(onnx_bytes if lean is model else lean.SerializeToString())
            if cells:
                with suppress(ModelFileError):  # a part may lack types that the whole graph has
                    new_stage = partial(new_session, spins=False)
                    self._staged = StagedGraph(lean, inputs, cells, new_stage, always_cut)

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

    def run_again(self, inputs: dict[str, Any], outputs: Sequence[str]) -> list[Array] | None:
        """For inputs that nobody has checked. None unless `run` has had such feeds, and not cut.

        A short call takes some ten microseconds, so the checks would be a fifth of it.
        """
        if self._seconds is not None or this_thread.block is not None:
            return None
        try:
            is_known = _kind_of(inputs) in self._uncut
        except AttributeError, TypeError:  # they are no arrays
            return None
        return self._run(inputs, outputs, None, may_cut=False) if is_known else None

    def run_isolated(self, feeds: Feeds, outputs: Sequence[str]) -> list[Array]:
        return self._isolated.run(feeds, outputs, self._seconds or UNSIZED_SECONDS)

    def _run(
        self,
        feeds: Feeds,
        outputs: Sequence[str],
        options: onnxruntime.RunOptions | None,
        may_cut: bool = True,
    ) -> list[Array]:
        overlaps_before = self._overlaps
        self._running.append(None)
        if len(self._running) > 1:
            self._overlaps += 1
        try:
            results = self._run_staged(feeds, outputs, options) if may_cut else None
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
        kind = _kind_of(feeds)
        if kind in self._uncut:
            return None
        if self._staged is not None:
            try:
                return self._staged.run(feeds, outputs, options)
            except CornerCaseError:
                return None
            except TooSmallError:
                pass
        if len(self._uncut) >= _MOST_KINDS:
            self._uncut.clear()
        self._uncut.add(kind)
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
