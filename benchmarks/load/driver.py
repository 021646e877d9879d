"""A closed loop of requests on raw sockets, light enough that the server sets the pace.

wrk cannot count a `seq` per connection, and does not speak WebSocket.
"""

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


def drive(traffic: Traffic, seconds: float) -> Run:
    """Keep one request in flight on each connection, until time or its requests run out."""
    clock, body_of = time.perf_counter, traffic.body_of
    latencies, first_body = [], None
    with ExitStack() as stack:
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
