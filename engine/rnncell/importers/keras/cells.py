"""The cells in a Keras file: its whole model if that is a chain, and each recurrent layer.

The layers are converted as for a graph, but with any number of steps and rows, and without masks.
The reader of ONNX files then tells whether that graph is a chain.
"""

from dataclasses import replace
from functools import partial

from rnncell.errors import ModelFileError, listed
from rnncell.importers.drafts.recurrent import KERAS_STEMS, from_names
from rnncell.importers.keras import weights as layouts
from rnncell.importers.keras.config import Reference, layers_of, name_of
from rnncell.importers.keras.conversion.builder import FLOAT, KerasTensor, OnnxBuilder, Size
from rnncell.importers.keras.conversion.call import ChainNotes, ModelConversion, tensors_in
from rnncell.importers.keras.conversion.model import (
    InputSpec,
    finished,
    input_specs,
    new_conversion,
    wiring_of,
)
from rnncell.importers.keras.conversion.recurrence.layers import CONVERTERS as RECURRENT_CLASSES
from rnncell.importers.keras.conversion.wiring import Wiring
from rnncell.importers.keras.files import KerasFile
from rnncell.importers.keras.weights import LayerWeights
from rnncell.importers.limits import SizeBudget
from rnncell.importers.onnx.graph import FoldedGraph
from rnncell.importers.onnx.model import draft_model
from rnncell.importers.onnx.recurrent import OPERATORS
from rnncell.importers.source import LAYER_LISTS, Arrays, Draft, Fields, Source
from rnncell.model.layers import POOLS

_BATCH_AND_STEPS = ("batch", "steps")
_MASK_QUESTION = (
    "{name!r} masks steps by their value, and a cell skips steps by `lengths` alone. If your "
    'padding is all at the end and you will pass lengths, give the descriptor {{"mask": "lengths"}}'
)


def source_of(file: KerasFile) -> Source:
    if not file.model:
        return _weights_only(file)
    if not layers_of(file.model):
        return replace(_weights_only(file), custom_class=file.model["class_name"])
    parts = {
        path: partial(_part, file, layer, weights)
        for path, layer, weights in file.all_layers()
        if layer["class_name"] in RECURRENT_CLASSES
    }
    model = partial(_model, file)
    headless = partial(_model, file, headless=True)
    return Source("Keras", file.tensors, parts, model, headless, dense_is_transposed=True)


def _weights_only(file: KerasFile) -> Source:
    if file.weights.listing:
        layers = layouts.named_recurrent_layers(file.weights.listing)
    else:
        layers = layouts.numbered_recurrent_layers(file.tensors)
    parts = {layer: partial(_from_weights, names, file.tensors) for layer, names in layers.items()}
    return Source("Keras weights", file.tensors, parts, dense_is_transposed=True)


def _from_weights(names: list[str], tensors: Arrays) -> Draft:
    """A direction has two matrices and perhaps a bias."""
    roles = {}
    for suffix, direction in zip(("", "_reverse"), layouts.split_directions(names), strict=False):
        if len(direction) not in (2, 3):
            raise ModelFileError(f"expected two matrices and a bias, got {listed(direction)}")
        for stem, name in zip(KERAS_STEMS, direction, strict=False):
            roles[stem + suffix] = name
    return from_names(roles, tensors)


def _part(file: KerasFile, layer: Fields, weights: LayerWeights) -> Draft:
    """One recurrent layer, time-major and with all its steps."""
    conversion = new_conversion(file)
    names = file.own_or_shared(layer, weights).names
    input_size = len(file.tensors[names[0]]) if names else None  # the kernel comes first
    x = conversion.builder.input("x", (*_BATCH_AND_STEPS, input_size))
    y, *others = tensors_in(conversion.call(_giving_last_step(layer), weights, x))
    if others and not others[0].is_state:
        raise ModelFileError("its merge_mode is None, and a cell joins its two directions")
    draft = _without_pooling(_recognized(conversion, [x], y))
    left_out = (*LAYER_LISTS, "activation_format")
    fields = {name: value for name, value in draft.fields.items() if name not in left_out}
    return replace(draft, fields=fields, sources=frozenset(names), layer_sources=None)


def _giving_last_step(layer: Fields) -> Fields:
    """So that go_backwards does not also reverse the output, which a cell never does."""
    config = dict(layer["config"])
    if "return_sequences" in config:
        config["return_sequences"] = False
    return layer | {"config": config}


def _model(file: KerasFile, headless: bool = False) -> Draft:
    """`headless` leaves out all that follows the last recurrent layer."""
    wiring = wiring_of(file)
    last_recurrent = _last_recurrent(file)
    notes = ChainNotes()
    conversion = new_conversion(file, notes)
    inputs = _open_inputs(conversion.builder, input_specs(conversion, wiring))
    top_output = Reference(last_recurrent, 0, 0)
    if headless:
        (out,) = tensors_in(wiring.run(conversion, inputs, [top_output])[0])
    else:
        out = _only_output(conversion, wiring, inputs)
    questions = _mask_questions(notes)
    draft = _recognized(conversion, inputs, out)
    if headless:
        draft = _without_pooling(draft)

    recurrent_weights = {
        name
        for _, layer, weights in file.all_layers()
        if layer["class_name"] in RECURRENT_CLASSES
        for name in weights.names
    }
    input_weights = notes.input_weights or set()
    all_weights = {name for _, _, weights in file.all_layers() for name in weights.names}
    layer_sources = {
        "input_layers": input_weights,
        "output_layers": all_weights - recurrent_weights - input_weights,
    }
    return replace(draft, questions=questions, layer_sources=layer_sources)


def _last_recurrent(file: KerasFile) -> str:
    """The name of the model's last layer that is recurrent, or holds one that is."""
    assert file.model
    found = None
    top_layers = {id(layer) for layer in layers_of(file.model)}
    for _, layer, _ in file.all_layers():
        if id(layer) in top_layers:
            top_layer = layer
        if layer["class_name"] in RECURRENT_CLASSES:
            found = name_of(top_layer)
    if found is None:
        classes = listed(dict.fromkeys(layer["class_name"] for layer in layers_of(file.model)))
        raise ModelFileError(f"it has no SimpleRNN, LSTM or GRU among its layers ({classes})")
    return found


def _open_inputs(builder: OnnxBuilder, specs: list[InputSpec]) -> list[KerasTensor]:
    """The inputs, with any number of rows, and x with any number of steps too."""

    def likeness_to_x(spec: InputSpec) -> tuple[int, bool]:
        """States are floats of a fixed width, and have fewer axes than x unless that is ids."""
        return len(spec.shape), spec.type != FLOAT or None in spec.shape[1:]

    x = max(specs, key=likeness_to_x)
    inputs = []
    for spec in specs:
        opened = _BATCH_AND_STEPS if spec is x else _BATCH_AND_STEPS[:1]
        shape: list[Size] = [*opened, *spec.shape[len(opened) :]]
        inputs.append(builder.input(spec.name, shape, spec.type))
    return inputs


def _only_output(
    conversion: ModelConversion, wiring: Wiring, inputs: list[KerasTensor]
) -> KerasTensor:
    """A cell gives final states besides its `out`, so those do not count."""
    results = wiring.run(conversion, inputs, [port.reference for port in wiring.outputs])
    outputs = [tensor for result in results for tensor in tensors_in(result)]
    if len(outputs) == 1:
        return outputs[0]
    others = [tensor for tensor in outputs if not tensor.is_state]
    if len(others) > 1:
        raise ModelFileError("it has a second output besides states, and a cell has one")
    if others:
        return others[0]
    assert conversion.chain
    assert conversion.chain.top_output
    return conversion.chain.top_output


def _mask_questions(notes: ChainNotes) -> dict[str, str]:
    """Lengths can stand in for a mask that the model makes, and that every layer obeys."""
    if notes.mask_source is None:
        if notes.masked:
            raise ModelFileError(f"{notes.masked[0]!r} takes a mask, and a cell has no such input")
        return {}
    if notes.unmasked:
        raise ModelFileError(
            f"in the Keras that wrote it, the mask of {notes.mask_source!r} does not reach "
            f"{notes.unmasked[0]!r}, and a cell's lengths hold for all its layers"
        )
    return {"needs_lengths": _MASK_QUESTION.format(name=notes.mask_source)}


def _recognized(conversion: ModelConversion, inputs: list[KerasTensor], out: KerasTensor) -> Draft:
    """The cell that computes `out`, and that takes and gives tensors of the model's shapes."""
    builder = conversion.builder
    loops = [node.name.rpartition("/")[0] for node in builder.nodes if node.op_type == "Scan"]
    if loops:
        raise ModelFileError(f"layer {listed(loops)} has an activation that a cell lacks")
    graph = FoldedGraph(finished(builder, inputs, [out]), SizeBudget(conversion.file.file_bytes))
    # A descriptor holds Keras's own numbers, so that its hash does not depend on ONNX's rounding.
    graph.constants |= builder.stated_constants
    for node in graph.nodes:
        node.attributes |= builder.stated_attributes[node.name]
    draft = draft_model(graph)
    for offset in ("activation_beta", "gate_activation_beta"):
        draft.fields.pop(offset, None)  # Keras's hard sigmoid has the default

    if sum(node.op_type in OPERATORS for node in builder.nodes) != draft.fields["num_layers"]:
        raise ModelFileError("its recurrent layers are on several branches, and a cell is a chain")
    used = {name for node in graph.nodes for name in node.inputs}
    unused = [each.name for each in inputs if each.name not in used]
    if unused:
        raise ModelFileError(f"a cell has no use for its input {listed(unused)}")
    _check_shapes(draft, next(each for each in inputs if "steps" in each.shape), out)
    return draft


def _check_shapes(draft: Draft, x: KerasTensor, out: KerasTensor) -> None:
    input_layers = draft.fields["input_layers"]
    takes_ids = bool(input_layers) and input_layers[0]["type"] == "embedding"
    if x.rank != (2 if takes_ids else 3) or draft.fields["activation_format"] != "ntc":
        raise ModelFileError(f"its input must be (batch, steps, features) or ids, got {x.shape}")
    has_steps = not any(map(_is_pooling, draft.fields["output_layers"]))
    if out.shape[:-1] != _BATCH_AND_STEPS[: 1 + has_steps]:
        raise ModelFileError(f"it reshapes its output to {out.shape}, and a cell cannot")


def _is_pooling(layer: Fields) -> bool:
    return layer["type"] in POOLS


def _without_pooling(draft: Draft) -> Draft:
    """Without the layer that return_sequences=False stands for."""
    for layer in draft.fields["output_layers"]:
        if not _is_pooling(layer):
            raise ModelFileError(f"it ends in a {layer['type']} layer, which is not recurrent")
    return replace(draft, fields=draft.fields | {"output_layers": []})
