"""Reading the store's URL. No message quotes it, since it may hold a password."""

import logging
import re
from typing import Any
from urllib.parse import urlsplit

from redis.asyncio.connection import parse_url

from rnnserve.wire.problems import Problem

log = logging.getLogger(__name__)

_OPTIONS = {"client_name", "db", "password", "socket_keepalive", "username"}
_TLS_OPTIONS = {
    "ssl_ca_certs",
    "ssl_ca_path",
    "ssl_cert_reqs",
    "ssl_certfile",
    "ssl_check_hostname",
    "ssl_keyfile",
    "ssl_password",
}
# A URL that other programs share may hold these. They tune a client, and we tune our own.
_IGNORED_OPTIONS = {
    "decode_responses",
    "encoding",
    "health_check_interval",
    "max_connections",
    "protocol",
    "retry_on_error",
    "retry_on_timeout",
    "socket_connect_timeout",
    "socket_timeout",
    "timeout",
}
_FROM_ADDRESS = {"connection_class", "host", "path", "port"}


def connection_arguments(url: str) -> dict[str, Any]:
    """What redis-py needs in order to reach the store and log in."""
    try:
        parts = urlsplit(url)
        arguments: dict[str, Any] = dict(parse_url(url))
    except ValueError:
        raise malformed_url() from None
    if url.count("@") != parts.netloc.count("@"):  # a part of the password is in the address
        raise malformed_url()
    if parts.scheme != "unix" and not re.fullmatch(r"/?[0-9]*/?", parts.path):
        raise malformed_url()  # redis-py would use database 0

    allowed = _OPTIONS | _TLS_OPTIONS if parts.scheme == "rediss" else _OPTIONS
    unknown = arguments.keys() - _FROM_ADDRESS - allowed - _IGNORED_OPTIONS
    if unknown:
        raise Problem(
            "store_unavailable",
            f"a {parts.scheme}:// URL of the store cannot have the option {min(unknown)!r}; "
            f"it can have {', '.join(sorted(allowed))}",
        )
    for name in sorted(arguments.keys() & _IGNORED_OPTIONS):
        log.warning("the option %r in the store's URL is ignored", name)
        del arguments[name]
    return arguments


def malformed_url() -> Problem:
    return Problem(
        "store_unavailable",
        "the store must be 'embedded' or a URL like "
        "redis://[[USER]:PASSWORD@]HOST[:PORT][/DB][?OPTION=VALUE] (rediss:// for TLS), "
        "with any of / ? # [ ] % in the password percent-encoded",
    )
