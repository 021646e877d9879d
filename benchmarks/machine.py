"""The hardware and the software that a run measures."""

import functools
import os
import platform
import re
from importlib.metadata import version
from pathlib import Path

from llvmlite import binding as llvm

# The instructions behind the narrow types' speed, each with LLVM's names for it.
NARROW_INSTRUCTIONS = {
    "bfloat16 dot product": ("avx512bf16", "bf16"),
    "int8 dot product (VNNI)": ("avx512vnni", "avxvnni", "dotprod"),
    "AMX": ("amx-tile",),
}
PACKAGES = ("numba", "torch", "onnxruntime", "openvino")


def has(*features: str) -> bool:
    return all(_features().get(feature, False) for feature in features)


@functools.cache
def _features() -> dict[str, bool]:
    return dict(llvm.get_host_cpu_features())


def cpu_name() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{model[1] if model else platform.machine()} ({llvm.get_host_cpu_name()})"


def cores() -> int:
    return len(os.sched_getaffinity(0))


def cache_bytes(level: int) -> int:
    """The size of the first core's L2 or L3; 0 where the kernel does not say."""
    for cache in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
        if int((cache / "level").read_text()) == level:
            return int((cache / "size").read_text().strip().removesuffix("K")) * 1024
    return 0


def describe() -> dict[str, str]:
    vectors = next((name for name in ("avx512f", "avx2", "neon") if has(name)), "baseline")
    narrow = {
        name: "yes" if any(map(has, features)) else "no"
        for name, features in NARROW_INSTRUCTIONS.items()
    }
    return {
        "CPU": cpu_name(),
        "Cores": str(cores()),
        "L2, L3": ", ".join(f"{cache_bytes(level) / 2**20:g} MiB" for level in (2, 3)),
        "Vectors": vectors,
        **narrow,
        "Python": platform.python_version(),
        **{package: version(package) for package in PACKAGES},
    }
