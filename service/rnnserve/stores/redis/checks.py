"""Whether a Redis or Valkey server is set up to keep what it acknowledges."""

import logging
from contextlib import suppress

from rnnserve.stores.redis.link import Denied, Link
from rnnserve.support.settings import ENV_PREFIX
from rnnserve.wire.problems import Problem

log = logging.getLogger(__name__)

_WHOLE = {"maxmemory-policy": "noeviction", "cluster-enabled": "no"}
_DURABLE = {"appendonly": "yes", "appendfsync": "always", "no-appendfsync-on-rewrite": "no"}
_OLDEST = 7  # whose scripts declare flags


async def check(link: Link, *, allow_lossy: bool) -> None:
    info = await read_info(link)
    if int((release := info.get("redis_version", f"{_OLDEST}")).partition(".")[0]) < _OLDEST:
        detail = f"the store is Redis {release}; it must be Valkey, or Redis {_OLDEST} or later"
        raise Problem("store_unavailable", detail)
    found = _settings_in(info) | await _config(link)
    if wrong := _mismatches(_WHOLE, found):
        raise Problem("store_unavailable", f"the store must keep all its keys together: {wrong}")
    if not allow_lossy and (wrong := _mismatches(_DURABLE, found)):
        raise Problem(
            "store_unavailable",
            f"the store would lose acknowledged changes in a crash: {wrong}; "
            f"or accept that with {ENV_PREFIX}ALLOW_LOSSY_STORE=1",
        )
    needed = _WHOLE if allow_lossy else _WHOLE | _DURABLE
    if hidden := [f"'{name} {value}'" for name, value in needed.items() if name not in found]:
        log.warning("the store does not show its settings: see that it has %s", ", ".join(hidden))


def _mismatches(needed: dict[str, str], found: dict[str, str]) -> str:
    return ", ".join(
        f"set '{name} {value}' (it is '{found[name]}')"
        for name, value in needed.items()
        if found.get(name, value) != value
    )


async def read_info(link: Link) -> dict[str, str]:
    with suppress(Denied):
        lines = (await link.call("INFO")).decode(errors="replace").splitlines()
        return dict(line.split(":", 1) for line in lines if ":" in line)
    return {}


def _settings_in(info: dict[str, str]) -> dict[str, str]:
    """Hosted stores often deny CONFIG, and tell this much all the same."""
    names = {
        "aof_enabled": "appendonly",
        "cluster_enabled": "cluster-enabled",
        "maxmemory_policy": "maxmemory-policy",
    }
    words = {"0": "no", "1": "yes"}
    return {name: words.get(info[f], info[f]) for f, name in names.items() if f in info}


async def _config(link: Link) -> dict[str, str]:
    with suppress(Denied):
        words = [word.decode() for word in await link.call("CONFIG", "GET", *_WHOLE, *_DURABLE)]
        return dict(zip(words[::2], words[1::2], strict=True))
    return {}
