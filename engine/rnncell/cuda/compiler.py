"""From a kernel's parameters to machine code, through a cache on disk."""

import contextlib
import hashlib
import re
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import numpy as np
from cuda.core import Program, ProgramOptions
from numba import cuda
from numba.core.caching import FunctionCache

from rnncell.cuda.language import parameter_types
from rnncell.model import equations
from rnncell.model.weights.files import write_atomically

# numba-cuda 0.30 cannot compile anything without this alias, which numpy 2.5 removed.
vars(np).setdefault("row_stack", np.vstack)

ENTRY = "kernel"

Architecture = tuple[int, int]


class Kernel(NamedTuple):
    """`make(*parameters)` is the function that each thread runs."""

    make: Callable[..., Callable[..., None]]
    parameters: tuple[object, ...]
    threads: int
    team: int = 1  # how many blocks work together; more than one form a cluster
    shared_floats: int = 0


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:20]


_FILES = [*sorted(Path(__file__).parent.glob("*.py")), Path(equations.__file__)]
_SOURCES = _digest(b"".join(map(Path.read_bytes, _FILES)) + version("numba-cuda").encode())


def ptx(kernel: Kernel, architecture: Architecture) -> str:
    function = kernel.make(*kernel.parameters)
    signature = parameter_types(function)
    bounds = kernel.threads, 1  # with one block to a processor, a thread may take any registers
    text: str = cuda.compile_ptx(function, signature, cc=architecture, launch_bounds=bounds)[0]
    (name,) = re.findall(r"\.entry (\S+)\(", text)
    cluster = (
        f".explicitcluster\n.reqnctapercluster {kernel.team}, 1, 1\n" if kernel.team > 1 else ""
    )
    return text.replace(name, ENTRY).replace(".maxntid", cluster + ".maxntid")


def assemble(text: str, architecture: Architecture) -> bytes:
    """Here and not in the driver, which refuses the PTX of a toolkit newer than itself."""
    options = ProgramOptions(arch="sm_{}{}".format(*architecture))
    return bytes(Program(text, "ptx", options).compile("cubin").code)


def machine_code(kernel: Kernel, architecture: Architecture) -> bytes:
    key = kernel.make.__module__, kernel[1:], architecture
    name = f"{_SOURCES}_{_digest(repr(key).encode())}.cubin"
    with contextlib.suppress(OSError, RuntimeError):  # the latter: numba found no folder to write
        return (_folder() / name).read_bytes()
    code = assemble(ptx(kernel, architecture), architecture)
    with contextlib.suppress(OSError, RuntimeError):
        _store(_folder() / name, code)
    return code


def _folder() -> Path:
    """The one that numba would use, so that NUMBA_CACHE_DIR governs all kernels."""
    return Path(FunctionCache(ptx).cache_path)


def _store(path: Path, code: bytes) -> None:
    for other in path.parent.glob("*.cubin"):
        if not other.name.startswith(_SOURCES):
            other.unlink(missing_ok=True)
    write_atomically(path, code)
