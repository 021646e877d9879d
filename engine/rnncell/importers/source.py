"""What every reader hands back: a file's tensors, its recurrent parts and its whole model."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from numpy.typing import NDArray

Array = NDArray[Any]
Arrays = dict[str, Array]
Fields = dict[str, Any]

LAYER_LISTS = ("input_layers", "output_layers")


@dataclass
class Draft:
    """A cell as far as a file tells: descriptor fields, and arrays under the cell's names."""

    fields: Fields
    arrays: Arrays  # of the recurrent layers
    layer_arrays: Arrays = field(default_factory=dict)  # of the layers around them
    recorded: bool = False  # the file states these fields; otherwise its shapes suggest them
    questions: dict[str, str] = field(default_factory=dict)  # what to ask for each open field
    lacks_biases: bool = False  # so b_x, if the cell turns out to have one, is zero

    # The rest name the file's tensors, so that none is left out unnoticed.
    sources: frozenset[str] = frozenset()  # those that `arrays` were made from
    module_tensors: frozenset[str] = frozenset()  # of a part: all that its module holds
    layer_sources: dict[str, set[str]] | None = None  # of a whole model: for each of LAYER_LISTS


@dataclass
class Source:
    """An opened file. Drafts are made on demand, since making one may end in a refusal."""

    format: str
    tensors: Arrays
    parts: Mapping[str, Callable[[], Draft]]
    model: Callable[[], Draft] | None = None  # where the file records an architecture
    headless_model: Callable[[], Draft] | None = None  # the same, up to its last recurrent layer
    dense_is_transposed: bool | None = False  # None: the format has both orientations
    custom_class: str | None = None  # of a model whose architecture is code, and not in the file
