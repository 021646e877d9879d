"""Turns a frame of samples into what a model takes, and what it gives into a frame again."""

import math
from typing import NamedTuple

import numpy as np

from rnncell.errors import DescriptorError
from rnncell.graphs.audio.nodes import FOURIER_OPSET, LEAST_OPSET, NodeAdder
from rnncell.graphs.description import ANY_SHAPE, shown
from rnncell.model.audio.descriptor import Audio, AudioForm, InputForm
from rnncell.model.signature import TensorSpec

Shape = tuple[int, ...]

_MOST_FOURIER_WEIGHTS = 2**24


class MainTensor(NamedTuple):
    """A model's main input or output, at one frame."""

    name: str
    dtype: str
    shape: Shape

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def needed_opset(audio: Audio) -> int:
    forms = {audio.input, audio.output}
    forms.update(form for each in audio.between for form in (each.output, each.input))
    return LEAST_OPSET if forms <= {"samples", "values"} else FOURIER_OPSET


def size_of(form: InputForm | AudioForm, audio: Audio) -> int:
    if form == "samples":
        return audio.frame
    return 2 * audio.bins if form == "spectrum" else audio.bins


def input_shape(name: str, spec: TensorSpec, form: InputForm, audio: Audio) -> Shape:
    """The shape of one frame. The last open size takes what is left over, and the others are 1."""
    size = size_of(form, audio)
    if spec.shape == ANY_SHAPE:
        raise DescriptorError(f"audio: the file gives {name!r:.260} no shape: put it in `shapes`")
    shape = [each if isinstance(each, int) else 1 for each in spec.shape]
    open_axes = [axis for axis, each in enumerate(spec.shape) if isinstance(each, str)]
    if open_axes and 0 not in shape:
        shape[open_axes[-1]] = size // math.prod(shape)
    if math.prod(shape) != size or not spec.dtype.startswith("float"):
        raise DescriptorError(
            f"audio: as {form}, a frame of {audio.frame} is {size} real numbers, but "
            f"{name!r:.260} is {spec.dtype} {shown(spec.shape)}"
        )
    return tuple(shape)


class Signal:
    """One windowed frame, which is given as its (frame) samples or its (bins, 2) spectrum."""

    def __init__(
        self, nodes: NodeAdder, audio: Audio, samples: str = "", spectrum: str = ""
    ) -> None:
        self._nodes = nodes
        self._audio = audio
        self._samples = samples
        self._spectrum = spectrum

    def samples(self) -> str:
        self._samples = self._samples or self._inverse_transform()
        return self._samples

    def spectrum(self) -> str:
        self._spectrum = self._spectrum or self._transform()
        return self._spectrum

    def magnitude(self) -> str:
        nodes = self._nodes
        squares = nodes.add("Mul", self.spectrum(), self.spectrum())
        real = nodes.slice(squares, 0, 1, axis=1)
        imaginary = nodes.slice(squares, 1, 2, axis=1)
        return nodes.add("Sqrt", nodes.add("Add", real, imaginary))

    def _transform(self) -> str:
        nodes = self._nodes
        spectrum = _dft(nodes, self._samples, self._audio.frame, inverse=False)
        return nodes.slice(spectrum, 0, self._audio.bins)

    def _inverse_transform(self) -> str:
        """The bins that are left out mirror the others, so those count twice in the real part."""
        nodes = self._nodes
        frame = self._audio.frame
        bins = self._audio.bins
        has_mirror = 2 * np.arange(bins) % frame != 0
        doubled = nodes.add("Mul", self._spectrum, nodes.constant(1 + has_mirror[:, None]))
        padded = nodes.concat(doubled, nodes.constant(np.zeros((frame - bins, 2))))
        signal = _dft(nodes, padded, frame, inverse=True)
        return nodes.reshape(nodes.slice(signal, 0, 1, axis=1), (frame,))

    def feed(self, tensor: MainTensor, form: InputForm) -> None:
        """Give the frame to a model's input."""
        nodes = self._nodes
        makers = {"samples": self.samples, "magnitude": self.magnitude, "spectrum": self.spectrum}
        value = makers[form]()
        if form == "spectrum" and self._has_parts_first(tensor):
            value = nodes.add("Transpose", value, perm=[1, 0])
        nodes.cast(nodes.reshape(value, tensor.shape), tensor.dtype, name=tensor.name)

    def changed_by(self, tensor: MainTensor, form: AudioForm) -> Signal:
        """The frame that a model's output stands for, when it was fed this one."""
        nodes = self._nodes
        audio = self._audio
        size = size_of(form, audio)
        if tensor.size != size:
            raise DescriptorError(
                f"audio: as {form}, a frame of {audio.frame} is {size} numbers, but the output "
                f"{tensor.name!r:.260} has shape {shown(tensor.shape)}"
            )
        value = nodes.cast(tensor.name, "float32")
        if form == "samples":
            return Signal(nodes, audio, samples=nodes.reshape(value, (size,)))
        if form == "mask":
            spectrum = nodes.add("Mul", self.spectrum(), nodes.reshape(value, (size, 1)))
        elif self._has_parts_first(tensor):
            spectrum = nodes.add("Transpose", nodes.reshape(value, (2, audio.bins)), perm=[1, 0])
        else:
            spectrum = nodes.reshape(value, (audio.bins, 2))
        return Signal(nodes, audio, spectrum=spectrum)

    def _has_parts_first(self, tensor: MainTensor) -> bool:
        """Whether a spectrum has its real and imaginary parts as channels, before the bins."""
        bins = self._audio.bins
        return bins != 2 and [size for size in tensor.shape if size != 1] == [2, bins]


def _dft(nodes: NodeAdder, x: str, length: int, inverse: bool) -> str:
    """The (length, 2) transform of real values, or the inverse transform of complex ones.

    ONNX Runtime's DFT is off by up to 1e-3 unless its length is a power of two. So it takes only
    that factor of the length, and a matrix product takes the rest, by Cooley and Tukey's split.
    """
    parts = 2 if inverse else 1
    even = length & -length
    odd = length // even
    if 4 * length * odd > _MOST_FOURIER_WEIGHTS:
        raise DescriptorError(f"audio: a frame of {length} has too few factors of 2 to transform")
    strided = nodes.add("Transpose", nodes.reshape(x, (even, odd, parts)), perm=[1, 0, 2])
    inner = nodes.add("DFT", strided, inverse=int(inverse))  # (odd, even, 2)
    if odd == 1:
        return nodes.reshape(inner, (length, 2))

    # Each bin of the inner transform has a matrix, from `odd` values to as many of the final bins.
    bins = np.arange(even)[:, None, None] + even * np.arange(odd)
    turns = np.arange(odd)[:, None] * bins % length / length
    matrices = np.exp(2j * np.pi * turns) / odd if inverse else np.exp(-2j * np.pi * turns)
    for_real = np.stack([matrices.real, matrices.imag], -1)
    for_imaginary = np.stack([-matrices.imag, matrices.real], -1)
    weights = np.stack([for_real, for_imaginary], 2).reshape(even, 2 * odd, 2 * odd)
    rows = nodes.reshape(nodes.add("Transpose", inner, perm=[1, 0, 2]), (even, 1, 2 * odd))
    outer = nodes.reshape(nodes.add("MatMul", rows, nodes.constant(weights)), (even, odd, 2))
    return nodes.reshape(nodes.add("Transpose", outer, perm=[1, 0, 2]), (length, 2))
