"""What the peers' settings have in common."""


def thread_counts(threads: int) -> list[int]:
    """A peer that is faster without its thread pool may leave it out."""
    return sorted({1, threads})


def labelled(name: str, dtype: str) -> str:
    return name if dtype == "float32" else f"{name} {dtype}"
