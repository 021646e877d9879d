"""The service in a thread of this process, behind the sockets and protocols of a real server."""

import asyncio
import json
import socket
from contextlib import asynccontextmanager, contextmanager

import httpx
from starlette.testclient import TestClient
from uvicorn.server import ServerState
from websockets.sync.client import connect

from rnnserve.http import server


@contextmanager
def serving(settings, app):
    """An HTTP client of the app. Starlette's own only starts and stops it."""
    config = server.configuration(settings, lambda: app)
    config.load()
    with (
        TestClient(app, backend_options={"use_uvloop": True}) as owner,
        owner.portal.wrap_async_context_manager(_listening(config, owner.app_state)) as port,
        InProcessClient(port, owner.portal, owner.app_state) as client,
    ):
        yield client


@asynccontextmanager
async def _listening(config, app_state):
    """What `uvicorn.Server` does, less the fifth of a second that it sleeps at a stop."""
    state = ServerState()

    def accept():
        return config.http_protocol_class(config=config, server_state=state, app_state=app_state)

    listener = await asyncio.get_running_loop().create_server(accept, "127.0.0.1", 0)
    try:
        yield listener.sockets[0].getsockname()[1]
    finally:
        listener.close()
        for connection in list(state.connections):
            connection.transport.abort()
        await asyncio.wait_for(asyncio.gather(*state.tasks), 60)


class InProcessClient(httpx.Client):
    """`portal` runs calls on the service's loop, and `app_state["service"]` is the service."""

    def __init__(self, port, portal, app_state):
        url = f"http://127.0.0.1:{port}"
        super().__init__(base_url=url, timeout=300, trust_env=False, verify=False)
        self.port = port
        self.portal = portal
        self.app_state = app_state

    @contextmanager
    def websocket_connect(self, url, headers=()):
        """`url` gives the path. A header `host` replaces its host."""
        headers = dict(headers)
        if "authorization" in self.headers:
            headers["authorization"] = self.headers["authorization"]
        url = f"ws://{headers.pop('host', '127.0.0.1')}{httpx.URL(url).path}"
        link = socket.create_connection(("127.0.0.1", self.port))
        with link, connect(url, sock=link, additional_headers=headers, max_size=None) as websocket:
            yield WebSocketSession(websocket)


class WebSocketSession:
    def __init__(self, websocket):
        self._websocket = websocket
        self.send_text = self.send_bytes = websocket.send

    def send_json(self, message):
        self._websocket.send(json.dumps(message))

    def receive_bytes(self):
        return self._receive(bytes)

    def receive_json(self):
        return json.loads(self._receive(str))

    def _receive(self, kind):
        message = self._websocket.recv(300)
        assert isinstance(message, kind), message
        return message
