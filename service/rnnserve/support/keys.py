"""Named keys, and who a caller is. No error here quotes an entry, which holds a secret."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from rnnserve.wire.quotes import unquoted

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}")  # fits a stream's record
_SECRET = re.compile(r"[!-~]+")  # fits an HTTP header
_ROLES = "admin", "inference"


class Caller(NamedTuple):
    """The holder of a key, or of a token that the key has made."""

    name: str  # the key's, against whose shares the caller counts
    is_admin: bool
    space: str = ""  # of a token's stream ids: 32 hex digits. A key's own ids are in ""
    model: str | None = None  # the only one that a token may use


ANYONE = Caller("", is_admin=True)  # where the server has no keys

Key = tuple[bytes, Caller]  # a secret, and who holds it


def read_keys(admin_key: str | None, keys: str | None, keys_file: Path | None) -> list[Key]:
    """The keys that the three settings give. One that is set must give at least one key."""
    found = []
    if admin_key is not None:
        secret = unquoted(admin_key)
        if not secret:
            raise ValueError("RNNSERVE_ADMIN_KEY is blank")
        found.append((secret.encode(), Caller("admin", is_admin=True)))
    if keys is not None:
        found += _parse(keys, "RNNSERVE_KEYS")
    if keys_file is not None:
        found += _parse(_read_file(keys_file), str(keys_file))
    _check_distinct(found)
    return found


def _read_file(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except UnicodeError:
        raise ValueError(f"{path} is not UTF-8 text: save the keys file as UTF-8") from None
    except OSError as error:
        raise ValueError(f"RNNSERVE_KEYS_FILE cannot be read: {error}") from None


def _parse(text: str, source: str) -> Iterator[Key]:
    entries = list(_entries(text))
    if not entries:  # or a secret that failed to mount would leave the server open
        raise ValueError(f"{source} holds no key")
    for number, entry in enumerate(entries, 1):
        name, _, rest = entry.partition(":")
        role, _, secret = rest.partition(":")
        name, role, secret = map(unquoted, (name, role, secret))
        if not (_NAME.fullmatch(name) and role in _ROLES and _SECRET.fullmatch(secret)):
            raise ValueError(
                f"entry {number} of {source} must be NAME:ROLE:SECRET, with a name of up to 64 "
                "letters, digits and ._-, the role admin or inference, and a secret in ASCII "
                "without spaces or commas"
            )
        yield secret.encode(), Caller(name, is_admin=role == "admin")


def _entries(text: str) -> Iterator[str]:
    """Commas and line breaks separate entries. A line that begins with # is a comment."""
    for line in map(unquoted, unquoted(text).splitlines()):
        if not line.startswith("#"):
            yield from filter(None, map(unquoted, line.split(",")))


def _check_distinct(keys: list[Key]) -> None:
    """A secret has one holder. A name may have several secrets, so that one can be replaced."""
    holders: dict[bytes, Caller] = {}
    for secret, caller in keys:
        first = holders.setdefault(secret, caller)
        if first != caller:
            raise ValueError(f"the keys {first.name!r} and {caller.name!r} have the same secret")
