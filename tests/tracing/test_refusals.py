"""What is not traced, what a program checks when it runs, and what both of them say."""

import ast
import inspect
import re
import tracemalloc

import numpy as np
import onnx.parser
import pytest

from rnncell.graphs.tracing import NotTraceable, trace
from rnncell.graphs.tracing.operators import OPERATORS
from tests.tracing.checks import Program, model_of, node, normal, parsed

KNOWN = """<int64[2] square = {30000, 30000}, int64[2] row = {1, 30000}, int64[2] zeros = {0, 0},
    int64[4] pads = {0, 0, 30000, 30000}, int64[2] hollow = {0, 1000000000}, int64[1] first = {0},
    int64 zero = {0}, int64 one = {1}, int64 billion = {1000000000}, bool yes = {1},
    int64[3] signal = {1, 2, 3}, int64[3] column = {1, 6, 1}, float[1, 1] matrix = {1},
    float[2, 2, 1] kernel = {1, 2, 3, 4}, float[2] scales = {1e5, 1e5}>"""


def refusal(nodes, opset=20):
    model = parsed(f"(float[2, 3] x) => (float[] y) {KNOWN} {{ {nodes} }}", opset)
    with pytest.raises(NotTraceable) as raised:
        trace(model, {"x": (2, 3)}, {})
    return str(raised.value)


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("y = RandomNormalLike(x)", "node 'y' (RandomNormalLike): this operator is not compiled"),
        ("y = com.microsoft.Gelu(x)", "(com.microsoft.Gelu): this operator is not compiled"),
        ("y = Relu<alpha = 1.0>(x)", "opset 20 has no attribute 'alpha' for it"),
        ("y = Squeeze<axes = [0]>(x)", "opset 20 has no attribute 'axes' for it"),
        ("y = Elu<alpha = [1]>(x)", "its attribute 'alpha' is of the wrong type"),
        ("y = Relu(x, x)", "it has 2 inputs; opset 20 allows 1"),
        ("y = Swish(x)", "opset 20 has no such operator"),
        ('y = Gelu<approximate = "erf">(x)', "approximate='erf' is not supported"),
        ('y = Constant<value_string = "a">()', "its attribute 'value_string' is not supported"),
        ("s = Cast<to = 7>(x)  y = Reshape(x, s)", "'shape' is known only when the graph runs"),
        ("y = Cast<to = 11>(x)", "node 'y' (Cast): it computes in float64"),
        ("y = Cast<to = 16>(x)", "node 'y' (Cast): it computes in bfloat16"),
        ("y = Cast<to = 17>(x)", "slots cannot hold FLOAT8E4M3FN"),
        ("y = Cast<to = 7>(x)", "output 'y': it is declared as float32, but is int64"),
        ("i = Cast<to = 7>(x)  y = Add(i, billion)", "slots cannot hold its integers"),
        ("y = Gather(x, billion)", "out of bounds"),
        ("y = MatMul(x, x)", "it cannot multiply the shapes (2, 3) and (2, 3)"),
        ("y = Relu(nothing)", "no node, input or dense initializer gives 'nothing'"),
        ("a = Relu(y)  y = Relu(a)", "needs its own result"),
        ("a, y = Dropout(x)", "its output 'y' is not supported"),
        (
            """m = ReduceMax(x)  c = Greater(m, matrix)  y = If(c) <
            then_branch = t () => (float[] r) { r = Relu(x) },
            else_branch = e () => (float[] r) { r = Neg(x) }>""",
            "node 'y' (If): its input 'condition' is known only when the graph runs",
        ),
    ],
)
def test_a_refusal_names_its_cause(nodes, message):
    assert message in refusal(nodes)


@pytest.mark.parametrize("opset", [6, 30])
def test_opsets_whose_operators_may_mean_something_else(opset):
    assert f"it is of opset {opset}" in refusal("y = Relu(x)", opset)


@pytest.mark.parametrize(
    "nodes",
    [
        "y = ConstantOfShape(square)",
        "y = Expand(matrix, square)",
        "m = ReduceMax(x)  y = Expand(m, square)",
        "y = Tile(x, square)",
        "y = Range(zero, billion, one)",
        "y = Pad(x, pads)",
        'y = Pad<mode = "edge">(x, pads)',
        "y = OneHot(square, billion, scales)",
        "y = HannWindow(billion)",
        'y = Resize(x, "", scales)',
        "a = ConstantOfShape(hollow)  y = ReduceSum(a, first)",
        "a = Expand(matrix, row)  b = Transpose(a)  y = Add(a, b)",
        "a = Expand(matrix, row)  b = Transpose(a)  y = MatMul(b, a)",
        'a = Expand(matrix, row)  y = Einsum<equation = "ab,cd->bd">(a, a)',
        "a = Expand(matrix, row)  i = Expand(zero, row)  y = Gather(a, i)",
        "a = Reshape(x, column)  y = DFT(a, billion)",
        "a = Reshape(x, signal)  y = Conv<pads = [0, 1000000000]>(a, kernel)",
        "a = Reshape(x, signal)  y = ConvTranspose<strides = [1000000000]>(a, kernel)",
        "a = Reshape(x, signal)  y = MaxPool<kernel_shape = [30000], pads = [29999, 29999]>(a)",
    ],
    ids=lambda nodes: re.search(r"y = (\w+)", nodes)[1],
)
def test_huge_tensors_are_refused_before_they_are_made(nodes):
    tracemalloc.start()
    try:
        message = refusal(nodes)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert "too large for a slot program" in message
    assert peak < 10e6


def test_a_large_convolution_is_refused_before_its_windows_are_made():
    feed = {"x": np.zeros((1, 32, 48, 320), np.float32)}
    weights = {"w": np.zeros((32, 32, 5, 5), np.float32)}
    model = model_of([node("Conv", "x w", pads=[2] * 4)], feed, weights)
    tracemalloc.start()
    try:
        with pytest.raises(NotTraceable, match=r"\(Conv\).*too large for a slot program"):
            Program(model, feed)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 10e6


def test_an_endless_loop():
    loop = """y = Loop("", yes, x) <
        body = b (int64 i, bool go, float[] h) => (bool go, float[] h) {}>"""
    assert "operations" in refusal(loop)


def test_a_shape_with_millions_of_axes():
    nodes = "n = Constant<value_ints = [9000000]>()  s = Expand(one, n)  y = Reshape(x, s)"
    assert "over 50,000 operations" in refusal(nodes)


def test_a_loop_pays_for_each_reading_of_a_constant():
    ones = ", ".join(["1"] * 100_000)
    loop = f"""y = Loop("", yes, x) <
        body = b (int64 i, bool go, float[] h) => (bool go, float[] k) {{
        k = Constant<value = float[100000] {{{ones}}}>() }}>"""
    assert "constants are too large" in refusal(loop)


@pytest.mark.parametrize(
    ("callee", "message"), [("F{below}", "over 50,000 operations"), ("F{level}", "nested over")]
)
def test_functions_that_double_or_recur(callee, message):
    text = '<ir_version: 10, opset_import: ["": 20, "f": 1]> g (float[1] x) => (y) { y = f.F30(x) }'
    for level in range(31):
        inner = "f." + callee.format(level=level, below=level - 1) if level else "Identity"
        text += f""" <domain: "f", opset_import: ["": 20, "f": 1]>
            F{level} (a) => (c) {{ b = {inner}(a)  c = {inner}(b) }}"""
    with pytest.raises(NotTraceable, match=message):
        trace(onnx.parser.parse_model(text), {"x": (1,)}, {})


def first_failure(model, feed):
    _, failed = Program(model, feed).run_with_checks(feed)
    return failed[0] if failed else None


@pytest.mark.parametrize("table_is_known", [True, False])
@pytest.mark.parametrize(("id_", "fits"), [(-6, False), (-5, True), (4, True), (5, False)])
def test_ids_are_checked(table_is_known, id_, fits):
    table = {"table": normal(np.random.default_rng(0), 5, 2)}
    feed = {"ids": np.array([0, id_])} | ({} if table_is_known else table)
    model = model_of([node("Gather", "table ids")], feed, table if table_is_known else {})
    bad_ids = ("node 'y' (Gather): its ids must be from -5 to 4", True)
    assert first_failure(model, feed) == (None if fits else bad_ids)


@pytest.mark.parametrize("length", [-1, 3])
def test_lengths_are_checked(length):
    feed = {"x": np.ones((2, 1, 1), np.float32), "lengths": np.int32([length])}
    weights = {"w": np.ones((1, 1, 1), np.float32)}
    model = model_of([node("RNN", "x w w - lengths", hidden_size=1)], feed, weights)
    assert first_failure(model, feed) == ("node 'y' (RNN): its lengths must be from 0 to 2", True)


@pytest.mark.parametrize(
    ("op", "a", "b", "dtype"),
    [
        ("Sub", 2**24 + 1, 2**24, np.int64),  # an input
        ("Mul", 4097, 4097, np.int64),  # a result
        ("Add", 200, 100, np.uint8),  # which wraps round
    ],
)
def test_integers_that_slots_would_get_wrong_are_found(op, a, b, dtype):
    feed = {"a": np.array(a, dtype), "b": np.array(b, dtype)}
    failure = first_failure(model_of([node(op, "a b")], feed, outputs={"y": dtype}), feed)
    assert "an integer is outside" in failure.message
    assert not failure.is_bad_input


def test_nan_has_no_place_in_an_order():
    feed = {"x": np.float32([1, np.nan])}
    model = model_of([node("ArgMax", "x")], feed, outputs={"y": np.int64})
    assert first_failure(model, feed) == ("node 'y' (ArgMax): it is given NaN", False)


def test_every_operator_uses_all_that_it_accepts():
    """A parameter that is not needed must be dropped by `del`, next to the reason."""
    for function in {operator.function for operator in OPERATORS.values()}:
        tree = ast.parse(inspect.getsource(function))
        used = {each.id for each in ast.walk(tree) if isinstance(each, ast.Name)}
        parameters = inspect.signature(function).parameters.values()
        assert [each.name for each in parameters if each.name not in used] == []
        assert all(each.kind != each.VAR_KEYWORD for each in parameters)
