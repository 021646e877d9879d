"""Who gets a connection when `max_connections` is short."""

import contextlib

import pytest
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from rnnserve.http.connections import pool as pools
from tests.service.api import ok
from tests.service.test_connections import linked, problem_on

KEYS = "ann:inference:ann-1, bob:inference:bob-1, root:admin:root-1"


class Member:
    def __init__(self, pool, key=None, is_busy=False):
        self.is_busy = is_busy
        self.is_evicted = False
        pool.add(self)
        self.is_admitted = key is not None and pool.assign(self, key)
        if key is not None and not self.is_admitted:
            pool.remove(self)

    def evict(self):
        self.is_evicted = True


def held(members):
    return sum(member.is_admitted and not member.is_evicted for member in members)


def test_one_key_may_take_all_and_others_level_with_it():
    pool = pools.ConnectionPool(limit=12, spare=2)
    members = {}
    for key, shares in ("a", [12]), ("b", [6, 6]), ("c", [4, 4, 4]), ("a", [4, 4, 4]):
        members[key] = members.get(key, []) + [Member(pool, key) for _ in range(20)]
        assert list(map(held, members.values())) == shares


def test_an_idle_connection_goes_before_a_busy_one():
    pool = pools.ConnectionPool(limit=4, spare=2)
    first = [Member(pool, "a", is_busy) for is_busy in (True, False, True, True)]
    Member(pool, "b")
    assert [member.is_evicted for member in first] == [False, True, False, False]
    Member(pool, "b")
    assert [member.is_evicted for member in first] == [False, True, False, True]


def test_connections_without_a_key_go_first(monkeypatch):
    pool = pools.ConnectionPool(limit=4, spare=2)
    keyed = [Member(pool, "a") for _ in range(2)]
    anonymous = [Member(pool) for _ in range(10)]
    assert [member.is_evicted for member in anonymous] == [True] * 6 + [False] * 4

    monkeypatch.setattr(pools, "_GRACE", -1)
    keyed += [Member(pool, "a") for _ in range(2)]
    assert held(keyed) == 4
    assert sum(not member.is_evicted for member in anonymous) == 1


def test_a_proxys_connection_counts_for_its_latest_key():
    pool = pools.ConnectionPool(limit=2, spare=1)
    shared = Member(pool, "a")
    Member(pool, "a")
    assert pool.assign(shared, "b")
    assert not Member(pool, "b").is_admitted
    assert not Member(pool, "a").is_admitted


@pytest.mark.slow
def test_neither_idle_sockets_nor_one_key_shut_another_out(start_server):
    server = start_server(max_connections=6, keys=KEYS)
    headers = {"authorization": "Bearer root-1", "connection": "close"}
    cell = {"name": "a", "kind": "rnn", "input_size": 1, "hidden_size": 1}
    ok(server.api.http.post("/v1/cells", json=cell, headers=headers))
    listing = b"GET /v1/cells HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer %s\r\n\r\n"
    url = f"ws://127.0.0.1:{server.port}/v1/cells/a/ws"
    with contextlib.ExitStack() as stack:
        for _ in range(20):
            stack.enter_context(linked(server))
        anns = {"authorization": "Bearer ann-1"}
        sockets = [
            stack.enter_context(connect(url, additional_headers=anns, proxy=None)) for _ in range(6)
        ]
        with linked(server, listing % b"ann-1") as link:
            assert problem_on(link) == (503, "overloaded")

        for _ in range(3):
            assert stack.enter_context(linked(server, listing % b"bob-1")).recv(12)[9:] == b"200"
        with linked(server, listing % b"bob-1") as link:
            assert problem_on(link) == (503, "overloaded")
        with linked(server, b"GET /healthz HTTP/1.1\r\nHost: a\r\n\r\n") as link:
            assert link.recv(12) == b"HTTP/1.1 200"

        for socket in sockets[3:]:
            with pytest.raises(ConnectionClosed, match=r"1013.*max_connections"):
                socket.recv(10)
        for socket in sockets[:3]:
            socket.send("[]")
            assert "invalid_request" in socket.recv(10)
