"""One batch against the store: read, compute, and commit the streams that are still as read."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import repeat

from rnnserve.models.catalogue import Catalogue, again_if_removed
from rnnserve.models.loaded import LoadedModels
from rnnserve.models.served import ServedModel
from rnnserve.stores import records
from rnnserve.stores.base import Store
from rnnserve.stores.records import peek
from rnnserve.streams import refusals
from rnnserve.streams.batching import admission, compute
from rnnserve.streams.batching.batch import Batch, Span
from rnnserve.support.failures import as_problem
from rnnserve.support.metrics import Metrics
from rnnserve.support.resources.offload import LOOP_COST, Offload
from rnnserve.wire.problems import Problem

Work = tuple[bytes, bool]  # the version that a step runs on, and whether it repeats the latest

_SLOWEST_PACE = 2e8  # multiply-adds a second: a hundredth of what a free core does


class BatchRunner:
    def __init__(
        self,
        store: Store,
        catalogue: Catalogue,
        loaded: LoadedModels,
        offload: Offload,
        metrics: Metrics,
    ) -> None:
        self._store = store
        self._catalogue = catalogue
        self._loaded = loaded
        self._offload = offload
        self._metrics = metrics

    async def run(self, cell: str, spans: list[Span]) -> None:
        """Settle every stream. One that another worker moved is judged afresh."""
        while spans:
            try:
                batches = await self._read(cell, spans)
            except Exception as error:
                _refuse(spans, error)
                return
            spans = []
            for (version, is_repeat), batch in batches.items():
                try:
                    spans += await self._advance(cell, version.decode(), is_repeat, batch)
                except Exception as error:
                    _refuse(batch.spans, error)

    async def _read(self, cell: str, spans: list[Span]) -> dict[Work, Batch]:
        """The steps that may run. The others have failed."""
        ids: list[str] = []
        for step, streams in spans:
            ids += step.ids[streams]
        # Made after the read, during which a close may still pin an epoch.
        batch = Batch(spans, await self._store.read_streams(cell, ids))
        columns = batch.records, ids, batch.owners, batch.epochs, batch.seqs, batch.digests
        verdicts = list(map(_judge, repeat(self._store.now()), *columns))
        first = verdicts[0]
        if type(first) is tuple and verdicts.count(first) == len(ids):  # the usual case
            return {first: batch}

        rows: dict[Work | None, list[int]] = defaultdict(list)
        for row, verdict in enumerate(verdicts):
            if isinstance(verdict, Problem):
                batch.fail([row], verdict)
            else:
                rows[verdict].append(row)
        if absent := rows.get(None):
            problems = await refusals.missing(self._store, cell, [ids[row] for row in absent])
            for row, problem in zip(absent, problems, strict=True):
                batch.fail([row], problem)
        return {work: batch.only(some) for work, some in rows.items() if work}

    async def _advance(self, cell: str, version: str, is_repeat: bool, batch: Batch) -> list[Span]:
        """Returns the streams that must be read again."""
        served = self._loaded.get(cell, version)
        if served is None:
            again = _pinned(batch)
            await self._load_version_of(cell, batch.ids[0])
            return again
        batch = _admitted(served, batch)
        if is_repeat:
            batch = compute.recall(served, batch)
        if not batch.ids:
            return []
        self._metrics.batch(cell, len(batch.ids))
        work = (batch.steps or 1) * len(batch.ids) * served.frames.work
        if work > LOOP_COST and not is_repeat:
            await self._keep_alive(cell, batch, work / _SLOWEST_PACE)
        first_step, _ = batch.spans[0]
        owner = first_step.requester.caller.name
        later = await self._offload.run(
            owner, work, compute.advance, served, batch, self._store.now, is_live=True
        )
        if is_repeat or later == batch.records:
            return []
        conflicts = await self._store.commit_streams(cell, batch.ids, batch.records, later)
        return _pinned(batch.only(conflicts).without_failed()) if conflicts else []

    @again_if_removed
    async def _load_version_of(self, cell: str, id: str) -> None:
        (record,) = await self._store.read_streams(cell, [id])
        if record is not None:
            await self._catalogue.model(cell, records.header(record).version)

    async def _keep_alive(self, cell: str, batch: Batch, seconds: float) -> None:
        """Put off the deadlines that a long step might outlast, in the store and in the batch."""
        end = self._store.now() + seconds
        deadlines = [records.header(record).deadline for record in batch.records]
        rows = [row for row, deadline in enumerate(deadlines) if deadline < end]
        if not rows:
            return
        due = batch.only(rows)
        # Well past the end, so that another worker with the same step leaves them as they are.
        kept = [records.renewed(record, end + seconds) for record in due.records]
        try:
            conflicts = await self._store.commit_streams(cell, due.ids, due.records, kept)
        except Problem as problem:
            if problem.code != "outcome_unknown":
                raise
            raise Problem("store_unavailable", "the store went away before the step") from None
        for place in set(range(len(rows))).difference(conflicts):
            batch.records[rows[place]] = kept[place]


def _judge(
    now: float,
    record: bytes | None,
    id: str,
    owner: bytes,
    epoch: int | str | None,
    seq: int | str,
    digest: int,
) -> Work | Problem | None:
    if record is None:
        return None
    latest, latest_digest, deadline, version, holder = peek(record)
    if deadline <= now:
        return refusals.expired(id)
    if owner != holder:
        return refusals.foreign(id)
    if epoch is not None and not records.has_epoch(record, epoch):
        return refusals.wrong_epoch(id, records.header(record))
    if seq == latest + 1 or isinstance(seq, str):
        return version, False
    if seq == latest > 0 and digest == latest_digest:
        return version, True
    return refusals.wrong_seq(id, latest, seq)


def _admitted(served: ServedModel, batch: Batch) -> Batch:
    """Without the requests that the model cannot take."""
    all_fit = True
    for step, streams in batch.spans:
        try:
            admission.admit(served, step)
        except Exception as error:
            _refuse([(step, streams)], error)
            all_fit = False
    return batch if all_fit else batch.without_failed()


def _pinned(batch: Batch) -> list[Span]:
    """So that each is judged afresh by its own stream, and never by a successor with its id."""
    for (step, index), record in zip(batch.origins, batch.records, strict=True):
        step.epochs[index] = records.header(record).epoch
    return batch.spans


def _refuse(spans: Iterable[Span], error: Exception) -> None:
    problem = as_problem(error).detached()
    for step, streams in spans:
        for index in range(streams.start, streams.stop):
            if index not in step.errors:
                step.errors[index] = problem
                step.refusal = problem
