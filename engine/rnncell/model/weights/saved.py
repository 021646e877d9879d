"""A saved cell: safetensors, with a format version, the descriptor and a checksum as metadata."""

import io
import os
from pathlib import Path

from pydantic import ValidationError

from rnncell.errors import DescriptorError, Error, ModelFileError
from rnncell.model.descriptor import Descriptor
from rnncell.model.number_types import Floats
from rnncell.model.weights import safetensors_file
from rnncell.model.weights.fingerprint import canonical_json, fingerprint
from rnncell.model.weights.native import Weights

FORMAT_VERSION = 1
_FORMAT_KEY = "rnncell_format"


def dump(descriptor: Descriptor, weights: Weights | None) -> bytes:
    metadata = {
        _FORMAT_KEY: str(FORMAT_VERSION),
        "descriptor": canonical_json(descriptor),
        "checksum": weights.version if weights else fingerprint(descriptor, {}),
    }
    return safetensors_file.write(weights.given if weights else {}, metadata)


def parse(data: bytes | bytearray | memoryview) -> tuple[Descriptor, dict[str, Floats] | None]:
    """The descriptor, and the weights as they were given if the cell had any: views of `data`."""
    metadata = safetensors_file.read_metadata(io.BytesIO(data))
    if _FORMAT_KEY not in metadata:
        raise ModelFileError(
            "this is not a saved cell, or its header is damaged: expected safetensors with "
            f"{_FORMAT_KEY!r} in its metadata"
        )
    version = metadata[_FORMAT_KEY]
    if version != str(FORMAT_VERSION):
        raise ModelFileError(
            f"the cell was saved in format {version!r:.20}, and this release reads format "
            f"{FORMAT_VERSION}: a newer rnnserve wrote it, or it is damaged"
        )
    try:
        arrays = safetensors_file.read_tensors(bytes(data))
        descriptor = Descriptor.model_validate_json(metadata["descriptor"])
    except ValidationError as error:
        cause = DescriptorError.summarizing(error)
        raise ModelFileError(f"the saved cell is damaged or too new: {cause}") from None
    except (Error, KeyError, ValueError) as error:
        raise ModelFileError(f"the saved cell is damaged: {error}") from None
    if fingerprint(descriptor, arrays) != metadata.get("checksum"):
        raise ModelFileError("the saved cell is damaged: its checksum does not match its contents")
    return descriptor, arrays or None


def is_saved_cell(path: str | os.PathLike[str]) -> bool:
    """Whether the file's header says so. `parse` checks the rest."""
    with Path(path).open("rb") as file:
        return _FORMAT_KEY in safetensors_file.read_metadata(file)
