"""A Sequential or Functional model's configuration, followed layer by layer."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from rnncell.errors import ModelFileError
from rnncell.importers.drafts.chain import LayerChain
from rnncell.importers.drafts.recurrent import tensor
from rnncell.importers.keras import recurrent
from rnncell.importers.keras.config import (
    MODEL_CLASSES,
    all_layers,
    call_arguments,
    check_built_in,
    layers_of,
    name_of,
    references,
)
from rnncell.importers.keras.weights import WeightNames
from rnncell.importers.source import Array, Arrays, Draft, Fields
from rnncell.model.layers import POOLS

_EPSILON = 1e-7  # keras.config.epsilon()
_TRAINING_ONLY = (
    *("Dropout", "SpatialDropout1D", "AlphaDropout", "GaussianDropout", "GaussianNoise"),
    *("ActivityRegularization", "Identity"),
)
_ACTIVATIONS = ("relu", "elu", "sigmoid", "tanh", "softmax", "log_softmax")
_MASK_QUESTION = (
    "{name!r} masks steps by their value, and a cell skips steps by `lengths` alone. If your "
    'padding is all at the end and you will pass lengths, give the descriptor {{"mask": "lengths"}}'
)


class Architecture:
    def __init__(
        self, model: Fields, version: str, weights: WeightNames, tensors: Arrays, file_bytes: int
    ) -> None:
        self._model = model
        self._layers = layers_of(model)
        self._weights = weights
        self._tensors = tensors
        self._file_bytes = file_bytes
        self.parts: dict[str, Callable[[], Draft]] = {
            path: partial(recurrent.from_layer, layer, version, weights[path], tensors)
            for path, layer in all_layers(model)
            if layer["class_name"] in recurrent.CLASSES
        }

    def draft(self, headless: bool = False) -> Draft:
        """`headless` leaves out all that follows the last recurrent layer."""
        check_built_in(self._model)
        if self._model["class_name"] not in MODEL_CLASSES:
            raise ModelFileError(f"it is a custom {self._model['class_name']}, which is code")
        layers = [layer for layer in self._layers if layer["class_name"] != "InputLayer"]
        places = [index for index, layer in enumerate(layers) if name_of(layer) in self.parts]
        if self.parts and not places:
            raise ModelFileError("its recurrent layers are in a nested model, and a cell is flat")
        if not places:
            classes = ", ".join(dict.fromkeys(layer["class_name"] for layer in layers))
            raise ModelFileError(f"it has no SimpleRNN, LSTM or GRU among its layers ({classes})")
        before = layers[: places[0]]
        after = layers[places[-1] + 1 :]
        draft = self._follow(layers[: places[-1] + 1] if headless else layers, headless)
        draft.layer_sources = {
            "input_layers": self._tensors_of(before),
            "output_layers": self._tensors_of(after),
        }
        return draft

    def _follow(self, layers: list[Fields], headless: bool) -> Draft:
        first_input = self._layers[0]
        if self._model["class_name"] != "Sequential":
            first_input = self._check_wiring(layers)
            if not headless:
                self._check_outputs(layers[-1])
        chain = LayerChain(self._x_size(first_input, layers[0]), self._file_bytes)
        questions = {}
        for layer in layers:
            try:
                self._add(chain, layer, name_of(layer))
                _ = chain.frame  # which checks the new layer
            except ModelFileError as error:
                raise ModelFileError(f"{_title(layer)}: {error}") from None
            if layer["class_name"] == "Masking" or layer["config"].get("mask_zero"):
                questions["needs_lengths"] = _MASK_QUESTION.format(name=name_of(layer))
        if headless:
            chain.after.clear()  # of the pooling that return_sequences=False stands for
        draft = chain.draft(batch_first=True)
        draft.questions = questions
        return draft

    def _tensors_of(self, layers: list[Fields]) -> set[str]:
        paths = [path for path, _ in all_layers({"config": layers})]
        return {name for path in paths for name in self._weights.get(path, ())}

    def _x_size(self, first_input: Fields, first_layer: Fields) -> int:
        if first_layer["class_name"] == "Embedding":
            return 1
        config = first_input["config"]
        shape = config.get("batch_shape") or config.get("batch_input_shape")
        shape = shape or first_layer.get("build_config", {}).get("input_shape")
        if not shape or len(shape) != 3 or not shape[2]:
            raise ModelFileError(f"its input must be (batch, steps, features), got {shape}")
        return int(shape[2])

    def _check_wiring(self, layers: list[Fields]) -> Fields:
        """Each layer must take the one before it, and states alone may come and go besides."""
        inputs = {name_of(x): x for x in self._layers if x["class_name"] == "InputLayer"}
        first, *_ = references(layers[0]["inbound_nodes"])
        previous = first
        free_inputs = {(name, 0) for name in inputs} - {first}
        for layer in layers:
            _check_arguments(layer)
            taken, *others = references(layer["inbound_nodes"])
            states = set(others) & free_inputs if name_of(layer) in self.parts else set()
            if taken != previous or len(others) != len(states) or len(layer["inbound_nodes"]) > 1:
                sources = " and ".join(repr(name) for name, _ in (taken, *others))
                raise ModelFileError(
                    f"{_title(layer)} takes {sources}, and a cell is a plain chain, in which a "
                    "layer takes the first output of the one before"
                )
            previous = (name_of(layer), 0)
            free_inputs -= states
        return inputs[first[0]]

    def _check_outputs(self, last_layer: Fields) -> None:
        for name, index in references(self._model["config"]["output_layers"]):
            is_state = name in self.parts and index > 0
            if (name, index) != (name_of(last_layer), 0) and not is_state:
                raise ModelFileError(f"{name!r} gives a second output, and a cell has one")

    def _add(self, chain: LayerChain, layer: Fields, name: str) -> None:
        check_built_in(layer)
        config = layer["config"]
        if config.get("quantization_config") or config.get("lora_rank"):
            raise ModelFileError("quantized and LoRA layers are not supported")
        match layer["class_name"]:
            case kind if kind in recurrent.CLASSES:
                self._add_recurrent(chain, config, name)
            case "TimeDistributed" if config["layer"]["class_name"] not in recurrent.CLASSES:
                self._add(chain, config["layer"], name)
            case "GlobalAveragePooling1D" if config["data_format"] == "channels_last":
                chain.add("mean")
            case "Flatten" if _pooled(chain):
                pass
            case kind if kind not in (*_TRAINING_ONLY, "Masking"):
                names = self._weights.get(name, [])
                if kind == "Normalization":
                    names = names[:2]  # the third is a count
                weights = [tensor(self._tensors, each) for each in names]
                _add_frame_layer(chain, kind, config, weights)

    def _add_recurrent(self, chain: LayerChain, config: Fields, name: str) -> None:
        part = self.parts[name]()
        chain.add_recurrent(name, part)
        direction = part.fields["direction"]
        settings = config["layer"]["config"] if "layer" in config else config  # in a Bidirectional
        if not settings["return_sequences"]:
            chain.add("last_step" if direction == "forward" else "final_states")
        elif direction == "reverse":
            raise ModelFileError(
                "go_backwards with return_sequences gives the steps in reverse order, and a cell "
                "keeps them in the order of its input"
            )


def _add_frame_layer(chain: LayerChain, kind: str, config: Fields, weights: list[Array]) -> None:
    last_axis = 1 if _pooled(chain) else 2
    axis = np.ravel(config.get("axis", -1)).tolist()
    if axis not in ([-1], [last_axis]):
        raise ModelFileError(f"it acts along axis {axis}, and only the last one is supported")
    match kind:
        case "Embedding":
            chain.add_embedding(*weights)
        case "Dense":
            chain.add_dense(*weights)
            _add_activation(chain, config["activation"])
        case "Activation":
            _add_activation(chain, config["activation"])
        case "ReLU" if config["max_value"] is None and not config["threshold"]:
            slope = float(config["negative_slope"])
            chain.add("leaky_relu" if slope else "relu", alpha=slope or None)
        case "LeakyReLU":
            chain.add("leaky_relu", alpha=config.get("negative_slope", config.get("alpha")))
        case "ELU":
            chain.add("elu", alpha=config["alpha"])
        case "Softmax":
            chain.add("softmax")
        case "UnitNormalization":
            chain.add("l2_norm", epsilon=1e-12)
        case "Rescaling":
            chain.add_scale(_numbers(config["scale"]))
            chain.add_shift(_numbers(config["offset"]))
        case "Normalization" if not config.get("invert"):
            mean, variance = weights or (_numbers(config[key]) for key in ("mean", "variance"))
            chain.add_standardization(mean, np.maximum(np.sqrt(variance), _EPSILON))
        case "LayerNormalization" if not config.get("rms_scaling"):
            chain.add("layer_norm", epsilon=config["epsilon"])
            _add_affine(chain, config, weights)
        case "BatchNormalization" if not config.get("renorm"):
            *affine, mean, variance = weights
            chain.add_standardization(mean, np.sqrt(variance + config["epsilon"]))
            _add_affine(chain, config, affine)
        case _:
            raise ModelFileError("a cell has no such layer, or not with these settings")


def _add_affine(chain: LayerChain, config: Fields, weights: list[Array]) -> None:
    if config["scale"]:
        chain.add_scale(weights[0])
    if config["center"]:
        chain.add_shift(weights[-1])


def _add_activation(chain: LayerChain, name: object) -> None:
    if name in _ACTIVATIONS:
        chain.add(str(name))
    elif name == "leaky_relu":
        chain.add("leaky_relu", alpha=recurrent.LEAKY_RELU_SLOPE)
    elif name != "linear":
        raise ModelFileError(f"the activation {name!r:.100} is not supported")


def _check_arguments(layer: Fields) -> None:
    """A cell's call has a place for states that are inputs, and for no other argument."""
    for name, value in call_arguments(layer).items():
        if name == "training":
            if value:
                raise ModelFileError(f"{_title(layer)} is called with training=True")
        elif name == "mask":
            raise ModelFileError(f"{_title(layer)} takes a mask, and a cell has no such input")
        elif name != "initial_state" or not list(references(value)):
            raise ModelFileError(f"{_title(layer)} takes {name!r:.100}, and a cell cannot")


def _title(layer: Fields) -> str:
    return f"layer {name_of(layer)!r} ({layer['class_name']})"


def _pooled(chain: LayerChain) -> bool:
    return any(layer["type"] in POOLS for layer in chain.after)


def _numbers(value: Any) -> Array:
    """Keras writes an array as a list, or as a list within a description of its type."""
    return np.array(value["config"]["value"] if isinstance(value, dict) else value, np.float64)
