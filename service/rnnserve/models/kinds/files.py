"""Reads the files that are uploaded and stored. No graph is parsed in this process."""

import asyncio
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import rnncell
from rnncell.graphs import saved as saved_graphs
from rnnserve.models.kinds import Outline, outline_of
from rnnserve.models.kinds.graphs import GraphOutline, graph_limits
from rnnserve.support.settings import Settings
from rnnserve.wire.problems import Problem

_LEAST_SECONDS_TO_READ = 30.0  # a short `graph_timeout` is meant for calls


class SavedModel(NamedTuple):
    outline: Outline
    data: bytes  # what a store keeps
    contents: Any  # for the outline's `build`. None for a cell that has no weights


class FileReader:
    def __init__(self, settings: Settings) -> None:
        seconds = max(settings.graph_timeout, _LEAST_SECONDS_TO_READ)
        self._limits = replace(graph_limits(settings), seconds=seconds)
        self._one_process = asyncio.Lock()  # its memory is outside the budget

    async def upload(
        self, data: bytes, descriptor: Mapping[str, Any] | None, graph: bool
    ) -> SavedModel:
        """A saved cell, a saved graph or an ONNX file, whose kind is chosen as `load` does."""
        if _is_onnx(data) or await asyncio.to_thread(rnncell.is_saved_graph, data):
            return await self._read_apart(data, descriptor, graph)
        try:
            cell = await asyncio.to_thread(_saved_cell, data)
        except rnncell.ModelFileError as error:
            hint = "For any file but a saved model or ONNX, use `rnnserve push`"
            raise Problem("invalid_file", f"{error}. {hint}") from None
        if descriptor or graph:
            detail = "a saved cell is uploaded as it is, without `descriptor` or `graph`"
            raise Problem("invalid_descriptor", detail)
        return cell

    async def stored(self, data: bytes, outline: Outline | None) -> SavedModel:
        """A store keeps the outline of the current version only."""
        if isinstance(outline, GraphOutline):
            return SavedModel(outline, data, contents=data)
        if outline is None and await asyncio.to_thread(rnncell.is_saved_graph, data):
            return await self._read_apart(data, None, graph=True)
        return await asyncio.to_thread(_saved_cell, data)

    async def _read_apart(
        self, data: bytes, descriptor: Mapping[str, Any] | None, graph: bool
    ) -> SavedModel:
        cancellation = rnncell.Cancellation()

        def read() -> SavedModel:
            with cancellation:
                upload = rnncell.read_upload(data, descriptor, graph=graph, limits=self._limits)
            if upload.description is None:
                return _saved_cell(upload.data)
            return SavedModel(outline_of(upload.description), upload.data, contents=upload.data)

        async with self._one_process:
            try:
                return await asyncio.to_thread(read)
            finally:
                cancellation.cancel()  # a server that stops does not wait for the process


def check_intact(data: bytes) -> None:
    """Refuse a saved model that is damaged."""
    if rnncell.is_saved_graph(data):
        saved_graphs.parse(data)
    else:
        rnncell.parse_saved(data)


def _saved_cell(data: bytes) -> SavedModel:
    descriptor, arrays = rnncell.parse_saved(data)
    return SavedModel(outline_of(descriptor), data, contents=arrays or None)


def _is_onnx(data: bytes) -> bool:
    """It begins with the tag of `ir_version`. So may the length of a safetensors header."""
    return data.startswith(b"\x08") and data[4:9] != b"\0\0\0\0{"
