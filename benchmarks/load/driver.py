"""Requests on raw sockets, from a client that is light enough to leave the limit to the server.

wrk cannot count a `seq` per connection, and does not speak WebSocket.
"""

import heapq
import select
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np


class Traffic(NamedTuple):
    port: int
    requests: Sequence[Iterator[bytes]]  # for each connection
    body_of: Callable[[bytes], bytes | None]  # None while a reply is incomplete; raises on errors
    handshake: bytes = b""


class Run(NamedTuple):
    per_second: float
    latencies: np.ndarray  # seconds
    first_body: bytes


def _connect(
    traffic: Traffic, stack: ExitStack
) -> tuple[select.epoll, dict[int, tuple[socket.socket, Iterator[bytes]]]]:
    poll = stack.enter_context(select.epoll())
    connections = {}
    for requests in traffic.requests:
        link = stack.enter_context(socket.create_connection(("127.0.0.1", traffic.port)))
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if traffic.handshake:
            link.sendall(traffic.handshake)
            if not (reply := link.recv(4096)).startswith(b"HTTP/1.1 101"):
                raise RuntimeError(f"the handshake failed: {reply!r}")
        poll.register(link, select.EPOLLIN)
        connections[link.fileno()] = link, requests
    return poll, connections


def drive(traffic: Traffic, seconds: float) -> Run:
    """Keep one request in flight on each connection, until time or its requests run out."""
    clock, body_of = time.perf_counter, traffic.body_of
    latencies, first_body = [], None
    with ExitStack() as stack:
        poll, connections = _connect(traffic, stack)
        start = clock()
        sent_at, received = {}, dict.fromkeys(connections, b"")
        for number, (link, requests) in connections.items():
            sent_at[number] = clock()
            link.sendall(next(requests))
        while sent_at:
            for number, _ in poll.poll():
                link, requests = connections[number]
                if not (data := link.recv(65536)):
                    raise RuntimeError("the server closed a connection")
                if (body := body_of(data := received[number] + data)) is None:
                    received[number] = data
                    continue
                received[number], first_body, now = b"", first_body or body, clock()
                latencies.append(now - sent_at.pop(number))
                if now - start < seconds and (request := next(requests, None)):
                    sent_at[number] = now
                    link.sendall(request)
        return Run(len(latencies) / (clock() - start), np.array(latencies), first_body or b"")


def pace(traffic: Traffic, period: float, seconds: float) -> np.ndarray:
    """The latencies of a request every `period` on each connection, at random phases.

    A latency counts from when the request was due, so a late reply also delays those behind it.
    """
    clock, latencies = time.perf_counter, []
    with ExitStack() as stack:
        poll, connections = _connect(traffic, stack)
        start = clock() + 0.1  # once the server has accepted them all
        phases = np.random.default_rng(0).uniform(0, period, len(connections)).tolist()
        idle = sorted((start + phase, n) for phase, n in zip(phases, connections, strict=True))
        due_at, received = {}, dict.fromkeys(connections, b"")
        while idle or due_at:
            if idle and idle[0][0] <= clock():
                due, number = heapq.heappop(idle)
                link, requests = connections[number]
                due_at[number] = due
                link.sendall(next(requests))
            else:  # epoll's own timeout is in whole milliseconds
                select.select([poll], [], [], max(0, idle[0][0] - clock()) if idle else None)
            for number, _ in poll.poll(0):
                if not (data := connections[number][0].recv(65536)):
                    raise RuntimeError("the server closed a connection")
                received[number] += data
                if traffic.body_of(received[number]) is not None:
                    received[number], due, now = b"", due_at.pop(number), clock()
                    latencies.append(now - due)
                    if now - start < seconds:
                        heapq.heappush(idle, (due + period, number))
    return np.array(latencies)
