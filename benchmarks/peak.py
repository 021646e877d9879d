"""The float32 peak, from a loop of fused multiply-adds that the engine has no part in."""

import ctypes
import functools
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from llvmlite import binding as llvm

from benchmarks import machine

# Enough independent sums to hide the FMA's latency, and few enough to stay in registers.
LANES, SUMS = (
    (16, 24) if machine.has("avx512f") else (8, 12) if machine.has("avx2", "fma") else (4, 24)
)
ITERATIONS = 100_000  # a third of a millisecond or so
REPEATS = 15


def flops_per_second(threads: int) -> float:
    """The sum over `threads` threads that run at once."""
    loop, _ = _compiled()
    with ThreadPoolExecutor(threads) as pool:
        return sum(pool.map(_rate, [loop] * threads))


def _rate(loop: Callable[..., float]) -> float:
    times = []
    for _ in range(REPEATS):
        began = time.perf_counter()
        loop(ITERATIONS, 0.5)  # ctypes releases the GIL
        times.append(time.perf_counter() - began)
    return 2 * LANES * SUMS * ITERATIONS / sorted(times)[REPEATS // 2]


@functools.cache
def _compiled() -> tuple[Callable[..., float], llvm.ExecutionEngine]:
    """The loop, and the engine that owns its code."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_default_triple().create_target_machine(
        llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten(), opt=3
    )
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(_source()), target)
    engine.finalize_object()
    signature = ctypes.CFUNCTYPE(ctypes.c_float, ctypes.c_int64, ctypes.c_float)
    return signature(engine.get_function_address("peak")), engine


def _source() -> str:
    """Each sum starts elsewhere and all reach the result, so LLVM can merge or drop none."""
    vector, fma = f"<{LANES} x float>", f"@llvm.fma.v{LANES}f32"

    def each(line: str) -> str:
        return "\n".join(line.format(s=s, t=s + 1, v=vector, fma=fma) for s in range(SUMS))

    return f"""
        declare {vector} {fma}({vector}, {vector}, {vector})
        declare float @llvm.vector.reduce.fadd.v{LANES}f32(float, {vector})
        define float @peak(i64 %count, float %factor) {{
        entry:
            %lane = insertelement {vector} poison, float %factor, i32 0
            %a = shufflevector {vector} %lane, {vector} poison, <{LANES} x i32> zeroinitializer
            br label %loop
        loop:
            %done = phi i64 [0, %entry], [%next, %loop]
            {each("%old{s} = phi {v} [splat (float {s}.0), %entry], [%new{s}, %loop]")}
            {each("%new{s} = call {v} {fma}({v} %a, {v} %a, {v} %old{s})")}
            %next = add i64 %done, 1
            %more = icmp slt i64 %next, %count
            br i1 %more, label %loop, label %exit
        exit:
            %total0 = fadd {vector} %a, %a
            {each("%total{t} = fadd {v} %total{s}, %new{s}")}
            %sum = call float @llvm.vector.reduce.fadd.v{LANES}f32(float 0.0, {vector} %total{SUMS})
            ret float %sum
        }}"""
