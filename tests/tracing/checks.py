"""Runs a model as traced and on ONNX Runtime, and builds small ones to run."""

import numpy as np
import onnx.parser
from onnx import helper, numpy_helper

from rnncell.cpu.slots.runner import SlotRunner
from rnncell.graphs.tracing import trace
from tests import optional

onnxruntime = optional.module("onnxruntime")
_errors = onnxruntime.capi.onnxruntime_pybind11_state
ONNX_RUNTIME_ERRORS = (
    _errors.Fail,
    _errors.InvalidArgument,
    _errors.InvalidGraph,
    _errors.NotImplemented,
    _errors.RuntimeException,
)

TOLERANCE = 2e-5  # of max(1, the largest output)
FLOAT16_TOLERANCE = 2e-3
CROWD = 17  # runs: whole vectors of them, and one more
PLACES = [3, 16]


class Program:
    """A traced model on its kernels. Each run is made alone and among others, with equal bits."""

    def __init__(self, model, feed, constants=None):
        shapes = {name: np.shape(array) for name, array in feed.items()}
        self.traced = trace(model, shapes, constants or {})
        self._runner = SlotRunner(self.traced.program)

    def _run(self, inputs, runs):
        outputs = [
            np.full((runs, *shape), 77, "f4") for shape in self._runner.output_shapes.values()
        ]
        self._runner.run((*inputs, *outputs), runs)
        return outputs

    def _run_both_ways(self, feed):
        alone = [np.array(feed[name], np.float32, order="C")[None] for name in self.traced.inputs]
        crowd = [np.ones((CROWD, *each.shape[1:]), np.float32) for each in alone]
        for many, one in zip(crowd, alone, strict=True):
            many[PLACES] = one
        results = self._run(alone, 1)
        for many, one in zip(self._run(crowd, CROWD), results, strict=True):
            np.testing.assert_array_equal(many[PLACES], np.concatenate([one] * len(PLACES)))
        return [each[0, ...] for each in results]

    def run_with_checks(self, feed):
        """The outputs, and the checks that failed."""
        results = self._run_both_ways(feed)
        flags = results.pop() if self.traced.checks else []
        failed = [check for check, flag in zip(self.traced.checks, flags, strict=True) if flag]
        if failed:
            return None, failed
        described = self.traced.outputs.values()
        assert [each.shape for each in results] == [each.shape for each in described]
        return [y.astype(each.dtype) for y, each in zip(results, described, strict=True)], []

    def run(self, feed):
        outputs, failed = self.run_with_checks(feed)
        assert not failed
        return outputs


def session_of(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def assert_same(outputs, expected, tolerance=TOLERANCE):
    for got, right in zip(outputs, map(np.asarray, expected), strict=True):
        assert (got.shape, got.dtype) == (right.shape, right.dtype)
        if right.dtype.kind != "f":
            np.testing.assert_array_equal(got, right)
            continue
        largest = float(np.abs(right[np.isfinite(right)]).max(initial=1))
        bound = largest * (FLOAT16_TOLERANCE if right.dtype == np.float16 else tolerance)
        np.testing.assert_allclose(got.astype(float), right.astype(float), rtol=0, atol=bound)


def assert_matches_onnx_runtime(model, feed, constants=None):
    expected = session_of(model).run(None, feed | (constants or {}))
    assert_same(Program(model, feed, constants).run(feed), expected)


def node(op, inputs, outputs="y", **attributes):
    """Names are separated by spaces, and "-" is one that is left out."""

    def names(text):
        return ["" if name == "-" else name for name in text.split()]

    return helper.make_node(op, names(inputs), names(outputs), **attributes)


def value_of(name, array):
    array = np.asarray(array)
    element_type = helper.np_dtype_to_tensor_dtype(array.dtype)
    return helper.make_tensor_value_info(name, element_type, array.shape)


def graph_of(nodes, feed=None, weights=None, outputs="y"):
    """`outputs` are float32, unless it maps their names to types."""
    if isinstance(outputs, str):
        outputs = dict.fromkeys(outputs.split(), np.float32)
    return helper.make_graph(
        nodes,
        "test",
        [value_of(name, array) for name, array in (feed or {}).items()],
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(t)), None)
            for name, t in outputs.items()
        ],
        [numpy_helper.from_array(np.asarray(w), name) for name, w in (weights or {}).items()],
    )


def model_of(nodes, feed, weights=None, outputs="y", opset=20, functions=()):
    imports = [helper.make_opsetid("", opset), helper.make_opsetid("local", 1)]
    graph = graph_of(nodes, feed, weights, outputs)
    return helper.make_model(graph, opset_imports=imports, ir_version=10, functions=functions)


def normal(rng, *shape):
    return rng.standard_normal(shape).astype(np.float32)


def parsed(text, opset=20):
    """A model from a graph in ONNX's text format, less its name."""
    imports = f'["": {opset}, "com.microsoft": 1]'
    return onnx.parser.parse_model(f"<ir_version: 10, opset_import: {imports}> g {text}")
