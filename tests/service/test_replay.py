"""Workers that keep states in memory, and compute again what they have missed."""

import random

import numpy as np
import pytest

import rnncell
from rnnserve.service import Service
from rnnserve.stores import open_store
from rnnserve.stores.redis.scripts import PREFIX
from rnnserve.support.keys import ANYONE
from rnnserve.support.resources.budget import Reservation
from rnnserve.support.settings import Settings
from rnnserve.wire.problems import Problem
from rnnserve.wire.requests import OpenStream, Step, StepMany
from tests import factories
from tests.audio.models import graph_of, noise, smoother
from tests.service.api import assert_same_bits
from tests.service.direct import requester
from tests.service.stores.samples import at
from tests.service.test_inference import AUGRU

pytestmark = pytest.mark.anyio

DEEP = factories.descriptor("lstm", 2, 24, num_layers=4)  # its state is as large as 96 frames
X = factories.inputs(DEEP, steps=200, batch=1)["x"]


@pytest.fixture(params=["embedded", "redis"])
def kind(request):
    return request.param


@pytest.fixture
async def workers(kind, request, data_dir):
    where = {"store": request.getfixturevalue("redis").url} if kind == "redis" else {}
    settings = Settings(data_dir=data_dir, sync=False, max_memory_bytes=2**26, **where)
    async with open_store(settings) as store:
        yield [Service(settings, store) for _ in range(3)]


@pytest.fixture
def frames_run(monkeypatch):
    counts, step = [], rnncell.Cell.step

    def watched(cell, inputs, *rest):
        counts.append(len(inputs["x"]))
        return step(cell, inputs, *rest)

    monkeypatch.setattr(rnncell.Cell, "step", watched)
    return counts


async def opened(worker, descriptor=DEEP):
    cell = factories.cell(descriptor)
    await worker.releases.put("a", cell.to_bytes())
    await worker.streams.open("a", "s", OpenStream(), ANYONE)
    return cell


async def step(worker, x, seq="any", **inputs):
    request = Step(x=x[:, 0], seq=seq, **{name: each[:, 0] for name, each in inputs.items()})
    reply = await worker.steps.reply(
        await worker.steps.submit("a", "s", request, requester(worker))
    )
    return reply.get("out", reply.get("y"))


@pytest.mark.parametrize(
    "descriptor",
    [
        DEEP,
        DEEP.replace(max_steps=9),
        AUGRU.replace(hidden_size=40),
        DEEP.replace(
            output_layers=[{"type": "dense", "input_size": 24, "output_size": 3, "weight": "w1"}]
        ),
        DEEP.replace(
            output_layers=[{"type": "dense", "input_size": 24, "output_size": 300, "weight": "w1"}]
        ),
    ],
)
async def test_any_worker_steps_repeats_and_reads_with_the_same_bits(workers, descriptor):
    cell = await opened(workers[0], descriptor)
    inputs = factories.inputs(descriptor.replace(max_steps=None), steps=150, batch=1)
    inputs = {name: inputs[name] for name in ("x", "attention") if name in inputs}
    whole = factories.cell(cell.descriptor.replace(max_steps=None)).forward(**inputs).out[:, 0]
    rng = random.Random(0)
    start = 0
    for seq in range(1, 41):
        end = min(start + rng.choice([0, 1, 1, 2, 9]), len(whole))
        chunk = {name: array[start:end] for name, array in inputs.items()}
        for _ in range(2):
            assert_same_bits(await step(rng.choice(workers), seq=seq, **chunk), whole[start:end])
        read = await rng.choice(workers).streams.read("a", "s", ANYONE)
        latest = read.get("out", read.get("y", whole[:0]))
        assert_same_bits(latest, whole[:end][-1:])
        start = end


@pytest.mark.parametrize(
    ("model", "audio"),
    [
        (smoother(33), {"window": "hann", "input": "magnitude", "output": "mask"}),
        (smoother(64, 2), {}),
    ],
    ids=["enhancer", "detector"],
)
async def test_so_it_does_for_audio_streams_that_are_cut_and_end_apart(workers, model, audio):
    graph = graph_of(model, frame=64, hop=16, **audio)
    await workers[0].releases.put("a", graph.to_bytes())
    alone = {id: graph.stream() for id in "pqrs"}
    for id in alone:
        await workers[0].streams.open("a", id, OpenStream(), ANYONE)
    rng = random.Random(0)
    for seq in range(1, 33):
        ids = list(alone)
        lengths = [rng.choice([0, 1, 1, 5, 16, 20, 300]) for _ in ids]
        ends = [seq % 8 == 0 and id == ids[0] for id in ids]
        x = noise(300 * len(ids), seq).reshape(300, -1)
        expected = [
            alone[id].step(x[: lengths[row], row], end=ends[row]) for row, id in enumerate(ids)
        ]
        request = StepMany(
            streams=ids, x=x, seq=[seq] * len(ids), lengths=np.array(lengths), end=ends
        )
        for worker in rng.choices(workers, k=2):
            pending = await worker.steps.submit_many("a", request, requester(worker))
            reply = await worker.steps.reply(pending)
            assert not reply["errors"]
            for row, length in enumerate(reply["out_lengths"]):
                assert_same_bits(reply["out"][:length, row], expected[row])
        if ends[0]:
            del alone[ids[0]]
    assert not alone


async def test_audio_that_lost_a_race_leaves_nothing_in_the_padding(workers, monkeypatch):
    first, second, _ = workers
    graph = graph_of(smoother(64), frame=64, hop=16)
    await first.releases.put("a", graph.to_bytes())
    for id in "s", "long":
        await first.streams.open("a", id, OpenStream(), ANYONE)
    x = noise(128).reshape(64, 2)
    await step(first, x[:15])  # one more sample completes a hop
    commit_streams = first.store.commit_streams

    async def after_another_step(*arguments):
        monkeypatch.setattr(first.store, "commit_streams", commit_streams)
        await step(second, x[:1])
        return await commit_streams(*arguments)

    monkeypatch.setattr(first.store, "commit_streams", after_another_step)
    request = StepMany(streams=["s", "long"], x=x, seq="any", lengths=np.array([1, 64]))
    reply = await first.steps.reply(await first.steps.submit_many("a", request, requester(first)))
    assert (reply["seq"], reply["out_lengths"]) == ([3, 1], [0, 4])
    assert not reply["out"][:, 0].any()


async def test_a_worker_replays_only_what_it_missed_and_never_over_64_frames(workers, frames_run):
    first, second, third = workers
    y = (await opened(first)).forward(X).y[:, 0]
    turns = [(first, 40), (second, 1), (first, 1), (first, 22), (third, 1), (second, 1)]
    start = 0
    for worker, count in turns:
        assert_same_bits(await step(worker, X[start : start + count]), y[start : start + count])
        start += count
    assert frames_run == [40, *(40, 1), *(1, 1), 22, *(64, 1), 1]


async def test_a_step_stores_the_smaller_of_its_state_and_its_inputs(workers):
    worker = workers[0]
    await opened(worker, factories.descriptor("gru", 4, 16))
    sizes = []
    for t in range(6):
        await step(worker, np.ones((1, 1, 4), np.float32) * t)
        (record,) = await worker.store.read_streams("a", [at("s", "")])
        sizes.append(len(record.pieces[-1]))
    assert sizes == [16, 16, 16, 64, 16, 16]


@pytest.mark.parametrize("other", [0, 1], ids=["the same worker", "another worker"])
async def test_the_state_of_a_step_that_was_not_committed_is_never_used(
    workers, monkeypatch, other
):
    async def refuse(*_):
        raise Problem("storage_full", "the disk is full")

    first = workers[0]
    y = (await opened(first)).forward(X).y[:, 0]
    with monkeypatch.context() as patch:
        patch.setattr(first.store, "commit_streams", refuse)
        with pytest.raises(Problem, match="full"):
            await step(first, -X[:1], 1)
    assert_same_bits(await step(workers[other], X[:1], 1), y[:1])
    assert_same_bits(await step(first, X[1:2], 2), y[1:2])


@pytest.mark.parametrize("kind", ["redis"])
async def test_a_state_from_a_past_that_the_store_has_lost_is_never_used(workers, redis):
    first, second, _ = workers
    cell = await opened(first)
    names = [f"{PREFIX}heads:a", f"{PREFIX}pieces:a"]
    dumps = list(map(redis.client.dump, names))
    await step(first, -X[:1], 1)
    for name, dump in zip(names, dumps, strict=True):  # as a standby that was behind
        redis.client.restore(name, 0, dump, replace=True)
    await step(second, X[:1], 1)
    assert_same_bits(await step(first, X[1:2], 2), cell.forward(X[:2]).y[1:, 0])

    await first.streams.close("a", "s", ANYONE)
    assert not redis.client.exists(*names)


@pytest.mark.parametrize("kind", ["embedded"])
async def test_cached_states_count_in_the_budget_and_give_way(workers, frames_run):
    worker = workers[0]
    y = (await opened(worker)).forward(X).y[:, 0]
    await step(worker, X[:3])
    budget = worker.budget
    assert budget.cached > 4 * 192

    requests = [Reservation(budget, "") for _ in range(budget.limit // 2**18)]
    assert not all(request.try_add(2**19) for request in requests)
    assert budget.cached > 0
    while requests[-1].try_add(2**9):
        pass
    assert budget.cached == 0
    for request in requests:
        request.release()
    assert_same_bits(await step(worker, X[3:4]), y[3:4])
    assert frames_run == [3, 3, 1]
