"""A file that lists several models for `serve`, in TOML or JSON.

[models.vad]
file = "silero_vad.onnx"
descriptor = { constants = { sr = 16000 } }
"""

import json
import tomllib
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, StrictBool, ValidationError

from rnncell.importers.options import without_repeats
from rnnserve.cli.common import fail, failing_on
from rnnserve.wire.encodings import invalid
from rnnserve.wire.requests import Name


class ModelEntry(BaseModel):
    """A model's file, and how `rnncell.load` is to read it."""

    model_config = ConfigDict(extra="forbid")

    file: Path
    descriptor: Any = None  # its fields, its file, or a shipped name
    prefix: str | None = None
    dtype: str | None = None
    graph: StrictBool = False


class _ModelList(BaseModel):
    model_config = ConfigDict(extra="forbid")

    models: dict[Name, ModelEntry] = Field(min_length=1)


def is_model_list(path: Path) -> bool:
    return path.suffix.lower() in (".toml", ".json")


def read_model_list(path: Path, flags: dict[str, Any]) -> dict[str, ModelEntry]:
    """The entries by name. `flags` stand in for the fields that an entry leaves out."""
    try:
        listed = _ModelList.model_validate(_parse(path))
    except ValidationError as error:
        fail(f"{path} is no list of models: {invalid(error.errors())}")
    entries = {}
    for name, entry in listed.models.items():
        fields = entry.model_dump(exclude_unset=True)
        fields["file"] = path.parent / entry.file
        if isinstance(entry.descriptor, str):
            fields["descriptor"] = _descriptor_beside(path, entry.descriptor)
        entries[name] = ModelEntry(**flags | fields)
    return entries


def _descriptor_beside(path: Path, descriptor: str) -> Path | str:
    file = path.parent / descriptor
    is_shipped_name = not file.suffix and not file.is_file()
    return descriptor if is_shipped_name else file


def _parse(path: Path) -> Any:
    with failing_on():
        data = path.read_bytes()
    is_json = path.suffix.lower() == ".json"
    try:
        if is_json:
            return json.loads(data, object_pairs_hook=without_repeats)
        return tomllib.loads(data.decode("utf-8-sig"))
    except UnicodeDecodeError:
        fail(f"{path} is not in UTF-8: save it in that encoding")
    except (ValueError, RecursionError) as error:
        fail(f"{path} is not valid {'JSON' if is_json else 'TOML'}: {error}")
