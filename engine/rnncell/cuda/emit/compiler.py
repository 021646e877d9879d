"""From a kernel's parameters to machine code, through a cache on disk."""

import contextlib
import re
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import numpy as np
from cuda.core import Program, ProgramOptions
from numba import cuda
from numba.core.caching import FunctionCache

from rnncell.cuda.emit.language import parameter_types
from rnncell.kernel_cache import digest, digest_files, remove_stale
from rnncell.model import equations
from rnncell.model.weights.files import write_atomically

# numba-cuda 0.30 cannot compile anything without this alias, which numpy 2.5 removed.
vars(np).setdefault("row_stack", np.vstack)

ENTRY = "kernel"

Architecture = tuple[int, int]


class KernelSpec(NamedTuple):
    """`make(*parameters)` is the function that each thread runs."""

    make: Callable[..., Callable[..., None]]
    parameters: tuple[object, ...]
    threads: int  # in a block
    cluster_blocks: int = 1
    shared_floats: int = 0


_FILES = [*sorted(Path(__file__).parents[1].rglob("*.py")), Path(equations.__file__)]
_SOURCES = f"{digest_files(_FILES)}_{version('numba-cuda')}"


def ptx(kernel: KernelSpec, architecture: Architecture) -> str:
    function = kernel.make(*kernel.parameters)
    signature = parameter_types(function)
    bounds = kernel.threads, 1  # with one block to a processor, a thread may take any registers
    text: str = cuda.compile_ptx(function, signature, cc=architecture, launch_bounds=bounds)[0]
    (name,) = re.findall(r"\.entry (\S+)\(", text)
    text = text.replace(name, ENTRY)
    if kernel.cluster_blocks == 1:
        return text
    # numba has no way to declare a cluster.
    cluster = f".explicitcluster\n.reqnctapercluster {kernel.cluster_blocks}, 1, 1\n"
    return text.replace(".maxntid", cluster + ".maxntid")


def assemble(text: str, architecture: Architecture) -> bytes:
    """Here and not in the driver, which refuses the PTX of a toolkit newer than itself."""
    options = ProgramOptions(arch="sm_{}{}".format(*architecture))
    return bytes(Program(text, "ptx", options).compile("cubin").code)


def machine_code(kernel: KernelSpec, architecture: Architecture) -> bytes:
    key = kernel.make.__module__, kernel[1:], architecture
    name = f"{_SOURCES}_{digest(repr(key).encode())}.cubin"
    with contextlib.suppress(OSError, RuntimeError):  # the latter: numba found no folder to write
        return (_folder() / name).read_bytes()
    code = assemble(ptx(kernel, architecture), architecture)
    with contextlib.suppress(OSError, RuntimeError):
        remove_stale(_folder(), "*.cubin", _SOURCES)
        write_atomically(_folder() / name, code)
    return code


def _folder() -> Path:
    """The one that numba would use, so that NUMBA_CACHE_DIR governs all kernels."""
    return Path(FunctionCache(ptx).cache_path)
