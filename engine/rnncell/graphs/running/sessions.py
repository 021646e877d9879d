"""ONNX Runtime's sessions, under a cap on memory, and with its errors in our terms."""

import re
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import onnxruntime

from rnncell.errors import ModelFileError, TensorError
from rnncell.graphs.arguments import Feeds
from rnncell.graphs.limits import out_of_memory
from rnncell.graphs.running.rewriting.guards import GUARD_FAILURES, guarded
from rnncell.model.signature import Array

_FATAL_ONLY = 4  # its log would only repeat the errors that we raise
_MAX_FOLDED_BYTES = 2**24  # larger constants are computed in each run, within the arena
_OUT_OF_MEMORY = re.compile("Available memory of|Failed to allocate memory|bad_alloc")
# Its messages hold a status code, and places in its own source.
_NOISE = re.compile(
    r"\[ONNXRuntimeError\] : \d+ : \w+ : |\S+\.(cc|h):\d+ ([^()]*\(.*?\)( const)? )?"
)
_FAILED_NODE = re.compile(
    r"Non-zero status code returned while running (\w+) node\. Name:'(.*?)' Status Message:"
)
_PLAIN_RUN = onnxruntime.RunOptions()  # given none, each run makes its own, in half a microsecond
_arena_lock = threading.Lock()


class Session:
    def __init__(self, onnx_bytes: bytes, threads: int, memory: int, optimize: bool = True) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.log_severity_level = _FATAL_ONLY
        if not optimize:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        entries = {
            "session.load_model_format": "ONNX",
            "session.use_env_allocators": "1",
            # Its idle threads stay awake from node to node, and then leave the cores to ours.
            "session.intra_op.spin_duration_us": "50",
            "optimization.constant_folding_max_output_size_in_bytes": str(_MAX_FOLDED_BYTES),
        }
        for key, value in entries.items():
            options.add_session_config_entry(key, value)
        self._memory = memory
        try:
            self._session = onnxruntime.InferenceSession(
                guarded(onnx_bytes), options, ["CPUExecutionProvider"], enable_fallback=False
            )
        except Exception as error:  # its errors have no common base
            if _OUT_OF_MEMORY.search(str(error)):
                raise out_of_memory(memory) from None
            raise ModelFileError(f"ONNX Runtime cannot load it: {_cause(error)}") from None
        self.outputs: Sequence[onnxruntime.NodeArg] = self._session.get_outputs()

    def run(
        self, feeds: Feeds, outputs: Sequence[str], options: onnxruntime.RunOptions | None = None
    ) -> list[Array]:
        """The results lie in the arena, and take up its room for as long as they are kept."""
        try:
            results: list[Array] = self._session.run(outputs, feeds, options or _PLAIN_RUN)
        except Exception as error:
            if _OUT_OF_MEMORY.search(str(error)):
                raise out_of_memory(self._memory) from None
            raise TensorError(f"the graph cannot run on these inputs: {_cause(error)}") from None
        return results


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
