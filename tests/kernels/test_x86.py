"""The instructions that int16 gets on x86 CPUs other than this one."""

import pytest

from rnncell.cpu.targets import Target
from tests.kernels.assembly import full_tiles_loop

AVX2 = "+avx2,+fma"
AVX512 = f"{AVX2},+avx512f,+avx512bw,+avx512dq,+avx512vl"


@pytest.mark.parametrize(
    ("model", "features", "instruction"),
    [
        ("znver5", f"{AVX512},+avx512vnni", "vpdpwssd"),
        ("sapphirerapids", f"{AVX512},+avx512vnni", "vpdpwssd"),
        ("skylake-avx512", AVX512, "vpmaddwd"),
        ("alderlake", f"{AVX2},+avxvnni", "vpdpwssd"),
        ("haswell", AVX2, "vpmaddwd"),
        ("x86-64", "", "pmaddwd"),
    ],
)
def test_the_full_int16_tile_is_one_multiplication_a_sum(model, features, instruction):
    target = Target("x86_64-unknown-linux-gnu", model, features)
    loop = full_tiles_loop(target, "int16")
    assert loop.split().count(instruction) == target.cpu.tile_rows * target.cpu.panel
    assert "%rsp" not in loop  # nothing is spilled
