"""Small ONNX models, written in ONNX's text syntax."""

import numpy as np

import rnncell
from tests import optional

onnx = optional.module("onnx")
GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}


def random(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).uniform(-0.7, 0.7, shape).astype(np.float32)


def recurrent_weights(op="LSTM", inputs=4, size=3, directions=1, suffix=""):
    rows = GATES[op] * size
    shapes = {"W": (rows, inputs), "R": (rows, size), "B": (2 * rows,)}
    return {
        name + suffix: random(directions, *shape, seed=seed + 3 * len(suffix))
        for seed, (name, shape) in enumerate(shapes.items())
    }


def save(folder, text, constants, opset=20, **options):
    """Lists among `constants` are int64."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}]> model {text}')
    for name, value in constants.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value), name))
    onnx.save(model, folder / "model.onnx", **options)
    return folder / "model.onnx"


def run_onnxruntime(path, **inputs):
    runtime = optional.module("onnxruntime")
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return runtime.InferenceSession(path, options).run(None, inputs)


def load_cell(path):
    """A cell's field asks for a cell, so a file that is none is refused, and is not a graph."""
    return rnncell.load(path, descriptor={"max_steps": None})
