"""The NEON row cannot run on every machine, but its code can be generated and read."""

import mmap
import re
import sys

import pytest

from rnncell.cpu.emit import host
from rnncell.cpu.kernels import activations, halves
from rnncell.cpu.kernels.product.arithmetic import arithmetic_for
from rnncell.cpu.targets import Target
from rnncell.model import equations
from tests.kernels.assembly import assembly, full_tiles_loop

ARM = Target("aarch64-unknown-linux-gnu", "generic", "+neon")

# From Linux's auxvec.h, and its hwcap.h for arm64.
AT_HWCAP, AT_HWCAP2 = 16, 26
HWCAP_ASIMDDP = 0x100000
HWCAP2_BF16 = 0x4000

ARM_WITH_DOTS = ARM.with_hwcaps({AT_HWCAP: HWCAP_ASIMDDP, AT_HWCAP2: HWCAP2_BF16}.get)


@pytest.mark.parametrize(
    ("target", "dtype", "instruction"),
    [
        (ARM, "float32", "fmla"),
        (ARM, "float16", "fmla"),
        (ARM, "bfloat16", "fmla"),
        (ARM, "int16", "smlal"),
        (ARM, "int8", "fmla"),
        (ARM_WITH_DOTS, "bfloat16", "bfdot"),
        (ARM_WITH_DOTS, "int8", "sdot"),
    ],
)
def test_the_full_tile_is_one_vector_instruction_a_sum(target, dtype, instruction):
    cpu = target.cpu
    assert cpu.name == "neon"
    loop = full_tiles_loop(target, dtype)
    assert len(re.findall(rf"{instruction}\s+v\d+\.4s", loop)) == cpu.tile_rows * cpu.panel
    assert "[sp" not in loop  # nothing is spilled


@pytest.mark.parametrize(
    ("hwcap", "hwcap2", "int8", "bfloat16"),
    [
        (~HWCAP_ASIMDDP, ~HWCAP2_BF16, "int8_widened", "bfloat16_widened"),
        (HWCAP_ASIMDDP, 0, "int8", "bfloat16_widened"),
        (0, HWCAP2_BF16, "int8_widened", "bfloat16"),
    ],
)
def test_the_hwcaps_choose_the_dot_products(hwcap, hwcap2, int8, bfloat16):
    target = ARM.with_hwcaps({AT_HWCAP: hwcap, AT_HWCAP2: hwcap2}.get)
    assert arithmetic_for("int8", target).name == int8
    assert arithmetic_for("bfloat16", target).name == bfloat16


@pytest.mark.parametrize("triple", ["x86_64-unknown-linux-gnu", "arm64-apple-darwin24.1.0"])
def test_other_systems_hwcaps_are_not_read_as_arms(triple):
    target = Target(triple, "generic", "")
    assert target.with_hwcaps(lambda _: ~0) == target


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
def test_the_hosts_auxiliary_vector_is_read():
    at_pagesz = 6
    assert host.auxiliary_value(at_pagesz) == mmap.PAGESIZE


@pytest.mark.parametrize("dtype", ["bfloat16", "int16", "int8"])
def test_a_dot_products_operand_is_converted_without_calls(dtype):
    def convert(emit, at):
        arithmetic_for(dtype, ARM_WITH_DOTS).convert(
            at.word(0).pointer, at.word(1).pointer, at.word(2)
        )

    assert not re.search(r"\bbl\s", assembly(ARM_WITH_DOTS, convert))


def test_the_gates_are_vector_code_without_calls():
    def lstm(emit, at):
        i, g, f, o, c = ((at + 16 * n).load() for n in range(5))
        sigmoid, tanh = activations.sigmoid, activations.tanh
        at.store(equations.lstm(sigmoid, tanh, tanh, (i, g, f, o), c, None)[0])

    code = assembly(ARM, lstm)
    assert len(re.findall(r"fdiv\s+v\d+\.4s", code)) == 5
    assert not re.search(r"\b(bl\s|f(add|mul|madd|div)\s+s\d)", code)


def test_callers_float16_is_converted_without_calls():
    def convert(emit, at):
        halves.emit_convert(emit, *map(at.word, range(4)))

    code = assembly(ARM, convert)
    assert {"fcvtl", "fcvtn"} <= set(code.split())
    assert not re.search(r"\bbl\s", code)
