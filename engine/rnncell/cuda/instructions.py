"""The GPU's instructions that the kernels use beyond arithmetic.

Each is given twice: as PTX for the compiler, and as a Python body that says what it does, which
the simulator runs. A team is the blocks along the grid's first axis, and a rank is a block's place
in it. Positions in shared memory count floats.
"""

import math
import threading
import time
from collections.abc import Callable
from typing import Annotated, Any, TypeVar, cast

import numpy as np
from llvmlite import ir
from numba.cuda import cgutils, types
from numba.cuda.extending import lower_builtin, register_jitable, type_callable
from numba.cuda.typing.templates import infer_global, make_concrete_template, signature

Function = TypeVar("Function", bound=Callable[..., Any])
Float = np.float32
Pointer = Annotated[Any, types.CPointer(types.float32)]  # in the simulator, a flat array
Integers = Annotated[Any, types.CPointer(types.int64)]
Quad = tuple[Float, Float, Float, Float]

_FLOATS = types.CPointer(types.float32)
_TYPES = {"f": types.float32, "r": types.uint32, "l": types.int64, "p": _FLOATS}
_SHARED = "rnncell_shared"
_POLL = 1e-3  # seconds; a simulated thread that spins would keep the GIL from the one it waits for


def inlined(function: Function) -> Function:
    """A plain function that kernels may call."""
    return cast(Function, register_jitable(forceinline=True)(function))


def _emitted(
    result: Any, parameters: tuple[Any, ...], emit: Callable[..., Any]
) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        template = make_concrete_template(
            function.__name__, function, [signature(result, *parameters)]
        )
        infer_global(function, types.Function(template))
        lower_builtin(function, *parameters)(emit)
        return function

    return register


def _ptx(
    text: str, takes: str = "", gives: str = "", pure: bool = False
) -> Callable[[Function], Function]:
    """Operands are a letter each, of `_TYPES` or "s": a position, which goes in as its address."""
    results = [_TYPES[letter] for letter in gives]
    result = types.Tuple(results) if len(results) > 1 else (*results, types.none)[0]
    letters = takes.replace("p", "l").replace("s", "r")
    constraints = [*(f"={letter}" for letter in gives), *letters, *([] if pure else ["~{memory}"])]

    def emit(context: Any, builder: Any, _: Any, values: list[Any]) -> Any:
        operands = [
            _shared_address(builder, value) if letter == "s" else value
            for letter, value in zip(takes, values, strict=True)
        ]
        fields = [context.get_value_type(each) for each in results]
        returned = ir.LiteralStructType(fields) if len(fields) > 1 else (*fields, ir.VoidType())[0]
        form = ir.FunctionType(returned, [operand.type for operand in operands])
        value = builder.asm(form, text, ",".join(constraints), operands, side_effect=not pure)
        if len(fields) > 1:
            return context.make_tuple(builder, result, cgutils.unpack_tuple(builder, value))
        return value if fields else context.get_dummy_value()

    parameters = tuple(_TYPES[letter] for letter in takes.replace("s", "r"))
    return _emitted(result, parameters, emit)


def _shared_address(builder: Any, at: Any) -> Any:
    """In the shared memory that the launch asked for."""
    if (memory := builder.module.globals.get(_SHARED)) is None:
        memory = ir.GlobalVariable(builder.module, ir.ArrayType(ir.FloatType(), 0), _SHARED, 3)
        memory.align = 16
    return builder.add(builder.ptrtoint(memory, at.type), builder.mul(at, at.type(4)))


def _simulated() -> Any:
    """The simulator runs a team as one block, with the ranks along its second axis."""
    return threading.current_thread()


@_ptx("mov.u32 $0, %tid.x;", gives="r", pure=True)
def thread() -> int:
    return int(_simulated().threadIdx.x)


@_ptx("mov.u32 $0, %ctaid.x;", gives="r", pure=True)
def rank() -> int:
    return int(_simulated().threadIdx.y)


@_ptx("mov.u32 $0, %ctaid.y;", gives="r", pure=True)
def team() -> int:
    return int(_simulated().blockIdx.y)


@_ptx("mov.u32 $0, %ctaid.z;", gives="r", pure=True)
def direction() -> int:
    return int(_simulated().blockIdx.z)


@_ptx("ex2.approx.ftz.f32 $0, $1;", "f", "f", pure=True)
def exp2(x: Float) -> Float:
    return cast(Float, np.exp2(x))


@_ptx("rcp.approx.ftz.f32 $0, $1;", "f", "f", pure=True)
def reciprocal(x: Float) -> Float:
    return 1 / x


@_emitted(
    types.float32,
    (types.float32,),
    lambda context, builder, signature, values: context.get_function(math.tanh, signature)(
        builder, values
    ),
)
def tanh(x: Float) -> Float:
    return cast(Float, np.tanh(x))


def given(pointer: Pointer) -> bool:
    return pointer is not None


type_callable(given)(lambda _: lambda pointer: types.boolean)
lower_builtin(given, types.CPointer)(
    lambda _, builder, __, values: cgutils.is_not_null(builder, *values)
)


def registers(count: int) -> Pointer:
    """An array of a constant size that is indexed by constants alone, once loops are unrolled."""
    return np.full(count, np.nan, np.float32)


type_callable(registers)(
    lambda _: lambda count: _FLOATS if isinstance(count, types.IntegerLiteral) else None
)


def _allocate(_: Any, builder: Any, signature: Any, __: Any) -> Any:
    array = cgutils.alloca_once(
        builder, ir.ArrayType(ir.FloatType(), signature.args[0].literal_value)
    )
    return builder.bitcast(array, ir.FloatType().as_pointer())


lower_builtin(registers, types.IntegerLiteral)(_allocate)


@_ptx(
    "{ .reg .b64 a; mad.lo.s64 a, $5, 4, $4; ld.global.nc.v4.f32 {$0, $1, $2, $3}, [a]; }",
    "pl",
    "ffff",
)
def load_quad(pointer: Pointer, at: int) -> Quad:
    """`at` is a multiple of 4."""
    return cast(Quad, tuple(pointer[at : at + 4]))


@_ptx("{ .reg .b64 a; mad.lo.s64 a, $1, 4, $0; prefetch.global.L1 [a]; }", "pl")
def prefetch(pointer: Pointer, at: int) -> None:
    _ = pointer[at]


@_ptx(
    "{ .reg .b32 a; mad.lo.u32 a, $5, 4, $4; ld.shared.v4.f32 {$0, $1, $2, $3}, [a]; }",
    "sr",
    "ffff",
)
def load_shared_quad(at: int, offset: int) -> Quad:
    """A constant `offset` becomes part of the instruction."""
    return load_quad(_simulated().team.shared[rank()], at + offset)


@_ptx("st.shared.f32 [$0], $1;", "sf")
def store_shared(at: int, value: Float) -> None:
    _simulated().team.shared[rank()][at] = value


@_ptx("shfl.sync.bfly.b32 $0, $1, $2, 31, -1;", "fr", "f")
def swap(value: Float, distance: int) -> Float:
    """Trade values with the thread whose number differs in this bit. The whole warp must call."""
    wire = _simulated().team.wire
    wire(rank(), thread() ^ distance, distance).put(value)
    return cast(Float, wire(rank(), thread(), distance).get())


@_ptx("bar.sync 0;")
def synchronize_block() -> None:
    _simulated().syncthreads()


@_ptx(
    "{ .reg .b64 a, v; mad.lo.s64 a, $1, 8, $0; mov.b64 v, {$2, $3};"
    " st.relaxed.gpu.global.b64 [a], v; }",
    "plff",
)
def post(mailbox: Pointer, slot: int, value: Float, tag: Float) -> None:
    """Other blocks see both floats of a slot change at once."""
    mailbox[2 * slot : 2 * slot + 2] = value, tag


@_ptx(
    "{ .reg .b64 a, u, v; mad.lo.s64 a, $5, 8, $4; ld.relaxed.gpu.global.v2.b64 {u, v}, [a];"
    " mov.b64 {$0, $1}, u; mov.b64 {$2, $3}, v; }",
    "pl",
    "ffff",
)
def peek(mailbox: Pointer, slot: int) -> Quad:
    """The value and the tag of an even slot, and of the next."""
    time.sleep(_POLL)
    return load_quad(mailbox[2 * slot : 2 * slot + 4].copy(), 0)


# The rest need a cluster, and so sm_90. A counter takes two floats of shared memory. It ends a
# round once the bytes that `expect` announced have come, in whichever order the two happen.


@_ptx("mbarrier.init.shared.b64 [$0], 1; fence.mbarrier_init.release.cluster;", "s")
def open_counter(counter: int) -> None:
    _simulated().team.shared[rank()][counter : counter + 2] = 0


@_ptx("barrier.cluster.arrive; barrier.cluster.wait;")
def synchronize_cluster() -> None:
    _simulated().syncthreads()


@_ptx("mbarrier.arrive.expect_tx.shared.b64 _, [$0], $1;", "sr")
def expect(counter: int, nbytes: int) -> None:
    _simulated().team.count(rank(), counter, nbytes)


@_ptx(
    "{ .reg .b32 a, c; mapa.shared::cluster.u32 a, $1, $0; mapa.shared::cluster.u32 c, $3, $0;"
    " st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.f32 [a], $2, [c]; }",
    "rsfs",
)
def store_remote(to: int, at: int, value: Float, counter: int) -> None:
    """Store into the shared memory of the block of rank `to`, and count the bytes there."""
    _simulated().team.shared[to][at] = value
    _simulated().team.count(to, counter, -4)


@_ptx(
    "{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [$1], $2; selp.u32 $0, 1, 0, p; }",
    "sr",
    "r",
)
def has_ended(counter: int, parity: int) -> int:
    """Whether the latest round of this parity has ended."""
    time.sleep(_POLL)
    return int(_simulated().team.shared[rank()][counter + 1] % 2 != parity)
