"""The code that is generated for any CPU, as text."""

import re

from llvmlite import binding, ir

from rnncell.cpu.emit.vector import I64, Emitter, Word
from rnncell.cpu.kernels.product.arithmetic import arithmetic_for
from rnncell.cpu.kernels.product.tile import tile_function


def assembly(target, body):
    """The compiler is set up as numba does it: on Arm Linux, it knows nothing of the hwcaps."""
    module = ir.Module()
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [I64]), "kernel")
    emit = Emitter(ir.IRBuilder(function.append_basic_block()), target)
    body(emit, Word(emit, function.args[0]).pointer)
    emit.builder.ret_void()
    features = "+neon" if target.has("aarch64") else target.feature_list
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    machine = binding.Target.from_triple(target.triple).create_target_machine(
        target.model, features, opt=3
    )
    parsed = binding.parse_assembly(str(module))
    parsed.triple = target.triple
    passes = binding.create_pass_builder(machine, binding.create_pipeline_tuning_options(3))
    passes.getModulePassManager().run(parsed, passes)
    return machine.emit_assembly(parsed)


def full_tiles_loop(target, dtype):
    """The innermost loop of the largest tile."""
    cpu = target.cpu

    def tile(emit, _):
        tile_function(emit, arithmetic_for(dtype, target), cpu.tile_rows, cpu.panel).linkage = ""

    one_block = r"(?ms)^(\.LBB\w+):((?:(?!^\.LBB).)*?)(?:b\.|j)\w+\s+\1$"
    [(_, loop)] = re.findall(one_block, assembly(target, tile))
    return loop
