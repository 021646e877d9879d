"""Turns whatever reading a file raises into one of our errors."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from rnncell.errors import Error, ModelFileError


@contextmanager
def translating() -> Iterator[None]:
    """A damaged file can make a format's library, or what reads its output, raise anything."""
    try:
        yield
    except Error:
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.filename:
            raise ModelFileError(f"cannot read it: {error.strerror}") from error
        cause = f"{type(error).__name__}: {error!s:.500}"
        raise ModelFileError(f"the file is damaged or malformed ({cause})") from error


@contextmanager
def reading(path: str | os.PathLike[str]) -> Iterator[None]:
    """Also names the file in each error."""
    try:
        with translating():
            yield
    except Error as error:
        raise type(error)(f"{path}: {error}") from error.__cause__
