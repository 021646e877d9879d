"""Two replicas behind HAProxy, while each part of the cluster is killed in turn."""

import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import numpy as np
import pytest

from tests.service.api import Api, assert_same_bits, ok, refused
from tests.service.cluster import PASSWORD, Haproxy
from tests.service.servers import new_http, wait_until
from tests.service.streamed import WIDTH, output, serve_cell, serve_graph, undisturbed

pytestmark = pytest.mark.slow

GROUPS = [1] * 8 + [24] * 8  # 200 streams, by caller; one alone takes the one-stream route
PATIENCE = 60  # seconds


class Caller:
    """Steps its streams until told to stop, and repeats whatever was not answered."""

    def __init__(self, api, ids, seed):
        self.api, self.ids, self.numbers = api, ids, np.random.default_rng(seed)
        self.x, self.y, self.failures = [], [], Counter()

    def insist(self, request, *args, **message):
        deadline = time.monotonic() + PATIENCE
        while time.monotonic() < deadline:
            try:
                response = request(*args, **message)
                reply = ok(response) if response.is_success else {"errors": {"": response.json()}}
                if not reply.get("errors"):
                    return reply
                for problem in reply["errors"].values():
                    assert problem["status"] in (502, 503), problem
                    self.failures[problem["code"]] += 1
            except httpx.TransportError:
                self.failures["connection"] += 1
            time.sleep(0.05)
        raise AssertionError(f"no answer, but {self.failures}")

    def run(self, stop):
        (self.version,) = {self.insist(self.api.open, "a", i, epoch=1)["version"] for i in self.ids}
        while not stop.wait(0.01):
            shape = self.numbers.integers(1, 5), len(self.ids), WIDTH
            x, seq = self.numbers.standard_normal(shape, np.float32), len(self.x) + 1
            if len(self.ids) == 1:
                y = output(self.insist(self.api.step, "a", self.ids[0], x[:, 0], seq))[:, None]
            else:
                seqs = [seq] * len(self.ids)
                y = output(self.insist(self.api.step_many, "a", self.ids, x, seqs))
            self.x.append(x)
            self.y.append(y)

    def check(self, model):
        assert self.version == model.version
        y, states = undisturbed(model, np.concatenate(self.x))
        assert_same_bits(np.concatenate(self.y), y)
        for i, id in enumerate(self.ids):
            stream = ok(self.api.get(f"a/streams/{id}"))
            assert stream["seq"] == len(self.x)
            for name, state in states.items():
                assert_same_bits(stream["states"][name], state[i])


@pytest.mark.parametrize("serve", [serve_cell, serve_graph])
def test_streams_come_through_every_failure_bit_for_bit(start_server, redis, tmp_path, serve):
    replicas = [start_server(store=redis.url) for _ in range(2)]
    addresses = {f"REPLICA_{i}": f"127.0.0.1:{r.port}" for i, r in enumerate(replicas, 1)}
    stop, running = threading.Event(), {}

    with ExitStack() as stack:
        proxy = stack.enter_context(Haproxy(tmp_path, **addresses))
        clients = stack.enter_context(ExitStack())  # which close once the threads have ended
        api = Api(clients.enter_context(new_http(proxy.url)))
        threads = stack.enter_context(ThreadPoolExecutor(2 * len(GROUPS)))
        stack.callback(stop.set)

        def join(model, groups):
            for size in groups:
                number, own = len(running), Api(clients.enter_context(new_http(proxy.url)))
                caller = Caller(own, [f"s{number}-{i}" for i in range(size)], seed=number)
                running[caller] = threads.submit(caller.run, stop), model

        def let_all_advance():
            for caller, (future, _) in running.items():
                wanted = len(caller.x) + 5
                wait_until(lambda: future.done() or len(caller.x) >= wanted)  # noqa: B023
                assert not future.done(), future.result()

        join(serve(api, 0), GROUPS)
        let_all_advance()
        for seed, replica in enumerate(replicas, 1):
            replica.kill()
            let_all_advance()
            replica.start()
            let_all_advance()
            model = serve(api, seed)
            x = np.ones((1, 1, WIDTH), np.float32)
            given = x if serve is serve_cell else x[0]
            for each in replicas:
                reply = ok(each.api.forward("a", x=given))
                assert_same_bits(output(reply), model.forward(given).out)
            join(model, [1, 4])
            let_all_advance()

        for _ in range(3):
            redis.kill()
            for each in api, *(replica.api for replica in replicas):
                refused(each.step("a", "s0-0", x[:, 0], "any"), 503, "store_unavailable")
            wait_until(lambda: all(caller.failures["store_unavailable"] for caller in running))
            redis.start()
            let_all_advance()

        stop.set()
        for caller, (future, model) in running.items():
            future.result()
            caller.check(model)

    for replica in replicas:
        assert PASSWORD not in (log := replica.log.read_text())
        assert "Traceback" not in log, log
