"""ONNX's own tests of each operator that is compiled."""

import re
import warnings
from contextlib import suppress

import numpy as np
import onnx
import pytest
from onnx.backend.test.loader import load_model_tests

from rnncell.graphs.tracing import COMPILED_OPERATORS, NotTraceable
from tests.tracing.checks import ONNX_RUNTIME_ERRORS, Program, assert_same, session_of

pytestmark = pytest.mark.slow  # onnx builds all of its cases at once

# The cases that go to ONNX Runtime, by a pattern for their names, and what the refusal says.
REFUSED = {
    r"averagepool_1d_dilations_same": "runtimes disagree",
    r"attention\w+qk_matmul": "runtimes disagree",
    r"attention_local_window_gqa_rank4_mask": "float64|runtimes disagree",
    r"batchnorm_\w+_training_mode|training_dropout(_default)?(_mask)?$": "training mode",
    r"dropout\w+mask|training_dropout_zero_ratio_mask": "its output 'z' is not supported",
    r"maxpool_with_argmax": "its output 'z' is not supported",
    r"constant_pad_negative_pads": "cuts off more than there is",
    r"gemm_(linear|high_rank)_(?!rank2)": "only for two matrices",
    r"mod_\w*float": "known only when the graph runs",
    r"not_\dd": "it is of opset 1;",
    r"pow_types_int": "not compiled for int",
    r"resize\w+(cubic|crop|antialias|not_larger|not_smaller|pixel_symmetric)": "is not supported",
    r"scan_sum": "is missing",  # the batched form of opset 8
    r"scatter\w+_mean": "reduction='mean'",
}
# These work on shapes or weights, or steer the trace. All their inputs may have to be known.
FOLDED = {"BlackmanWindow", "HammingWindow", "HannWindow", "ConstantOfShape", "NonZero", "Range"}
FOLDED |= {"If", "Loop", "DequantizeLinear", "QuantizeLinear"}
HELD_TYPES = re.compile(r"FLOAT|FLOAT16|BOOL|U?INT(8|16|32|64)")


def is_held(value):
    name = onnx.TensorProto.DataType.Name(value.type.tensor_type.elem_type)
    return bool(HELD_TYPES.fullmatch(name))


@pytest.fixture(scope="module")
def cases():
    """Those made of compiled operators, whose inputs and outputs are tensors that slots hold."""
    with warnings.catch_warnings(action="ignore"):
        every = load_model_tests(kind="node")
    return [
        case
        for case in every
        if "_expanded" not in case.name
        and all(n.op_type in COMPILED_OPERATORS and not n.domain for n in case.model.graph.node)
        and all(map(is_held, [*case.model.graph.input, *case.model.graph.output]))
    ]


def as_array(value):
    is_proto = isinstance(value, onnx.TensorProto)
    return onnx.numpy_helper.to_array(value) if is_proto else np.asarray(value)


def check(case):
    """Every way to split its inputs: the first come at run time, and the rest are constants."""
    model = case.model
    inputs, outputs = ([as_array(each) for each in side] for side in case.data_sets[0])
    given = list(zip((value.name for value in model.graph.input), inputs, strict=True))
    with suppress(*ONNX_RUNTIME_ERRORS):  # it lacks the newest opsets, and some types
        outputs = session_of(model).run(None, dict(given))

    may_fold = any(node.op_type in FOLDED for node in model.graph.node)
    for count in range(len(given) + 1):
        feed = dict(given[:count])
        try:
            program = Program(model, feed, dict(given[count:]))
        except NotTraceable as refusal:
            if "known only when the graph runs" in str(refusal) and (count > 1 or may_fold):
                return
            raise
        assert_same(program.run(feed), outputs)


def refusal_of(case):
    name = case.name.removeprefix("test_")
    return next((cause for pattern, cause in REFUSED.items() if re.match(pattern, name)), None)


@pytest.mark.parametrize("op", COMPILED_OPERATORS)
def test_operator(cases, op):
    own = [case for case in cases if any(node.op_type == op for node in case.model.graph.node)]
    compiled = [case for case in own if not refusal_of(case)]
    assert compiled or op in WITHOUT_CASES
    for case in compiled:
        try:
            check(case)
        except Exception as error:
            error.add_note(case.name)
            raise


# onnx has no usable case for these, so test_graphs.py and test_random_nodes.py have them.
WITHOUT_CASES = {"Einsum", "GlobalLpPool", "Not"} | {
    op for op in COMPILED_OPERATORS if "Sequence" in op
}


@pytest.mark.parametrize("pattern", REFUSED)
def test_refused_cases_say_why(cases, pattern):
    named = [case for case in cases if re.match(pattern, case.name.removeprefix("test_"))]
    assert named
    for case in named:
        with pytest.raises(NotTraceable, match=REFUSED[pattern]):
            check(case)
