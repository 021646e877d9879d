"""A node as the tracer meets it."""

from dataclasses import dataclass
from typing import Any

from rnncell.errors import ModelFileError
from rnncell.graphs.tracing.nodes import Node
from rnncell.importers.onnx.tracing.tags import TagTracker
from rnncell.importers.source import Array, Arrays


@dataclass
class NodeCall:
    """A node, with its inputs sorted into tags and known values."""

    node: Node
    opset: int
    tracker: TagTracker
    tagged: Arrays
    known: Arrays

    def is_tagged(self, index: int) -> bool:
        return self.node.inputs[index] in self.tagged

    def tags(self, index: int = 0) -> Array:
        if not self.is_tagged(index):
            raise ModelFileError(f"its input {index} is a constant, where a layer takes its data")
        return self.tagged[self.node.inputs[index]]

    def constant(self, index: int) -> Array:
        if self.is_tagged(index):
            raise ModelFileError(f"its input {index} is computed, where a layer takes a constant")
        return self.known[self.node.inputs[index]]

    def optional(self, index: int) -> Array | None:
        return self.constant(index) if any(self.node.inputs[index : index + 1]) else None

    def attribute(self, name: str, default: Any = None) -> Any:
        return self.node.attributes.get(name, default)

    def require(self, **allowed: Any) -> None:
        """Refuse these attributes at any other value."""
        for name, value in allowed.items():
            if self.attribute(name, value) != value:
                raise ModelFileError(f"{name} is {self.attribute(name)}; only {value} is supported")
