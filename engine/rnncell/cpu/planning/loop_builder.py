"""Builds one chain: reserves its rows and appends its ops."""

from dataclasses import dataclass, replace
from typing import Any

from rnncell.cpu.emit.jit import Kernel
from rnncell.cpu.emit.structs import Struct
from rnncell.cpu.kernels.ops import recurrence, transfer
from rnncell.cpu.kernels.ops import weight_gradient as outer
from rnncell.cpu.kernels.ops.phase import Phase, run_product
from rnncell.cpu.kernels.pointwise import operands as pointwise
from rnncell.cpu.kernels.product.arithmetic import arithmetic_for
from rnncell.cpu.kernels.product.gemm import convert_kernel, product_kernel
from rnncell.cpu.planning.memory import Address, Arena, Code, Gradient, padded, round_up, vectors_of
from rnncell.cpu.planning.scheduling import band_cuts as bands
from rnncell.cpu.planning.scheduling.schedule import Schedule, in_share_units
from rnncell.cpu.planning.slices import Port
from rnncell.cpu.planning.weight_arena import Matrix
from rnncell.cpu.runtime import pipeline as relay
from rnncell.cpu.runtime import runner
from rnncell.cpu.runtime.call_state import Chain, Lane, Rows
from rnncell.cpu.targets import CACHE_LINE

MOVE_WORK = 8  # multiply-adds that take as long as moving or activating one float

ABSENT = Rows(address=0, stride=0)


@dataclass(frozen=True)
class Context:
    """What the chains of one program share."""

    schedule: Schedule
    lane: Lane
    scratch: Arena
    workspace: Arena | None  # in training
    zeros: Address  # as many as the widest row
    one: Address
    slots: tuple[str, ...]
    observe: bool  # per-step activations may be asked for
    wants_data: bool
    wants_weights: bool
    gradients: list[Gradient]

    @property
    def backward(self) -> bool:
        return self.wants_data or self.wants_weights


def repeated(address: int) -> Rows:
    return Rows(address=address, stride=0)


def from_column(rows: Rows, column: int) -> Rows:
    return Rows(address=rows.address + 4 * column, stride=rows.stride, advance=rows.advance)


class ChainBuilder:
    """A name that ends in "*" is shared along the chain, but not with the other direction."""

    def __init__(self, context: Context, direction: int, reverse: bool, pooled: bool) -> None:
        self.context = context
        self._suffix = "_reverse" if direction else ""
        schedule = context.schedule
        self._batch = schedule.lane_rows
        self._steps = 1 if pooled else schedule.steps
        self.capacity = self._batch if pooled else schedule.run_rows
        self._ops: list[Any] = []
        self.struct = Chain(
            lane=context.lane,
            ops=self._ops,
            capacity=self.capacity,
            reverse=reverse,
            backward=context.backward,
            pooled=pooled,
            starts=[0] * (min(self._steps, self.capacity) + 3),
        )
        self._until_handover = None if pooled else schedule.handover
        self._first_leg: Chain | None = None

    def next_piece(self, rows: Rows) -> Rows:
        """Begin one of `Load.pieces`, whose input is returned. A relay's second leg may be due."""
        if self._until_handover is not None:
            self._until_handover -= 1
        if self._until_handover != -1:
            return rows
        stride = rows.stride
        address = self.reserve("handover", 2 * self.capacity * stride)
        handed = Rows(address=address, stride=stride, advance=stride)
        self.shift(relay.run_copy, rows, handed, stride // 4)
        self._first_leg, self._ops, self._suffix = self.struct, [], "_relayed"
        self.struct.is_leg = True
        self.struct = replace(self.struct, ops=self._ops, starts=[*self.struct.starts])
        return handed

    def stage(self, *others: "ChainBuilder") -> list[Any]:
        """As `run_lane` takes it, with the chains that run beside this one."""
        if self._first_leg:
            return [
                Code(relay.run_relay),
                1,
                [self.struct, self._first_leg, Code(runner.run_chain)],
            ]
        return [Code(runner.run_chain), 1 + len(others), [each.struct for each in (self, *others)]]

    def reserve(self, name: str, nbytes: int) -> Address:
        return self.context.scratch.reserve(name.replace("*", self._suffix), nbytes)

    def rows(self, name: str, width: int, *, count: int = 0, before: int = 0) -> Rows:
        """Scratch for a run's rows, or for `count` rows; with room for some `before` them."""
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
        if (workspace := self.context.workspace) is None:
            return self.rows(name, width, before=before)
        stride = 4 * padded(width)
        address = workspace.reserve(name, (before + self._steps * self._batch) * stride)
        return Rows(address=address + before * stride, stride=stride, advance=stride)

    def _per_thread(self, name: str, stride: int, count: int, head: int = 0) -> Rows:
        advance = round_up(count * stride, CACHE_LINE)
        address = self.reserve(name, self.context.schedule.lane_threads * advance)
        return Rows(address=address + head, stride=stride, advance=advance)

    def add(self, kernel: Kernel, op: Struct, work: int = 0) -> None:
        """An op with `work` in each row may be divided among threads."""
        self._ops += [Code(kernel), op, in_share_units(work)]

    def read(self, port: Port, rows: Rows) -> Rows:
        self._transfer(port, rows, reads=True)
        return rows

    def write(self, port: Port, rows: Rows) -> None:
        self._transfer(port, rows, reads=False)
        is_sequence = port.selection == transfer.EACH and not self.struct.pooled
        if is_sequence and port.format != transfer.PRIVATE and not port.adds:
            self._transfer(replace(port, selection=transfer.PADDING), rows, reads=False)

    def _transfer(self, port: Port, rows: Rows, reads: bool) -> None:
        op = transfer.Transfer(
            chain=self.struct,
            rows=rows,
            count=port.count,
            selection=port.selection,
            reads=reads,
            adds=port.adds,
            tensor=self._tensor(port),
            format=port.format,
            width=port.width,
            column=port.column,
            time=port.time,
            block_n=port.block_n,
            block_width=port.block_width,
        )
        work = MOVE_WORK * port.count if port.selection == transfer.EACH else 0
        self.add(transfer.run_transfer, op, work if self._batch > 1 else 0)

    def _tensor(self, port: Port) -> int:
        context = self.context
        if port.name is None:
            return 0
        if port.format != transfer.PRIVATE:
            return Address(0, context.slots.index(port.name))
        nbytes = 4 * port.width * self._batch * (1 if port.pooled else context.schedule.steps)
        if context.workspace is not None and not port.is_gradient:
            return context.workspace.reserve(port.name, nbytes)
        return context.scratch.reserve(port.reusable_name, nbytes)

    def shift(self, kernel: Kernel, source: Rows, target: Rows, width: int) -> Rows:
        op = transfer.Shift(
            chain=self.struct, source=source, target=target, vectors=vectors_of(width)
        )
        self.add(kernel, op)
        return target

    def map(self, function: pointwise.Pointwise, width: int, **operands: Rows) -> None:
        op = pointwise.Map(
            chain=self.struct,
            kernel=Code(function.kernel),
            operands=_table(function, width, operands),
            blocks=vectors_of(width),
        )
        self.add(pointwise.run_map, op, MOVE_WORK * width)

    def _phase(self, matrix: Matrix, source: Rows, out: Rows, rows: int) -> Phase:
        convert, converted = convert_kernel(matrix.arithmetic), ABSENT
        if convert:
            row_bytes = 4 * padded(matrix.depth) // matrix.arithmetic.group
            stride = round_up(row_bytes, CACHE_LINE) + CACHE_LINE
            converted = self._per_thread("converted*", stride, rows, head=CACHE_LINE)
        return Phase(
            chain=self.struct,
            source=source,
            start=self.context.zeros,
            out=out,
            work=in_share_units(matrix.cost),
            product=Code(product_kernel(matrix.arithmetic)),
            weights=matrix.address,
            panel_bytes=matrix.panel_bytes,
            lines=matrix.lines,
            blocks=matrix.blocks,
            gates=matrix.gates,
            bundle_shift=matrix.bundle.bit_length() - 1,
            band_blocks=matrix.blocks,
            convert=Code(convert) if convert else 0,
            depth=matrix.depth,
            converted=converted,
        )

    def multiply(
        self, matrix: Matrix, source: Rows, out: Rows, bias: int | None = None, fan: int = 1
    ) -> Rows:
        """out = bias + source @ matrix, for a whole run."""
        rows, threads = self.capacity * fan, self.context.schedule.lane_threads
        bundles = -(-matrix.blocks // matrix.bundle)
        op = self._phase(matrix, source, out, rows)
        op.start, op.fan = op.start if bias is None else bias, fan
        op.by_rows = bundles % threads > 0 and bundles < 4 * threads and rows >= 6 * threads
        self.add(run_product, op, fan * matrix.cost)
        return out

    def step(
        self,
        matrix: Matrix,
        source: Rows,
        timing: int,
        then: pointwise.Pointwise,
        operands: dict[str, Rows],
        *,
        sums: Rows | None = None,
        banded: bool = False,
    ) -> Phase:
        """One step's sums = source @ matrix, and `then` on them. `banded` is for a step whose one
        phase makes its own next source."""
        schedule = self.context.schedule
        pairs = banded and bands.can_pair(matrix, schedule)
        sums = sums or self.rows("sums*", matrix.columns, count=self._batch * (3 if pairs else 1))
        phase = self._phase(matrix, source, sums, self._batch * (2 if pairs else 1))
        phase.timing, phase.pointwise = timing, Code(then.kernel)
        phase.operands = _table(then, matrix.units, operands | {"sums": sums})
        if banded:
            bands.cut(phase, matrix)
        if pairs:
            bands.pair(phase, matrix, schedule.lane_threads)
        return phase

    def recur(self, phases: list[Any]) -> None:
        op = recurrence.Recurrence(
            chain=self.struct, task=Code(recurrence.run_steps), phases=phases
        )
        self.add(recurrence.run_recurrence, op)

    def outer(
        self, left: Rows, width: int, right: Rows, columns: int, out: Rows, bias: int = 0
    ) -> None:
        """out = left.T @ right, and bias = the sum of right's rows, over the whole sequence."""
        op = outer.Outer(
            chain=self.struct,
            product=Code(product_kernel(arithmetic_for("float32"))),
            left=left,
            width=width,
            right=right,
            vectors=vectors_of(columns),
            out=out,
            bias=bias,
            panel=self._per_thread("panel*", outer.LINE_BYTES, self.capacity),
            zeros=self.context.zeros,
            one=self.context.one,
        )
        self.add(outer.run_outer, op, (width + 1) * columns)

    def column_sums(self, rows: Rows, columns: int, out: int) -> None:
        self.outer(ABSENT, 0, rows, columns, ABSENT, out)


def _table(function: pointwise.Pointwise, width: int, operands: dict[str, Rows]) -> list[Any]:
    return [width, *(operands.get(name, ABSENT) for name in function.operands)]
