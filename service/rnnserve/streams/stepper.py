"""One batch against the store: read, compute, and commit the streams that are still as read."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import repeat

from rnnserve.catalogue import Catalogue
from rnnserve.failures import as_problem
from rnnserve.metrics import Metrics
from rnnserve.model import Model
from rnnserve.offload import LOOP_COST, Offload
from rnnserve.problems import Problem
from rnnserve.stores.base import Store
from rnnserve.streams import compute, records, refusals
from rnnserve.streams.rows import Row

Group = tuple[list[Row], list[bytes]]  # rows on one version, and the records that they start from

_SLOWEST_PACE = 2e8  # multiply-adds a second: a hundredth of what a free core does


class Stepper:
    def __init__(
        self, store: Store, catalogue: Catalogue, offload: Offload, metrics: Metrics
    ) -> None:
        self._store, self._catalogue = store, catalogue
        self._offload, self._metrics = offload, metrics

    async def run(self, cell: str, rows: list[Row]) -> None:
        """Settle every row. One whose stream another worker moved is judged afresh."""
        while rows:
            try:
                groups = await self._read(cell, rows)
            except Exception as error:
                _refuse(rows, error)
                return
            rows = []
            for version, group in groups.items():
                try:
                    rows += await self._advance(cell, version.decode(), *group)
                except Exception as error:
                    _refuse(group[0], error)

    async def _read(self, cell: str, rows: list[Row]) -> dict[bytes, Group]:
        found = await self._store.read_streams(cell, [row.id for row in rows])
        groups: dict[bytes, Group] = defaultdict(lambda: ([], []))
        absent = []
        now, peek, progress = self._store.now(), records.peek, records.progress
        for row, record in zip(rows, found, strict=True):
            if record is None:
                absent.append(row)
                continue
            seq, digest, deadline, ttl, version, owner = peek(record)
            if deadline <= now:
                row.error = refusals.expired(row.id)
                continue
            if owner != row.form.owner:
                row.error = refusals.foreign(row.id)
                continue
            if row.epoch is not None and not (header := records.header(record)).has_epoch(
                row.epoch
            ):
                row.error = refusals.wrong_epoch(row.id, header)
                continue
            if row.seq == seq + 1 or isinstance(row.seq, str):
                row.reached, row.progress = seq + 1, progress(seq + 1, row.digest, now + ttl)
            elif row.seq == seq > 0 and row.digest == digest:
                row.reached, row.progress = seq, b""
            else:
                row.error = refusals.wrong_seq(row.id, seq, row.seq)
                continue
            group = groups[version]
            group[0].append(row)
            group[1].append(record)
        if absent:
            problems = await refusals.missing(self._store, cell, [row.id for row in absent])
            for row, problem in zip(absent, problems, strict=True):
                row.error = problem
        return groups

    async def _advance(
        self, cell: str, version: str, rows: list[Row], before: list[bytes]
    ) -> list[Row]:
        """Returns the rows whose streams turned out to have changed."""
        try:
            model = await self._catalogue.model(cell, version)
        except Problem:
            if await self._store.read_streams(cell, [row.id for row in rows]) == before:
                raise
            return list(map(_pinned, rows, before))  # they ended, and their version with them
        _refuse_misfits(model, rows)
        if not _all_move(rows):
            rows, before = _left_to_compute(model, rows, before)
            if not rows:
                return []
        cost = model.cost(max([row.length for row in rows]), len(rows))
        self._metrics.batch(cell, len(rows))
        if cost <= LOOP_COST:
            after = compute.advance(model, rows, before)
        else:
            await self._keep_alive(cell, rows, before, cost / _SLOWEST_PACE)
            after = await self._offload.run(cost, compute.advance, model, rows, before)
        if not _all_move(rows):
            moving = [i for i, row in enumerate(rows) if _all_move([row])]
            if not moving:
                return []
            rows = [rows[i] for i in moving]
            before, after = [before[i] for i in moving], [after[i] for i in moving]
        if cost > LOOP_COST:  # the deadlines date from the read
            after = list(map(records.renewed, after, repeat(self._store.now())))
        try:
            conflicts = await self._store.commit_streams(cell, [r.id for r in rows], before, after)
        except Exception as error:  # the repeats among the batch have their answers all the same
            _refuse(rows, error)
            return []
        return [_pinned(rows[i], before[i]) for i in conflicts]

    async def _keep_alive(
        self, cell: str, rows: list[Row], before: list[bytes], seconds: float
    ) -> None:
        """Put off the deadlines that a long step might outlast, in the store and in `before`."""
        end = self._store.now() + seconds
        due = [
            i for i, row in enumerate(rows) if row.progress and records.deadline(before[i]) < end
        ]
        if not due:
            return
        # Well past the end, so that another worker with the same step leaves them as they are.
        kept = [records.renewed(before[i], end + seconds) for i in due]
        ids, earlier = [rows[i].id for i in due], [before[i] for i in due]
        conflicts = await self._store.commit_streams(cell, ids, earlier, kept)
        for place in set(range(len(due))).difference(conflicts):
            before[due[place]] = kept[place]


def _pinned(row: Row, record: bytes) -> Row:
    """So that it is judged afresh by its own stream, and never by a successor with the same id."""
    row.epoch = records.header(record).epoch
    return row


def _all_move(rows: list[Row]) -> bool:
    return not [row for row in rows if row.error or not row.progress]


def _refuse_misfits(model: Model, rows: list[Row]) -> None:
    for form in {row.form for row in rows}:
        try:
            compute.check_fit(model, form)
        except Problem as problem:
            _refuse((row for row in rows if row.form is form), problem)


def _left_to_compute(model: Model, rows: list[Row], before: list[bytes]) -> Group:
    """Without the rows that have failed, and the repeats that their records can answer."""
    left: Group = [], []
    for row, record in zip(rows, before, strict=True):
        if row.error:
            continue
        if not row.progress:
            if (output := model.records.latest_output(record, row.length)) is not None:
                row.out = output
                continue
            record = model.records.rewound(record)
        left[0].append(row)
        left[1].append(record)
    return left


def _refuse(rows: Iterable[Row], error: Exception) -> None:
    problem = as_problem(error).detached()
    for row in rows:
        if not row.error:
            row.error = row.form.refusal = problem
