"""The names of the keys, and the scripts that are made of the files in `lua/`."""

from importlib.resources import files

from rnnserve.stores.records import HEADER_SIZE, MOST_LOGGED_FRAMES, PIECES_AT
from rnnserve.stores.redis.link import Script
from rnnserve.stores.streams import REMEMBER_DAMAGED, REMEMBER_EXPIRED

PREFIX = "rnnserve:1.1:"

DAMAGED = "!"  # before an address, among those that are remembered as gone

_FILES = "common.lua", "cells.lua", "streams.lua", "format_1.lua"
_DISPATCH = "return operations[ARGV[1]](unpack(ARGV, 2, 10))"


def key(kind: str, name: str) -> str:
    return f"{PREFIX}{kind}:{name}"


def _script(flags: str) -> Script:
    constants = {
        "PREFIX": PREFIX,
        "HEADER_SIZE": HEADER_SIZE,
        "REMEMBER_EXPIRED": REMEMBER_EXPIRED,
        "REMEMBER_DAMAGED": REMEMBER_DAMAGED,
        "PIECES_AT": PIECES_AT,
        "MOST_PIECES": 1 + MOST_LOGGED_FRAMES,
        "DAMAGED": DAMAGED,
    }
    head = "".join(f"local {name} = {value!r}\n" for name, value in constants.items())
    body = "".join(files(__package__).joinpath("lua", name).read_text("utf-8") for name in _FILES)
    return Script(f"#!lua {flags}\n{head}{body}{_DISPATCH}")


# A full store refuses what would grow it. Open streams step on, and room can be made.
GROWING = _script("")
NOT_GROWING = _script("flags=allow-oom")
