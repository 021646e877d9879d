"""The journal, to which steps are committed: one write for a batch, and one flush for many.

A stream is opened, closed and kept in the database. Its steps since then are in the journal, which
every worker follows. Before the journal's space is used again, the streams that still need it are
written back to the database. A stream that keeps stepping has left it by then, at a checkpoint.
"""
