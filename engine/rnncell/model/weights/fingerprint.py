"""The hash that names a descriptor together with its weights."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from rnncell.model.descriptor import Descriptor


def canonical_json(descriptor: Descriptor) -> str:
    """The fields that are not at their defaults, so that a field added later changes nothing."""
    return json.dumps(descriptor, default=_stated_fields, sort_keys=True, separators=(",", ":"))


def _stated_fields(model: BaseModel) -> dict[str, Any]:
    fields = type(model).model_fields
    # A layer's type has a default too, but is what tells the layers apart.
    return {name: value for name, value in model if name == "type" or value != fields[name].default}


def fingerprint(descriptor: Descriptor, arrays: Mapping[str, NDArray[Any]]) -> str:
    """128 bits of SHA-256, in hex. The arrays must be C-contiguous."""
    digest = hashlib.sha256(canonical_json(descriptor).encode())
    for name, array in sorted(arrays.items()):
        digest.update(json.dumps([name, array.dtype.name, array.shape]).encode())
        digest.update(array.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()[:32]
