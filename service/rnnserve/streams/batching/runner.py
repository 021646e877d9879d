"""One batch against the store: read, compute, and commit the streams that are still as read."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from rnnserve.models.catalogue import Catalogue
from rnnserve.models.loaded import LoadedModels
from rnnserve.models.served import ServedModel
from rnnserve.models.versions.loader import again_if_removed
from rnnserve.stores.base import Store
from rnnserve.stores.records import Header, Record
from rnnserve.stores.streams import Commit
from rnnserve.streams import refusals
from rnnserve.streams.batching import admission, compute, judging
from rnnserve.streams.batching.batch import Batch, Span, addresses_in
from rnnserve.streams.batching.compute import Advanced
from rnnserve.streams.batching.judging import Repeat
from rnnserve.streams.states.cache import StateCache
from rnnserve.streams.states.replay import Replayer
from rnnserve.support.failures import as_problem
from rnnserve.support.metrics import Metrics
from rnnserve.support.resources.offload import LOOP_COST, Offload
from rnnserve.wire.problems import Problem

Work = bytes | Repeat  # the verdict on a step that may run

_SLOWEST_PACE = 2e8  # multiply-adds a second: a hundredth of what a free core does


class BatchRunner:
    """Its methods add to `again` the streams that must be read and judged afresh."""

    def __init__(
        self,
        store: Store,
        catalogue: Catalogue,
        loaded: LoadedModels,
        state_cache: StateCache,
        replayer: Replayer,
        offload: Offload,
        metrics: Metrics,
    ) -> None:
        self._store = store
        self._catalogue = catalogue
        self._loaded = loaded
        self._state_cache = state_cache
        self._replayer = replayer
        self._offload = offload
        self._metrics = metrics

    async def run(
        self, cell: str, spans: list[Span], on_computed: Callable[[], None] | None
    ) -> None:
        """Settle every stream. After `on_computed`, the next batch may run beside the commit."""
        while spans:
            try:
                batches = await self._read(cell, spans)
            except Exception as error:
                _refuse(spans, error)
                return
            again: list[Span] = []
            computed = []
            for work, batch in batches.items():
                try:
                    advanced = await self._compute(cell, work, batch, again)
                except Exception as error:
                    _refuse(batch.spans, error)
                else:
                    if advanced and advanced.batch.spans:
                        computed.append(advanced)
            if on_computed and not again:
                on_computed()
            for advanced in computed:
                try:
                    conflicts = await self._store.commit_streams(cell, advanced.commit)
                except Exception as error:
                    _refuse(advanced.batch.spans, error)
                else:
                    if conflicts:
                        again += _pinned(advanced.batch.only(conflicts))
            spans = [(step, some) for step, some in again if not _has_failed(step.errors, some)]

    async def _read(self, cell: str, spans: list[Span]) -> dict[Work, Batch]:
        """The steps that may run. The others have failed."""
        addresses = addresses_in(spans)
        # Made after the read, during which a close may still pin an epoch.
        batch = Batch(spans, addresses, await self._store.read_headers(cell, addresses))
        verdicts = judging.verdicts(batch, self._store.now())
        first = verdicts[0]
        if type(first) is bytes and verdicts.count(first) == len(addresses):  # the usual case
            return {first: batch}

        rows: dict[Work | None, list[int]] = defaultdict(list)
        for row, verdict in enumerate(verdicts):
            if isinstance(verdict, Problem):
                batch.fail([row], verdict)
            else:
                rows[verdict].append(row)
        await self._fail_missing(cell, batch, rows[None])
        return {work: batch.only(some) for work, some in rows.items() if work}

    async def _compute(
        self, cell: str, work: Work, batch: Batch, again: list[Span]
    ) -> Advanced | None:
        """What there is to commit."""
        is_repeat = isinstance(work, Repeat)
        version = (work.version if isinstance(work, Repeat) else work).decode()
        served = self._loaded.get(cell, version)
        if served is None:
            again += _pinned(batch)
            await self._load_version_of(cell, batch.addresses[0])
            return None
        batch = _admitted(served, batch)
        if is_repeat and batch.spans:
            batch = await self._recalled(cell, served, batch, again)
        elif states := self._state_cache.states(cell, version, batch.addresses, batch.headers):
            batch.states = states
        elif batch.spans:
            batch = await self._with_states(cell, served, batch, again)
        if not batch.spans:
            return None
        self._metrics.batch(cell, len(batch.addresses))
        cost = (served.frames.runs(batch.steps) or 1) * len(batch.addresses) * served.frames.work
        if cost > LOOP_COST and not is_repeat:
            await self._keep_alive(cell, batch, cost / _SLOWEST_PACE)
        advanced = await self._offload.run(
            batch.owner, cost, compute.advance, served, batch, self._store.now, is_live=True
        )
        if is_repeat:
            return None
        # If the commit fails, the store never has these headers, so the states are never used.
        commit = advanced.commit
        self._state_cache.put(cell, version, commit.addresses, commit.after, advanced.states)
        batch.states = []  # the next batch can use their memory while it is in the CPU's cache
        return advanced

    async def _with_states(
        self, cell: str, served: ServedModel, batch: Batch, again: list[Span]
    ) -> Batch:
        """With the states that its headers stand for, from this worker's memory or the store."""
        known = self._state_cache.get(cell, served.version, batch.addresses)
        states = [
            cached[1] if cached and cached[0] == header else None
            for cached, header in zip(known, batch.headers, strict=True)
        ]
        if None in states:
            wanted = [row for row, state in enumerate(states) if state is None]
            records = await self._records(cell, batch, wanted, again)
            earlier = [known[row] for row in records]
            replayed = await self._replayer.states(
                served, batch.owner, [*records.values()], earlier
            )
            for row, state in zip(records, replayed, strict=True):
                states[row] = state
            if len(records) < len(wanted):
                batch = batch.only([row for row, state in enumerate(states) if state is not None])
        batch.states = [state for state in states if state is not None]
        return batch

    async def _recalled(
        self, cell: str, served: ServedModel, batch: Batch, again: list[Span]
    ) -> Batch:
        """Answer the repeats that have a memo. Returns those that must be computed again."""
        records = await self._records(cell, batch, range(len(batch.addresses)), again)
        checkpoints = await self._replayer.checkpoints(served, batch.owner, [*records.values()])
        return compute.recall(served, batch.only(list(records)), checkpoints)

    async def _records(
        self, cell: str, batch: Batch, rows: Sequence[int], again: list[Span]
    ) -> dict[int, Record]:
        """Of those among the rows whose streams are still as they were judged."""
        found = await self._store.read_streams(cell, [batch.addresses[row] for row in rows])
        records = {}
        missing = []
        for row, record in zip(rows, found, strict=True):
            if record is None:
                missing.append(row)
            elif record.header == batch.headers[row]:
                records[row] = record
            else:
                again += _pinned(batch.only([row]))
        await self._fail_missing(cell, batch, missing)
        return records

    async def _fail_missing(self, cell: str, batch: Batch, rows: list[int]) -> None:
        if rows:
            problems = await refusals.missing(self._store, cell, [batch.addresses[r] for r in rows])
            for row, problem in zip(rows, problems, strict=True):
                batch.fail([row], problem)

    @again_if_removed
    async def _load_version_of(self, cell: str, address: str) -> None:
        (header,) = await self._store.read_headers(cell, [address])
        if header is not None:
            await self._catalogue.model(cell, Header.unpack(header).version)

    async def _keep_alive(self, cell: str, batch: Batch, seconds: float) -> None:
        """Put off the deadlines that a long step might outlast, in the store and in the batch."""
        end = self._store.now() + seconds
        headers = list(map(Header.unpack, batch.headers))
        rows = [row for row, header in enumerate(headers) if header.deadline < end]
        if not rows:
            return
        due = batch.only(rows)
        # Well past the end, so that another worker with the same step leaves them as they are.
        kept = [headers[r]._replace(deadline=end + seconds + headers[r].ttl).pack() for r in rows]
        commit = Commit(due.addresses, due.headers, kept, [b""] * len(rows))
        try:
            conflicts = await self._store.commit_streams(cell, commit)
        except Problem as problem:
            if problem.code != "outcome_unknown":
                raise
            raise Problem("store_unavailable", "the store went away before the step") from None
        for place in set(range(len(rows))).difference(conflicts):
            batch.headers[rows[place]] = kept[place]


def _admitted(served: ServedModel, batch: Batch) -> Batch:
    """Without the requests that the model cannot take."""
    all_fit = True
    for step, streams in batch.spans:
        try:
            admission.admit(served, step)
        except Exception as error:
            _refuse([(step, streams)], error)
        if step.errors:
            all_fit = False
    return batch if all_fit else batch.without_failed()


def _pinned(batch: Batch) -> list[Span]:
    """So that each is judged afresh by its own stream, and never by a successor with its id."""
    for (step, index), header in zip(batch.origins, batch.headers, strict=True):
        step.epochs[index] = Header.unpack(header).epoch
    return batch.spans


def _has_failed(errors: dict[int, Problem], streams: slice) -> bool:
    """A span that is to run again has failed as a whole, or not at all."""
    return streams.start in errors


def _refuse(spans: Iterable[Span], error: Exception) -> None:
    problem = as_problem(error).detached()
    for step, streams in spans:
        for index in range(streams.start, streams.stop):
            if index not in step.errors:
                step.errors[index] = problem
                step.refusal = problem
