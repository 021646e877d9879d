"""When kernels are compiled, and the disk cache, on a copy of the engine in fresh processes."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import rnncell
from tests.engine.processes import python

pytestmark = pytest.mark.slow

# Prints y, and whether anything went through the compiler.
RUN = """
import numba.core.event
import rnncell

descriptor = rnncell.Descriptor(kind="rnn", input_size=1, hidden_size=1, activation="relu")
with numba.core.event.install_recorder("numba:run_pass") as passes:
    cell = rnncell.Cell(descriptor)
    cell.layouts(1, 1), cell.scratch_size("backward", steps=1, batch=1), cell.packed_nbytes
    assert not passes.buffer and not rnncell.is_compiled(descriptor)
    was_cached = rnncell.load_cached(descriptor)
    assert not passes.buffer and rnncell.is_compiled(descriptor) == was_cached
    rnncell.precompile(descriptor)
    assert rnncell.is_compiled(descriptor) and not rnncell.is_compiled(descriptor, backward=True)
    compiled = len(passes.buffer)
    assert was_cached == (not compiled)
    cell.set_weights({"w": [[2.0]], "r": [[0.0]], "b": [1.0]})
    y = cell.forward([[[3.0]]]).y.item()
    assert len(passes.buffer) == compiled
print(y, "compiled" if compiled else "cached")
"""


@pytest.fixture
def engine(tmp_path):
    source = Path(rnncell.__file__).parent
    return shutil.copytree(
        source, tmp_path / "rnncell", ignore=shutil.ignore_patterns("__pycache__")
    )


def run(engine, cache):
    folders = {"NUMBA_CACHE_DIR": str(cache), "XDG_CACHE_HOME": str(cache), "HOME": str(cache)}
    return python("-c", RUN, PYTHONPATH=str(engine.parent), **folders)


def test_the_cache_is_used_until_a_kernel_is_edited_or_it_is_damaged(engine, tmp_path):
    cache = tmp_path / "cache"
    assert run(engine, cache) == "7.0 compiled"
    assert run(engine, cache) == "7.0 cached"
    files = len(list(cache.rglob("*.nbc")))

    # numba itself would miss this: the kernels that use the equation are in other files.
    with (engine / "model/equations.py").open("a") as file:
        file.write("\ndef rnn(candidate, h):\n    return candidate(h + h)\n")
    assert run(engine, cache) == "14.0 compiled"
    assert len(list(cache.rglob("*.nbc"))) == files

    for path in cache.rglob("*.nbc"):
        path.write_bytes(path.read_bytes()[:100])
    assert run(engine, cache) == "14.0 compiled"


def test_an_unwritable_cache_only_costs_time(engine, tmp_path):
    # A file in each folder's place stops root as well, which permissions would not.
    beside_sources = [init.with_name("__pycache__") for init in engine.rglob("__init__.py")]
    for blocked in (tmp_path / "cache", *beside_sources):
        blocked.touch()
    assert run(engine, tmp_path / "cache") == "7.0 compiled"
    assert not list(tmp_path.rglob("*.nbc"))


def test_a_command_says_when_it_waits_for_the_compiler(tmp_path):
    cell = rnncell.Cell(rnncell.Descriptor(kind="rnn", input_size=1, hidden_size=1))
    cell.set_weights({"w": [[2.0]], "r": [[0.0]], "b": [1.0]})
    cell.save(tmp_path / "cell.safetensors")
    command = [sys.executable, "-m", "rnnserve", "bench", tmp_path / "cell.safetensors"]
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}

    def notices():
        done = subprocess.run([*command, "--seconds=0"], env=environment, capture_output=True)
        assert done.returncode == 0, done.stderr
        return done.stderr.count(b"compiling kernels")

    assert notices() == 1
    assert notices() == 0
