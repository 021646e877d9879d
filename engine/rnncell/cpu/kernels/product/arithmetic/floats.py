"""bfloat16 and float16."""

from rnncell.cpu.emit.vector import BF16, F16, I16, Pointer, Vec, Word
from rnncell.cpu.kernels.product.arithmetic.base import Arithmetic, Dotted, each_vector, widened
from rnncell.cpu.targets import Target


class WidenedBFloat16(Arithmetic):
    name = "bfloat16_widened"
    dtype = "bfloat16"
    itemsize = 2

    def weights(self, at: Pointer) -> Vec:
        emit = at.emit
        return Vec.from_bits(emit, emit.builder.shl(widened(at, I16, "zext"), emit.integers(16)))


class DotBFloat16(Dotted):
    name = dtype = "bfloat16"
    itemsize = group = 2

    def accumulate(self, total: Vec, operand: Vec, weights: Vec) -> Vec:
        return self._dot(total, operand, weights, total.emit.floats, BF16)

    def convert(self, source: Pointer, target: Pointer, width: Word) -> None:
        emit = source.emit
        emit.enable_target_features()

        def round_to_even(index: Word, values: Vec) -> None:
            halves = emit.builder.fptrunc(values.value, emit.vector_of(BF16))
            (target + index * (2 * emit.cpu.lanes)).write(halves)

        each_vector(source, width, round_to_even)


def converts_halves(target: Target) -> bool:
    return target.has("f16c") or target.has("aarch64")


class Float16(Arithmetic):
    name = dtype = "float16"
    itemsize = 2

    def weights(self, at: Pointer) -> Vec:
        emit = at.emit
        builder = emit.builder
        if converts_halves(emit.target):
            return Vec(emit, builder.fpext(at.read(emit.vector_of(F16)), emit.floats))
        # Move the fields into place and correct the exponent's bias. A subnormal is built as
        # 2**-14 more than its value, since the kernels treat float32 subnormals as zero.
        bits = widened(at, I16, "sext")
        fields = builder.shl(builder.and_(bits, emit.integers(0x7FFF)), emit.integers(13))
        size = Vec.from_bits(emit, builder.add(fields, emit.integers((127 - 15) << 23)))
        size = (size < 2.0**-14).select(size * 2 - 2.0**-14, size)
        return size.with_sign_of(Vec.from_bits(emit, bits))
