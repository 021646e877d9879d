"""Templates that reach the processor and the C library: time, waiting, float modes."""

import sys
import time

from llvmlite import ir
from numba.core import cgutils

from rnncell.cpu.emit.host import TARGET
from rnncell.cpu.emit.intrinsics import emitted
from rnncell.cpu.emit.vector import I32, I64, Emitter, Word

_HAS_AFFINITY = sys.platform == "linux"
_CORES_IN_MASK = 1024  # as in the C library's cpu_set_t


@emitted
def pause(emit: Emitter) -> None:
    if emit.target.has("x86_64"):
        emit.call("llvm.x86.sse2.pause", ir.VoidType())
    elif emit.target.has("aarch64"):
        emit.call("llvm.aarch64.hint", ir.VoidType(), I32(1))


@emitted
def yield_core(emit: Emitter) -> None:
    emit.call("sched_yield", I32)


@emitted
def current_core(emit: Emitter) -> Word:
    """Negative where the system does not tell."""
    if not _HAS_AFFINITY:
        return emit.word(-1)
    return Word(emit, emit.builder.sext(emit.call("sched_getcpu", I32), I64))


@emitted
def leave_core(emit: Emitter, core: Word) -> None:
    """Move this thread to another core, if its affinity allows one. The affinity stays the same."""
    if not _HAS_AFFINITY:
        return
    builder = emit.builder
    mask_type = ir.IntType(_CORES_IN_MASK)
    allowed = cgutils.alloca_once(builder, mask_type)
    others = cgutils.alloca_once(builder, mask_type)

    def affinity(function: str, mask: ir.Value) -> ir.Value:
        return emit.call(function, I32, I32(0), I64(_CORES_IN_MASK // 8), mask)

    status = affinity("sched_getaffinity", allowed)
    with builder.if_then(builder.icmp_signed("==", status, I32(0))):
        bit = builder.shl(mask_type(1), builder.zext(core.value, mask_type))
        builder.store(builder.and_(builder.load(allowed), builder.not_(bit)), others)
        affinity("sched_setaffinity", others)  # an empty mask is refused, and changes nothing
        affinity("sched_setaffinity", allowed)


@emitted
def nanoseconds(emit: Emitter) -> Word:
    builder = emit.builder
    timespec = cgutils.alloca_once(builder, I64, size=2)
    emit.call("clock_gettime", I32, I32(time.CLOCK_MONOTONIC), timespec)
    seconds = Word(emit, builder.load(timespec))
    fraction = Word(emit, builder.load(builder.gep(timespec, [I64(1)])))
    return seconds * 10**9 + fraction


@emitted
def sleep(emit: Emitter, microseconds: Word) -> None:
    emit.call("usleep", I32, emit.builder.trunc(microseconds.value, I32))


# CPython's own locks serve as semaphores: any thread may release one, and neither needs the GIL.
@emitted
def wait_for(emit: Emitter, lock: Word) -> None:
    emit.call("PyThread_acquire_lock", I32, lock.pointer.value, I32(1))


@emitted
def signal(emit: Emitter, lock: Word) -> None:
    emit.call("PyThread_release_lock", ir.VoidType(), lock.pointer.value)


@emitted
def set_float_mode(emit: Emitter, mode: Word) -> None:
    if emit.target.has("x86_64"):
        place = cgutils.alloca_once_value(emit.builder, emit.builder.trunc(mode.value, I32))
        emit.call("llvm.x86.sse.ldmxcsr", ir.VoidType(), place)
    elif emit.target.has("aarch64"):
        emit.call("llvm.aarch64.set.fpcr", ir.VoidType(), mode.value)


@emitted
def float_mode(emit: Emitter) -> Word:
    if emit.target.has("x86_64"):
        place = cgutils.alloca_once(emit.builder, I32)
        emit.call("llvm.x86.sse.stmxcsr", ir.VoidType(), place)
        return Word(emit, emit.builder.zext(emit.builder.load(place), I64))
    if emit.target.has("aarch64"):
        return Word(emit, emit.call("llvm.aarch64.get.fpcr", I64))
    return emit.word(0)


# The bits of x86's MXCSR and of Arm's FPCR. In both, the rounding bits are 0 for "to nearest".
_X86_SUBNORMALS_ARE_ZERO = 1 << 6  # as operands
_X86_TRAP_NOTHING = 0b111111 << 7  # a mask for each of the six exceptions
_X86_FLUSH_TO_ZERO = 1 << 15  # subnormal results
_ARM_FLUSH_TO_ZERO = 1 << 24  # subnormal operands and results; traps are off while their bits are 0

# Round to nearest, trap nothing, and treat subnormals as zero: a decaying state would otherwise
# slow a kernel many times over.
if TARGET.has("aarch64"):
    KERNEL_FLOAT_MODE = _ARM_FLUSH_TO_ZERO
else:
    KERNEL_FLOAT_MODE = _X86_SUBNORMALS_ARE_ZERO | _X86_TRAP_NOTHING | _X86_FLUSH_TO_ZERO
