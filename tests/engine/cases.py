"""The cells that many tests run over, as descriptor fields by name."""

import pytest

DTYPES = ["float32", "bfloat16", "float16", "int16", "int8"]
FORMS = {
    "rnn": {"kind": "rnn"},
    "lstm": {"kind": "lstm"},
    "gru": {"kind": "gru"},
    "gru_reset_first": {"kind": "gru", "linear_before_reset": False},
}
VARIANTS = FORMS | {
    "rnn_relu": {"kind": "rnn", "activation": "relu"},
    "rnn_sigmoid": {"kind": "rnn", "activation": "sigmoid"},
    "rnn_leaky_clip": {
        "kind": "rnn",
        "activation": "leaky_relu",
        "activation_alpha": 0.3,
        "clip": 0.8,
    },
    "lstm_forget_bias": {"kind": "lstm", "forget_bias": 1.5},
    "lstm_peephole": {"kind": "lstm", "peephole": True},
    "lstm_projection": {"kind": "lstm", "projection_size": 3},
    "lstm_everything": {
        "kind": "lstm",
        "peephole": True,
        "projection_size": 6,
        "clip": 0.9,
        "forget_bias": 0.5,
    },
    "lstm_hard": {"kind": "lstm", "gate_activation": "hard_sigmoid", "activation": "leaky_relu"},
    "gru_clip": {"kind": "gru", "clip": 0.7},
    "gru_reset_first_hard": {
        "kind": "gru",
        "linear_before_reset": False,
        "gate_activation": "hard_sigmoid",
        "gate_activation_alpha": 0.6,
        "gate_activation_beta": 0.4,
        "clip": 1.1,
    },
    "augru": {"kind": "gru", "attention": True},
    "augru_reset_first": {"kind": "gru", "attention": True, "linear_before_reset": False},
}
STACKS = {
    "forward": {},
    "reverse": {"direction": "reverse", "num_layers": 2},
    "deep": {"num_layers": 3},
    "joined": {"direction": "bidirectional", "num_layers": 2},
    "independent": {"direction": "bidirectional", "num_layers": 2, "stacking": "independent"},
    "joined_sum": {"direction": "bidirectional_sum", "num_layers": 2},
    "independent_sum": {
        "direction": "bidirectional_sum",
        "num_layers": 3,
        "stacking": "independent",
    },
}
IN_TORCH = {name: VARIANTS[name] for name in ("rnn", "rnn_relu", "lstm", "lstm_projection", "gru")}
TORCH_STACKS = {name: STACKS[name] for name in ("forward", "deep", "joined")}
IN_ONNX = {
    name: {field: value for field, value in fields.items() if field != "projection_size"}
    for name, fields in VARIANTS.items()
    if not fields.get("attention") and name != "lstm_projection"
}


def each(argument, cases):
    """Run a test once for each of these named cases."""
    return pytest.mark.parametrize(argument, cases.values(), ids=cases.keys())


def dense(input_size, output_size, name="fc", **fields):
    tensors = {"weight": f"{name}.weight", "bias": f"{name}.bias"}
    return (
        {"type": "dense", "input_size": input_size, "output_size": output_size} | tensors | fields
    )


def conv(in_channels, out_channels, kernel_size, name="conv", **fields):
    sizes = {"in_channels": in_channels, "out_channels": out_channels, "kernel_size": kernel_size}
    return {"type": "conv1d", "weight": f"{name}.weight", "bias": f"{name}.bias"} | sizes | fields


def layer(type, **fields):
    return {"type": type, **fields}
