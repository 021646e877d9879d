"""ONNX Runtime's sessions, under a cap on memory, and with its errors in our terms."""

import re
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from operator import attrgetter

import onnxruntime

from rnncell.errors import ModelFileError, TensorError
from rnncell.graphs.arguments import Feeds
from rnncell.graphs.limits import out_of_memory
from rnncell.graphs.running.rewriting.guards import GUARD_FAILURES, guarded
from rnncell.model.signature import Array

_FATAL_ONLY = 4  # its log would only repeat the errors that we raise
_MAX_FOLDED_BYTES = 2**24  # larger constants are computed in each run, within the arena
LARGEST_WITH_TWIN = 2**20  # bytes of a model that is loaded a second time, for one thread
# A run's input elements times the model's bytes. An element meets a weight about once at most, so
# this is a millisecond of one thread, and mostly far less.
_MOST_WORK_OF_TWIN = 2**29
_OUT_OF_MEMORY = re.compile("Available memory of|Failed to allocate memory|bad_alloc")
# Its messages hold a status code, and places in its own source.
_NOISE = re.compile(
    r"\[ONNXRuntimeError\] : \d+ : \w+ : |\S+\.(cc|h):\d+ ([^()]*\(.*?\)( const)? )?"
)
_FAILED_NODE = re.compile(
    r"Non-zero status code returned while running (\w+) node\. Name:'(.*?)' Status Message:"
)
_PLAIN_RUN = onnxruntime.RunOptions()  # given none, each run makes its own, in half a microsecond
_size = attrgetter("size")
_arena_lock = threading.Lock()


class Session:
    """`spins` keeps its idle threads awake from node to node, on cores that cells then lack."""

    def __init__(
        self,
        onnx_bytes: bytes,
        threads: int,
        memory: int,
        optimize: bool = True,
        spins: bool = True,
    ) -> None:
        self._memory = memory
        load = partial(_load, guarded(onnx_bytes), memory, optimize, spins)
        self._session = load(threads)
        self.outputs: Sequence[onnxruntime.NodeArg] = self._session.get_outputs()
        # ONNX Runtime wakes its threads even for nodes of a few microseconds.
        has_twin = threads > 1 and len(onnx_bytes) <= LARGEST_WITH_TWIN
        self._one_thread_twin = load(1) if has_twin else None
        self._most_elements_for_twin = _MOST_WORK_OF_TWIN // len(onnx_bytes)

    def run(
        self, feeds: Feeds, outputs: Sequence[str], options: onnxruntime.RunOptions | None = None
    ) -> list[Array]:
        """The results lie in the arena, and take up its room for as long as they are kept."""
        session = self._session
        twin = self._one_thread_twin
        if twin and sum(map(_size, feeds.values())) <= self._most_elements_for_twin:
            session = twin
        try:
            results: list[Array] = session.run(outputs, feeds, options or _PLAIN_RUN)
        except Exception as error:
            if _OUT_OF_MEMORY.search(str(error)):
                raise out_of_memory(self._memory) from None
            raise TensorError(f"the graph cannot run on these inputs: {_cause(error)}") from None
        return results


def _load(
    onnx_bytes: bytes, memory: int, optimize: bool, spins: bool, threads: int
) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = _FATAL_ONLY
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    entries = {
        "session.load_model_format": "ONNX",
        "session.use_env_allocators": "1",
        "optimization.constant_folding_max_output_size_in_bytes": str(_MAX_FOLDED_BYTES),
    }
    if spins:
        entries["session.intra_op.spin_duration_us"] = "50"
    else:
        entries["session.intra_op.allow_spinning"] = "0"
    for key, value in entries.items():
        options.add_session_config_entry(key, value)
    try:
        return onnxruntime.InferenceSession(
            onnx_bytes, options, ["CPUExecutionProvider"], enable_fallback=False
        )
    except Exception as error:  # its errors have no common base
        if _OUT_OF_MEMORY.search(str(error)):
            raise out_of_memory(memory) from None
        raise ModelFileError(f"ONNX Runtime cannot load it: {_cause(error)}") from None


@contextmanager
def sessions_within(memory: int, threads: int) -> Iterator[Callable[..., Session]]:
    """Gives a maker of sessions that share one new arena of at most `memory` bytes.

    A session takes the arena that was last registered in the process, and keeps it.
    """
    kind = onnxruntime.OrtAllocatorType.ORT_ARENA_ALLOCATOR
    place = onnxruntime.OrtMemoryInfo("Cpu", kind, 0, onnxruntime.OrtMemType.DEFAULT)
    with _arena_lock:
        arena = onnxruntime.OrtArenaCfg({"max_mem": int(memory)})
        onnxruntime.create_and_register_allocator(place, arena)
        yield partial(Session, threads=threads, memory=memory)


def release_memory_after(options: onnxruntime.RunOptions) -> None:
    """Otherwise an arena keeps the most that any run has needed."""
    options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")


def _cause(error: Exception) -> str:
    message = _NOISE.sub("", str(error)[:4000])
    for prefix, cause in GUARD_FAILURES.items():
        if f"Name:'{prefix}" in message:
            return cause
    return " ".join(_FAILED_NODE.sub(r"node '\2' (\1):", message).split())[:600]


def plain_session(onnx_bytes: bytes) -> onnxruntime.InferenceSession:
    """For a few runs of a model that is trusted: on one thread, and with no limits."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4  # the caller reports a failure
    return onnxruntime.InferenceSession(onnx_bytes, options, ["CPUExecutionProvider"])
