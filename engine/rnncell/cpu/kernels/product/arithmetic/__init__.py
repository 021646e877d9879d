"""How each number type multiplies: its weights' packing, its operand's form, its instruction.

A packed weight vector holds `group` neighbours along the depth for each of its lanes. An operand
is read 4 bytes at a time, which also hold `group` values. Sums are 32 bits wide in every type.
"""

import functools

from rnncell.cpu.emit.host import TARGET
from rnncell.cpu.kernels.product.arithmetic.base import DEPTH_TILE, Arithmetic
from rnncell.cpu.kernels.product.arithmetic.floats import DotBFloat16, Float16, WidenedBFloat16
from rnncell.cpu.kernels.product.arithmetic.int8 import DotInt8, WidenedInt8
from rnncell.cpu.kernels.product.arithmetic.int16 import DotInt16, WidenedInt16
from rnncell.cpu.targets import Target

__all__ = ["DEPTH_TILE", "Arithmetic", "arithmetic_for"]

_DOTTED = (DotBFloat16, DotInt16, DotInt8)
_PLAIN = (Arithmetic, WidenedBFloat16, Float16, WidenedInt16, WidenedInt8)


@functools.cache
def arithmetic_for(dtype: str, target: Target = TARGET) -> Arithmetic:
    dot = target.dot(dtype)
    if dot:
        return next(kind(dot) for kind in _DOTTED if kind.dtype == dtype)
    return next(kind() for kind in _PLAIN if kind.dtype == dtype)
