"""The console's files, which need no key, and what it asks of the server as it starts."""

from pathlib import Path

from fastapi import Response

from rnncell.graphs.audio.shipped import SHIPPED_DESCRIPTORS
from rnnserve.http.routes.openapi import Admitted
from rnnserve.wire.problems import Problem

_MEDIA_TYPES = {
    ".css": "text/css",
    ".html": "text/html",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}

# Only this server's own files run, and no script can turn a text into markup.
_POLICY = [
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "img-src 'self'",
    "connect-src 'self'",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    "require-trusted-types-for 'script'",
    "trusted-types 'none'",
]

_HEADERS = {
    "cache-control": "no-cache",
    "content-security-policy": "; ".join(_POLICY),
    "referrer-policy": "no-referrer",
    "x-content-type-options": "nosniff",
}

# Read once, so that no request's path ever reaches the file system.
_STATIC = Path(__file__).with_name("static")
_FILES = {
    path.relative_to(_STATIC).as_posix(): path.read_bytes()
    for path in _STATIC.rglob("*")
    if path.suffix in _MEDIA_TYPES
}


async def home() -> Response:
    return await static_file("index.html")


async def static_file(file: str) -> Response:
    if file not in _FILES:
        raise Problem("not_found", f"the console has no file {file!r:.200}")
    return Response(_FILES[file], media_type=_MEDIA_TYPES[Path(file).suffix], headers=_HEADERS)


async def setup(request: Admitted) -> Response:
    """Whether to ask for a key, and the shipped descriptors, which the form for uploads offers."""
    descriptors = {name: each.stated_fields() for name, each in SHIPPED_DESCRIPTORS.items()}
    needs_key = bool(request.service.settings.all_keys())
    return await request.reply({"needs_key": needs_key, "descriptors": descriptors})


async def caller(request: Admitted) -> Response:
    """Whose key this is."""
    return await request.reply({"name": request.caller.name, "is_admin": request.caller.is_admin})
