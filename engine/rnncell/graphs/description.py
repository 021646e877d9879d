"""All that is known of a graph, small enough to store and to send as JSON."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Literal

from pydantic import BaseModel, ConfigDict

from rnncell.errors import UnsupportedError
from rnncell.graphs.audio.signature import audio_stream_signature
from rnncell.graphs.descriptor import GraphDescriptor
from rnncell.graphs.streaming.signature import StreamDescription, graph_stream_signature
from rnncell.model.descriptor import Descriptor
from rnncell.model.signature import Signature, StreamSignature, TensorSpec

UNNAMED_SIZE = "?"  # in a shape: an open size to which the file gives no name
ANY_SHAPE = ("...",)  # the file does not even give the number of axes


@dataclass(frozen=True)
class NodeType:
    """Whether a recurrent node takes the descriptor's `dtype`."""

    label: str
    why_unchanged: str | None  # None if it takes it


class GraphDescription(BaseModel):
    model_config = ConfigDict(frozen=True)

    type: Literal["graph"] = "graph"
    version: str
    descriptor: GraphDescriptor
    inputs: dict[str, TensorSpec]  # in the file's order
    outputs: dict[str, TensorSpec]
    states: dict[str, str]
    why_no_states: str | None  # where inputs could not be paired with outputs without guessing
    runs_on: Literal["slot program", "ONNX Runtime"]
    why: str
    cells: tuple[Descriptor, ...]  # that run its recurrent nodes, beside ONNX Runtime
    node_types: tuple[NodeType, ...] = ()  # of each recurrent node, if the dtype is narrow
    nodes: int
    parameters: int
    nbytes: int  # about what it holds once it is loaded
    stream: StreamDescription | None = None
    why_no_stream: str | None = None

    @property
    def stream_signature(self) -> StreamSignature:
        """Raises UnsupportedError, with the cause, for a graph that cannot stream."""
        if self.stream is None:
            raise self.stream_refusal()
        signature = graph_stream_signature(self.stream, self.states, self.descriptor.constants)
        audio = self.descriptor.audio
        return audio_stream_signature(signature, audio) if audio else signature

    def stream_refusal(self) -> UnsupportedError:
        return UnsupportedError(f"this graph cannot stream: {self.why_no_stream}")

    @property
    def has_slot_program(self) -> bool:
        return "slot program" in (self.runs_on, self.stream and self.stream.runs_on)

    @property
    def signature(self) -> Signature:
        return graph_signature(
            self.inputs, self.outputs, self.states, self.descriptor.constants, self.why_no_states
        )


def graph_signature(
    inputs: Mapping[str, TensorSpec],
    outputs: Mapping[str, TensorSpec],
    states: Mapping[str, str],
    constants: Collection[str],
    why_no_states: str | None,
) -> Signature:
    """The main input and output come first: the first that are neither states nor constants."""
    optional = {*states, *constants}
    needed = [name for name in inputs if name not in optional]
    answers = [name for name in outputs if name not in states.values()]
    why_needed = {
        name: f"this model needs {name!r:.260}. It is not taken for a state: {why_no_states}"
        for name in needed[1:]
        if why_no_states
    }
    return Signature(
        inputs={
            name: replace(inputs[name], is_optional=name in optional)
            for name in [*needed[:1], *inputs]
        },
        outputs={name: outputs[name] for name in [*answers[:1], *outputs]},
        states=states,
        answers=answers,
        why_needed=why_needed,
    )


def fixed_sizes(shape: tuple[int | str, ...]) -> tuple[int, ...] | None:
    """None if a size is open."""
    sizes = tuple(size for size in shape if isinstance(size, int))
    return sizes if len(sizes) == len(shape) else None


def fits(shape: tuple[int | str, ...], other: tuple[int | str, ...]) -> bool:
    """Whether one tensor could have both shapes."""
    if ANY_SHAPE in (shape, other):
        return True
    if len(shape) != len(other):
        return False
    pairs = zip(shape, other, strict=True)
    return all(a == b or isinstance(a, str) or isinstance(b, str) for a, b in pairs)


def shown(shape: tuple[int | str, ...]) -> str:
    """A shape for a message."""
    return "(" + ", ".join(f"{size!s:.40}" for size in shape) + ")"
