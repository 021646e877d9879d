"""Accepting a WebSocket whose caller has been admitted."""

from collections.abc import Iterable
from contextlib import suppress

from starlette.types import Receive, Scope, Send

from rnnserve.http.access import SUBPROTOCOL_PREFIX
from rnnserve.http.access_log import REQUEST_ID
from rnnserve.support import logs

CLOSED = OSError, RuntimeError  # what `send` raises once either side has closed


async def accept(
    scope: Scope, receive: Receive, send: Send, headers: Iterable[tuple[bytes, bytes]] = ()
) -> None:
    # A browser that has offered a subprotocol hangs up unless one is chosen.
    offers = scope.get("subprotocols", ())
    tokens = [offer for offer in offers if offer.startswith(SUBPROTOCOL_PREFIX)]
    message = {
        "type": "websocket.accept",
        "subprotocol": tokens[0] if tokens else None,
        "headers": [(REQUEST_ID, logs.request_id.get()), *headers],
    }
    await receive()
    with suppress(*CLOSED):
        await send(message)
