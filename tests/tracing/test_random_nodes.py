"""Single nodes with drawn attributes, shapes and opsets, against ONNX Runtime."""

import random

import numpy as np
import pytest

from rnncell.graphs.tracing import NotTraceable
from tests.tracing.checks import (
    ONNX_RUNTIME_ERRORS,
    Program,
    assert_same,
    model_of,
    node,
    normal,
    session_of,
)

DRAWS = 60


class Draw:
    """One node's inputs, added in order."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.rng = np.random.default_rng(seed)
        self.names = []
        self.feed = {}
        self.weights = {}

    def of(self, *choices):
        return self.random.choice(choices)

    def integers(self, count, low, high):
        return [self.random.randint(low, high) for _ in range(count)]

    def add(self, array, at_run_time=False):
        name = f"in{len(self.names)}"
        self.names.append("-" if array is None else name)
        if array is not None:
            (self.feed if at_run_time else self.weights)[name] = np.asarray(array)

    def x(self, *shape):
        self.add(normal(self.rng, *shape), at_run_time=True)

    def weight(self, *shape, optional=False):
        """Mostly in the file, and sometimes an input."""
        array = None if optional and self.of(0, 0, 1) else normal(self.rng, *shape) * 0.5
        self.add(array, at_run_time=self.of(0, 0, 0, 1))

    def ids(self, shape, low, high, dtype=np.int64):
        self.add(self.rng.integers(low, high + 1, shape).astype(dtype), self.of(0, 1))

    def some(self, **attributes):
        return {name: value for name, value in attributes.items() if self.of(0, 1)}

    def model(self, op, opset, outputs="y", **attributes):
        inputs = " ".join(self.names).rstrip(
            "- "
        )  # ONNX Runtime's DFT crashes on an empty last one
        nodes = [node(op, inputs, " ".join(outputs), **attributes)]
        types = outputs if isinstance(outputs, dict) else " ".join(outputs)
        return model_of(nodes, self.feed, self.weights, types, opset)


def sliding(d, kernel, dilates=True):
    rank = len(kernel)
    attributes = d.some(strides=d.integers(rank, 1, 3))
    if dilates:
        attributes |= d.some(dilations=d.integers(rank, 1, 3))
    if d.of(0, 0, 1):
        return attributes | {"auto_pad": d.of("VALID", "SAME_UPPER", "SAME_LOWER")}
    return attributes | d.some(pads=[d.random.randrange(taps) for taps in kernel * 2])


def conv(d, op="Conv"):
    rank = d.of(1, 2, 2, 3)
    group, inputs, outputs = d.integers(3, 1, 3)
    kernel = d.integers(rank, 1, 4)
    sizes = d.integers(rank, 1, 8)
    attributes = sliding(d, kernel) | d.some(kernel_shape=kernel)
    d.x(d.of(1, 2), group * inputs, *sizes)
    if op == "Conv":
        d.weight(group * outputs, inputs, *kernel)
    else:
        d.weight(group * inputs, outputs, *kernel)
        strides = attributes.get("strides", [1] * rank)
        attributes |= d.some(output_padding=[d.random.randrange(each) for each in strides])
        if d.of(0, 0, 1):
            wanted = np.multiply(sizes, strides) + d.integers(rank, -1, 1)
            attributes["output_shape"] = wanted.clip(1).tolist()
    d.weight(group * outputs, optional=True)
    return d.model(op, d.of(9, 11, 22), group=group, **attributes)


def conv_transpose(d):
    return conv(d, "ConvTranspose")


def pool(d):
    op = d.of("MaxPool", "AveragePool", "AveragePool", "LpPool")
    opset = d.of(11, 19, 22)
    kernel = d.integers(d.of(1, 2), 1, 4)
    d.x(2, 2, *d.integers(len(kernel), 3, 10))
    attributes = sliding(d, kernel, dilates=opset > 11 or op == "MaxPool")
    if opset > 11 or op != "LpPool":
        attributes |= d.some(ceil_mode=1)
    own = {"MaxPool": {}, "AveragePool": {"count_include_pad": 1}, "LpPool": {"p": d.of(1, 3)}}
    return d.model(op, opset, kernel_shape=kernel, **attributes, **d.some(**own[op]))


def global_pool(d):
    d.x(2, 3, *d.integers(d.of(1, 2, 3), 1, 4))
    op = d.of("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool")
    return d.model(op, 20, **(d.some(p=d.of(1, 3)) if op == "GlobalLpPool" else {}))


ACTIVATIONS = {  # by the parameters that they take
    **dict.fromkeys(["Relu", "Tanh", "Sigmoid", "Softsign", "Softplus"], 0),
    **dict.fromkeys(["LeakyRelu", "ThresholdedRelu", "Elu"], 1),
    **dict.fromkeys(["Affine", "ScaledTanh", "HardSigmoid"], 2),
}


def recurrent(d, op):
    gates, functions = {"RNN": (1, 1), "GRU": (3, 2), "LSTM": (4, 3)}[op]
    direction = d.of("forward", "reverse", "bidirectional")
    sides = 2 if direction == "bidirectional" else 1
    steps, batch, inputs, units = d.integers(4, 1, 4)
    d.x(steps, batch, inputs)
    d.weight(sides, gates * units, inputs)
    d.weight(sides, gates * units, units)
    d.weight(sides, 2 * gates * units, optional=True)
    if d.of(0, 1):
        d.ids(batch, 0, steps, np.int32)
    else:
        d.add(None)
    d.weight(sides, batch, units, optional=True)
    attributes = d.some(clip=0.7)
    if op == "LSTM":
        d.weight(sides, batch, units, optional=True)
        d.weight(sides, 3 * units, optional=True)
        attributes |= d.some(input_forget=1)
    if op == "GRU":
        attributes |= d.some(linear_before_reset=1)
    if d.of(0, 1):
        names = [d.of(*ACTIVATIONS) for _ in range(sides * functions)]
        attributes["activations"] = names
        for key, least in (("activation_alpha", 1), ("activation_beta", 2)):
            values = [d.random.uniform(0.1, 0.9) for name in names if ACTIVATIONS[name] >= least]
            if values and d.of(0, 1, 1, 1):
                attributes[key] = values
    outputs = "yhc" if op == "LSTM" else "yh"
    opset = d.of(7, 14, 22)
    return d.model(op, opset, outputs, direction=direction, hidden_size=units, **attributes)


def rnn(d):
    return recurrent(d, "RNN")


def gru(d):
    return recurrent(d, "GRU")


def lstm(d):
    return recurrent(d, "LSTM")


def slice_(d):
    d.x(4, 5, 3)
    axes = d.random.sample([0, -2, 2], d.of(1, 2, 3))
    for _ in ("starts", "ends"):
        d.add([d.of(*range(-7, 8), 2**63 - 1, -(2**63)) for _ in axes])
    d.add(axes)
    d.add([d.of(1, 1, 2, -1, -3) for _ in axes])
    return d.model("Slice", d.of(10, 13))


def pad(d):
    d.x(3, 4, 5)
    pads = d.integers(6, d.of(0, -1), 3)
    if d.of(0, 0, 1):
        return d.model("Pad", 9, pads=pads, mode=d.of("constant", "reflect", "edge"), value=0.5)
    d.add(pads)
    d.weight(optional=True)
    return d.model("Pad", 19, mode=d.of("constant", "reflect", "edge", "wrap"))


def reduction(d):
    kinds = "Sum Mean Prod Max Min L1 L2 SumSquare LogSumExp"
    op = "Reduce" + d.of(*kinds.split())
    d.x(*d.integers(3, 1, 4))
    axes = d.random.sample([0, -2, 2], d.of(1, 2, 3))
    if d.of(0, 1):
        return d.model(op, 11, **d.some(axes=axes, keepdims=0))
    d.add(d.of(axes, axes, None))
    return d.model(op, 18, **d.some(keepdims=0, noop_with_empty_axes=1))


def softmax(d):
    d.add(normal(d.rng, 2, 3, 4) * d.of(1, 100), at_run_time=True)
    op = d.of("Softmax", "LogSoftmax", "Hardmax")
    return d.model(op, d.of(9, 11, 13), **d.some(axis=d.of(0, 1, 2, -1)))


def einsum(d):
    sizes = dict(zip("abcdE", d.integers(5, 1, 3), strict=True))
    terms = ["".join(d.random.choices("abcdE", k=d.of(1, 2, 3))) for _ in range(d.of(1, 2, 2, 3))]
    lead = d.of("", "...")
    for index, term in enumerate(terms):
        (d.weight if index else d.x)(*[2] * bool(lead), *map(sizes.get, term))
    used = sorted(set("".join(terms)))
    output = "->" + lead + "".join(d.random.sample(used, d.random.randint(0, len(used))))
    equation = ",".join(lead + term for term in terms) + d.of(output, output, "")
    return d.model("Einsum", 12, equation=equation)


def matmul(d):
    rows, depth, columns = d.integers(3, 1, 4)
    d.weight(*d.of([depth], [rows, depth], [2, 1, rows, depth], [3, rows, depth]))
    d.weight(*d.of([depth], [depth, columns], [3, depth, columns], [1, depth, columns]))
    return d.model("MatMul", 13)


def dft(d):
    length = d.of(1, 6, 7, 16, 40, 64, 75)
    inverse, onesided = d.integers(2, 0, 1)
    d.x(2, length, 3, 1 + inverse if onesided else d.of(1, 2))
    d.add(d.of(None, None, length + 5, length // 2 + 1))
    if d.of(0, 1):
        return d.model("DFT", 17, inverse=inverse, onesided=onesided, **d.some(axis=2))
    d.add(d.of(None, 1, -3))
    return d.model("DFT", 20, inverse=inverse, onesided=onesided)


def stft(d):
    length = d.of(8, 15, 64)
    onesided = d.of(0, 1)
    d.x(2, 100, 1)
    d.add(d.of(4, 7, 32))
    d.weight(length, optional=True)
    d.add(length)
    return d.model("STFT", 17, onesided=onesided)


def resize(d):
    d.x(1, 2, *d.integers(2, 1, 7))
    scales = np.float32([1, 1, d.of(1, 2, 3, 1.5), d.of(1, 2, 4, 0.5, 0.6, 1.7)])
    mode = d.of("nearest", "linear")
    if d.of(0, 0, 0, 1):
        d.add(scales)
        return d.model(*d.of(("Upsample", 9), ("Resize", 10)), mode=mode)
    d.add(None)
    by_size = d.of(0, 1)
    d.add(None if by_size else scales)
    d.add([1, 2, *d.integers(2, 1, 12)] if by_size else None)
    attributes = d.some(
        nearest_mode=d.of("floor", "ceil", "round_prefer_ceil"),
        coordinate_transformation_mode=d.of("asymmetric", "align_corners", "pytorch_half_pixel"),
    )
    return d.model("Resize", d.of(13, 19), mode=mode, **attributes)


def gather(d):
    d.weight(3, 3, 3)
    op = d.of("Gather", "GatherElements", "GatherND")
    if op == "GatherND":
        batch_dims = d.of(0, 1)
        d.ids((3, 2, d.of(1, 2)), -3, 2)
        return d.model(op, 13, batch_dims=batch_dims)
    d.ids(d.integers(3 if op == "GatherElements" else d.of(0, 1, 2), 1, 3), -3, 2)
    return d.model(op, 13, axis=d.of(0, 1, -1))


def scatter(d):
    d.x(3, 3, 2)
    reduction = d.of("none", "add", "mul", "max", "min")
    if d.of(0, 1):
        depth = d.of(1, 2)
        d.ids((4, depth), -3, 2)
        d.weight(4, *[3, 3, 2][depth:])
        return d.model("ScatterND", 18, reduction=reduction)
    shape = d.integers(3, 1, 2)
    d.ids(shape, -2, 1)
    d.weight(*shape)
    return d.model("ScatterElements", 18, axis=d.of(0, 1, -1), reduction=reduction)


def ordering(d):
    """With many ties."""
    d.add(d.rng.integers(0, 3, (3, 4, 5)).astype(np.float32), at_run_time=True)
    axis = d.of(0, 1, -1)
    if d.of(0, 1):
        d.add([d.of(1, 2, 3)])
        outputs = {"y": np.float32, "i": np.int64}
        return d.model("TopK", 11, outputs, axis=axis, largest=d.of(0, 1))
    attributes = d.some(keepdims=0, select_last_index=1)
    return d.model(d.of("ArgMax", "ArgMin"), 13, {"y": np.int64}, axis=axis, **attributes)


def integer_arithmetic(d):
    op = d.of("Add", "Sub", "Mul", "Div", "Div", "Mod", "Mod", "Min", "Max")
    dtype = d.of(np.int32, np.int64)
    largest = 2**24 - 1 if op in ("Div", "Mod") else 4000
    d.ids((20, 6), -largest, largest, dtype)
    divisors = d.rng.integers(1, d.of(5, 4000), 6) * d.rng.choice([-1, 1], 6)
    d.add(divisors.astype(dtype), at_run_time=d.of(0, 1))
    return d.model(op, 14, {"y": dtype}, **(d.some(fmod=1) if op == "Mod" else {}))


NODES = [conv, conv_transpose, pool, global_pool, rnn, gru, lstm, slice_, pad, reduction, softmax]
NODES += [einsum, matmul, dft, stft, resize, gather, scatter, ordering, integer_arithmetic]


@pytest.mark.parametrize("make", NODES, ids=lambda make: make.__name__)
def test_node_is_refused_or_equals_onnx_runtime(make):
    valid = 0
    compiled = 0
    for seed in range(DRAWS):
        draw = Draw(seed)
        model = make(draw)
        try:
            expected = session_of(model).run(None, draw.feed)
        except ONNX_RUNTIME_ERRORS:
            continue
        valid += 1
        try:
            assert_same(Program(model, draw.feed).run(draw.feed), expected)
            compiled += 1
        except NotTraceable:
            continue
        except AssertionError as error:
            error.add_note(f"seed {seed}: {model.graph.node[0]}")
            raise
    assert valid >= DRAWS / 2
    assert compiled >= valid * 0.6
