"""Short-lived tokens for one model, which a key's holder hands to browsers.

A token carries its own terms, signed by the secret of the key that made it. So every worker and
replica can check it without a shared table, and it dies with that secret.

    token~KEY_NAME~MODEL~SPACE~EXPIRY~SIGNATURE

No name holds a `~`, and a WebSocket's subprotocol may hold all these characters.
"""

import hashlib
import hmac
import re
import time
from collections import defaultdict
from collections.abc import Iterable
from functools import cache

from rnnserve.support.keys import Caller, Key
from rnnserve.wire.problems import Problem

TOKEN_PREFIX = b"token~"

_TOKEN = re.compile(
    rb"(?P<terms>token~(?P<name>[\w.-]*)~(?P<model>[\w.-]+)~(?P<space>[0-9a-f]{32})"
    rb"~(?P<expiry>\d+\.\d+))~(?P<signature>[0-9a-f]{64})"
)


def make_token(key: Key, model: str, space: str, expires_at: float) -> str:
    secret, holder = key
    space_id = hashlib.sha256(space.encode()).hexdigest()[:32]  # a space may be named for a user
    terms = TOKEN_PREFIX + f"{holder.name}~{model}~{space_id}~{expires_at:.3f}".encode()
    return (terms + b"~" + _signature(secret, terms)).decode()


class TokenChecker:
    def __init__(self, keys: Iterable[Key]) -> None:
        self._secrets: dict[bytes, list[bytes]] = defaultdict(list)  # by their key's name
        for secret, holder in keys:
            self._secrets[holder.name.encode()].append(secret)

    def holder(self, token: bytes) -> Caller:
        match = _TOKEN.fullmatch(token)
        if match is None or not self._is_signed(match):
            raise Problem("unauthorized", "the token is not valid, or its key has been removed")
        if float(match["expiry"]) <= time.time():
            raise Problem("unauthorized", "the token has expired")
        name, model, space = map(bytes.decode, match.group("name", "model", "space"))
        return Caller(name, is_admin=False, space=space, model=model)

    def _is_signed(self, token: re.Match[bytes]) -> bool:
        return any(
            hmac.compare_digest(token["signature"], _signature(secret, token["terms"]))
            for secret in self._secrets.get(token["name"], ())
        )


def _signature(secret: bytes, terms: bytes) -> bytes:
    return hmac.digest(_signing_key(secret), terms, "sha256").hex().encode()


@cache
def _signing_key(secret: bytes) -> bytes:
    """Slow on purpose, since whoever has a token can test guesses at the secret against it."""
    return hashlib.scrypt(secret, salt=b"rnnserve tokens", n=2**13, r=8, p=1, dklen=32)
