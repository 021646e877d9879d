"""Who may ask for what. The gate puts every request and WebSocket through this."""

import re
from functools import lru_cache
from hashlib import sha256
from ipaddress import ip_address
from secrets import compare_digest
from urllib.parse import urlsplit

from rnnserve.support.keys import ANYONE, Caller
from rnnserve.support.problems import Problem
from rnnserve.support.settings import ENV_PREFIX, Settings, is_loopback

ASSETS = "/docs/assets"
PUBLIC = re.compile(
    rf"/|/healthz|/readyz|/v2/health/(?:live|ready)|/openapi\.json|/docs|{ASSETS}/[^/]+"
)

# All that the role `inference` may do. So a new route is an admin's until it is added here.
_INFERENCE = re.compile(
    r"\w+ /v1/cells/[^/]+/(?:streams(?:/.*)?|step|forward|ws|layouts(?:/.*)?)"
    r"|GET /v1/cells(?:/[^/]+)?"
    r"|\w+ /v2(?:/.*)?"
    r"|GET /metrics"
)


class Access:
    def __init__(self, settings: Settings) -> None:
        # By digest, so that the time of a look-up tells nothing of a secret.
        self._keys = {sha256(key[0]).digest(): key for key in settings.all_keys()}
        self.needs_key = bool(self._keys)
        self._names = {settings.host.lower(), *settings.allowed_hosts}
        self._is_our_host = lru_cache(64)(self._judge_host)

    def identify(self, method: str, path: str, headers: dict[bytes, bytes]) -> Caller:
        """The caller, if it may make this request."""
        if not self._keys:
            self._keep_web_pages_out(headers)
            return ANYONE
        caller = self._holder(headers.get(b"authorization", b""))
        if not caller.is_admin and not _INFERENCE.fullmatch(f"{method} {path}"):
            raise Problem("forbidden", f"this needs an admin key, which {caller.name!r} is not")
        return caller

    def _holder(self, authorization: bytes) -> Caller:
        scheme, _, given = authorization.partition(b" ")
        given = given.strip()
        secret, holder = self._keys.get(sha256(given).digest(), (b"", None))
        if not compare_digest(given, secret) or holder is None or scheme.lower() != b"bearer":
            raise Problem("unauthorized", "send a valid key as 'Authorization: Bearer KEY'")
        return holder

    def _keep_web_pages_out(self, headers: dict[bytes, bytes]) -> None:
        """A page reaches us under its own name, pointed at this machine, or from its own origin."""
        host = headers.get(b"host", b"localhost")  # which no browser leaves out
        if not self._is_our_host(host):
            raise Problem(
                "forbidden",
                f"a server without keys does not answer to {host.decode('latin-1')!r:.80}: "
                f"set a key, or add that name to {ENV_PREFIX}ALLOWED_HOSTS",
            )
        if (site := headers.get(b"sec-fetch-site")) is not None:
            is_foreign = site not in (b"same-origin", b"none")
        elif (origin := headers.get(b"origin")) is not None:
            # A proxy may have put our own address in Host, so the two need not be the same.
            authority = origin.partition(b"://")[2]
            is_foreign = authority != host and not self._is_local(_name_in(authority))
        else:
            return
        if is_foreign:
            raise Problem("forbidden", "a server without keys does not answer other sites' pages")

    def _judge_host(self, host: bytes) -> bool:
        name = _name_in(host)
        try:
            ip_address(name)  # unlike a name, it cannot be pointed elsewhere
        except ValueError:
            return self._is_local(name)
        return True

    def _is_local(self, name: str) -> bool:
        return is_loopback(name) or name in self._names


def _name_in(authority: bytes) -> str:
    try:
        return urlsplit("//" + authority.decode("ascii")).hostname or ""
    except ValueError:
        return ""
