"""Random histories of streams and weights, held against one forward over each stream's input."""

import random
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pytest

import rnncell
from tests import factories
from tests.service.api import ENCODINGS, assert_same_bits, ok, refused
from tests.service.test_streams import sweep

DESCRIPTORS = [
    factories.descriptor("lstm", 3, 5, num_layers=2),
    factories.descriptor(
        "gru",
        3,
        5,
        output_layers=[{"type": "dense", "input_size": 5, "output_size": 2, "weight": "o"}],
    ),
]
IDS = list("pqrstu")


@dataclass
class Stream:
    cell: rnncell.Cell
    x: np.ndarray  # all that it and its ancestors were given
    seq: int = 0
    latest: int = 0  # the length of its latest chunk

    def expected(self):
        return self.cell.forward(self.x[:, None]).out[len(self.x) - self.latest :, 0]

    def take(self, chunk):
        self.x, self.seq, self.latest = np.concatenate([self.x, chunk]), self.seq + 1, len(chunk)


class History:
    def __init__(self, start_app, descriptor, seed):
        self.random, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.start_app, self.descriptor, self.streams = start_app, descriptor, {}
        self.output = "out" if descriptor.output_layers else "y"
        self.api = start_app()
        self.latest_versions = []
        self.swap(None)

    def chunk(self, *streams):
        steps = self.random.choice([0, 1, 1, 2, 3, 5, 6, 20])
        return self.numbers.standard_normal((steps, *streams, 3), np.float32)

    def swap(self, _):
        self.cell = self.api.serve("a", self.descriptor, seed=self.random.randrange(8))
        earlier = [each for each in self.latest_versions if each != self.cell.version]
        self.latest_versions = [*earlier[-4:], self.cell.version]

    def restart(self, _):
        self.api = self.start_app()

    def collect(self, _):
        sweep(self.api)
        used = {*self.latest_versions, *(stream.cell.version for stream in self.streams.values())}
        assert set(ok(self.api.get("a"))["versions"]) == used

    def open(self, id):
        parent = self.random.choice([None, *self.streams])
        response = self.api.open("a", id, fork_of=parent)
        if id in self.streams:
            refused(response, 409, "stream_exists")
            return
        fresh = Stream(self.cell, np.empty((0, 3), np.float32))
        self.streams[id] = replace(self.streams.get(parent, fresh), seq=0)
        assert ok(response)["version"] == self.streams[id].cell.version

    def close(self, id):
        status = 204 if self.streams.pop(id, None) else 404
        assert self.api.delete(f"a/streams/{id}").status_code == status

    def step(self, id):
        if (stream := self.streams.get(id)) is None:
            refused(self.api.step("a", id, self.chunk(), 1), 404, "stream_not_found")
            return
        stream.take(self.chunk())
        self.retry(id)

    def retry(self, id):
        if (stream := self.streams.get(id)) and stream.seq:
            chunk, encoding = (
                stream.x[len(stream.x) - stream.latest :],
                self.random.choice(ENCODINGS),
            )
            reply, expected = (
                ok(self.api.step("a", id, chunk, stream.seq, encoding)),
                stream.expected(),
            )
            assert reply["seq"] == stream.seq
            assert_same_bits(np.reshape(reply[self.output], expected.shape), expected)

    def skip(self, id):
        if stream := self.streams.get(id):
            response = self.api.step("a", id, self.chunk(), stream.seq + 2)
            assert refused(response, 409, "seq_conflict")["seq"] == stream.seq

    def step_many(self, _):
        ids = self.random.sample(IDS, 4)
        x, streams = self.chunk(4), [self.streams.get(id) for id in ids]
        lengths = [self.random.randint(0, len(x)) for _ in ids]
        seqs = [stream.seq + 1 if stream else 1 for stream in streams]
        reply = ok(self.api.step_many("a", ids, x, seqs, lengths=lengths))
        assert reply["seq"] == [seq if s else None for seq, s in zip(seqs, streams, strict=True)]
        for i, stream in enumerate(streams):
            if stream:
                stream.take(x[: lengths[i], i])
                assert_same_bits(reply[self.output][: lengths[i], i], stream.expected())


ACTIONS = {"step": 60, "retry": 30, "step_many": 30, "open": 30, "skip": 10, "close": 10}
ACTIONS |= {"swap": 8, "collect": 8, "restart": 1}


@pytest.mark.parametrize("store", ["embedded", pytest.param("redis", marks=pytest.mark.slow)])
@pytest.mark.parametrize(("seed", "descriptor"), list(enumerate(DESCRIPTORS * 2)))
def test_any_history_equals_forward(request, start_app, seed, descriptor, store):
    if store == "redis":
        start_app = partial(start_app, store=request.getfixturevalue("redis").url)
    history = History(start_app, descriptor, seed)
    for action in history.random.choices(list(ACTIONS), list(ACTIONS.values()), k=300):
        getattr(history, action)(history.random.choice(IDS))
