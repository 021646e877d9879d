"""What a stream runs for each frame, and the refusal when there is no such thing."""

from dataclasses import dataclass, field

import onnx

from rnncell.errors import UnsupportedError
from rnncell.graphs.arguments import Shape


class NotStreamable(UnsupportedError):
    """The message is the cause alone."""


@dataclass(frozen=True)
class FrameGraph:
    """Its inputs and outputs have the file's names. Those of added states come last."""

    model: onnx.ModelProto
    shapes: dict[str, Shape]  # of every input but the constants
    states: dict[str, str]
    # The time axis of the file's tensors that have one.
    input_axes: dict[str, int] = field(default_factory=dict)
    output_axes: dict[str, int] = field(default_factory=dict)
    history: int = 0  # an upper bound on how many frames back its convolutions and delays reach
