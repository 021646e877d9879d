"""Named keys, and who a caller is."""

import re
from collections.abc import Iterator
from typing import NamedTuple

# A name must fit a stream's record, and a secret an HTTP header.
_ENTRY = re.compile(r"([A-Za-z0-9][A-Za-z0-9._-]{0,63}):(admin|inference):([!-~]+)")


class Caller(NamedTuple):
    name: str
    is_admin: bool

    def oversees(self, owner: str) -> bool:
        """Whether it may list, read, fork and close a stream. Only the owner steps one."""
        return self.is_admin or self.name == owner


ANYONE = Caller("", is_admin=True)  # where the server has no keys

Key = tuple[bytes, Caller]


def parse_keys(text: str, source: str) -> Iterator[Key]:
    """Entries of NAME:ROLE:SECRET between commas or lines. Lines that begin with # are comments."""
    lines = [line for line in text.splitlines() if not line.lstrip().startswith("#")]
    entries = [entry for part in ",".join(lines).split(",") if (entry := part.strip())]
    if not entries:  # or a secret that failed to mount would leave the server open
        raise ValueError(f"{source} holds no key")
    for number, entry in enumerate(entries, 1):
        if not (match := _ENTRY.fullmatch(entry)):
            raise ValueError(  # without the entry, which holds a secret
                f"entry {number} of {source} must be NAME:ROLE:SECRET, with a name of up to 64 "
                "letters, digits and ._-, the role admin or inference, and a secret in ASCII"
            )
        name, role, secret = match.groups()
        yield secret.encode(), Caller(name, is_admin=role == "admin")


def check_distinct(keys: list[Key]) -> None:
    """A name may have several secrets, so that one can be replaced without losing its streams."""
    callers: dict[bytes, Caller] = {}
    for secret, caller in keys:
        if (other := callers.setdefault(secret, caller)) != caller:
            raise ValueError(f"the keys {other.name!r} and {caller.name!r} have the same secret")
