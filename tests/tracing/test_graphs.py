"""Whole graphs: drawn ones, control flow, scopes and functions."""

import random

import numpy as np
import onnx.parser
import pytest

from tests.tracing.checks import assert_matches_onnx_runtime, model_of, node, normal, parsed

RNG = np.random.default_rng(0)
X = normal(RNG, 4, 3)


class GrowingGraph:
    """Adds drawn nodes, each on tensors that came before. All tensors have three axes."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.rng = np.random.default_rng(seed)
        self.feed = {"a": normal(self.rng, 2, 4, 5), "b": normal(self.rng, 2, 1, 5)}
        self.shapes = {name: list(array.shape) for name, array in self.feed.items()}
        self.nodes = []
        self.weights = {}

    def known(self, array):
        name = f"w{len(self.weights)}"
        self.weights[name] = np.asarray(array)
        return name

    def weight(self, *shape):
        return self.known(normal(self.rng, *shape) * 0.4)

    def add(self, op, inputs, **attributes):
        name = f"t{len(self.nodes)}"
        self.nodes.append(node(op, " ".join(inputs), name, **attributes))
        return name

    def grow(self):
        pick = self.random.choice
        x = pick(list(self.shapes)[-4:])
        shape = list(self.shapes[x])
        fitting = [
            name
            for name, other in self.shapes.items()
            if all(size in (1, own) for size, own in zip(other, shape, strict=True))
        ]
        axis = pick(range(3))
        match pick(range(12)):
            case 0:
                unary = "Tanh Sigmoid Relu Gelu Erf Softplus Elu Selu HardSwish Mish Abs Neg Sin"
                y = self.add(pick(unary.split()), [x])
            case 1:
                other = pick([*fitting, self.weight(shape[2])])
                y = self.add(pick(["Add", "Sub", "Mul", "Max", "Min", "PRelu"]), [x, other])
            case 2:
                order = self.random.sample(range(3), 3)
                y = self.add("Transpose", [x], perm=order)
                shape = [shape[each] for each in order]
            case 3:
                columns = pick(range(1, 7))
                y = self.add("MatMul", [x, self.weight(shape[2], columns)])
                shape[2] = columns
            case 4:
                y = self.add(pick(["Softmax", "LogSoftmax"]), [x], axis=axis)
            case 5:
                y = self.add(pick(["ReduceMean", "ReduceMax", "ReduceL2"]), [x, self.known([axis])])
                shape[axis] = 1
            case 6:
                y = self.add("Conv", [x, self.weight(3, shape[1], 3), self.weight(3)], pads=[2, 0])
                shape[1] = 3
            case 7:
                rows = self.rng.integers(-shape[axis], shape[axis], pick(range(1, 6)))
                y = self.add("Gather", [x, self.known(rows)], axis=axis)
                shape[axis] = len(rows)
            case 8:
                y = self.add("Concat", [x, self.weight(*shape)], axis=axis)
                shape[axis] *= 2
            case 9:
                weights = [self.weight(1, 9, shape[2]), self.weight(1, 9, 3), self.weight(1, 18)]
                y = self.add("GRU", [x, *weights], hidden_size=3, linear_before_reset=pick([0, 1]))
                y = self.add("Squeeze", [y, self.known([1])])
                shape[2] = 3
            case 10:  # the way that exporters spell a view
                sizes = self.add("Gather", [self.add("Shape", [x]), self.known([2, 0, 1])])
                y = self.add("Reshape", [x, sizes])
                shape = [shape[2], shape[0], shape[1]]
            case _:
                statistics = [self.weight(shape[1]) for _ in range(3)]
                variance = self.known(self.rng.uniform(0.5, 2, shape[1]).astype(np.float32))
                y = self.add("BatchNormalization", [x, *statistics, variance])
        self.shapes[y] = shape


@pytest.mark.parametrize("seed", range(40))
def test_drawn_graph_with_its_nodes_in_any_order(seed):
    graph = GrowingGraph(seed)
    for _ in range(16):
        graph.grow()
    graph.random.shuffle(graph.nodes)
    outputs = " ".join(list(graph.shapes)[-4:])
    model = model_of(graph.nodes, graph.feed, graph.weights, outputs)
    assert_matches_onnx_runtime(model, graph.feed)


@pytest.mark.parametrize("flag", [False, True])
def test_branches_that_use_the_same_names(flag):
    model = parsed("""(float[4, 3] x, bool flag) => (float[4, 3] y) {
        outer = Tanh(x)
        y = If(flag) <
            then_branch = t () => (float[4, 3] r) <float k = {2}> { m = Mul(outer, k) r = Neg(m) },
            else_branch = e () => (float[4, 3] r) <float k = {5}> { m = Add(x, k) r = Abs(m) }>
    }""")
    assert_matches_onnx_runtime(model, {"x": X}, {"flag": np.array(flag)})


def test_the_branch_that_is_not_taken_may_hold_anything():
    model = parsed("""(float[4, 3] x) => (float[4, 3] y) <int64 twelve = {12}> {
        size = Size(x)
        fits = Equal(size, twelve)
        y = If(fits) <
            then_branch = t () => (float[4, 3] r) { r = Identity(x) },
            else_branch = e () => (float[4, 3] r) { r = RandomNormalLike(x) }>
    }""")
    assert_matches_onnx_runtime(model, {"x": X})


@pytest.mark.parametrize("limits", ["four, yes", 'four, ""', '"", yes', "one, yes"])
def test_loop_by_count_or_condition(limits):
    model = parsed(f"""(float[4, 3] x) => (float[3] y, float[N, 3] steps)
        <int64 one = {{1}}, int64 two = {{2}}, int64 four = {{4}}, bool yes = {{1}},
         float[3] zeros = {{0, 0, 0}}> {{
        y, steps = Loop({limits}, zeros) <
            body = b (int64 i, bool go, float[3] h) => (bool again, float[3] new, float[3] out) {{
                row = Gather(x, i)
                sum = Add(row, h)
                new = Tanh(sum)
                out = Neg(new)
                again = Less(i, two)
            }}>
    }}""")
    assert_matches_onnx_runtime(model, {"x": X})


def test_scan_along_other_axes_and_backwards():
    model = parsed("""(float[4, 3] x) => (float[4] y, float[4, 3] steps)
        <float[4] zeros = {0, 0, 0, 0}> {
        y, steps = Scan(zeros, x) <
            num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1],
            scan_output_axes = [-1], scan_output_directions = [1],
            body = b (float[4] h, float[4] column) => (float[4] new, float[4] out) {
                sum = Add(column, h)
                new = Tanh(sum)
                out = Neg(new)
            }>
    }""")
    assert_matches_onnx_runtime(model, {"x": X})


def test_sequences():
    model = parsed("""(float[4, 3] x) => (float[N, 3] y, float[M, 4, 1] z, int64 count)
        <int64 three = {3}, int64 last = {-1}, int64 first = {0}> {
        parts = SplitToSequence(x, three)
        tail = SequenceAt(parts, last)
        squashed = Tanh(tail)
        more = SequenceInsert(parts, squashed, first)
        fewer = SequenceErase(more)
        count = SequenceLength(fewer)
        y = ConcatFromSequence<axis = 0>(fewer)
        columns = SplitToSequence<axis = 1>(x)
        column = SequenceAt(columns, first)
        none = SequenceEmpty()
        single = SequenceInsert(none, column)
        again = SequenceAt(single, first)
        pair = SequenceConstruct(again, column)
        z = ConcatFromSequence<axis = 0, new_axis = 1>(pair)
    }""")
    assert_matches_onnx_runtime(model, {"x": X})


def test_functions_with_attributes_defaults_and_missing_inputs():
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 20, "f": 1]>
        g (float[4, 3] x) => (float[4, 3] y) <float top = {0.5}> {
            t = f.Outer<slope = 0.3>(x, top)
            y = f.Inner(t)
        }
        <domain: "f", opset_import: ["": 20, "f": 1]>
        Outer <slope> (x, top) => (y) { t = Neg(x)  y = f.Inner<alpha: float = @slope>(t, top) }
        <domain: "f", opset_import: ["": 20]>
        Inner <alpha: float = 0.7> (x, top) => (y) {
            t = LeakyRelu<alpha: float = @alpha>(x)
            y = Clip(t, "", top)
        }
    """)
    assert_matches_onnx_runtime(model, {"x": X})


def test_outputs_that_are_inputs_constants_or_empty():
    model = parsed("""(float[4, 3] x) => (float[4, 3] x, int64[2] shape, float[0, 3] none)
        <int64[1] zero = {0}> {
        shape = Shape(x)
        none = Slice(x, zero, zero)
    }""")
    assert_matches_onnx_runtime(model, {"x": X})


def test_masks_of_truth_values():
    model = parsed("""(float[4, 3] x, bool[3] mask) => (float[4, 3] y, bool[4, 3] kept)
        <float zero = {0}> {
        positive = Greater(x, zero)
        hidden = Not(mask)
        kept = Xor(positive, hidden)
        y = Where(kept, x, zero)
    }""")
    assert_matches_onnx_runtime(model, {"x": X, "mask": np.array([True, False, True])})


def test_nan_in_padded_steps_reaches_no_output():
    x = normal(RNG, 4, 2, 3)
    x[2:, 0] = np.nan
    feed = {"x": x, "lengths": np.int32([2, 4])}
    weights = {"w": normal(RNG, 2, 8, 3), "r": normal(RNG, 2, 8, 2)}
    lstm = node("LSTM", "x w r - lengths", "y h c", hidden_size=2, direction="bidirectional")
    assert_matches_onnx_runtime(model_of([lstm], feed, weights, "y h c"), feed)
