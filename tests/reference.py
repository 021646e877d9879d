"""Everything that a descriptor can say, in plain float64 numpy.

It reads the descriptor's fields and shares no code with the engine. Sequences are time-major, and
weights are native and plain (`ck`), whatever the descriptor's formats and `dtype` are.
"""

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

POOLS = ("last_step", "mean", "final_states")


class Output(NamedTuple):
    y: np.ndarray
    h_n: np.ndarray
    c_n: np.ndarray | None
    out: np.ndarray
    gates: dict


def forward(descriptor, weights, x, h0=None, c0=None, lengths=None, attention=None):
    weights = {name: np.asarray(array, np.float64) for name, array in weights.items()}
    steps, batch = np.shape(x)[:2]
    lengths = np.full(batch, steps) if lengths is None else np.asarray(lengths)
    valid = np.arange(steps)[:, None] < lengths
    x = _masked(np.asarray(x), valid)
    if attention is not None:
        attention = _masked(np.asarray(attention, np.float64).reshape(steps, batch, 1), valid)
    if descriptor.input_layers and descriptor.input_layers[0].type == "embedding":
        x, _ = _apply(descriptor.input_layers, weights, x)
    else:
        x, _ = _apply(descriptor.input_layers, weights, x.astype(np.float64))
    y, h_n, c_n, gates = _stack(descriptor, weights, x, h0, c0, valid, attention)
    return Output(y, h_n, c_n, _head(descriptor, weights, y, h_n, valid), gates)


def _masked(sequence, valid):
    return np.where(valid if sequence.ndim == 2 else valid[..., None], sequence, 0)


def _activate(name, v, alpha=None, beta=None):
    match name:
        case "tanh":
            return np.tanh(v)
        case "sigmoid":
            return 0.5 + 0.5 * np.tanh(v / 2)
        case "relu":
            return np.maximum(v, 0)
        case "leaky_relu":
            return np.where(v > 0, v, v * (0.01 if alpha is None else alpha))
        case "hard_sigmoid":
            return np.clip(
                v * (0.2 if alpha is None else alpha) + (0.5 if beta is None else beta), 0, 1
            )
        case "elu":
            return np.where(v > 0, v, np.expm1(np.minimum(v, 0)) * (1 if alpha is None else alpha))
        case "softmax":
            return np.exp(_activate("log_softmax", v))
        case "log_softmax":
            v = v - v.max(-1, keepdims=True)
            return v - np.log(np.exp(v).sum(-1, keepdims=True))
    raise ValueError(name)


# One step of each kind: from the input product `a` and the states, to the step's activations.


def _clipped(d, v):
    return v if d.clip is None else np.clip(v, -d.clip, d.clip)


def _squash(d, v):
    return _activate(d.activation, v, d.activation_alpha, d.activation_beta)


def _gate(d, v):
    alpha, beta = d.gate_activation_alpha, d.gate_activation_beta
    return _activate(d.gate_activation, _clipped(d, v), alpha, beta)


def _rnn(d, weights, a, h, c, attention):
    return {"h": _squash(d, _clipped(d, a + h @ weights["r"]))}


def _lstm(d, weights, a, h, c, attention):
    a_i, a_g, a_f, a_o = np.split(a + h @ weights["r"], 4, axis=1)
    p_i, p_f, p_o = np.split(weights["p"], 3) if d.peephole else (0, 0, 0)
    i = _gate(d, a_i + p_i * c)
    g = _squash(d, _clipped(d, a_g))
    f = _gate(d, a_f + p_f * c + d.forget_bias)
    c = f * c + i * g
    o = _gate(d, a_o + p_o * c)
    tanh_c = _squash(d, c)
    h = (o * tanh_c) @ weights["wp"] if d.projection_size else o * tanh_c
    return {"h": h, "gate_i": i, "gate_g": g, "gate_f": f, "gate_o": o, "c": c, "tanh_c": tanh_c}


def _gru(d, weights, a, h, c, attention):
    a_r, a_u, a_n = np.split(a, 3, axis=1)
    r_r, r_u, r_n = np.split(weights["r"], 3, axis=1)
    r, u = _gate(d, a_r + h @ r_r), _gate(d, a_u + h @ r_u)
    if d.linear_before_reset:
        kept = {"recurrent_n": h @ r_n + weights["b_x"]}
        n = _squash(d, _clipped(d, a_n + r * kept["recurrent_n"]))
    else:
        kept = {"reset_h": r * h}
        n = _squash(d, _clipped(d, a_n + kept["reset_h"] @ r_n))
    keep = (1 - attention) * u if d.attention else u
    return {"h": keep * h + (1 - keep) * n, "gate_r": r, "gate_u": u, "gate_n": n, **kept}


def _scan(d, weights, x, h, c, valid, attention, reverse):
    """One layer in one direction. A padded step keeps the state and gives zeros."""
    step = {"rnn": _rnn, "lstm": _lstm, "gru": _gru}[d.kind]
    products = x @ weights["w"] + weights["b"]
    blank = step(d, weights, np.zeros(products.shape[1:]), h, c, 0)
    kept = {name: np.zeros((len(x), *value.shape)) for name, value in blank.items()}
    for t in reversed(range(len(x))) if reverse else range(len(x)):
        new = step(d, weights, products[t], h, c, attention[t] if d.attention else None)
        live = valid[t, :, None]
        h, c = np.where(live, new["h"], h), np.where(live, new.get("c", c), c)
        for name, value in new.items():
            kept[name][t] = np.where(live, value, 0)
    return kept, h, c


def _directions(d):
    return 2 if d.direction in ("bidirectional", "bidirectional_sum") else 1


def _join(d, halves):
    return sum(halves) if d.direction == "bidirectional_sum" else np.concatenate(halves, -1)


def _stack(d, weights, x, h0, c0, valid, attention):
    directions = _directions(d)
    rows = (d.num_layers * directions, x.shape[1])
    h_n = np.zeros((*rows, d.projection_size or d.hidden_size)) + (0 if h0 is None else h0)
    c_n = np.zeros((*rows, d.hidden_size)) + (0 if c0 is None else c0)
    inputs, gates = [x] * directions, {}
    for layer in range(d.num_layers):
        outputs = []
        for side in range(directions):
            suffix = (f"_l{layer}" if layer else "") + "_reverse" * side
            own = {name: weights.get(name + suffix) for name in ("w", "r", "b", "b_x", "p", "wp")}
            at = layer * directions + side
            reverse = side == 1 or d.direction == "reverse"
            kept, h_n[at], c_n[at] = _scan(
                d, own, inputs[side], h_n[at], c_n[at], valid, attention, reverse
            )
            gates |= {name + suffix: value for name, value in kept.items()}
            outputs.append(kept["h"])
        y = _join(d, outputs)
        inputs = [y] * directions if d.stacking == "joined" else outputs
    return y, h_n, c_n if d.kind == "lstm" else None, gates


def _head(d, weights, y, h_n, valid):
    layers = d.output_layers
    at = next((index for index, layer in enumerate(layers) if layer.type in POOLS), len(layers))
    frames, channels = _apply(layers[:at], weights, y)
    frames = _masked(frames, valid)
    if at == len(layers):
        return frames
    lengths = valid.sum(0)
    match layers[at].type:
        case "last_step":
            pooled = _masked(frames, np.arange(len(y))[:, None] == lengths - 1).sum(0)
        case "mean":
            pooled = frames.sum(0) / np.maximum(lengths, 1)[:, None]
        case "final_states":
            pooled = _join(d, list(h_n[-_directions(d) :]))
    return _apply(layers[at + 1 :], weights, pooled, channels)[0]


def _apply(layers, weights, v, channels=None):
    """Frames are flat on the last axis, with `channels` giving their structure."""
    channels = channels or v.shape[-1]
    for layer in layers:
        v, channels = _layer(layer, weights, v, channels)
    return v, channels


def _layer(layer, weights, v, channels):
    def tensor(source, absent=None):
        if source is None:
            return absent
        return weights[source] if isinstance(source, str) else np.asarray(source)

    def shaped(channels):
        return v.reshape(*v.shape[:-1], channels, v.shape[-1] // channels)

    def flat(frames):
        *outer, channels, length = frames.shape
        return frames.reshape(*outer, channels * length), channels

    match layer.type:
        case "embedding":
            return tensor(layer.weight)[v], layer.output_size
        case "scale":
            return v * tensor(layer.scale) + tensor(layer.shift), channels
        case "dense":
            matrix = tensor(layer.weight) if layer.transposed else tensor(layer.weight).T
            return v @ matrix + tensor(layer.bias, 0), layer.output_size
        case "layer_norm":
            centred = v - v.mean(-1, keepdims=True)
            normed = centred / np.sqrt((centred**2).mean(-1, keepdims=True) + layer.epsilon)
            return normed * tensor(layer.weight, 1) + tensor(layer.bias, 0), channels
        case "l2_norm":
            norm = np.sqrt((v**2).sum(-1, keepdims=True))
            return v / np.maximum(norm, layer.epsilon), channels
        case "argmax":
            return np.where(np.isnan(v).any(-1), -1, v.argmax(-1)), 1
        case "reflect_pad":
            frames = shaped(1 if channels == v.shape[-1] else channels)
            return flat(_padded(frames, (layer.left, layer.right), "reflect"))
        case "conv1d":
            frames = _padded(shaped(layer.in_channels), (layer.padding,) * 2, "constant")
            windows = sliding_window_view(frames, layer.kernel_size, -1)[..., :: layer.stride, :]
            sums = np.einsum("...ipk,oik->...po", windows, tensor(layer.weight), optimize=True)
            return flat((sums + tensor(layer.bias, 0)).swapaxes(-1, -2))
        case "magnitude":
            return np.hypot(*np.split(v, 2, -1)), channels // 2
    return _activate(layer.type, v, layer.alpha), channels


def _padded(frames, ends, mode):
    return np.pad(frames, [(0, 0)] * (frames.ndim - 1) + [ends], mode)


# Gradients, by central differences of the above.


def loss(descriptor, weights, inputs, upstream):
    """The number whose gradient at `out`, `h_n` and `c_n` is `upstream`'s dy, dh_n and dc_n."""
    output = forward(descriptor, weights, **inputs)
    results = {"dy": output.out, "dh_n": output.h_n, "dc_n": output.c_n}
    return sum(np.vdot(results[name], gradient) for name, gradient in upstream.items())


def slope(descriptor, weights, inputs, upstream, name, direction, step=1e-7):
    """The loss's derivative as the weight or input `name` moves along `direction`."""

    def moved(by):
        def move(arrays):
            return {n: a + by * direction if n == name else a for n, a in arrays.items()}

        return loss(descriptor, move(weights), move(inputs), upstream)

    direction = np.asarray(direction, np.float64)
    return (moved(step) - moved(-step)) / (2 * step)


def gradient(descriptor, weights, inputs, upstream, name):
    """The whole gradient of one weight or input. It costs two forwards an element."""
    shape = (weights | inputs)[name].shape
    units = np.eye(np.prod(shape)).reshape(-1, *shape)
    slopes = [slope(descriptor, weights, inputs, upstream, name, unit) for unit in units]
    return np.reshape(slopes, shape)
