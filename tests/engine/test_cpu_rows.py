"""The kernels of CPUs other than this one. numba settles its target at import."""

import platform

import pytest

from rnncell.cpu.emit.host import TARGET
from tests.engine.processes import python

ROWS = {
    "avx2": {"NUMBA_CPU_NAME": "x86-64-v3", "NUMBA_CPU_FEATURES": "+avx2,+fma,+f16c"},
    "portable": {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": ""},
}
QUICK = """
from rnncell.cpu.emit.host import CPU
from tests import factories
from tests.engine.checks import assert_forward_matches

assert_forward_matches(factories.descriptor("lstm", 19, 37, direction="bidirectional"), batch=9)
print(CPU.name)
"""
SWEPT = ["forward", "backward", "same_bits", "layers", "dtypes", "binding"]

pytestmark = [
    pytest.mark.skipif(
        platform.machine() != "x86_64" or not TARGET.has("avx2"), reason="needs x86-64 with AVX2"
    ),
    pytest.mark.parametrize("row", ROWS),
]


def test_one_cell(row):
    assert python("-c", QUICK, **ROWS[row]) == row


@pytest.mark.slow
def test_the_engines_tests(row):
    files = [f"tests/engine/test_{name}.py" for name in SWEPT]
    files.append("tests/kernels/test_int16.py")
    options = ["-x", "-q", "-p", "no:cacheprovider", "-k", "not agrees"]
    assert " passed" in python("-m", "pytest", *options, *files, **ROWS[row])
