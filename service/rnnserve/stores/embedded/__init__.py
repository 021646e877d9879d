"""The store of one machine: cells as files, and streams in LMDB, shared by its workers."""
