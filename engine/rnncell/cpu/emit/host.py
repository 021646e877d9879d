"""The target that this process compiles for, and the sizes that follow from its row of CPUs."""

import ctypes

from numba.core import config
from numba.core.registry import cpu_target

from rnncell.cpu.targets import Target


def auxiliary_value(key: int) -> int:
    getauxval = ctypes.CDLL(None).getauxval
    getauxval.argtypes = [ctypes.c_ulong]
    getauxval.restype = ctypes.c_ulong
    return int(getauxval(key))


def _detect() -> Target:
    target = Target(*cpu_target.target_context.codegen().magic_tuple())
    chosen_by_user = vars(config)["CPU_FEATURES"] is not None
    return target if chosen_by_user else target.with_hwcaps(auxiliary_value)


TARGET = _detect()
CPU = TARGET.cpu
LANES = CPU.lanes
PANEL = CPU.panel
VECTOR_BYTES = 4 * LANES
