"""Which of a Keras file's tensors belong to which layer. There are two layouts.

The numbered one, of `.keras` and `.weights.h5` files, goes by class and position:
layers/lstm_1/cell/vars/0. The named one, of `.h5` files, goes by name: encoder/lstm_cell/kernel:0.

Either way a layer's tensors come out in the order in which the layer made them, with the forward
direction first.
"""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Set
from dataclasses import dataclass

from rnncell.errors import ModelFileError, listed
from rnncell.importers.keras.config import name_of
from rnncell.importers.source import Fields

WeightNames = dict[str, list[str]]  # the tensors of each layer, by the layer's path

# The folder that holds a model's layers. Keras 2.13 and 2.14 use the second.
_LAYERS, _OLD_LAYERS = "layers", "_layer_checkpoint_dependencies"
# Keras's layers make their variables in this order.
_VARIABLES = (
    *("embeddings", "depthwise_kernel", "pointwise_kernel", "kernel", "recurrent_kernel", "bias"),
    *("gamma", "beta", "moving_mean", "moving_variance", "mean", "variance", "count"),
    *("scale", "concat_score_weight"),
)
_NUMBERED_CELL = re.compile(
    r"(?P<stacked>.*/cell/cells/[^/]+)/vars/\d+"
    r"|(?P<layer>.*?)(/(forward|backward)_layer)?/cell/vars/\d+"
)
_NAMED_DIRECTION = re.compile(r"(?P<layer>.*)/(?P<side>forward|backward)_[^/]*(/[^/]+)?")


@dataclass(frozen=True)
class LayerWeights:
    """The tensors of a model or a layer, and the way to those of the layers within it."""

    names: list[str]
    folder: str | None = None  # in the numbered layout: where they are, with its last slash
    groups: Set[str] = frozenset()  # likewise: the file's HDF5 groups, those without tensors too
    listing: WeightNames | None = None  # of a whole model in the named layout: the file's own

    @classmethod
    def numbered(cls, tensors: Iterable[str], groups: Iterable[str]) -> LayerWeights:
        return cls(list(tensors), "", {_slashed(group) for group in groups})

    @classmethod
    def named(cls, listing: WeightNames) -> LayerWeights:
        return cls([name for names in listing.values() for name in names], listing=listing)

    def of_layers(self, layers: list[Fields]) -> list[LayerWeights]:
        """For each of a model's layers."""
        return self._of_members(layers, _LAYERS)

    def of_cells(self, cells: list[Fields]) -> list[LayerWeights]:
        """For each cell of a StackedRNNCells."""
        return self._of_members(cells, "cells")

    def of_wrapped(self, attribute: str) -> LayerWeights:
        """For the one layer or cell that this layer wraps."""
        return self if self.folder is None else self._in(self.folder + attribute)

    def of_directions(self) -> list[LayerWeights]:
        """For the forward and the backward layer of a Bidirectional."""
        if self.folder is not None:
            return [self.of_wrapped("forward_layer"), self.of_wrapped("backward_layer")]
        paths = [name.split("/") for name in self.names]
        depth = len(os.path.commonprefix(paths))  # noqa: RUF071 (of lists, so by whole steps)
        forward = ["/".join(path) for path in paths if path[depth].startswith("forward")]
        backward = [name for name in self.names if name not in forward]
        return [LayerWeights(forward), LayerWeights(backward)]

    def of_sublayer(self, *folders: str) -> list[str]:
        """Those right inside a folder that has one of these names."""
        return [
            name
            for name in self.names
            if _folder(name).removesuffix("/vars").rpartition("/")[2].lstrip("_") in folders
        ]

    def _of_members(self, members: list[Fields], container: str) -> list[LayerWeights]:
        if self.folder is None:
            return [LayerWeights(_in_order(self._named(name_of(each)))) for each in members]
        stems = [_snake_case(each["class_name"]) for each in members]
        folders = {
            stem: iter(_numbered_folders(self.folder, container, stem, count, self.groups))
            for stem, count in Counter(stems).items()
        }
        return [self._in(next(folders[stem])) for stem in stems]

    def _named(self, layer: str) -> list[str]:
        if self.listing is not None:
            return self.listing.get(layer, [])
        return [name for name in self.names if layer in name.split("/")[1:-1]]

    def _in(self, folder: str) -> LayerWeights:
        return LayerWeights(_below(folder, self.names), f"{folder}/", self.groups)


def numbered_recurrent_layers(tensors: Collection[str]) -> WeightNames:
    """For a file without an architecture. Each cell of a StackedRNNCells counts as a layer."""
    matches = [_NUMBERED_CELL.fullmatch(_slashed(name)) for name in tensors]
    folders = dict.fromkeys(match["stacked"] or match["layer"] for match in matches if match)
    layers = {}
    for folder in folders:
        steps = [step for step in folder.split("/") if step not in (_LAYERS, _OLD_LAYERS)]
        layers["/".join(steps)] = _below(folder, tensors)
    return layers


def named_recurrent_layers(listing: WeightNames) -> WeightNames:
    """For a file without an architecture. An entry may be a nested model, and hold several."""
    layers = {}
    for entry, names in listing.items():
        cells = [_folder(name) for name in names if _variable(name) == "recurrent_kernel"]
        folders = _join_directions(cells)
        for folder in folders:
            path = entry if len(folders) == 1 else folder
            layers[path] = _below(folder, names)
    return layers


def split_directions(names: Iterable[str]) -> list[list[str]]:
    """The tensors of one recurrent layer: one list, or the forward and the backward one."""
    by_folder = _by_folder(names)
    if len(by_folder) != 1 and _sides(list(by_folder)) != ["forward", "backward"]:
        found = listed(name for each in by_folder.values() for name in each) or "none"
        raise ModelFileError(f"expected the weights of one recurrent layer, got {found}")
    return list(by_folder.values())


def _numbered_folders(
    root: str, container: str, stem: str, count: int, groups: Set[str]
) -> list[str]:
    """The folders of `count` layers of one class, in their model's order."""

    def folder(container: str, number: int) -> str:
        return f"{root}{container}/{stem}" + (f"_{number}" if number else "")

    # Keras 2.13 counts each layer with weights twice: lstm, lstm_2, lstm_4.
    candidates = [folder(_OLD_LAYERS, number) for number in range(2 * count)]
    old = [each for each in candidates if each in groups or f"{each}/vars" in groups]
    if not old or stem == "input_layer":
        return [folder(container, number) for number in range(count)]
    if len(old) != count:
        raise ModelFileError(f"it has {count} layers of class {stem}, but weights for {len(old)}")
    return old


def _join_directions(cells: list[str]) -> list[str]:
    """The folders of the layers that hold these cells. Two directions share one."""
    pairs = defaultdict(list)
    for cell in cells:
        match = _NAMED_DIRECTION.fullmatch(cell)
        pairs[match["layer"] if match else cell].append(cell)
    folders: list[str] = []
    for folder, members in pairs.items():
        is_bidirectional = sorted(_sides(members)) == ["backward", "forward"]
        folders += [folder] if is_bidirectional else members
    return folders


def _below(folder: str, tensors: Iterable[str]) -> list[str]:
    return _in_order(name for name in tensors if _slashed(name).startswith(f"{folder}/"))


def _in_order(names: Iterable[str]) -> list[str]:
    """The file's own order is no guide: an `.h5` lists trainable weights before frozen ones."""
    by_folder = _by_folder(names)
    folders = list(by_folder)
    if _sides(folders) == ["backward", "forward"]:
        folders.reverse()
    return [name for folder in folders for name in sorted(by_folder[folder], key=_position)]


def _by_folder(names: Iterable[str]) -> WeightNames:
    by_folder = defaultdict(list)
    for name in names:
        by_folder[_folder(name)].append(name)
    return by_folder


def _sides(folders: list[str]) -> list[str]:
    """For two folders, the first word of each where their paths part, such as "forward"."""
    if len(folders) == 2:
        for one, other in zip(folders[0].split("/"), folders[1].split("/"), strict=False):
            if one != other:
                return [one.partition("_")[0], other.partition("_")[0]]
    return []


def _position(name: str) -> int:
    """A variable's place in its layer. Those that we do not know keep their order, at the end."""
    variable = _variable(name)
    if variable.isdigit():
        return int(variable)
    return _VARIABLES.index(variable) if variable in _VARIABLES else len(_VARIABLES)


def _variable(name: str) -> str:
    """TensorFlow can add a count and an output's number: kernel_1:0."""
    return re.sub(r"(_\d+)?(:\d+)?$", "", _slashed(name).rpartition("/")[2])


def _folder(name: str) -> str:
    return _slashed(name).rpartition("/")[0]


def _slashed(name: str) -> str:
    return name.replace("\\", "/")  # Keras 2 writes backslashes on Windows


def _snake_case(class_name: str) -> str:
    """SimpleRNN becomes simple_rnn, and Conv1D conv1d."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=.)(?=[A-Z][a-z])", "_", class_name).lower()
