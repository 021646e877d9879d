"""The LMDB file of streams: its tables, the room in it, and its repair."""
