"""Builds one time loop: reserves its rows and appends its ops."""

from dataclasses import dataclass, replace
from typing import Any

from rnncell.cpu.emit.host import LANES, PANEL
from rnncell.cpu.emit.jit import Kernel
from rnncell.cpu.emit.structs import Struct
from rnncell.cpu.kernels.ops import (
    lone_row,
    recurrence,
    row_ops,
    selections,
    transfer,
    weight_gradient,
)
from rnncell.cpu.kernels.ops.phase import Phase, run_product
from rnncell.cpu.kernels.pointwise.operands import Pointwise
from rnncell.cpu.kernels.product.arithmetic import arithmetic_for
from rnncell.cpu.kernels.product.gemm import convert_kernel, product_kernel
from rnncell.cpu.kernels.product.panels import Matrix
from rnncell.cpu.planning.memory import Address, Arena, Code, GradientSum
from rnncell.cpu.planning.scheduling import band_cuts
from rnncell.cpu.planning.scheduling.schedule import Schedule, work_units
from rnncell.cpu.planning.slices import TensorSlice
from rnncell.cpu.runtime.alignment import ceil_div, padded, round_up, vectors_of
from rnncell.cpu.runtime.call_state import Level, Op, Rows, Shard, TimeLoop
from rnncell.cpu.runtime.pipeline import Pipeline, run_pipeline
from rnncell.cpu.runtime.time_loop import run_time_loop
from rnncell.cpu.targets import CACHE_LINE

MOVE_WORK = 8  # multiply-adds that take as long as moving or activating one float
_ROWS_FOR_A_THREAD = 6  # about one register tile

ABSENT = Rows(address=0, stride=0)


@dataclass(frozen=True)
class PassContext:
    """What the time loops of one program share."""

    schedule: Schedule
    shard: Shard
    scratch: Arena
    workspace: Arena | None  # in training
    zeros: Address  # as many as the widest row
    one: Address
    bases: tuple[str, ...]
    observe: bool  # per-step activations may be asked for
    wants_data: bool
    wants_weights: bool
    gradients: list[GradientSum]

    @property
    def backward(self) -> bool:
        return self.wants_data or self.wants_weights


def repeated(address: int) -> Rows:
    return Rows(address=address, stride=0)


def from_column(rows: Rows, column: int) -> Rows:
    return Rows(address=rows.address + 4 * column, stride=rows.stride, advance=rows.advance)


class TimeLoopBuilder:
    """A region whose name ends in "*" is shared within the loop, but not with a loop beside it."""

    def __init__(self, context: PassContext, direction: int, reverse: bool, pooled: bool) -> None:
        schedule = context.schedule
        self.context = context
        self._suffix = "_reverse" if direction else ""
        self._batch = schedule.batch_tile_rows
        self._steps = 1 if pooled else schedule.steps
        self.capacity = self._batch if pooled else schedule.time_tile_rows
        self.struct = TimeLoop(
            shard=context.shard,
            ops=[],
            capacity=self.capacity,
            reverse=reverse,
            backward=context.backward,
            pooled=pooled,
            starts=self._reserve_starts(),
        )
        self._pipeline_cut = None if pooled else schedule.pipeline_cut
        self._sections = 0  # that have begun
        self._first_stage: TimeLoop | None = None

    def begin_section(self, rows: Rows) -> Rows:
        """Begin one of `Workload.sections`, and say where its input now lies."""
        if self._sections == self._pipeline_cut:
            rows = self._begin_second_stage(rows)
        self._sections += 1
        return rows

    def _begin_second_stage(self, rows: Rows) -> Rows:
        address = self.reserve("between_stages", 2 * self.capacity * rows.stride)
        double_buffer = Rows(address=address, stride=rows.stride, advance=rows.stride)
        self.copy(row_ops.run_copy, rows, double_buffer, rows.stride // 4)
        self.struct.is_stage = True
        self._first_stage = self.struct
        self._suffix = "_second_stage"
        self.struct = replace(self.struct, ops=[], starts=self._reserve_starts())
        return double_buffer

    def _reserve_starts(self) -> Any:
        """The loop fills this list itself. In the image, it would make planning grow with T."""
        return self.reserve("step_starts*", 8 * (min(self._steps, self.capacity) + 3))

    def level(self, *others: TimeLoopBuilder) -> Level:
        """The finished loop, with those that run beside it."""
        if self._first_stage:
            stages = [self.struct, self._first_stage]
            pipeline = Pipeline(stages=stages, run_time_loop=Code(run_time_loop))
            return Level(Code(run_pipeline), pipeline, parts=1)
        loops = [builder.struct for builder in (self, *others)]
        return Level(Code(run_time_loop), loops, parts=len(loops))

    def reserve(self, name: str, nbytes: int) -> Address:
        return self.context.scratch.reserve(name.replace("*", self._suffix), nbytes)

    def rows(self, name: str, width: int, *, count: int = 0, before: int = 0) -> Rows:
        """Scratch for a time tile's rows, or for `count` rows; with room for some `before` them."""
        stride = 4 * padded(width)
        if stride % 1024 == 0:
            stride += CACHE_LINE  # or the rows would compete for the same cache sets
        address = self.reserve(name, (before + (count or self.capacity)) * stride)
        return Rows(address=address + before * stride, stride=stride)

    def carried(self, name: str, width: int) -> Rows:
        """Scratch for one step's rows."""
        return self.rows(name, width, count=self._batch)

    def kept(self, name: str, width: int, *, initial: bool = False) -> Rows:
        """Rows that backward needs, with room for an `initial` state before them."""
        before = self._batch if initial else 0
        workspace = self.context.workspace
        if workspace is None:
            return self.rows(name, width, before=before)
        stride = 4 * padded(width)
        address = workspace.reserve(name, (before + self._steps * self._batch) * stride)
        return Rows(address=address + before * stride, stride=stride, advance=stride)

    def _per_thread(self, name: str, stride: int, count: int, head: int = 0) -> Rows:
        advance = round_up(count * stride, CACHE_LINE)
        address = self.reserve(name, self.context.schedule.shard_threads * advance)
        return Rows(address=address + head, stride=stride, advance=advance)

    def add(self, kernel: Kernel, argument: Struct, work: int = 0) -> None:
        """Append an op. One with `work` in each row may be divided among threads."""
        self.struct.ops.append(Op(Code(kernel), argument, work_units(work)))

    def read(self, tensor: TensorSlice, rows: Rows) -> Rows:
        self._transfer(tensor, rows, reads=True)
        return rows

    def write(self, tensor: TensorSlice, rows: Rows) -> None:
        """The caller's sequences also get zeros past each row's length."""
        self._transfer(tensor, rows, reads=False)
        is_sequence = tensor.selection == selections.EACH and not self.struct.pooled
        if is_sequence and tensor.format != transfer.PRIVATE and not tensor.adds:
            self._transfer(replace(tensor, selection=selections.PADDING), rows, reads=False)

    def _transfer(self, tensor: TensorSlice, rows: Rows, reads: bool) -> None:
        op = transfer.Transfer(
            loop=self.struct,
            rows=rows,
            count=tensor.count,
            selection=tensor.selection,
            reads=reads,
            adds=tensor.adds,
            tensor=self._address_of(tensor),
            format=tensor.format,
            width=tensor.width,
            column=tensor.column,
            time=tensor.time,
            block_n=tensor.block_n,
            block_width=tensor.block_width,
        )
        divides = tensor.selection == selections.EACH and self._batch > 1
        self.add(transfer.run_transfer, op, MOVE_WORK * tensor.count if divides else 0)

    def _address_of(self, tensor: TensorSlice) -> int:
        context = self.context
        if tensor.name is None:
            return 0
        if tensor.format != transfer.PRIVATE:
            return Address(0, context.bases.index(tensor.name))
        steps = 1 if tensor.pooled else context.schedule.steps
        nbytes = 4 * tensor.width * self._batch * steps
        if context.workspace is not None and not tensor.is_gradient:
            return context.workspace.reserve(tensor.name, nbytes)
        return context.scratch.reserve(tensor.reusable_name, nbytes)

    def copy(self, kernel: Kernel, source: Rows, target: Rows, width: int) -> Rows:
        """Append one of the ops that take a `RowCopy`."""
        vectors = vectors_of(width)
        op = row_ops.RowCopy(loop=self.struct, source=source, target=target, vectors=vectors)
        self.add(kernel, op)
        return target

    def map(self, function: Pointwise, width: int, **operands: Rows) -> None:
        op = row_ops.Map(
            loop=self.struct,
            kernel=Code(function.kernel),
            table=_table(function, width, operands),
            strips=vectors_of(width),
        )
        self.add(row_ops.run_map, op, MOVE_WORK * width)

    def _phase(self, matrix: Matrix, source: Rows, out: Rows, rows: int) -> Phase:
        convert = convert_kernel(matrix.arithmetic)
        converted = ABSENT
        if convert:  # a line before each row has room for its scale
            row_bytes = 4 * padded(matrix.depth) // matrix.arithmetic.group
            stride = round_up(row_bytes, CACHE_LINE) + CACHE_LINE
            converted = self._per_thread("converted*", stride, rows, head=CACHE_LINE)
        return Phase(
            loop=self.struct,
            source=source,
            start=self.context.zeros,
            out=out,
            work=work_units(matrix.cost),
            product=Code(product_kernel(matrix.arithmetic)),
            weights=matrix.address,
            panel_bytes=matrix.panel_bytes,
            lines=matrix.lines,
            strips=matrix.strips,
            gates=matrix.gates,
            bundle_shift=matrix.bundle.bit_length() - 1,
            band_strips=matrix.strips,
            convert=Code(convert) if convert else 0,
            depth=matrix.depth,
            converted=converted,
        )

    def multiply(
        self, matrix: Matrix, source: Rows, out: Rows, bias: int | None = None, windows: int = 1
    ) -> Rows:
        """out = bias + source @ matrix, for a whole time tile."""
        rows = self.capacity * windows
        phase = self._phase(matrix, source, out, rows)
        phase.windows = windows
        if bias is not None:
            phase.start = bias
        threads = self.context.schedule.shard_threads
        bundles = ceil_div(matrix.strips, matrix.bundle)
        columns_divide_badly = bundles % threads > 0 and bundles < 4 * threads
        phase.by_rows = columns_divide_badly and rows >= _ROWS_FOR_A_THREAD * threads
        self.add(run_product, phase, windows * matrix.cost)
        return out

    def step_phase(
        self,
        matrix: Matrix,
        source: Rows,
        timing: int,
        then: Pointwise,
        operands: dict[str, Rows],
        *,
        sums: Rows | None = None,
        banded: bool = False,
    ) -> Phase:
        """One step's sums = source @ matrix, and `then` on them.

        `banded` is for a step whose one phase makes its own next source.
        """
        schedule = self.context.schedule
        pairs = banded and band_cuts.can_pair(matrix, schedule)
        is_lone = banded and self._batch == 1 and lone_row.serves(matrix.arithmetic)
        # A paired step multiplies two steps' rows, and keeps three (see `multiply_paired`).
        sums_rows = self._batch * (3 if pairs else 1)
        sums = sums or self.rows("sums*", matrix.panels * PANEL * LANES, count=sums_rows)
        phase = self._phase(matrix, source, sums, self._batch * (2 if pairs else 1))
        phase.timing = timing
        phase.pointwise = Code(then.kernel)
        phase.table = _table(then, matrix.units, operands | {"sums": sums})
        if banded:
            band_cuts.cut(phase, matrix)
        if pairs:
            band_cuts.pair(phase, matrix, schedule.shard_threads)
        steps = lone_row.kernel_for(phase, matrix.arithmetic) if is_lone else recurrence.run_steps
        phase.run_steps = Code(steps)
        return phase

    def recur(self, phases: list[Phase]) -> None:
        op = recurrence.Recurrence(
            loop=self.struct,
            phases=phases,
            run_step_part=Code(recurrence.run_step_part),
            run_band_part=Code(recurrence.run_band_part),
        )
        self.add(recurrence.run_recurrence, op)

    def weight_gradient(
        self, left: Rows, width: int, right: Rows, columns: int, out: Rows, bias: int = 0
    ) -> None:
        """out = left.T @ right, and bias = the sum of right's rows, over the whole sequence."""
        op = weight_gradient.WeightGradient(
            loop=self.struct,
            product=Code(product_kernel(arithmetic_for("float32"))),
            left=left,
            width=width,
            right=right,
            vectors=vectors_of(columns),
            out=out,
            bias=bias,
            panel=self._per_thread("panel*", weight_gradient.LINE_BYTES, self.capacity),
            zeros=self.context.zeros,
            one=self.context.one,
        )
        self.add(weight_gradient.run_weight_gradient, op, (width + 1) * columns)

    def column_sums(self, rows: Rows, columns: int, out: int) -> None:
        self.weight_gradient(ABSENT, 0, rows, columns, ABSENT, bias=out)


def _table(function: Pointwise, width: int, operands: dict[str, Rows]) -> list[int | Rows]:
    """As a `Patch` has it."""
    return [width, *(operands.get(name, ABSENT) for name in function.operands)]
