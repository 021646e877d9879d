"""The store that several machines share: one Redis or Valkey server."""

from rnnserve.stores.redis.store import opened

__all__ = ["opened"]
