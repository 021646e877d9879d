"""The server's side of one connection, on a socket that the test plays."""

import asyncio
import re

from uvicorn.server import ServerState
from websockets.frames import Frame

from rnnserve.http import server
from rnnserve.support.settings import Settings

HANDSHAKE = (
    b"GET /v1/cells/a/ws HTTP/1.1\r\nHost: localhost\r\nUpgrade: websocket\r\n"
    b"Connection: Upgrade\r\nSec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n"
    b"Sec-WebSocket-Version: 13\r\n\r\n"
)


def frame(opcode, data=b"", fin=True):
    return Frame(opcode, data, fin).serialize(mask=True)


class Link(asyncio.Transport):
    """Made as the server makes it. With `reads` off, the client leaves everything unsent."""

    def __init__(self, app, state=(), **settings):
        super().__init__()
        self.written = bytearray()
        self.reads = True
        self.unsent = 0
        self.pauses = 0
        self.is_paused = False
        self.is_closed = False
        self.is_aborted = False
        self.server = ServerState()
        config = server.configuration(Settings(**settings), lambda: app)
        config.load()
        self.connection = config.http_protocol_class(
            config=config, server_state=self.server, app_state=dict(state)
        )
        self.connection.connection_made(self)

    def send(self, data):
        self.connection.data_received(data)

    async def idle(self):
        """Wait for every handler to end."""
        await asyncio.sleep(0)
        while self.server.tasks:
            await asyncio.wait_for(asyncio.gather(*self.server.tasks), 10)
            await asyncio.sleep(0)  # for their callbacks

    def statuses(self):
        return list(map(int, re.findall(rb"HTTP/1.1 (\d+)", self.written)))

    def read_all(self):
        self.reads = True
        self.unsent = 0
        self.connection.resume_writing()

    # asyncio.Transport

    def write(self, data):
        self.written += data
        if not self.reads:
            self.unsent += len(data)
            if self.unsent > self._high:
                self.connection.pause_writing()

    def set_write_buffer_limits(self, high):
        self._high = high

    def get_write_buffer_size(self):
        return self.unsent

    def pause_reading(self):
        self.pauses += 1
        self.is_paused = True

    def resume_reading(self):
        self.is_paused = False

    def is_closing(self):
        return self.is_closed

    def close(self):
        if not self.is_closed:
            self.is_closed = True
            asyncio.get_running_loop().call_soon(self.connection.connection_lost, None)

    def abort(self):
        self.is_aborted = True
        self.close()
