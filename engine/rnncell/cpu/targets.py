"""The CPUs that the kernels are shaped for, one row each."""

from collections.abc import Callable
from dataclasses import dataclass, replace

CACHE_LINE = 64


@dataclass(frozen=True)
class Dot:
    """An LLVM intrinsic that adds several narrow products into each 32-bit lane."""

    dtype: str
    feature: str
    intrinsic: str
    signed: bool = False  # int8 only: takes the activations as s8, not u8
    accumulates: bool = True  # if not, it only sums its own products, and an addition follows
    tuning: tuple[str, ...] = ()  # LLVM's features that change only its choice of instructions


@dataclass(frozen=True)
class Cpu:
    name: str
    needs: tuple[str, ...]
    lanes: int  # float32 values in a vector
    tile_rows: int
    panel: int  # vectors across a panel of weights, and across a full tile
    fused: bool = True  # has a fused multiply-add
    dots: tuple[Dot, ...] = ()  # of one type, the best comes first

    # The bytes of weights that stay in each cache. They decide where a sum is cut into bands, so
    # changing a row's sizes changes the last bits of its results.
    l1_bytes: int = 48 << 10
    l2_bytes: int = 768 << 10  # a core's own
    l3_bytes: int = 8 << 20  # shared between cores


# LLVM would split `vpdpwssd` in two to shorten its latency, which a tile has hidden already.
_WHOLE_DPWSSD = ("+fast-dpwssd",)

ROWS = (
    # 6 x 4 sums, 4 weights and a broadcast: 29 of 32 registers.
    Cpu(
        "avx512",
        needs=("avx512f", "avx512bw", "avx512dq", "avx512vl"),
        lanes=16,
        tile_rows=6,
        panel=4,
        dots=(
            Dot("bfloat16", "avx512bf16", "llvm.x86.avx512bf16.dpbf16ps.512"),
            Dot("int16", "avx512vnni", "llvm.x86.avx512.vpdpwssd.512", tuning=_WHOLE_DPWSSD),
            Dot("int16", "avx512bw", "llvm.x86.avx512.pmaddw.d.512", accumulates=False),
            Dot("int8", "avx512vnni", "llvm.x86.avx512.vpdpbusd.512"),
        ),
    ),
    # 6 x 2 sums, 2 weights and a broadcast: 15 of 16 registers. `vpmaddwd` takes the last.
    Cpu(
        "avx2",
        needs=("avx2", "fma"),
        lanes=8,
        tile_rows=6,
        panel=2,
        dots=(
            Dot("int16", "avxvnni", "llvm.x86.avx512.vpdpwssd.256", tuning=_WHOLE_DPWSSD),
            Dot("int16", "avx2", "llvm.x86.avx2.pmadd.wd", accumulates=False),
            Dot("int8", "avxvnni", "llvm.x86.avx512.vpdpbusd.256"),
        ),
    ),
    # 5 x 4 sums, 4 weights and 5 scalars: 29 of 32 registers.
    Cpu(
        "neon",
        needs=("aarch64",),
        lanes=4,
        tile_rows=5,
        panel=4,
        dots=(
            Dot("bfloat16", "bf16", "llvm.aarch64.neon.bfdot.v4f32.v8bf16"),
            Dot("int8", "dotprod", "llvm.aarch64.neon.sdot.v4i32.v16i8", signed=True),
        ),
    ),
    # 4 x 2 sums, 2 weights, a broadcast and a product: 12 of 16 registers.
    Cpu(
        "portable",
        needs=(),
        lanes=4,
        tile_rows=4,
        panel=2,
        fused=False,
        dots=(Dot("int16", "x86_64", "llvm.x86.sse2.pmadd.wd", accumulates=False),),
    ),
)


# Features that LLVM does not report on Arm Linux: the key in the auxiliary vector, and the bit.
_AT_HWCAP = 16
_AT_HWCAP2 = 26
_ARM_HWCAPS = {"dotprod": (_AT_HWCAP, 20), "bf16": (_AT_HWCAP2, 14)}


@dataclass(frozen=True)
class Target:
    """What LLVM compiles for. Unlike the host's own features, it follows NUMBA_CPU_FEATURES."""

    triple: str
    model: str
    feature_list: str

    @property
    def architecture(self) -> str:
        return self.triple.split("-")[0].replace("arm64", "aarch64")

    def has(self, feature: str) -> bool:
        return feature == self.architecture or f"+{feature}" in self.feature_list.split(",")

    @property
    def cpu(self) -> Cpu:
        return next(row for row in ROWS if all(map(self.has, row.needs)))

    def dot(self, dtype: str) -> Dot | None:
        """The instruction for products in this type, if there is one."""
        for dot in self.cpu.dots:
            if dot.dtype == dtype and self.has(dot.feature):
                return dot
        return None

    def with_hwcaps(self, getauxval: Callable[[int], int]) -> Target:
        """With the features that only the operating system knows of. See getauxval(3)."""
        if self.architecture != "aarch64" or "linux" not in self.triple:
            return self
        features = self.feature_list.split(",") if self.feature_list else []
        for feature, (key, bit) in _ARM_HWCAPS.items():
            if getauxval(key) & (1 << bit):
                features.append(f"+{feature}")
        return replace(self, feature_list=",".join(features))
