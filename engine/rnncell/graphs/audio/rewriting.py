"""Makes a model of one frame take one hop of samples, with its buffers as states."""

import numpy as np
import onnx
from numpy.typing import NDArray

from rnncell.errors import DescriptorError
from rnncell.graphs.audio.forms import MainTensor, Signal, needed_opset
from rnncell.graphs.audio.nodes import NodeAdder, at_opset, floats, set_interface
from rnncell.graphs.descriptor import GraphDescriptor
from rnncell.model.audio.descriptor import Audio

HOP = "audio/hop"
OUT = "audio/out"
_HISTORY = "audio/history"  # the samples that the next frame shares with this one
_OVERLAP = "audio/overlap"  # the sums that later frames still add to

# Where the overlapped windows are smaller, dividing by them would turn rounding into noise.
_LEAST_COVER = 1e-4


def taking_hops(
    frame_model: onnx.ModelProto,
    descriptor: GraphDescriptor,
    audio: Audio,
    x: MainTensor,
    y: MainTensor,
) -> tuple[onnx.ModelProto, GraphDescriptor]:
    """A model from HOP to OUT, which is a hop of samples or a row of values, and its descriptor.

    `descriptor` has the frame model's states. Its outputs other than `y` and those are dropped.
    """
    model = at_opset(frame_model, needed_opset(audio))
    graph = model.graph
    nodes = NodeAdder(graph, "audio/")
    buffers: list[str] = []

    signal = Signal(nodes, audio, samples=_analysed(nodes, audio, buffers))
    signal.feed(x, audio.input)
    is_finished = audio.output == "samples" and y.size == audio.hop < audio.frame
    if audio.output == "values" or is_finished:
        out = nodes.reshape(y.name, (y.size,))
        out_size = y.size
    else:
        out = _synthesised(nodes, audio, signal.changed_by(y, audio.output).samples(), buffers)
        out_size = audio.hop
    nodes.cast(out, "float32", name=OUT)

    states = dict(descriptor.states or {})
    inputs = [floats(HOP, audio.hop), *(each for each in graph.input if each.name != x.name)]
    outputs = [floats(OUT, out_size)]
    outputs += [each for each in graph.output if each.name in states.values()]
    for name in buffers:
        states[name] = _next(name)
        inputs.append(floats(name, audio.frame - audio.hop))
        outputs.append(floats(_next(name), audio.frame - audio.hop))
    set_interface(graph, inputs, outputs)
    shapes = {name: shape for name, shape in descriptor.shapes.items() if name != x.name}
    return model, GraphDescriptor(constants=descriptor.constants, shapes=shapes, states=states)


def _next(state: str) -> str:
    return f"{state}_next"


def _analysed(nodes: NodeAdder, audio: Audio, buffers: list[str]) -> str:
    """The latest frame, windowed."""
    frame = HOP
    if audio.frame > audio.hop:
        frame = nodes.concat(_HISTORY, HOP)
        nodes.add("Identity", nodes.slice(frame, audio.hop, audio.frame), name=_next(_HISTORY))
        buffers.append(_HISTORY)
    if audio.window == "none":
        return frame
    return nodes.add("Mul", frame, nodes.constant(_window(audio)))


def _synthesised(nodes: NodeAdder, audio: Audio, frame: str, buffers: list[str]) -> str:
    """Overlap-add. Gives the hop to which no later frame adds."""
    if audio.window != "none":
        frame = nodes.add("Mul", frame, nodes.constant(_synthesis_window(audio)))
    shared = audio.frame - audio.hop
    if not shared:
        return frame
    summed = nodes.add("Add", nodes.slice(frame, 0, shared), _OVERLAP)
    sums = nodes.concat(summed, nodes.slice(frame, shared, audio.frame))
    nodes.add("Identity", nodes.slice(sums, audio.hop, audio.frame), name=_next(_OVERLAP))
    buffers.append(_OVERLAP)
    return nodes.slice(sums, 0, audio.hop)


def _window(audio: Audio) -> NDArray[np.float64]:
    hann = np.hanning(audio.frame + 1)[:-1]  # periodic
    return np.sqrt(hann) if audio.window == "sqrt_hann" else hann


def _synthesis_window(audio: Audio) -> NDArray[np.float64]:
    """The window, divided by the overlapped sum of its square."""
    window = _window(audio)
    places = np.arange(audio.frame) % audio.hop
    cover = np.bincount(places, window**2)
    if cover.min() < _LEAST_COVER:
        raise DescriptorError(
            f"audio: {audio.window} windows of {audio.frame} samples, {audio.hop} apart, leave "
            "gaps that overlap-add cannot fill: the hop must be shorter"
        )
    return window / cover[places]
