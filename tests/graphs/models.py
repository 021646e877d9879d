"""Small graphs in ONNX's text syntax, and ONNX Runtime as their oracle."""

import numpy as np
import onnx
import onnx.parser
import onnxruntime

import rnncell


def random(*shape, seed=0, scale=1.0):
    values = np.random.default_rng([seed, *shape]).uniform(-scale, scale, shape)
    return values.astype(np.float32)


def onnx_bytes(text, opset=18, **constants):
    """Lists and whole numbers among `constants` are int64."""
    header = f'<ir_version: 9, opset_import: ["": {opset}, "com.microsoft": 1, "acme": 1]>'
    model = onnx.parser.parse_model(f"{header} model {text}")
    for name, value in constants.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value), name))
    return model.SerializeToString()


def graph_of(data, descriptor=None, **limits):
    return rnncell.Graph.from_bytes(data, descriptor, 1, limits=rnncell.GraphLimits(**limits))


def oracle(model):
    """A function from a dict of inputs to a dict of outputs. `model` is bytes or a path."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    session = onnxruntime.InferenceSession(model, options)
    names = [output.name for output in session.get_outputs()]
    return lambda inputs: dict(zip(names, session.run(None, inputs), strict=True))


def assert_same(actual, expected, tolerance=2e-5):
    """Within `tolerance` of each output's largest value, or of 1."""
    assert list(actual) == list(expected)
    for name, array in expected.items():
        largest = np.abs(array[np.isfinite(array)].astype(float)).max(initial=1)
        np.testing.assert_allclose(
            actual[name], array, rtol=0, atol=tolerance * largest, err_msg=name, strict=True
        )


STEP = onnx_bytes(
    """(float[n, 4] x, float gain, float[n, 3] h) => (float[n, 3] y, float[n, 3] h_n) {
        a = MatMul(x, W)
        b = Add(a, h)
        h_n = Tanh(b)
        y = Mul(h_n, gain)
    }""",
    W=random(4, 3),
)
STEP_DESCRIPTOR = {"constants": {"gain": 2.0}, "shapes": {"x": [2, 4]}}
