"""A small vocabulary for writing LLVM vector code as Python.

These objects exist only while a kernel is compiled. Their operators emit instructions, and
Python's own loops and conditions act as the template language.
"""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from rnncell.cpu.targets import Target

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F16 = ir.HalfType()
F32 = ir.FloatType()
F64 = ir.DoubleType()


class _BFloat(ir.Type):  # type: ignore[misc]
    """LLVM has this type, but llvmlite has no class for it."""

    def _to_string(self) -> str:
        return "bfloat"


BF16 = _BFloat()


class Emitter:
    """Appends instructions for one target to a function."""

    def __init__(self, builder: Any, target: Target) -> None:
        self.builder = builder
        self.target = target
        self.cpu = target.cpu
        self.vector_bytes = 4 * self.cpu.lanes
        self.floats = self.vector_of(F32)
        self.integers = self.vector_of(I32)

    def vector_of(self, element: Any, per_lane: int = 1) -> Any:
        return ir.VectorType(element, self.cpu.lanes * per_lane)

    def call(self, name: str, result: Any, *args: Any) -> Any:
        signature = ir.FunctionType(result, [arg.type for arg in args])
        function = cgutils.get_or_insert_function(self.builder.module, signature, name)
        return self.builder.call(function, args)

    def enable_target_features(self, *tuning: str) -> None:
        """Let this function use all of the target's features, even those that LLVM overlooked."""
        features = ",".join(filter(None, [self.target.feature_list, *tuning]))
        attribute = f'"target-features"="{features}"'
        set.add(self.builder.function.attributes, attribute)  # llvmlite's `add` does not know it

    def word(self, value: Word | int) -> Word:
        return value if isinstance(value, Word) else Word(self, I64(value))

    def vec(self, value: Vec | float) -> Vec:
        return value if isinstance(value, Vec) else Vec(self, self.floats(float(value)))

    def broadcast(self, scalar: Any) -> Any:
        first = self.builder.insert_element(self.vector_of(scalar.type)(None), scalar, I32(0))
        return self.builder.shuffle_vector(first, first, self.integers(None))

    def real(self, integer: Word) -> Vec:
        return Vec(self, self.broadcast(self.builder.sitofp(integer.value, F32)))

    def first_lanes(self, count: Word) -> Mask:
        """The lanes below `count`, which may be any number that fits 32 bits."""
        limit = self.broadcast(self.builder.trunc(count.value, I32))
        lanes = self.integers(list(range(self.cpu.lanes)))
        return Mask(self, self.builder.icmp_signed("<", lanes, limit))

    def range(self, start: Word | int, stop: Word | int) -> Iterator[Word]:
        """A loop at run time: the body of `for` is emitted once."""
        builder = self.builder
        first, last = self.word(start).value, self.word(stop).value
        before = builder.block
        body = builder.append_basic_block("loop")
        after = builder.append_basic_block("after")
        builder.cbranch(builder.icmp_signed("<", first, last), body, after)
        builder.position_at_end(body)
        index = builder.phi(I64)
        index.add_incoming(first, before)
        yield Word(self, index)
        following = builder.add(index, I64(1), flags=["nsw"])
        index.add_incoming(following, builder.block)
        latch = builder.cbranch(builder.icmp_signed("<", following, last), body, after)
        latch.set_metadata("llvm.loop", self._as_written())
        builder.position_at_end(after)

    def _as_written(self) -> Any:
        """Loop metadata against unrolling, which would spill registers that are all spoken for."""
        module = self.builder.module
        hint = module.add_metadata(["llvm.loop.unroll.disable"])
        node = ir.values.MDValue(module, [hint], name=str(len(module.metadata)))
        node.operands = (node, hint)  # LLVM wants it to start with itself
        return node

    def cases(self, word: Word, values: Iterable[int]) -> Iterator[int]:
        """A switch at run time: the body of `for` is emitted once for each value."""
        after = self.builder.append_basic_block("after")
        switch = self.builder.switch(word.value, after)
        for value in values:
            self.builder.position_at_end(self.builder.append_basic_block("case"))
            switch.add_case(I64(value), self.builder.block)
            yield value
            self.builder.branch(after)
        self.builder.position_at_end(after)

    def when(self, word: Word) -> AbstractContextManager[Any]:
        """A block that runs if `word` is not zero."""
        holds = self.builder.icmp_signed("!=", word.value, I64(0))
        return self.builder.if_then(holds)  # type: ignore[no-any-return]


@dataclass(frozen=True)
class Word:
    """A 64-bit integer."""

    emit: Emitter
    value: Any

    def _apply(self, instruction: str, other: Word | int) -> Word:
        operation = getattr(self.emit.builder, instruction)
        return Word(self.emit, operation(self.value, self.emit.word(other).value))

    def __add__(self, other: Word | int) -> Word:
        return self._apply("add", other)

    def __sub__(self, other: Word | int) -> Word:
        return self._apply("sub", other)

    def __mul__(self, other: Word | int) -> Word:
        return self._apply("mul", other)

    def __floordiv__(self, other: int) -> Word:
        return self._apply("udiv", other)

    def equals(self, other: int) -> Word:
        builder = self.emit.builder
        return Word(self.emit, builder.zext(builder.icmp_signed("==", self.value, I64(other)), I64))

    def choose(self, first: Word | int, *others: Word | int) -> Word:
        """The option with this index, or the last one."""
        if not others:
            return self.emit.word(first)
        builder = self.emit.builder
        otherwise = (self - 1).choose(*others)
        is_first = builder.icmp_signed("==", self.value, I64(0))
        chosen = builder.select(is_first, self.emit.word(first).value, otherwise.value)
        return Word(self.emit, chosen)

    @property
    def pointer(self) -> Pointer:
        return Pointer(self.emit, self.emit.builder.inttoptr(self.value, I8.as_pointer()))


@dataclass(frozen=True)
class Pointer:
    """An address; adding to it counts bytes. No access needs alignment."""

    emit: Emitter
    value: Any

    def __add__(self, offset: Word | int) -> Pointer:
        return Pointer(self.emit, self.emit.builder.gep(self.value, [self.emit.word(offset).value]))

    def _to(self, kind: Any) -> Any:
        return self.emit.builder.bitcast(self.value, kind.as_pointer())

    def read(self, kind: Any) -> Any:
        return self.emit.builder.load(self._to(kind), align=1)

    def write(self, value: Any) -> None:
        self.emit.builder.store(value, self._to(value.type), align=1)

    def word(self, index: int = 0) -> Word:
        return Word(self.emit, (self + 8 * index).read(I64))

    def splat(self) -> Vec:
        """The float at this address, in every lane."""
        return Vec(self.emit, self.emit.broadcast(self.read(F32)))

    def load(self, mask: Mask | None = None) -> Vec:
        """Lanes outside the mask are not touched, and read as zero."""
        floats = self.emit.floats
        if mask is None:
            return Vec(self.emit, self.read(floats))
        name = f"llvm.masked.load.v{floats.count}f32.p0"
        args = (self._to(floats), I32(4), mask.value, floats(None))
        return Vec(self.emit, self.emit.call(name, floats, *args))

    def store(self, vec: Vec, mask: Mask | None = None) -> None:
        floats = self.emit.floats
        if mask is None:
            self.write(vec.value)
        else:
            name = f"llvm.masked.store.v{floats.count}f32.p0"
            self.emit.call(name, ir.VoidType(), vec.value, self._to(floats), I32(4), mask.value)

    def prefetch(self, into_l1: bool = False) -> None:
        """Ask for this line in L2, or in L1. Any address will do: a prefetch never faults."""
        read, locality, data = I32(0), I32(3 if into_l1 else 2), I32(1)
        self.emit.call("llvm.prefetch.p0", ir.VoidType(), self.value, read, locality, data)


@dataclass(frozen=True)
class Mask:
    """One truth value a lane."""

    emit: Emitter
    value: Any

    def __and__(self, other: Mask) -> Mask:
        return Mask(self.emit, self.emit.builder.and_(self.value, other.value))

    def __or__(self, other: Mask) -> Mask:
        return Mask(self.emit, self.emit.builder.or_(self.value, other.value))

    def any(self) -> Word:
        """Not zero if it holds in some lane."""
        builder = self.emit.builder
        lanes = builder.bitcast(self.value, ir.IntType(self.emit.cpu.lanes))
        return Word(self.emit, builder.zext(lanes, I64))

    def select(self, chosen: Vec | float, otherwise: Vec | float) -> Vec:
        values = (self.emit.vec(chosen).value, self.emit.vec(otherwise).value)
        return Vec(self.emit, self.emit.builder.select(self.value, *values))


@dataclass(frozen=True)
class Vec:
    """A register of float32 lanes. Every operation rounds as IEEE 754 says; none is reordered."""

    emit: Emitter
    value: Any

    def _apply(self, instruction: str, other: Vec | float) -> Vec:
        operation = getattr(self.emit.builder, instruction)
        return Vec(self.emit, operation(self.value, self.emit.vec(other).value))

    def _compare(self, relation: str, other: Vec | float) -> Mask:
        operand = self.emit.vec(other).value
        return Mask(self.emit, self.emit.builder.fcmp_ordered(relation, self.value, operand))

    def _intrinsic(self, name: str, *others: Vec | float) -> Vec:
        floats = self.emit.floats
        args = [self.emit.vec(operand).value for operand in (self, *others)]
        return Vec(self.emit, self.emit.call(f"llvm.{name}.v{floats.count}f32", floats, *args))

    def __add__(self, other: Vec | float) -> Vec:
        return self._apply("fadd", other)

    def __sub__(self, other: Vec | float) -> Vec:
        return self._apply("fsub", other)

    def __rsub__(self, other: float) -> Vec:
        return self.emit.vec(other) - self

    def __mul__(self, other: Vec | float) -> Vec:
        return self._apply("fmul", other)

    def __truediv__(self, other: Vec | float) -> Vec:
        return self._apply("fdiv", other)

    def __neg__(self) -> Vec:
        return Vec(self.emit, self.emit.builder.fneg(self.value))

    def __lt__(self, other: Vec | float) -> Mask:
        return self._compare("<", other)

    def __gt__(self, other: Vec | float) -> Mask:
        return self._compare(">", other)

    def equals(self, other: Vec | float) -> Mask:
        return self._compare("==", other)

    def fma(self, factor: Vec | float, addend: Vec | float) -> Vec:
        """self * factor + addend, rounded once where the CPU can."""
        if self.emit.cpu.fused:
            return self._intrinsic("fma", factor, addend)
        return self * factor + addend

    def sqrt(self) -> Vec:
        return self._intrinsic("sqrt")

    def with_sign_of(self, other: Vec) -> Vec:
        return self._intrinsic("copysign", other)

    def at_least(self, bound: Vec | float) -> Vec:
        """A NaN in self passes through."""
        return (self < bound).select(bound, self)

    def at_most(self, bound: Vec | float) -> Vec:
        """A NaN in self passes through."""
        return (self > bound).select(bound, self)

    def _swapped(self, distance: int) -> Vec:
        lanes = self.emit.cpu.lanes
        order = self.emit.integers([lane ^ distance for lane in range(lanes)])
        return Vec(self.emit, self.emit.builder.shuffle_vector(self.value, self.value, order))

    def across(self, combine: Any) -> Vec:
        """Every lane combined with every other, in a fixed order."""
        total = self
        distance = self.emit.cpu.lanes // 2
        while distance:
            total = combine(total, total._swapped(distance))
            distance //= 2
        return total

    @property
    def first(self) -> Any:
        return self.emit.builder.extract_element(self.value, I32(0))

    @property
    def bits(self) -> Any:
        return self.emit.builder.bitcast(self.value, self.emit.integers)

    @staticmethod
    def from_bits(emit: Emitter, bits: Any) -> Vec:
        return Vec(emit, emit.builder.bitcast(bits, emit.floats))


class Variable:
    """A vector that a run-time loop updates. LLVM keeps it in a register."""

    def __init__(self, initial: Vec) -> None:
        self._emit = initial.emit
        self._place = cgutils.alloca_once_value(self._emit.builder, initial.value)

    def get(self) -> Vec:
        return Vec(self._emit, self._emit.builder.load(self._place))

    def set(self, vec: Vec) -> None:
        self._emit.builder.store(vec.value, self._place)
