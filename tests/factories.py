"""Seeded descriptors, weights and inputs. Arrays are plain: time-major and `ck`."""

import math
import warnings

import numpy as np

import rnncell
from rnncell.model.layouts import layout
from rnncell.model.tensors import weight_shapes


def descriptor(kind="lstm", input_size=5, hidden_size=7, **fields):
    return rnncell.Descriptor(kind=kind, input_size=input_size, hidden_size=hidden_size, **fields)


def weights(descriptor, seed=0):
    """Native weights, large enough to bend every activation and too small for chaos."""
    rng = np.random.default_rng(seed)
    layers = descriptor.input_layers + descriptor.output_layers
    summed = {}  # how many terms a layer's product adds up
    for layer in layers:
        if layer.type == "embedding":
            summed[layer.weight] = 1
        elif layer.type == "dense":
            summed[layer.weight] = layer.input_size
        elif layer.type == "conv1d":
            summed[layer.weight] = layer.in_channels * layer.kernel_size
    arrays = {}
    for name, shape in weight_shapes(descriptor).items():
        bound = 1 / math.sqrt(summed.get(name, shape[0] if len(shape) > 1 else 4))
        arrays[name] = rng.uniform(-bound, bound, shape).astype(np.float32)
    return arrays


def inputs(descriptor, steps=6, batch=3, *, states=True, ragged=False, seed=1):
    """Keyword arguments for `Cell.forward` and `reference.forward`.

    Ragged lengths are unsorted and, given two rows or more, include both `steps` and 0.
    """
    rng = np.random.default_rng(seed)
    if descriptor.takes_ids:
        arrays = {
            "x": rng.integers(descriptor.input_layers[0].vocabulary_size, size=(steps, batch))
        }
    else:
        arrays = {"x": rng.standard_normal((steps, batch, descriptor.x_size), np.float32)}
    if states:
        rows = (len(descriptor.scans), batch)
        arrays["h0"] = rng.uniform(-1, 1, (*rows, descriptor.state_size)).astype(np.float32)
        if descriptor.kind == "lstm":
            arrays["c0"] = rng.standard_normal((*rows, descriptor.hidden_size), np.float32)
    if ragged:
        lengths = rng.integers(1, steps, batch) if steps > 1 else np.full(batch, steps)
        if batch > 1:
            lengths[:2] = steps, 0
        arrays["lengths"] = rng.permutation(lengths)
    if descriptor.attention:
        arrays["attention"] = rng.random((steps, batch, 1), np.float32)
    return arrays


def upstream(output, seed=2):
    """Keyword arguments for `Cell.backward`: gradients for a result's out, h_n and c_n."""
    rng = np.random.default_rng(seed)
    results = {"dy": output.out, "dh_n": output.h_n, "dc_n": output.c_n}
    return {
        name: rng.standard_normal(result.shape, np.float32)
        for name, result in results.items()
        if result is not None
    }


def cell(descriptor, plain_weights=None, threads=None):
    """A cell that holds these weights, or `weights(descriptor)`."""
    plain = weights(descriptor) if plain_weights is None else plain_weights
    with warnings.catch_warnings(action="ignore", category=rnncell.BlockingWarning):
        made = rnncell.Cell(descriptor, threads=threads)
    made.set_weights({name: layout(descriptor, name).pack(array) for name, array in plain.items()})
    return made
