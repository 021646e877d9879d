"""Which release of rnnserve this is."""

from functools import cache
from importlib.metadata import PackageNotFoundError, version


@cache
def release() -> str:
    try:
        return version("rnnserve")
    except PackageNotFoundError:  # run from a source tree
        return "0"
