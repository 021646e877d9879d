"""What a cell computes, apart from its weights and from where it runs."""

import operator
from collections.abc import Iterator
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import Field, model_validator

from rnncell.model.fields import MAX_WIDTH, Count, DType, Frozen, Real, Width
from rnncell.model.layers import (
    RESHAPING,
    Activation,
    Argmax,
    Conv1d,
    Dense,
    Embedding,
    Frame,
    Layer,
    Pool,
    Scale,
    alpha_of,
)

ActivationName = Literal["tanh", "sigmoid", "relu", "leaky_relu", "hard_sigmoid"]
Slope = Annotated[Real, Field(ge=0)]
Layers = Annotated[tuple[Layer, ...], Field(max_length=64)]

GATES = {"rnn": ("h",), "lstm": ("i", "g", "f", "o"), "gru": ("r", "u", "n")}

# The fields that mean something for some kinds only. The others must leave them at the default.
_KINDS_OF_FIELD = {
    "gate_activation": ("lstm", "gru"),
    "forget_bias": ("lstm",),
    "peephole": ("lstm",),
    "projection_size": ("lstm",),
    "linear_before_reset": ("gru",),
    "attention": ("gru",),
}
_ACTIVATIONS_WITH = {"alpha": ("leaky_relu", "hard_sigmoid"), "beta": ("hard_sigmoid",)}


class ActivationFunction(NamedTuple):
    """An activation with its parameters, given or by default."""

    name: ActivationName
    alpha: float  # the slope of leaky ReLU and of hard sigmoid
    beta: float  # the offset of hard sigmoid


class Scan(NamedTuple):
    """One layer in one direction, run over all steps."""

    layer: int
    direction: int  # 0, or 1 for the second of two
    reverse: bool
    input_size: int
    input_dtype: DType  # of its product with its input
    state: int  # its place on the first axis of h0 and h_n
    joins: bool  # whether the directions' outputs meet after this layer

    @property
    def suffix(self) -> str:
        """What the names of its tensors end in."""
        layer = f"_l{self.layer}" if self.layer else ""
        return layer + "_reverse" if self.direction else layer


class Descriptor(Frozen):
    """A recurrent stack and the layers around it."""

    kind: Literal["rnn", "lstm", "gru"]
    input_size: Width = Field(description="C: the width that the recurrent stack takes.")
    hidden_size: Width = Field(description="K: the number of units in each layer and direction.")
    num_layers: Annotated[Count, Field(le=64)] = 1
    direction: Literal["forward", "reverse", "bidirectional", "bidirectional_sum"] = "forward"
    stacking: Literal["joined", "independent"] = Field(
        "joined", description="Directions meet after each layer (PyTorch), or at the top (oneDNN)."
    )

    activation: ActivationName = "tanh"
    activation_alpha: Slope | None = Field(
        None, description="The slope of leaky ReLU (default 0.01) or hard sigmoid (default 0.2)."
    )
    activation_beta: Real | None = Field(None, description="Hard sigmoid's offset (default 0.5).")
    gate_activation: ActivationName = "sigmoid"
    gate_activation_alpha: Slope | None = None
    gate_activation_beta: Real | None = None
    clip: Annotated[Real, Field(gt=0)] | None = Field(
        None, description="Bounds the input of each gate and of the candidate, but not c."
    )
    forget_bias: Real = 0.0
    peephole: bool = False
    projection_size: Width | None = None
    linear_before_reset: bool = True
    attention: bool = False
    needs_lengths: bool = Field(
        False,
        description="The model masks its padding, so whole sequences must come with lengths.",
        exclude_if=operator.not_,  # so that older servers on the same store can read other cells
    )

    dtype: DType = Field("float32", description="Of weights and products; sums stay float32.")
    input_product_dtype: DType | None = Field(
        None, description="Overrides `dtype` for the first layer's product with its input."
    )
    activation_format: Literal["tnc", "ntc", "packed"] = "tnc"
    weight_format: Literal["ck", "packed"] = "ck"
    block_n: Width = 64
    block_c: Width = 64
    block_k: Width = 64
    max_steps: Count | None = None
    max_batch: Count | None = None

    frame_size: Width | None = Field(
        None, description="The width of x, where the input layers leave it open."
    )
    input_layers: Layers = ()
    output_layers: Layers = ()

    @property
    def gates(self) -> tuple[str, ...]:
        return GATES[self.kind]

    @property
    def directions(self) -> int:
        return 2 if self.direction.startswith("bidirectional") else 1

    @property
    def state_size(self) -> int:
        """The width of h."""
        return self.projection_size or self.hidden_size

    @property
    def y_size(self) -> int:
        return self.state_size * (2 if self.direction == "bidirectional" else 1)

    @property
    def x_size(self) -> int:
        """The width of x; 1 where it holds ids."""
        if self.takes_ids:
            return 1
        if self.frame_size:
            return self.frame_size
        for layer in self.input_layers:
            if isinstance(layer, Dense):  # no layer before it changes the width
                return layer.input_size
        return self.input_size

    @property
    def out_size(self) -> int:
        """The width of out; 1 where it holds ids."""
        return 1 if self.gives_ids else self.output_frames[-1].width

    @property
    def vocabulary_size(self) -> int:
        """The number of ids that x may hold; 0 where it holds floats."""
        first = self.input_layers[0] if self.input_layers else None
        return first.vocabulary_size if isinstance(first, Embedding) else 0

    @property
    def takes_ids(self) -> bool:
        return self.vocabulary_size > 0

    @property
    def gives_ids(self) -> bool:
        return any(isinstance(layer, Argmax) for layer in self.output_layers)

    @property
    def pools(self) -> bool:
        """Whether out has lost its time axis."""
        return any(isinstance(layer, Pool) for layer in self.output_layers)

    @property
    def scans(self) -> list[Scan]:
        """Each layer in each direction, in the order of the states."""
        joined = self.stacking == "joined"
        upper_size = self.y_size if joined else self.state_size
        first_dtype = self.input_product_dtype or self.dtype
        return [
            Scan(
                layer=layer,
                direction=direction,
                reverse=direction == 1 or self.direction == "reverse",
                input_size=upper_size if layer else self.input_size,
                input_dtype=self.dtype if layer else first_dtype,
                state=layer * self.directions + direction,
                joins=joined or layer == self.num_layers - 1,
            )
            for layer in range(self.num_layers)
            for direction in range(self.directions)
        ]

    @property
    def candidate_function(self) -> ActivationFunction:
        return _function(self.activation, self.activation_alpha, self.activation_beta)

    @property
    def gate_function(self) -> ActivationFunction:
        return _function(
            self.gate_activation, self.gate_activation_alpha, self.gate_activation_beta
        )

    @property
    def input_frames(self) -> list[Frame]:
        """The frame before each input layer, and the one after the last."""
        return list(_frames("input_layers", self.input_layers, self.x_size))

    @property
    def output_frames(self) -> list[Frame]:
        """The frame before each output layer, and the one after the last."""
        return list(_frames("output_layers", self.output_layers, self.y_size))

    @property
    def product_dtypes(self) -> dict[str, DType]:
        """The number type of each product that can have one of its own, in the order of the pass.

        The keys are `input_layers.N`, `input`, `recurrent` and `output_layers.N`.
        """
        return {
            **self._layer_dtypes("input_layers", self.input_layers),
            "input": self.scans[0].input_dtype,
            "recurrent": self.dtype,
            **self._layer_dtypes("output_layers", self.output_layers),
        }

    def _layer_dtypes(self, field: str, layers: tuple[Layer, ...]) -> dict[str, DType]:
        return {
            f"{field}.{index}": self.dtype_of(layer)
            for index, layer in enumerate(layers)
            if isinstance(layer, Dense | Conv1d)
        }

    def dtype_of(self, layer: Dense | Conv1d) -> DType:
        """A layer's own type, or else the cell's. No layer takes int8 unless it asks for it."""
        return layer.dtype or ("float32" if self.dtype == "int8" else self.dtype)

    @property
    def backward_refusal(self) -> str | None:
        """Why this cell has no backward pass, if it has none."""
        layers = self.input_layers + self.output_layers
        dense = (self.dtype_of(layer) for layer in layers if isinstance(layer, Dense))
        for dtype in (self.dtype, self.scans[0].input_dtype, *dense):
            if dtype not in ("float32", "bfloat16"):
                return f"backward takes float32 and bfloat16 products, and this cell has {dtype}"
        for layer in layers:
            if not (isinstance(layer, Dense | Activation | Scale) or layer.type == "last_step"):
                return f"a layer of type {layer.type!r} has no backward"
        return None

    @model_validator(mode="after")
    def _check_options(self) -> Self:
        for field, kinds in _KINDS_OF_FIELD.items():
            default = Descriptor.model_fields[field].default
            if self.kind not in kinds and getattr(self, field) != default:
                raise ValueError(f"{field} is for {' and '.join(kinds)}, not for {self.kind}")
        for field in ("activation", "gate_activation"):
            name = getattr(self, field)
            for parameter, activations in _ACTIVATIONS_WITH.items():
                if getattr(self, f"{field}_{parameter}") is not None and name not in activations:
                    raise ValueError(f"{field} {name!r} takes no {field}_{parameter}")
        return self

    @model_validator(mode="after")
    def _check_layers(self) -> Self:
        before = self.input_layers
        after = self.output_layers
        if any(isinstance(layer, Embedding) for layer in before[1:] + after):
            raise ValueError("an embedding must be the first of input_layers")
        if any(isinstance(layer, Argmax) for layer in before + after[:-1]):
            raise ValueError("argmax must be the last of output_layers")
        pools = [layer for layer in after if isinstance(layer, Pool)]
        if len(pools) > 1 or any(isinstance(layer, Pool) for layer in before):
            raise ValueError("pooling over time may stand once, in output_layers")
        if pools and pools[0].type == "final_states" and after[0] is not pools[0]:
            raise ValueError("final_states must be the first of output_layers")
        reshapes = any(layer.type in RESHAPING for layer in before)
        if self.takes_ids and self.frame_size:
            raise ValueError("frame_size has no meaning where x holds ids")
        if reshapes and not self.takes_ids and not self.frame_size:
            raise ValueError("these input_layers need frame_size, the width of x")
        width = self.input_frames[-1].width
        if width != self.input_size:
            raise ValueError(f"input_size is {self.input_size}, but input_layers give {width}")
        _ = self.output_frames  # refuses a layer that cannot take the frame before it
        return self


def _function(name: ActivationName, alpha: float | None, beta: float | None) -> ActivationFunction:
    return ActivationFunction(name, alpha_of(name, alpha), 0.5 if beta is None else beta)


def _frames(field: str, layers: tuple[Layer, ...], width: int) -> Iterator[Frame]:
    frame = Frame(width)
    yield frame
    for index, layer in enumerate(layers):
        try:
            frame = layer.output(frame)
            if frame.width > 2 * MAX_WIDTH:
                raise ValueError(f"it gives {frame.width} values; the limit is {2 * MAX_WIDTH}")
        except ValueError as error:
            raise ValueError(f"{field}.{index} ({layer.type}): {error}") from None
        yield frame
