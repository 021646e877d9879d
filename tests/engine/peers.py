"""The same cell in PyTorch and in ONNX Runtime."""

import numpy as np

from tests import optional

_ONNX_ACTIVATIONS = {
    "tanh": ("Tanh", {}),
    "sigmoid": ("Sigmoid", {}),
    "relu": ("Relu", {}),
    "leaky_relu": ("LeakyRelu", {"alpha": 0.01}),
    "hard_sigmoid": ("HardSigmoid", {"alpha": 0.2, "beta": 0.5}),
}
_ONNX_GATES = {"rnn": [0], "lstm": [0, 3, 2, 1], "gru": [1, 0, 2]}


def torch_module(descriptor, dtype="float64", **options):
    """A seeded nn.RNN, nn.LSTM or nn.GRU whose weights are exact in float32."""
    torch = optional.module("torch")
    torch.manual_seed(0)
    torch.set_num_threads(1)
    if descriptor.kind == "rnn":
        options["nonlinearity"] = descriptor.activation
    if descriptor.projection_size:
        options["proj_size"] = descriptor.projection_size
    module = getattr(torch.nn, descriptor.kind.upper())(
        descriptor.input_size,
        descriptor.hidden_size,
        descriptor.num_layers,
        bidirectional=descriptor.direction == "bidirectional",
        **options,
    )
    return module.to(getattr(torch, dtype))


def torch_forward(module, x, h0, c0=None, lengths=None):
    """y, h_n and c_n. PyTorch refuses a length of 0."""
    rnn = optional.module("torch.nn.utils.rnn")
    steps = len(x)
    if lengths is not None:
        x = rnn.pack_padded_sequence(x, lengths, enforce_sorted=False)
    y, states = module(x, h0 if c0 is None else (h0, c0))
    if lengths is not None:
        y, _ = rnn.pad_packed_sequence(y, total_length=steps)
    return (y, states, None) if c0 is None else (y, *states)


def onnxruntime_forward(descriptor, weights, x, h0, lengths, c0=None):
    """y, h_n and c_n of a single layer. ONNX Runtime loses the state of an empty row."""
    onnx, runtime = optional.module("onnx"), optional.module("onnxruntime")
    feed = {"X": x, **_onnx_weights(descriptor, weights)}
    peepholes = feed.pop("P", None)
    feed |= {"lengths": lengths.astype(np.int32), "h0": h0, "c0": c0, "P": peepholes}
    feed = {name: array for name, array in feed.items() if array is not None}
    outputs = ["Y", "h_n", "c_n"][: 2 if c0 is None else 3]
    helper = onnx.helper
    node = helper.make_node(descriptor.kind.upper(), feed, outputs, **_onnx_attributes(descriptor))
    graph = helper.make_graph(
        [node],
        "cell",
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(a.dtype), a.shape)
            for name, a in feed.items()
        ],
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in outputs],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 14)], ir_version=8)
    options = runtime.SessionOptions()
    options.intra_op_num_threads = 1
    y, h_n, *c_n = runtime.InferenceSession(model.SerializeToString(), options).run(None, feed)
    return y.transpose(0, 2, 1, 3).reshape(*x.shape[:2], -1), h_n, c_n[0] if c_n else None


def _onnx_weights(descriptor, weights):
    size, order = descriptor.hidden_size, _ONNX_GATES[descriptor.kind]

    def reordered(array, order=order):
        return array.T.reshape(len(order), size, -1)[order].reshape(array.shape[::-1])

    directions = []
    for suffix in ("", "_reverse")[: descriptor.directions]:
        bias = reordered(weights["b" + suffix])
        recurrent_bias = np.zeros_like(bias)
        if descriptor.kind == "lstm":
            recurrent_bias[2 * size : 3 * size] = descriptor.forget_bias
        if "b_x" in weights:
            recurrent_bias[2 * size :] = weights["b_x" + suffix]
        arrays = {name.upper(): reordered(weights[name + suffix]) for name in "wr"}
        arrays["B"] = np.concatenate([bias, recurrent_bias])
        if descriptor.peephole:
            arrays["P"] = reordered(weights["p" + suffix], [0, 2, 1])
        directions.append(arrays)
    return {name: np.stack([arrays[name] for arrays in directions]) for name in directions[0]}


def _onnx_attributes(descriptor):
    gate, squash = "gate_activation", "activation"
    fields = {"rnn": [squash], "lstm": [gate, squash, squash], "gru": [gate, squash]}
    lists = {"activations": [], "activation_alpha": [], "activation_beta": []}
    for field in fields[descriptor.kind] * descriptor.directions:
        name, defaults = _ONNX_ACTIVATIONS[getattr(descriptor, field)]
        lists["activations"].append(name)
        for parameter, default in defaults.items():
            stated = getattr(descriptor, f"{field}_{parameter}")
            lists[f"activation_{parameter}"].append(default if stated is None else stated)
    is_gru = descriptor.kind == "gru"
    return {name: values for name, values in lists.items() if values} | {
        "hidden_size": descriptor.hidden_size,
        "direction": descriptor.direction,
        "clip": descriptor.clip,
        "linear_before_reset": int(descriptor.linear_before_reset) if is_gru else None,
    }
