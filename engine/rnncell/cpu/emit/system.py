"""Templates that reach the processor and the C library: atomics, float modes, waiting."""

import time

from llvmlite import ir
from numba.core import cgutils

from rnncell.cpu.emit.intrinsics import emitted
from rnncell.cpu.emit.vector import I32, I64, Emitter, Word
from rnncell.cpu.targets import TARGET


def _word_at(address: Word) -> ir.Value:
    return address.emit.builder.inttoptr(address.value, I64.as_pointer())


@emitted
def acquire(emit: Emitter, address: Word) -> Word:
    return Word(emit, emit.builder.load_atomic(_word_at(address), "acquire", 8))


@emitted
def release(emit: Emitter, address: Word, value: Word) -> None:
    emit.builder.store_atomic(value.value, _word_at(address), "release", 8)


@emitted
def exchange(emit: Emitter, address: Word, expected: Word, value: Word) -> Word:
    """Store the value if the expected one is there, and say whether it was."""
    outcome = emit.builder.cmpxchg(_word_at(address), expected.value, value.value, "seq_cst")
    return Word(emit, emit.builder.zext(emit.builder.extract_value(outcome, 1), I64))


@emitted
def pause(emit: Emitter) -> None:
    if emit.target.has("x86_64"):
        emit.call("llvm.x86.sse2.pause", ir.VoidType())
    elif emit.target.has("aarch64"):
        emit.call("llvm.aarch64.hint", ir.VoidType(), I32(1))


@emitted
def give_way(emit: Emitter) -> None:
    emit.call("sched_yield", I32)


@emitted
def nanoseconds(emit: Emitter) -> Word:
    builder = emit.builder
    timespec = cgutils.alloca_once(builder, I64, size=2)
    emit.call("clock_gettime", I32, I32(time.CLOCK_MONOTONIC), timespec)
    whole, fraction = (Word(emit, builder.load(builder.gep(timespec, [I64(i)]))) for i in (0, 1))
    return whole * 10**9 + fraction


@emitted
def nap(emit: Emitter, microseconds: Word) -> None:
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
        slot = cgutils.alloca_once_value(emit.builder, emit.builder.trunc(mode.value, I32))
        emit.call("llvm.x86.sse.ldmxcsr", ir.VoidType(), slot)
    elif emit.target.has("aarch64"):
        emit.call("llvm.aarch64.set.fpcr", ir.VoidType(), mode.value)


@emitted
def float_mode(emit: Emitter) -> Word:
    if emit.target.has("x86_64"):
        slot = cgutils.alloca_once(emit.builder, I32)
        emit.call("llvm.x86.sse.stmxcsr", ir.VoidType(), slot)
        return Word(emit, emit.builder.zext(emit.builder.load(slot), I64))
    if emit.target.has("aarch64"):
        return Word(emit, emit.call("llvm.aarch64.get.fpcr", I64))
    return emit.word(0)


# Round to nearest, trap nothing, and treat subnormals as zero: a decaying state would otherwise
# slow a kernel many times over.
KERNEL_FLOAT_MODE = 1 << 24 if TARGET.has("aarch64") else 0x9FC0
