"""The names of the keys, and the scripts that are made of the files in `lua/`."""

from importlib.resources import files

from rnnserve.stores.records import HEADER_SIZE
from rnnserve.stores.redis import seals
from rnnserve.stores.redis.link import Script
from rnnserve.stores.streams import REMEMBER_DAMAGED, REMEMBER_EXPIRED

PREFIX = "rnnserve:1.1:"

DAMAGED_SUFFIX = " damaged"  # after an id, among those that are remembered as expired

_FILES = "common.lua", "cells.lua", "streams.lua"
_DISPATCH = "return operations[ARGV[1]](unpack(ARGV, 2, 9))"


def key(kind: str, name: str) -> str:
    return f"{PREFIX}{kind}:{name}"


def _script(flags: str) -> Script:
    constants = {
        "PREFIX": PREFIX,
        "HEADER_SIZE": HEADER_SIZE,
        "REMEMBER_EXPIRED": REMEMBER_EXPIRED,
        "REMEMBER_DAMAGED": REMEMBER_DAMAGED,
        "SEAL": seals.FIELD_SUFFIX,
        "DAMAGED": DAMAGED_SUFFIX,
    }
    head = "".join(f"local {name} = {value!r}\n" for name, value in constants.items())
    body = "".join(files(__package__).joinpath("lua", name).read_text("utf-8") for name in _FILES)
    return Script(f"#!lua {flags}\n{head}{body}{_DISPATCH}")


# A full store refuses what would grow it. Live streams step on, and room can be made.
GROWING = _script("")
NOT_GROWING = _script("flags=allow-oom")
