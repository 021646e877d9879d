"""Small ONNX files, and ONNX Runtime's own answers for them."""

import numpy as np
import onnx.parser
import onnxruntime


def onnx_file(text):
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : 18]>\n{text}')
    return model.SerializeToString()


def on_runtime(file, feeds):
    session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, feeds), strict=True))


def assert_outputs_close(actual, expected):
    assert actual.keys() == expected.keys()
    for name, array in expected.items():
        tolerance = 2e-5 * max(1, np.abs(array).max())
        assert np.shape(actual[name]) == array.shape, name
        np.testing.assert_allclose(actual[name], array, rtol=0, atol=tolerance, err_msg=name)


def smoother(rate=0.5):
    return onnx_file(f"""
        smoother (float[batch, 4] frame, float[batch, 4] level)
            => (float[batch, 4] change, float[batch, 4] next_level) {{
            rate = Constant <value_float = {rate}> ()
            change = Sub(frame, level)
            step = Mul(change, rate)
            next_level = Add(level, step)
        }}""")


def echoing(feedback=1.0):
    """Its state is eight frames long, so a stream logs seven frames between its checkpoints."""
    return onnx_file(f"""
        echoing (float[1, 4] frame, float[1, 32] past)
            => (float[1, 4] sound, float[1, 32] next_past) <int64[2] sizes = {{4, 28}}> {{
            feedback = Constant <value_float = {feedback}> ()
            oldest, rest = Split <axis = 1> (past, sizes)
            echo = Mul(oldest, feedback)
            sum = Add(frame, echo)
            sound = Tanh(sum)
            next_past = Concat <axis = 1> (rest, sound)
        }}""")


SMOOTHER = smoother()
FRAME = np.float32([[1, 2, 3, 4.5]])
FEEDS = {"frame": FRAME, "level": np.float32([[0.5, 0, -1, 2]])}

# Each input comes out unchanged under another name. The names are those of a message's fields,
# or ones that no identifier could have.
ODD_TENSORS = {
    "inputs": np.float64([0.1, 1e300, -1 / 3]),
    "x": np.array(16000),
    "version": np.array([[True, False]]),
    "seq": np.array(False),
    "a/b:0": np.float16([0.1, 65504]),
    'ü "q"\n': np.array(0.1, np.float32),
    "half": np.array(0.1, np.float16),
    "double": np.array(0.1),
    **{
        name: np.array([np.iinfo(name).min, np.iinfo(name).max], name)
        for bits in (8, 16, 32, 64)
        for name in (f"int{bits}", f"uint{bits}")
    },
}
ODD_RESULTS = {f"{name}'": array for name, array in ODD_TENSORS.items()}


def echo(tensors, names):
    """A graph that gives each of the tensors back, under these names."""

    def values(names):
        return [
            onnx.helper.make_tensor_value_info(
                name, onnx.helper.np_dtype_to_tensor_dtype(array.dtype), array.shape
            )
            for name, array in zip(names, tensors.values(), strict=True)
        ]

    nodes = [
        onnx.helper.make_node("Identity", [name], [result])
        for name, result in zip(tensors, names, strict=True)
    ]
    graph = onnx.helper.make_graph(nodes, "echo", values(tensors), values(names))
    opsets = [onnx.helper.make_opsetid("", 18)]
    return onnx.helper.make_model(graph, ir_version=9, opset_imports=opsets).SerializeToString()


def assert_identical(actual, expected):
    assert list(actual) == list(expected)
    for name, array in expected.items():
        np.testing.assert_array_equal(actual[name], array, strict=True, err_msg=name)


# Counts up to its input, so only the value tells how long it runs.
COUNTER = onnx_file("""
    counter (int64 trips) => (float total) {
        zero = Constant <value_float = 0.0> ()
        total = Loop(trips, "", zero) <body = body (int64 i, bool go, float sum)
            => (bool again, float more) {
            one = Constant <value_float = 1.0> ()
            again = Identity(go)
            more = Add(sum, one)
        }>
    }""")


def gru_chain():
    """A file that is a cell."""
    rng = np.random.default_rng(0)
    model = onnx.load_from_string(
        onnx_file("""
            chain (float[T, N, 2] frames) => (float[T, N, 3] result) <int64[1] axes = {1}> {
                y = GRU <hidden_size = 3> (frames, W, R)
                result = Squeeze(y, axes)
            }""")
    )
    for name, shape in ("W", (1, 9, 2)), ("R", (1, 9, 3)):
        weights = rng.standard_normal(shape, np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights, name))
    return model.SerializeToString()
