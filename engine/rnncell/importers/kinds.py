"""Whether a file is served as a cell or as a graph."""

from collections.abc import Callable
from typing import NamedTuple, Self

from rnncell.errors import DescriptorError, Error, ModelFileError
from rnncell.graphs.descriptor import GraphDescriptor
from rnncell.importers import advice
from rnncell.importers.choice import Choice, choose
from rnncell.importers.formats import translating
from rnncell.importers.options import DescriptorLike, read_fields, read_options
from rnncell.importers.source import Fields, Source

_GRAPH_FIELDS = GraphDescriptor.model_fields.keys() - {"dtype"}  # which a cell has too


class Wishes(NamedTuple):
    """All that a user has said about a file."""

    fields: Fields  # of the descriptor
    graph: bool
    prefix: str | None
    dtype: str | None
    device: str

    @classmethod
    def read(
        cls,
        descriptor: DescriptorLike | None,
        graph: bool,
        prefix: str | None = None,
        dtype: str | None = None,
        device: str = "cpu",
    ) -> Self:
        graph = graph or isinstance(descriptor, GraphDescriptor)
        return cls(read_fields(descriptor), graph, prefix, dtype, device)

    @property
    def graph_fields(self) -> Fields:
        """A graph takes its dtype in its descriptor."""
        return self.fields if self.dtype is None else self.fields | {"dtype": self.dtype}

    @property
    def ask_for_graph(self) -> bool:
        return self.graph or not self.fields.keys().isdisjoint(_GRAPH_FIELDS)

    @property
    def for_cells_only(self) -> str | None:
        """The first wish, outside the descriptor, that no graph can grant."""
        if self.prefix is not None:
            return "a prefix"
        return None if self.device == "cpu" else f"the device {self.device!r:.40}"


class AsGraph(NamedTuple):
    why: str  # it is no cell


def choose_kind(
    open_source: Callable[[], Source], format_name: str, wishes: Wishes
) -> Choice | AsGraph:
    """A cell if the file is one. A cell that the user asked for never turns into a graph."""
    if wishes.ask_for_graph or format_name == "saved graph":
        if wishes.for_cells_only:
            raise DescriptorError(f"{wishes.for_cells_only} is for cells, and this is a graph")
        return AsGraph(
            "a graph was asked for" if wishes.ask_for_graph else "it was saved as a graph"
        )

    options = read_options(wishes.fields)
    has_architecture = format_name == "ONNX"  # even if the reader of cells cannot open it
    try:
        with translating():
            source = open_source()
            has_architecture = source.model is not None and format_name in ("ONNX", "Keras")
            return choose(source, wishes.prefix, options)
    except Error as refusal:
        if format_name == "PyTorch" and wishes.prefix is None:
            raise type(refusal)(advice.with_module_lines(str(refusal))) from refusal.__cause__
        if not has_architecture:
            raise
        cell_fields = wishes.fields.keys() - {"dtype"}
        wish = wishes.for_cells_only or ("a cell's descriptor" if cell_fields else None)
        if wish is None:
            return AsGraph(str(refusal))
        if not isinstance(refusal, ModelFileError):
            raise
        raise ModelFileError(
            f"{refusal}. Without {wish}, the file is read whole, as a graph if it is no cell"
        ) from refusal.__cause__
