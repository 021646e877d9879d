"""A stream's address within its cell: its id, a space character, and the name of its holder.

A holder has ids of its own. It is a key, named as that is, or a token, named KEY/SPACE.
A space sorts before every character of an id, so addresses are in the order of their ids.
"""

from rnnserve.support.keys import Caller

UNKNOWN_HOLDER = "?"  # of the ids that the first release remembered as expired
LAST_HOLDER = "~"  # sorts after every holder


def holder_for(caller: Caller) -> str:
    return f"{caller.name}/{caller.space}" if caller.space else caller.name


def address_of(id: str, holder: str) -> str:
    return f"{id} {holder}"


def addresses_of(ids: list[str], holder: str) -> list[str]:
    ending = address_of("", holder)
    return [id + ending for id in ids]


def id_of(address: str) -> str:
    return address.partition(" ")[0]


def holder_of(address: str) -> str:
    return address.partition(" ")[2]


def owner_of(address: str) -> str:
    """The key against whose share the stream counts."""
    return holder_of(address).partition("/")[0]
