"""A Sequential or Functional model's configuration, followed layer by layer."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from rnncell.errors import ModelFileError
from rnncell.importers.drafts.chain import LayerChain
from rnncell.importers.drafts.recurrent import tensor
from rnncell.importers.keras import recurrent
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
        self, config: Fields, version: str, weights: dict[str, list[str]], tensors: Arrays
    ) -> None:
        self._config, self._weights, self._tensors = config, weights, tensors
        body = config["config"]
        self._layers: list[Fields] = body if isinstance(body, list) else body.get("layers", [])
        self.parts: dict[str, Callable[[], Draft]] = {
            _name(layer): partial(recurrent.from_layer, layer, version, names, tensors)
            for layer in self._layers
            if layer["class_name"] in recurrent.CLASSES and (names := weights.get(_name(layer)))
        }

    def draft(self) -> Draft:
        layers = [layer for layer in self._layers if layer["class_name"] != "InputLayer"]
        if not self.parts:
            classes = ", ".join(dict.fromkeys(layer["class_name"] for layer in layers))
            raise ModelFileError(f"it has no SimpleRNN, LSTM or GRU among its layers ({classes})")
        first_input = self._layers[0]
        if self._config["class_name"] != "Sequential":
            first_input = self._check_wiring(layers)
        chain = LayerChain(self._x_size(first_input, layers[0]))
        questions = {}
        for layer in layers:
            try:
                self._add(chain, layer, _name(layer))
                _ = chain.frame
            except ModelFileError as error:
                where = f"layer {_name(layer)!r} ({layer['class_name']})"
                raise ModelFileError(f"{where}: {error}") from None
            if layer["class_name"] == "Masking" or layer["config"].get("mask_zero"):
                questions["mask"] = _MASK_QUESTION.format(name=_name(layer))
        draft = chain.draft(batch_first=True)
        draft.questions = questions
        return draft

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
        inputs = {_name(each): each for each in self._layers if each["class_name"] == "InputLayer"}
        first, *_ = _references(layers[0]["inbound_nodes"])
        before, unclaimed = first, {(name, 0) for name in inputs} - {first}
        for layer in layers:
            taken, *others = _references(layer["inbound_nodes"])
            states = set(others) & unclaimed if _name(layer) in self.parts else set()
            if taken != before or len(others) != len(states) or len(layer["inbound_nodes"]) > 1:
                sources = " and ".join(repr(name) for name, _ in (taken, *others))
                raise ModelFileError(
                    f"layer {_name(layer)!r} ({layer['class_name']}) takes {sources}, and a cell "
                    "is a plain chain, in which a layer takes the first output of the one before"
                )
            if _forces_training(layer["inbound_nodes"]):
                raise ModelFileError(f"layer {_name(layer)!r} is called with training=True")
            before, unclaimed = (_name(layer), 0), unclaimed - states
        for name, index in _references(self._config["config"]["output_layers"]):
            if (name, index) != before and not (name in self.parts and index):
                raise ModelFileError(f"{name!r} gives a second output, and a cell has one")
        return inputs[first[0]]

    def _add(self, chain: LayerChain, layer: Fields, name: str) -> None:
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
                names = self._weights.get(name, [])[: 2 if kind == "Normalization" else None]
                weights = [tensor(self._tensors, each) for each in names]
                _add_frame_layer(chain, kind, config, weights)

    def _add_recurrent(self, chain: LayerChain, config: Fields, name: str) -> None:
        part = self.parts[name]()
        chain.add_recurrent(name, part)
        direction = part.fields["direction"]
        if not config.get("layer", {"config": config})["config"]["return_sequences"]:
            chain.add("last_step" if direction == "forward" else "final_states")
        elif direction == "reverse":
            raise ModelFileError(
                "go_backwards with return_sequences gives the steps in reverse order, and a cell "
                "keeps them in the order of its input"
            )


def _add_frame_layer(chain: LayerChain, kind: str, config: Fields, weights: list[Array]) -> None:
    features = (-1, 1 if _pooled(chain) else 2)
    if (axis := np.ravel(config.get("axis", -1)).tolist()) not in ([each] for each in features):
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


def _name(layer: Fields) -> str:
    return str(layer["config"]["name"])


def _pooled(chain: LayerChain) -> bool:
    return any(layer["type"] in POOLS for layer in chain.after)


def _numbers(value: Any) -> Array:
    """Keras writes an array as a list, or as a list within a description of its type."""
    return np.array(value["config"]["value"] if isinstance(value, dict) else value, np.float64)


def _references(value: Any) -> Iterator[tuple[str, int]]:
    """The layer and output that each [layer, call, output] within `value` stands for."""
    match value:
        case [str(layer), int(), int(output), *rest]:
            yield layer, output
            yield from _references(rest)
        case [*items]:
            for item in items:
                yield from _references(item)
        case {**entries}:
            yield from _references(list(entries.values()))


def _forces_training(value: Any) -> bool:
    if isinstance(value, dict):
        return bool(value.get("training")) or _forces_training(list(value.values()))
    return isinstance(value, list) and any(map(_forces_training, value))
