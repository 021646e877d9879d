"""Who may ask for what. The dispatcher puts every request and WebSocket through this."""

from enum import Enum, auto
from functools import lru_cache
from hashlib import sha256
from ipaddress import ip_address
from secrets import compare_digest
from urllib.parse import urlsplit

from rnnserve.support.keys import ANYONE, Caller, Key
from rnnserve.support.settings import ENV_PREFIX, Settings, is_loopback
from rnnserve.support.tokens import TOKEN_PREFIX, TokenChecker
from rnnserve.wire.problems import Problem


class Role(Enum):
    """The least that a route asks of its caller."""

    PUBLIC = auto()  # no key
    INFERENCE = auto()
    ADMIN = auto()


PUBLIC, INFERENCE, ADMIN = Role

SUBPROTOCOL_PREFIX = "bearer."  # of a token, since a browser's WebSocket can send no header

_NO_KEY: Key = b"", ANYONE  # signs the tokens of a server without keys
_SUBPROTOCOLS = b"sec-websocket-protocol"


class Access:
    def __init__(self, settings: Settings) -> None:
        # By digest, so that the time of a look-up tells nothing of a secret.
        self._keys = {sha256(key[0]).digest(): key for key in settings.all_keys()}
        self.needs_key = bool(self._keys)
        self._tokens = TokenChecker(settings.all_keys() or [_NO_KEY])
        self._origins = {origin.encode() for origin in settings.allowed_origins}
        self._names = {settings.host.lower(), *settings.allowed_hosts}
        self._is_our_host = lru_cache(64)(self._judge_host)

    def identify(self, headers: dict[bytes, bytes]) -> Caller:
        if self.needs_key:
            given = _bearer(headers)
            secret, holder = self._keys.get(sha256(given).digest(), (b"", None))
            if compare_digest(given, secret) and holder is not None:
                return holder
        else:
            self._keep_web_pages_out(headers)
            if b"authorization" not in headers and _SUBPROTOCOLS not in headers:
                return ANYONE
            given = _bearer(headers)

        token = given or _offered_token(headers)
        if token.startswith(TOKEN_PREFIX):
            return self._tokens.holder(token)
        if self.needs_key:
            raise Problem("unauthorized", "send a valid key as 'Authorization: Bearer KEY'")
        return ANYONE

    def _keep_web_pages_out(self, headers: dict[bytes, bytes]) -> None:
        """A page reaches us under its own name, pointed at this machine, or from its own origin."""
        host = headers.get(b"host", b"localhost")  # which no browser leaves out
        if not self._is_our_host(host):
            raise Problem(
                "forbidden",
                f"a server without keys does not answer to {host.decode('latin-1')!r:.80}: "
                f"set a key, or add that name to {ENV_PREFIX}ALLOWED_HOSTS",
            )
        site = headers.get(b"sec-fetch-site")
        origin = headers.get(b"origin")
        if site is not None:
            is_foreign = site not in (b"same-origin", b"none")
        elif origin is not None:
            # A proxy may have put our own address in Host, so the two need not be the same.
            authority = origin.partition(b"://")[2]
            is_foreign = authority != host and not self._is_local(_name_in(authority))
        else:
            return
        if is_foreign and origin not in self._origins:
            raise Problem(
                "forbidden",
                "a server without keys does not answer other sites' pages, "
                f"unless {ENV_PREFIX}ALLOWED_ORIGINS lists them",
            )

    def _judge_host(self, host: bytes) -> bool:
        name = _name_in(host)
        try:
            ip_address(name)  # unlike a name, it cannot be pointed elsewhere
        except ValueError:
            return self._is_local(name)
        return True

    def _is_local(self, name: str) -> bool:
        return is_loopback(name) or name in self._names


def key_of(caller: Caller, headers: dict[bytes, bytes]) -> Key:
    """The key with which this caller was identified."""
    return _NO_KEY if caller is ANYONE else (_bearer(headers), caller)


def _bearer(headers: dict[bytes, bytes]) -> bytes:
    scheme, _, given = headers.get(b"authorization", b"").partition(b" ")
    return given.strip() if scheme.lower() == b"bearer" else b""


def _offered_token(headers: dict[bytes, bytes]) -> bytes:
    prefix = SUBPROTOCOL_PREFIX.encode()
    for offer in map(bytes.strip, headers.get(_SUBPROTOCOLS, b"").split(b",")):
        if offer.startswith(prefix):
            return offer.removeprefix(prefix)
    return b""


def _name_in(authority: bytes) -> str:
    try:
        return urlsplit("//" + authority.decode("ascii")).hostname or ""
    except ValueError:
        return ""
