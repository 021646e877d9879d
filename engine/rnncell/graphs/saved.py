"""A saved graph: safetensors, whose one tensor holds the bytes of an ONNX model.

The metadata has a format version, the descriptor and a checksum.
"""

import hashlib
import io
import os
from pathlib import Path

import numpy as np
import safetensors.numpy
from pydantic import ValidationError

from rnncell.errors import DescriptorError, ModelFileError
from rnncell.graphs.descriptor import GraphDescriptor
from rnncell.model.weights.safetensors_file import read_metadata

FORMAT_VERSION = 1
_FORMAT_KEY = "rnncell_graph_format"


def fingerprint(descriptor: GraphDescriptor, onnx_bytes: bytes) -> str:
    """128 bits of SHA-256, in hex."""
    digest = hashlib.sha256(descriptor.canonical_json().encode())
    digest.update(onnx_bytes)
    return digest.hexdigest()[:32]


def dump(descriptor: GraphDescriptor, onnx_bytes: bytes) -> bytes:
    metadata = {
        _FORMAT_KEY: str(FORMAT_VERSION),
        "descriptor": descriptor.canonical_json(),
        "checksum": fingerprint(descriptor, onnx_bytes),
    }
    return safetensors.numpy.save({"onnx": np.frombuffer(onnx_bytes, np.uint8)}, metadata)


def parse(data: bytes) -> tuple[GraphDescriptor, bytes]:
    """The descriptor and the ONNX model of what `is_saved_graph` has recognised."""
    metadata = read_metadata(io.BytesIO(data))
    version = metadata[_FORMAT_KEY]
    if version != str(FORMAT_VERSION):
        raise ModelFileError(
            f"the graph was saved in format {version!r:.20}, and this release reads format "
            f"{FORMAT_VERSION}: a newer rnnserve wrote it, or it is damaged"
        )
    try:
        onnx_bytes = safetensors.numpy.load(data)["onnx"].tobytes()
        descriptor = GraphDescriptor.model_validate_json(metadata["descriptor"])
    except ValidationError as error:
        cause = DescriptorError.summarizing(error)
        raise ModelFileError(f"the saved graph is damaged or too new: {cause}") from None
    except (safetensors.SafetensorError, KeyError, ValueError) as error:
        raise ModelFileError(f"the saved graph is damaged: {error}") from None
    if fingerprint(descriptor, onnx_bytes) != metadata.get("checksum"):
        raise ModelFileError("the saved graph is damaged: its checksum does not match its contents")
    return descriptor, onnx_bytes


def is_saved_graph(source: str | os.PathLike[str] | bytes) -> bool:
    """Whether the header of a file, or of its bytes, says so. `parse` checks the rest."""
    with io.BytesIO(source) if isinstance(source, bytes) else Path(source).open("rb") as file:
        return _FORMAT_KEY in read_metadata(file)
