"""The layers that may stand before and after the recurrent stack.

A layer acts on one frame: the values of one row at one step. A frame is (channels, length),
flattened as in PyTorch.
"""

from collections.abc import Iterable
from typing import Annotated, Literal, NamedTuple, get_args

from pydantic import Discriminator, Field, Tag

from rnncell.model.fields import MAX_WIDTH, Count, DType, Frozen, Real, TensorName, Width

Shapes = dict[str, tuple[int, ...]]
Padding = Annotated[int, Field(strict=True, ge=0, le=MAX_WIDTH)]
PoolType = Literal["last_step", "mean", "final_states"]

POOLS = get_args(PoolType)
RESHAPING = ("conv1d", "reflect_pad", "magnitude")  # the types that look at a frame's structure
_DEFAULT_ALPHA = {"leaky_relu": 0.01, "elu": 1.0, "hard_sigmoid": 0.2}


def alpha_of(activation: str, given: float | None) -> float:
    return _DEFAULT_ALPHA.get(activation, 0.0) if given is None else given


class Frame(NamedTuple):
    channels: int
    length: int = 1

    @property
    def width(self) -> int:
        return self.channels * self.length


class BaseLayer(Frozen):
    def output(self, frame: Frame) -> Frame:
        """The frame that this layer makes of `frame`; a ValueError if it cannot take it."""
        return frame

    def tensors(self, frame: Frame) -> Shapes:
        """The weights that this layer names, with their shapes when it is given `frame`."""
        return {}


def _named(*tensors: tuple[object, tuple[int, ...]]) -> Shapes:
    """The shapes of those that are names of tensors, and not None or numbers."""
    return {name: shape for name, shape in tensors if isinstance(name, str)}


class Embedding(BaseLayer):
    """Look up integer ids. `weight` is (vocabulary_size, output_size)."""

    type: Literal["embedding"] = "embedding"
    vocabulary_size: Count
    output_size: Width
    weight: TensorName

    def output(self, frame: Frame) -> Frame:
        return Frame(self.output_size)

    def tensors(self, frame: Frame) -> Shapes:
        return {self.weight: (self.vocabulary_size, self.output_size)}


def _form(value: object) -> str:
    if isinstance(value, str):
        return "name"
    return "list" if isinstance(value, Iterable) else "number"


# The form is picked first. Otherwise pydantic would report a wrong number once for each form.
PerFeature = Annotated[
    Annotated[TensorName, Tag("name")]
    | Annotated[tuple[Real, ...], Tag("list")]
    | Annotated[Real, Tag("number")],
    Discriminator(_form),
]


class Scale(BaseLayer):
    """x * scale + shift per feature. Each is a tensor's name, or the numbers themselves."""

    type: Literal["scale"] = "scale"
    scale: PerFeature = 1.0
    shift: PerFeature = 0.0

    def output(self, frame: Frame) -> Frame:
        for numbers in (self.scale, self.shift):
            if isinstance(numbers, tuple) and len(numbers) != frame.width:
                raise ValueError(f"expected {frame.width} numbers, got {len(numbers)}")
        return frame

    def tensors(self, frame: Frame) -> Shapes:
        return _named((self.scale, (frame.width,)), (self.shift, (frame.width,)))


class Dense(BaseLayer):
    """`weight` is (output_size, input_size) as in PyTorch or, if `transposed`, as in Keras."""

    type: Literal["dense"] = "dense"
    input_size: Width
    output_size: Width
    weight: TensorName
    bias: TensorName | None = None
    transposed: bool = False
    dtype: DType | None = None

    def output(self, frame: Frame) -> Frame:
        if frame.width != self.input_size:
            raise ValueError(f"input_size is {self.input_size}, but {frame.width} values come")
        return Frame(self.output_size)

    def tensors(self, frame: Frame) -> Shapes:
        shape = (self.output_size, self.input_size)
        weight = (self.weight, shape[::-1] if self.transposed else shape)
        return _named(weight, (self.bias, (self.output_size,)))


class Activation(BaseLayer):
    """`alpha` is leaky ReLU's slope (default 0.01) or ELU's scale (default 1)."""

    type: Literal["relu", "leaky_relu", "elu", "sigmoid", "tanh", "softmax", "log_softmax"]
    alpha: Annotated[Real, Field(ge=0)] | None = None

    @property
    def parameter(self) -> float:
        return alpha_of(self.type, self.alpha)

    def output(self, frame: Frame) -> Frame:
        if self.alpha is not None and self.type not in ("leaky_relu", "elu"):
            raise ValueError("it takes no alpha")
        return frame


class LayerNorm(BaseLayer):
    """(x - mean) / sqrt(variance + epsilon) * weight + bias, over the frame."""

    type: Literal["layer_norm"] = "layer_norm"
    weight: TensorName | None = None
    bias: TensorName | None = None
    epsilon: Annotated[Real, Field(gt=0)] = 1e-5

    def tensors(self, frame: Frame) -> Shapes:
        return _named((self.weight, (frame.width,)), (self.bias, (frame.width,)))


class L2Norm(BaseLayer):
    """x / max(norm(x), epsilon), over the frame."""

    type: Literal["l2_norm"] = "l2_norm"
    epsilon: Annotated[Real, Field(gt=0)] = 1e-12


class Argmax(BaseLayer):
    """The index of the frame's first largest value, or -1 if it holds a NaN."""

    type: Literal["argmax"] = "argmax"


class Pool(BaseLayer):
    """One frame per row: its last valid step, its mean, or the top layer's final states."""

    type: PoolType


class ReflectPad(BaseLayer):
    """Mirror the ends of each channel. A flat frame counts as one channel."""

    type: Literal["reflect_pad"] = "reflect_pad"
    left: Padding = 0
    right: Padding = 0

    def view(self, frame: Frame) -> Frame:
        return Frame(1, frame.width) if frame.length == 1 else frame

    def output(self, frame: Frame) -> Frame:
        channels, length = self.view(frame)
        if max(self.left, self.right) >= length:
            raise ValueError(f"the padding must be shorter than the length, {length}")
        return Frame(channels, self.left + length + self.right)


class Conv1d(BaseLayer):
    """PyTorch's Conv1d within a frame. `weight` is (out_channels, in_channels, kernel_size)."""

    type: Literal["conv1d"] = "conv1d"
    in_channels: Width
    out_channels: Width
    kernel_size: Width
    stride: Width = 1
    padding: Padding = 0
    weight: TensorName
    bias: TensorName | None = None
    dtype: DType | None = None

    def output(self, frame: Frame) -> Frame:
        length, rest = divmod(frame.width, self.in_channels)
        if rest or (frame.length > 1 and frame.channels != self.in_channels):
            raise ValueError(f"in_channels is {self.in_channels}, but the frame is {frame}")
        if self.padding >= self.kernel_size:
            raise ValueError(f"the padding must be shorter than the kernel, {self.kernel_size}")
        if length + 2 * self.padding < self.kernel_size:
            raise ValueError(f"kernel_size is {self.kernel_size}, but the length is {length}")
        positions = (length + 2 * self.padding - self.kernel_size) // self.stride + 1
        read = positions * self.kernel_size * self.in_channels
        if read > 16 * MAX_WIDTH:
            raise ValueError(f"its windows hold {read} values; the limit is {16 * MAX_WIDTH}")
        return Frame(self.out_channels, positions)

    def tensors(self, frame: Frame) -> Shapes:
        weight = (self.weight, (self.out_channels, self.in_channels, self.kernel_size))
        return _named(weight, (self.bias, (self.out_channels,)))


class Magnitude(BaseLayer):
    """sqrt(re² + im²), with the real parts in the first half of the channels."""

    type: Literal["magnitude"] = "magnitude"

    def output(self, frame: Frame) -> Frame:
        if frame.channels % 2:
            raise ValueError(f"expected an even number of channels, got {frame.channels}")
        return Frame(frame.channels // 2, frame.length)


Layer = Annotated[
    Embedding
    | Scale
    | Dense
    | Activation
    | LayerNorm
    | L2Norm
    | Argmax
    | Pool
    | ReflectPad
    | Conv1d
    | Magnitude,
    Field(discriminator="type"),
]
