"""The shortcut takes and refuses the same frames as the general parser."""

import socket

import numpy as np
import pytest
from websockets.client import ClientProtocol
from websockets.frames import Close, Frame, Opcode
from websockets.uri import parse_uri

from rnnserve.http.connections.socket_protocol import WebSocketProtocol
from tests.service.live.sockets import END, open_socket, read_to_close
from tests.service.live.test_frames import X, expected


def masked(opcode, data, fin=True):
    return Frame(opcode, data, fin).serialize(mask=True)


def exchange(api, pieces):
    """The server's frames until it closes. It gets each piece in a read of its own."""
    client = ClientProtocol(parse_uri("ws://127.0.0.1/v1/cells/a/live"), max_size=None)
    client.send_request(client.connect())
    with socket.create_connection(("127.0.0.1", api.http.port), 60) as link:
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        link.sendall(b"".join(client.data_to_send()))
        while not client.events_received():
            client.receive_data(link.recv(4096))
        for piece in pieces:
            api.http.portal.call(link.sendall, piece)
        frames = []
        while not client.close_rcvd:
            data = link.recv(2**16)
            assert data
            client.receive_data(data)
            frames += client.events_received()
    return frames


def payloads(frames, opcode):
    return b"".join(frame.data for frame in frames if frame.opcode is opcode)


@pytest.mark.parametrize("size", [1, 3, 50, 10_000])
def test_fragments_pings_and_all_sizes_in_any_reads(api, size):
    cell = api.serve("a")
    x = X[:20, 0] if size < 100 else np.tile(X[:, 0], (8, 1))
    data = x.tobytes()
    wire = b"".join(
        [
            *(masked(Opcode.BINARY, data[i : i + 1]) for i in range(70)),
            masked(Opcode.BINARY, b""),
            masked(Opcode.BINARY, data[70:75], fin=False),
            masked(Opcode.PING, b"there?"),
            masked(Opcode.CONT, data[75:80]),
            masked(Opcode.BINARY, data[80:206]),
            masked(Opcode.BINARY, data[206:]),
            masked(Opcode.TEXT, END.encode()),
        ]
    )
    frames = exchange(api, [wire[i : i + size] for i in range(0, len(wire), size)])
    assert payloads(frames, Opcode.BINARY) == expected(cell, x)
    assert payloads(frames, Opcode.PONG) == b"there?"


def test_a_flood_of_single_bytes_loses_none(api):
    cell = api.serve("a")
    data = X[:, 0].tobytes()
    wire = b"".join(masked(Opcode.BINARY, data[i : i + 1]) for i in range(len(data)))
    frames = exchange(api, [wire + masked(Opcode.TEXT, END.encode())])
    assert payloads(frames, Opcode.BINARY) == expected(cell, X[:, 0])


@pytest.mark.slow
def test_a_flood_is_read_no_faster_than_it_is_parsed(api, monkeypatch):
    api.serve("a")
    held = []
    receive = WebSocketProtocol.data_received

    def watched(self, data):
        held.append(len(self._unparsed) + len(data))
        receive(self, data)

    monkeypatch.setattr(WebSocketProtocol, "data_received", watched)
    with open_socket(api, "a/live") as call:
        call.socket.sendall(masked(Opcode.BINARY, b"") * (2**21 // 6))
        call.send(END)
        assert read_to_close(call) == (b"", None, 1000)
    assert max(held) <= 2**19  # two reads


def test_frames_that_break_the_rules_close_the_socket(start_app):
    start_app().serve("a")
    api = start_app(max_body_bytes=100)
    frame = bytes(20)
    for wire, code in [
        (Frame(Opcode.BINARY, frame).serialize(mask=False), 1002),
        (masked(Opcode.BINARY, frame, fin=False) + masked(Opcode.BINARY, frame), 1002),
        (b"\xc2" + masked(Opcode.BINARY, frame)[1:], 1002),
        (masked(Opcode.BINARY, bytes(120)), 1009),
    ]:
        (close,) = exchange(api, [wire])
        assert Close.parse(close.data).code == code
