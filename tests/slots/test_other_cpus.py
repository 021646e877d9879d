"""Slot programs on the other rows of the CPU table."""

import re

import pytest

from rnncell.cpu.slots.kernels.interpreter import define_operation, operations
from rnncell.cpu.slots.kernels.tiles import tile_shapes
from tests.engine import test_cpu_rows
from tests.engine.processes import python
from tests.kernels.test_neon import ARM, assembly

ON_X86 = test_cpu_rows.pytestmark[0]


def neon_code(name):
    def define(emit, _):
        define_operation(emit, name, operations(ARM.cpu)[name]).linkage = ""

    return assembly(ARM, define)


@ON_X86
@pytest.mark.slow
@pytest.mark.parametrize("row", test_cpu_rows.ROWS)
def test_on_x86(row):
    options = ["-x", "-q", "-p", "no:cacheprovider", "--ignore", __file__]
    assert " passed" in python("-m", "pytest", *options, "tests/slots", **test_cpu_rows.ROWS[row])


@pytest.mark.slow
def test_every_operation_is_neon_code_without_calls():
    calls = {
        name: set(re.findall(r"\bbl\s+(\w+)", neon_code(name))) for name in operations(ARM.cpu)
    }
    expected = {"copy_spans": {"memmove"}, "map_sin": {"sinf"}, "map_cos": {"cosf"}}
    assert {name: called for name, called in calls.items() if called} == expected


@pytest.mark.parametrize("kind", ["narrow", "wide", "paired"])
def test_neons_largest_tile_is_one_instruction_a_sum(kind):
    shapes = [shape for shape in tile_shapes(ARM.cpu) if shape.kind == kind]
    shape = max(shapes, key=lambda shape: (shape.rows * shape.columns, shape.rows))
    blocks = re.split(r"(?m)^\.LBB\w+:|^\s+b\..*$", neon_code(shape.name))
    [loop] = [block for block in blocks if "fmla" in block]
    assert len(re.findall(r"fmla\s+v\d+\.4s", loop)) == shape.rows * shape.columns
    assert "[sp" not in loop  # nothing is spilled
