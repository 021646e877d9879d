"""One budget covers a worker's weights and all that its requests hold."""

import asyncio
import tracemalloc

import numpy as np
import pytest

from rnnserve.http import request as http_request
from rnnserve.support import machine
from rnnserve.support.resources import budget
from rnnserve.support.resources.budget import MemoryBudget, Reservation
from rnnserve.support.settings import GIB, MIB, Settings
from rnnserve.wire.problems import Problem
from tests import factories
from tests.engine.cases import dense
from tests.service.api import ENCODINGS, JSON, ok, refused

TWO_KEYS = "ann:inference:a,bob:inference:b"


def new_budget(**settings):
    return MemoryBudget(Settings(max_memory_bytes=160 * MIB, **settings))


def holding(budget, owner, size):
    memory = Reservation(budget, owner)
    memory.add_now(size)
    return memory


def code_of_adding(budget, owner, size):
    try:
        holding(budget, owner, size).release()
    except Problem as problem:
        return problem.code
    return "ok"


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/", {"memory.max": 2**28}),
        ("0::/pod/app", {"pod/app/memory.max": "max", "pod/memory.max": 2**28}),
        ("4:memory:/docker/a\n3:cpu:/", {"memory/docker/a/memory.limit_in_bytes": 2**28}),
        ("4:memory:/docker/a", {"memory/memory.limit_in_bytes": 2**28}),
    ],
)
def test_the_containers_limit_is_found(tmp_path, membership, files):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert machine.memory_bytes(tmp_path) == 2**28


def test_the_default_budget_is_a_workers_part_of_the_limit(monkeypatch):
    monkeypatch.setattr(machine, "memory_bytes", lambda: 4 * GIB)
    assert Settings().memory_budget() == 2816 * MIB
    assert Settings(workers=2).memory_budget() == 1280 * MIB


def test_what_can_never_fit_differs_from_what_does_not_fit_now():
    shared = new_budget()
    assert code_of_adding(shared, "", 151 * MIB) == "limit_exceeded"
    large = holding(shared, "", 150 * MIB)
    assert code_of_adding(shared, "", MIB) == "overloaded"
    assert code_of_adding(shared, "", 1000) == "ok"  # small requests have room of their own
    large.release()
    shared.set_weights(80 * MIB)
    assert code_of_adding(shared, "", 76 * MIB) == "limit_exceeded"
    assert code_of_adding(shared, "", 75 * MIB) == "ok"


def test_a_key_above_its_share_leaves_memory_for_the_others():
    shared = new_budget(keys=TWO_KEYS)
    holding(shared, "ann", 110 * MIB)
    assert code_of_adding(shared, "ann", MIB) == "overloaded"
    assert code_of_adding(shared, "bob", 40 * MIB) == "ok"


@pytest.mark.anyio
async def test_a_request_waits_briefly_and_the_key_that_holds_least_goes_first(monkeypatch):
    monkeypatch.setattr(budget, "PATIENCE", 0.05)
    shared = new_budget()
    holding(shared, "ann", 50 * MIB)
    ending = holding(shared, "carl", 100 * MIB)
    waits = [Reservation(shared, owner).add(60 * MIB) for owner in ("ann", "bob")]
    outcomes = asyncio.gather(*waits, return_exceptions=True)
    await asyncio.sleep(0)
    ending.release()
    anns, bobs = await outcomes
    assert (anns.code, bobs) == ("overloaded", None)
    assert shared.used == 110 * MIB


@pytest.mark.anyio
async def test_only_so_many_wait_for_memory_and_another_key_still_may():
    shared = new_budget()
    ending = holding(shared, "ann", 150 * MIB)
    owners = 1000 * ["ann"] + ["bob"]
    waits = [asyncio.create_task(Reservation(shared, owner).add(MIB)) for owner in owners]
    await asyncio.sleep(0)
    refusals = [wait.exception().code for wait in waits if wait.done()]
    assert refusals == (1000 - 128) * ["overloaded"]
    ending.release()
    await asyncio.gather(*waits[:128], waits[-1])


@pytest.mark.parametrize("path", ["/v1/cells", "/metrics"])
def test_a_large_answer_to_a_query_needs_room(start_app, monkeypatch, path):
    monkeypatch.setattr(http_request, "UNCOUNTED_BYTES", 100)
    api = start_app(max_memory_bytes=160 * MIB)
    api.serve("a")
    assert api.http.get(path).status_code == 200
    shared = api.http.app_state["service"].budget
    Reservation(shared, "").keep(160 * MIB)  # as replies do that nobody reads
    refused(api.http.get(path), 503, "overloaded", "max_memory_bytes")
    assert api.http.get("/readyz").status_code == 200


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_a_tiny_request_for_huge_results_is_refused(start_app, encoding):
    api = start_app(max_memory_bytes=512 * MIB)
    api.serve("a", factories.descriptor("lstm", 16, 128))
    x = {"shape": [0, 2**20, 16], "dtype": "float32", "data": "" if encoding == JSON else b""}
    refused(api.forward("a", encoding, x=x), 422, "limit_exceeded", "max_memory_bytes")


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("call", ["forward", "gates", "narrow", "backward", "step", "download"])
def test_a_request_takes_no_more_than_it_reserved_and_gives_it_all_back(
    api, monkeypatch, encoding, call
):
    width = 500 if call == "download" else 16
    descriptor = factories.descriptor("lstm", 5, width, output_layers=[dense(width, 200)])
    version = api.serve("a", descriptor).version
    ok(api.open("a", "s"))
    x = factories.inputs(descriptor, steps=3000, batch=1)["x"]
    codes = {"dtype": "uint8", "scale": 100}
    request = {
        "forward": lambda: api.forward("a", encoding, x=x),
        "gates": lambda: api.forward("a", encoding, x=x, outputs=["out", "gate_f", "c"]),
        "narrow": lambda: api.forward("a", encoding, x=x, output_dtype=codes),
        "backward": lambda: api.send("POST", "a/backward", {"x": x, "version": version}, encoding),
        "step": lambda: api.step("a", "s", x[:, 0], "any", encoding),
        "download": lambda: api.http.get("/v1/cells/a/weights", headers={"accept": encoding}),
    }[call]
    assert request().is_success
    shared = api.http.app_state["service"].budget
    peaks = []
    keep = Reservation.keep

    def watched(memory, size):  # which is first called once the reply is encoded
        peaks.append((memory.size, tracemalloc.get_traced_memory()[1]))
        keep(memory, size)

    monkeypatch.setattr(Reservation, "keep", watched)
    tracemalloc.start()
    try:
        assert request().is_success
    finally:
        tracemalloc.stop()
    reserved, taken = peaks[0]
    assert taken <= reserved + 2 * MIB  # the client's own copies are in `taken`
    assert shared.used == 0


def test_weights_take_their_part_of_the_budget(start_app):
    api = start_app(max_memory_bytes=32 * MIB)
    descriptor = factories.descriptor("rnn", 512, 512)  # 2 MiB, and as much again packed
    x = np.zeros((600, 1, 512), np.float32)
    api.serve("m0", descriptor)
    ok(api.forward("m0", x=x))
    for number in range(1, 6):
        data = api.serve(f"m{number}", descriptor).to_bytes()
    refused(api.forward("m0", x=x), 422, "limit_exceeded", "max_memory_bytes")
    refused(api.put_file("more", data), 422, "limit_exceeded", "max_memory_bytes")
    for number in range(1, 6):
        api.delete(f"m{number}")
    ok(api.forward("m0", x=x))


def test_stored_weights_are_served_even_if_the_budget_has_shrunk(start_app):
    descriptor = factories.descriptor("rnn", 512, 512)
    start_app().serve("a", descriptor)
    api = start_app(max_memory_bytes=4 * MIB)
    ok(api.forward("a", x=np.zeros((2, 1, 512), np.float32)))
