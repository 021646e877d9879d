"""Reads a pickle without running its code.

A pickle runs code by naming a class or a function, and calling it. Here no name is ever imported.
Each becomes an empty class of its own, whose objects only record what they were given.
"""

import pickle
import pickletools
from typing import IO, Any, NamedTuple, Self

from rnncell.errors import ModelFileError

_MOST_NAMES = 10_000  # each takes far more memory than its bytes in the file
_MOST_ARGUMENTS = 256  # each call copies them, and a few bytes can repeat a call


class Pickled:
    """What the pickle would have built, as a record."""

    name = ""  # of the class or function, with its module
    arguments: tuple[Any, ...]
    state: Any
    entries: dict[Any, Any]  # if it is a kind of dictionary

    def __new__(cls, *arguments: Any, **keywords: Any) -> Self:
        if len(arguments) + len(keywords) > _MOST_ARGUMENTS:
            raise ModelFileError(f"its pickle makes a call of over {_MOST_ARGUMENTS} arguments")
        self = super().__new__(cls)
        self.arguments = arguments
        self.state = None
        self.entries = {}
        return self

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries[key] = value

    def extend(self, elements: list[Any]) -> None:
        """A kind of list gets its elements in this way. Nothing needs them."""

    def __call__(self, *arguments: Any) -> Pickled:
        """A pickle may call what an earlier call gave, such as a class's method."""
        return Pickled(*arguments)


class Unpickled(NamedTuple):
    value: Any
    names: set[str]  # the classes and functions that the pickle names
    references: list[Any]  # to storages


class _RecordingUnpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, encoding="latin1")  # which keeps the bytes of Python 2's strings
        self.names: dict[str, type[Pickled]] = {}
        self.references: list[Any] = []

    def find_class(self, module: str, name: str) -> type[Pickled]:
        full_name = f"{module}.{name}"
        if full_name not in self.names:
            if len(self.names) == _MOST_NAMES:
                raise ModelFileError(f"its pickle names more than {_MOST_NAMES:,} classes")
            self.names[full_name] = type("Pickled", (Pickled,), {"name": full_name})
        return self.names[full_name]

    def persistent_load(self, reference: Any) -> Any:
        """PyTorch refers to a tensor's storage in this way."""
        if reference[0] == "module":  # its earlier format also refers to a module's class
            return reference[1]
        self.references.append(reference)
        return reference


def read_pickle(file: IO[bytes]) -> Unpickled:
    """The file's next pickle."""
    start = file.tell()
    for count, (opcode, index, _) in enumerate(pickletools.genops(file)):
        # The unpickler would allocate a table that reaches this index.
        if opcode.name.endswith("PUT") and index is not None and index > count + 1:
            raise ModelFileError("the file is damaged: its pickle numbers an object out of turn")
        # These take a class from a cache that the whole process shares.
        if opcode.name.startswith("EXT"):
            raise ModelFileError("its pickle names a class by a registered number")
    end = file.tell()
    file.seek(start)
    unpickler = _RecordingUnpickler(file)
    value = unpickler.load()
    file.seek(end)
    return Unpickled(value, set(unpickler.names), unpickler.references)
