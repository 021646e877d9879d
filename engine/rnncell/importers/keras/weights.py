"""Which of a Keras file's tensors belong to which layer. There are two layouts.

The numbered one, of `.keras` and `.weights.h5` files, goes by class and position:
layers/lstm_1/cell/vars/0. The named one, of `.h5` files, goes by name: encoder/lstm_cell/kernel:0.

Either way a layer's tensors come out in the order in which the layer made them, with the forward
direction first.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable

from rnncell.errors import ModelFileError, listed
from rnncell.importers.keras.config import MODEL_CLASSES, layers_of, name_of
from rnncell.importers.source import Fields

WeightNames = dict[str, list[str]]  # the tensors of each layer, by the layer's path

# The folder that holds a model's layers. Keras 2.13 and 2.14 use the second.
_LAYERS, _OLD_LAYERS = "layers", "_layer_checkpoint_dependencies"
# Keras's layers make their variables in this order.
_VARIABLES = (
    *("embeddings", "depthwise_kernel", "pointwise_kernel", "kernel", "recurrent_kernel", "bias"),
    *("gamma", "beta", "moving_mean", "moving_variance", "mean", "variance", "count"),
)
_NUMBERED_CELL = re.compile(
    r"(?P<stacked>.*/cell/cells/[^/]+)/vars/\d+"
    r"|(?P<layer>.*?)(/(forward|backward)_layer)?/cell/vars/\d+"
)
_NAMED_DIRECTION = re.compile(r"(?P<layer>.*)/(?P<side>forward|backward)_[^/]*(/[^/]+)?")


def numbered_weights(model: Fields, tensors: Collection[str], groups: Iterable[str]) -> WeightNames:
    """`groups` are the file's HDF5 groups, those without tensors too."""
    return _numbered_model(model, "", tensors, {_slashed(group) for group in groups})


def named_weights(model: Fields, listing: WeightNames) -> WeightNames:
    """`listing` is the file's own, in which a nested model is one entry."""
    weights = {}
    for layer in layers_of(model):
        path = name_of(layer)
        names = listing.get(path, [])
        if layer["class_name"] not in MODEL_CLASSES:
            weights[path] = _in_order(names)
            continue
        inner_listing = {
            inner: [name for name in names if inner in name.split("/")[1:-1]]
            for inner in map(name_of, layers_of(layer))
        }
        for inner, inner_names in named_weights(layer, inner_listing).items():
            weights[f"{path}/{inner}"] = inner_names
    return weights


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


def _numbered_model(
    model: Fields, root: str, tensors: Collection[str], groups: set[str]
) -> WeightNames:
    by_class = defaultdict(list)
    for layer in layers_of(model):
        if layer["class_name"] != "InputLayer":
            by_class[_snake_case(layer["class_name"])].append(layer)
    weights = {}
    for stem, layers in by_class.items():
        folders = _numbered_folders(root, stem, len(layers), groups)
        for layer, folder in zip(layers, folders, strict=True):
            if layer["class_name"] in MODEL_CLASSES:
                for inner, names in _numbered_model(layer, f"{folder}/", tensors, groups).items():
                    weights[f"{name_of(layer)}/{inner}"] = names
            else:
                weights[name_of(layer)] = _below(folder, tensors)
    return weights


def _numbered_folders(root: str, stem: str, count: int, groups: set[str]) -> list[str]:
    """The folders of a model's `count` layers of one class, in the model's order."""

    def folder(container: str, number: int) -> str:
        return f"{root}{container}/{stem}" + (f"_{number}" if number else "")

    # Keras 2.13 counts each layer with weights twice: lstm, lstm_2, lstm_4.
    candidates = [folder(_OLD_LAYERS, number) for number in range(2 * count)]
    old = [each for each in candidates if each in groups or f"{each}/vars" in groups]
    if not old:
        return [folder(_LAYERS, number) for number in range(count)]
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
