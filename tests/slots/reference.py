"""What a recorded computation means, in float64 numpy: an oracle for the planner and kernels."""

import math

import numpy as np

from rnncell.cpu.slots.building.nodes import (
    SlotFold,
    SlotLookup,
    SlotMap,
    SlotPairProduct,
    SlotProduct,
)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def gru(xr, hr, xu, hu, xn, hn, h):
    u = sigmoid(xu + hu)
    return u * h + (1 - u) * np.tanh(xn + sigmoid(xr + hr) * hn)


def lstm_c(xi, hi, xg, hg, xf, hf, c):
    return sigmoid(xf + hf) * c + sigmoid(xi + hi) * np.tanh(xg + hg)


NOT_IN_NUMPY = {
    "atan": np.arctan,
    "erf": np.vectorize(math.erf),
    "sigmoid": sigmoid,
    "softplus": lambda x: np.logaddexp(x, 0),
    "prelu": lambda x, slope: np.where(x < 0, x * slope, x),
    "elu": lambda x, alpha: np.where(x > 0, x, alpha * np.expm1(x)),
    "multiply_add": lambda a, b, c: a * b + c,
    "gru": gru,
    "lstm_c": lstm_c,
    "lstm_h": lambda xo, ho, c: sigmoid(xo + ho) * np.tanh(c),
}


def function_named(name):
    return NOT_IN_NUMPY.get(name) or getattr(np, name)


@np.errstate(all="ignore")
def evaluate(computation, inputs):
    # Constants' slots are negative, so they index from the end.
    values = np.concatenate([np.zeros(computation.slot_count), computation.constants[::-1]])
    for name, slots in computation.inputs.items():
        values[slots] = inputs[name]
    for node in computation.nodes:
        read = values[node.reads]
        match node:
            case SlotMap():
                values[node.out] = function_named(node.function)(*read)
            case SlotFold(function="dot"):
                values[node.out] = (read[0] * read[1]).sum(0)
            case SlotFold():
                values[node.out] = function_named(node.function).reduce(read[0])
            case SlotProduct():
                values[node.out] = read @ node.weights + node.bias
            case SlotPairProduct():
                values[node.out] = values[node.a] @ values[node.b]
            case SlotLookup():
                values[node.out] = node.table[read.astype(int)]
    return {name: values[slots].astype(np.float32) for name, slots in computation.outputs.items()}
