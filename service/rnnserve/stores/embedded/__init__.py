"""The store of one machine: cells as files, and streams in LMDB, shared by its workers."""

from rnnserve.stores.embedded.store import opened, starting_server

__all__ = ["opened", "starting_server"]
