"""What web pages need: tokens, the cause of a refused socket, and the JavaScript client."""

import secrets
import time
from pathlib import Path

from fastapi import Response

from rnnserve.http.access import key_of
from rnnserve.http.routes import examples
from rnnserve.http.routes.openapi import Admitted, CellName, described, takes
from rnnserve.http.sockets.live import live_options
from rnnserve.support.tokens import make_token
from rnnserve.wire import replies
from rnnserve.wire.requests import NewToken

_MODULE = (Path(__file__).parents[1] / "static/rnnserve.js").read_bytes()


@described(response_model=replies.TokenInfo, openapi_extra=takes(NewToken, examples.NEW_TOKEN))
async def create_token(request: Admitted) -> Response:
    """Make a short-lived token for one model, to give to a browser in place of the key."""
    message = await request.read(NewToken)
    await request.service.catalogue.record(message.model)
    space = message.space or secrets.token_hex(16)
    expires_at = round(time.time() + message.ttl, 3)
    token = make_token(key_of(request.caller, request.headers), message.model, space, expires_at)
    reply = await request.reply({"token": token, "expires_at": expires_at, "space": space})
    reply.raw_headers.append((b"cache-control", b"no-store"))
    return reply


@described(response_model=replies.LiveInfo)
async def show_live(request: Admitted, name: CellName) -> Response:
    """What a live socket at this URL would take and give, or why it would be refused."""
    model = await request.service.live.admit(name, live_options(request), request.caller.name)
    info: replies.LiveInfo = {
        "version": model.served.version,
        "input_size": model.input_size,
        "output_size": model.output_size,
        "rate": model.audio.rate if model.audio else None,
        "hop": model.audio.hop if model.audio else None,
        "gives_samples": model.gives_samples,
    }
    return await request.reply(info)


async def module() -> Response:
    return Response(_MODULE, media_type="text/javascript", headers={"cache-control": "no-cache"})
