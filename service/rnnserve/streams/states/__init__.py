"""A stream's state: as it is stored, as it is computed again, and as a worker keeps it."""
