"""Cells from model files, and reports of what a file holds."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from rnncell.cell import Cell
from rnncell.errors import Error, ModelFileError, TensorError
from rnncell.importers.choice import choose
from rnncell.importers.formats import open_source
from rnncell.importers.options import DescriptorLike, read_options
from rnncell.importers.source import Arrays, Draft
from rnncell.model.descriptor import Descriptor
from rnncell.model.weights.native import Weights, relaid


def load(
    path: str | os.PathLike[str],
    prefix: str | None = None,
    descriptor: DescriptorLike | None = None,
    dtype: str | None = None,
    *,
    threads: int | None = None,
    device: str = "cpu",
) -> Cell:
    """The cell in a saved cell's, safetensors, npz, PyTorch, ONNX or Keras file.

    The whole model is served or the file is refused, unless `prefix` picks one recurrent part.
    `descriptor` says what the file cannot, and need not repeat what the file tells.
    """
    chosen, arrays = read(path, prefix, descriptor, dtype)
    cell = Cell(chosen, threads, device)
    try:
        if arrays:
            cell.set_weights(arrays)
    except TensorError as error:
        raise ModelFileError(f"{path}: {error}") from None
    return cell


def read(
    path: str | os.PathLike[str],
    prefix: str | None = None,
    descriptor: DescriptorLike | None = None,
    dtype: str | None = None,
) -> tuple[Descriptor, Arrays]:
    """What `load` makes its cell of, with nothing compiled. The arrays are not checked yet."""
    options = read_options(descriptor)
    with _reading(path):
        chosen, arrays, _ = choose(open_source(Path(path)), prefix, options)
    typed = chosen if dtype is None else chosen.replace(dtype=dtype)
    return typed, relaid(arrays, chosen, typed)


class TensorInfo(NamedTuple):
    shape: tuple[int, ...]
    dtype: str


@dataclass(frozen=True)
class Report:
    """What a file holds, and either the descriptor that `load` would serve or its refusal."""

    format: str
    tensors: Mapping[str, TensorInfo]
    parts: Mapping[str, str]  # each recurrent part, by the prefix that picks it, in a few words
    descriptor: Descriptor | None = None
    unused: tuple[str, ...] = ()  # the tensors that this prefix or descriptor leaves out
    refusal: str | None = None


def inspect(
    path: str | os.PathLike[str],
    prefix: str | None = None,
    descriptor: DescriptorLike | None = None,
) -> Report:
    """Look at a file as `load` would, compiling nothing. Only an unreadable file is an error."""
    options = read_options(descriptor)
    with _reading(path):
        source = open_source(Path(path))
    report = Report(
        source.format,
        {name: TensorInfo(each.shape, each.dtype.name) for name, each in source.tensors.items()},
        {name: _summary(make_draft) for name, make_draft in source.parts.items()},
    )
    try:
        with _translating():
            choice = choose(source, prefix, options)
        if choice.arrays:
            Weights(choice.descriptor, choice.arrays)
    except Error as error:
        return replace(report, refusal=str(error))
    return replace(report, descriptor=choice.descriptor, unused=choice.unused)


def _summary(make_draft: Callable[[], Draft]) -> str:
    try:
        with _translating():
            fields = make_draft().fields
    except Error as error:
        return f"cannot be served: {error}"
    return "{num_layers} x {direction} {kind}, {input_size} -> {hidden_size}".format_map(fields)


@contextmanager
def _reading(path: str | os.PathLike[str]) -> Iterator[None]:
    try:
        with _translating():
            yield
    except Error as error:
        raise type(error)(f"{path}: {error}") from error.__cause__


@contextmanager
def _translating() -> Iterator[None]:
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
