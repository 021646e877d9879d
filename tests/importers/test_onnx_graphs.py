"""What stands around the recurrent nodes is served as the graph computes it, or refused."""

import shutil

import numpy as np
import pytest
from numpy.testing import assert_allclose

import rnncell
from tests import optional
from tests.importers.graphs import load_cell, onnx, random, recurrent_weights, save

ReferenceEvaluator = optional.module("onnx.reference").ReferenceEvaluator
CONSTANTS = (
    recurrent_weights()
    | recurrent_weights(inputs=3, suffix="2")
    | recurrent_weights(inputs=3, size=2, suffix="_narrow")
    | recurrent_weights(directions=2, suffix="_bi")
    | {f"i{value}".replace("-", "m"): [value] for value in (-1, 0, 1, 2, 3, 4, 100)}
    | {"last": -1, "first": 0, "second": 1, "fifth": 4, "far": [-(2**62)], "joined": [0, 0, -1]}
    | {"v3": random(3), "v4": random(4), "u3": 1 + random(3), "u4": 1 + random(4)}
    | {
        "M": random(3, 5),
        "M6": random(6, 5),
        "M2": random(2, 5),
        "M3": random(3, 3),
        "v5": random(5),
    }
    | {"K": random(2, 1, 3), "K3": random(3, 3, 3), "K1": random(5, 3, 1), "state": random(1, 2, 3)}
    | {"i5": [5], "im2": [-2], "im100": [-100], "end": [2**62], "halves": [25, 25]}
    | {"late": np.float32([1] * 10 + [0.5] * 90).reshape(-1, 1, 1), "swapped": [2, 6, 3]}
    | {"two": np.float32(2), "tiny": np.float32(1e-3), "per_step": random(6, 1, 1)}
)
LSTM = "y, h, c = LSTM<hidden_size = 3>({}, W, R, B)  s = Squeeze(y, i1)"
PLAIN = LSTM.format("x")
BOTH = 'y, h = LSTM<hidden_size = 3, direction = "bidirectional">(x, W_bi, R_bi, B_bi)'


def graph(folder, body, inputs="float[T, N, 4] x", outputs="out", **options):
    return save(folder, f"({inputs}) => ({outputs}) {{ {body} }}", CONSTANTS, **options)


SERVED = {
    "scaling": f"a = Sub(x, v4)  b = Div(a, u4)  {LSTM.format('b')}  d = Sub(v3, s)  out = Neg(d)",
    "dense": f"{PLAIN}  a = MatMul(s, M)  b = Add(v5, a)  out = Elu<alpha = 0.5>(b)",
    "two biases": f"{PLAIN}  a = MatMul(s, M)  b = Add(a, v5)  d = Add(b, v5)  out = Mul(d, v5)",
    "gemm": f"{PLAIN}  a = Gather(s, last)  out = Gemm<alpha = 0.5, beta = 2.0>(a, M, v5)",
    "last step alone": f"{PLAIN}  out = Gather(s, last)",
    "final h alone": f"{PLAIN}  out = Squeeze(h, i0)",
    "pool after dense": f"{PLAIN}  a = MatMul(s, M)  b = Gather(a, last)  out = LogSoftmax(b)",
    "mean": f"{PLAIN}  a = ReduceMean<keepdims = 0>(s, i0)  out = MatMul(a, M)",
    "argmax": f"{PLAIN}  a = ArgMax<axis = 2, keepdims = 0>(s)  out = Cast<to = 6>(a)",
    "layer norm": f"{PLAIN}  out = LayerNormalization<epsilon = 0.01>(s, u3, v3)",
    "layer norm spelled out": f"""{PLAIN}  m = ReduceMean(s, im1)  d = Sub(s, m)  p = Pow(d, two)
        v = ReduceMean(p, im1)  e = Add(v, tiny)  r = Sqrt(e)  n = Div(d, r)  out = Mul(n, u3)""",
    "l2 norm": f"{PLAIN}  n = ReduceL2(s, i2)  m = Clip(n, tiny)  out = Div(s, m)",
    "batch norm": f"""{PLAIN}  a = Transpose<perm = [1, 2, 0]>(s)
        b = BatchNormalization(a, u3, v3, v3, u3)  out = Transpose<perm = [2, 0, 1]>(b)""",
    "pointwise convolution": f"""{PLAIN}  a = Transpose<perm = [1, 2, 0]>(s)
        b = Conv(a, K1, v5)  out = Transpose<perm = [2, 0, 1]>(b)""",
    "stack": f"{PLAIN}  z = LSTM<hidden_size = 3>(s, W2, R2, B2)  out = Squeeze(z, i1)",
    "narrowing stack": f"""{PLAIN}  z = LSTM<hidden_size = 2>(s, W_narrow, R_narrow, B_narrow)
        a = Squeeze(z, i1)  b = Sigmoid(a)  out = MatMul(b, M2)""",
    "average pool": f"""{PLAIN}  a = Transpose<perm = [1, 2, 0]>(s)  b = GlobalAveragePool(a)
        out = Flatten(b)""",
    "final states": f"""{BOTH}  a = Transpose<perm = [1, 0, 2]>(h)  b = Flatten(a)
        out = MatMul(b, M6)""",
    "summed directions": f"""{BOTH}  a = Gather<axis = 1>(y, first)
        b = Gather<axis = 1>(y, second)  out = Add(b, a)""",
    "computed weights": f"{PLAIN}  m = Mul(M, two)  t = Tanh(m)  out = MatMul(s, t)",
    "squeeze if it can": """y = LSTM<hidden_size = 3>(x, W, R, B)  n = Shape<start = 1, end = 2>(y)
        one = Equal(n, i1)  out = If(one) <then_branch = a () => (p) { p = Squeeze(y, i1) },
                                           else_branch = b () => (q) { q = Identity(y) }>""",
}


@pytest.mark.parametrize("dims", ["T, N", "6, 2", "6, 1"])
@pytest.mark.parametrize("name", SERVED)
def test_served_as_the_reference_evaluator_computes(tmp_path, name, dims):
    path = graph(tmp_path, SERVED[name], f"float[{dims}, 4] x")
    x = 3 * random(6, 1 if dims == "6, 1" else 2, 4)
    (expected,) = ReferenceEvaluator(str(path)).run(None, {"x": x})
    out = rnncell.load(path).forward(x).out
    assert out.shape == expected.shape
    assert_allclose(out, expected, atol=2e-5)


def test_convolution_within_a_frame(tmp_path):
    body = f"""a = Unsqueeze(x, i1)  b = Conv<strides = [2], pads = [1, 1]>(a, K)  f = Flatten(b)
        g = Unsqueeze(f, i1)  {LSTM.format("g")}  out = Relu(s)"""
    path, x = graph(tmp_path, body, "float[T, 4] x"), random(6, 4)
    (expected,) = ReferenceEvaluator(str(path)).run(None, {"x": x})
    assert_allclose(rnncell.load(path).forward(x[:, None]).out, expected, atol=1e-5)


@pytest.mark.parametrize("dims", ["N, T", "1, 6", "2, 1", "1, 1"])
def test_batch_first_stays_so_even_where_sizes_do_not_show_it(tmp_path, dims):
    body = f"a = Transpose<perm = [1, 0, 2]>(x)  {LSTM.format('a')}  out = Identity(s)"
    path = graph(tmp_path, body, f"float[{dims}, 4] x")
    assert rnncell.inspect(path).descriptor.activation_format == "ntc"


def test_a_batch_first_head_on_flattened_steps(tmp_path):
    body = f"""a = Transpose<perm = [1, 0, 2]>(x)  {LSTM.format("a")}
        b = Transpose<perm = [1, 0, 2]>(s)  f = Flatten<axis = 2>(b)  out = Gemm(f, M, v5)"""
    path, x = graph(tmp_path, body, "float[N, T, 4] x"), random(2, 6, 4)
    (expected,) = ReferenceEvaluator(str(path)).run(None, {"x": x})
    assert_allclose(rnncell.load(path).forward(x).out, expected.reshape(2, 6, 5), atol=1e-5)


def test_one_step_of_one_row_time_major(tmp_path):
    path = graph(tmp_path, f"{PLAIN}  out = Identity(s)", "float[1, 1, 4] x")
    assert rnncell.inspect(path).descriptor.activation_format == "tnc"


REFUSED = [
    (f"{PLAIN}  out = Softplus(s)", r"'out' \(Softplus\)"),
    (f"a = Abs(x)  {LSTM.format('a')}  out = Relu(s)", "Abs"),
    (f"{PLAIN}  out = Softmax<axis = 0>(s)", "across steps"),
    (f"{PLAIN}  a = Gather(s, first)  out = MatMul(a, M)", "some of the steps"),
    (f"{PLAIN}  a = Gather(s, fifth)  out = MatMul(a, M)", "some of the steps"),
    (f"{PLAIN}  out = Slice(s, i0, i2, i2)", "some of the steps or features"),
    (f"{PLAIN}  out = Slice(h, i0, i2, i2)", "output 'out'.*some of the steps or features"),
    (f"{PLAIN}  a = Squeeze(c, i0)  out = MatMul(a, M)", "mixes in a state"),
    (f"{PLAIN}  a = MatMul(s, M3)  out = Add(a, s)", "two computed tensors"),
    (f"{PLAIN}  out = Mul(s, s)", "two computed tensors"),
    (f"{PLAIN}  out = Concat<axis = 2>(s, x)", "branches"),
    (f"{PLAIN}  out = Slice(s, im1, far, i0, im1)", "shuffled"),
    (f"{PLAIN}  a = Slice(s, i0, end, i0, i2)  out = Gather(a, last)", "some of the steps"),
    (f"{PLAIN}  a = Slice(s, i1, end, i0, i2)  out = Gather(a, last)", "some of the steps"),
    (f"{PLAIN}  out = Slice(s, im1, far, i0, im100)", "cuts its input at -100"),
    (f"{PLAIN}  out = Slice(s, i5, im2, i0)", "of a short input none"),
    (f"{PLAIN}  a, b = Split(s, halves)  out = ReduceMean(a, i0)", "of a short input none"),
    (
        f"{PLAIN}  n = Shape<end = 1>(x)  m = Slice(late, i0, n, i0)  out = Mul(s, m)",
        "of a constant depends on the size",
    ),
    (
        f"""{PLAIN}  a = Slice(s, i0, i1, i1)  b = Slice(s, im2, i0, i1, im1)
        d = Slice(s, im1, end, i1)  out = Concat<axis = 1>(a, b, d)""",
        "rows or features are shuffled",
    ),
    (f"{PLAIN}  out = Slice(h, im1, far, i1, im1)", "output 'out'.*shuffled"),
    (f"{PLAIN}  out = Cast<to = 7>(s)", "floating point"),
    (f"{PLAIN}  out = ReduceMean(s, i1)", "over all steps"),
    (f"{PLAIN}  a = Transpose<perm = [1, 2, 0]>(s)  out = Conv(a, K3)", "across steps"),
    (
        f"{PLAIN}  n = Shape<end = 1>(x)  f = Cast<to = 1>(n)  out = Div(s, f)",
        "depends on the size",
    ),
    (f"a = Slice(x, im1, far, i0, im1)  {LSTM.format('a')}  out = Relu(s)", "in their order"),
    (f"a = Slice(x, im1, far, i2, im1)  {LSTM.format('a')}  out = Relu(s)", "rearranged features"),
    (f"a = Slice(x, i0, i100, i0)  {LSTM.format('a')}  out = Relu(s)", "cuts its input at 100"),
    (f"a = Cast<to = 7>(x)  b = Cast<to = 1>(a)  {LSTM.format('b')}  out = Relu(s)", "integers"),
    ("out = LSTM<hidden_size = 3>(x, W, R, B, , state)", "initial_h is a constant other than zero"),
    ("out = LSTM<hidden_size = 4>(x, W, R, B)", "hidden_size is 4"),
    (f"{PLAIN}  out = LSTM<hidden_size = 3>(s, W2, R2, B2, , h)", "initial_h is neither zero"),
    (f"{PLAIN}  a = Relu(s)  out = LSTM<hidden_size = 3>(a, W2, R2, B2)", "relu layer stands"),
    (f"{PLAIN}  out = LSTM<hidden_size = 2>(s, W_narrow, R_narrow)", r"hidden_size \(3, 2\)"),
    ("out = Relu(x)", "no recurrent node"),
]


@pytest.mark.parametrize(("body", "cause"), REFUSED, ids=[cause for _, cause in REFUSED])
def test_refused_with_the_cause(tmp_path, body, cause):
    with pytest.raises(rnncell.ModelFileError, match=cause):
        load_cell(graph(tmp_path, body))


RAGGED = "y = LSTM<hidden_size = 3>(x, W, R, B, lengths)  s = Squeeze(y, i1)"


@pytest.mark.parametrize(
    ("inputs", "body", "outputs", "cause"),
    [
        ("int32[N] lengths", f"{RAGGED}  out = Gather(s, last)", "out", "last valid step"),
        ("int32[N] lengths", f"{RAGGED}  out = ReduceMean(s, i0)", "out", "padded steps"),
        ("float[1, 12, 4] V", "out = LSTM<hidden_size = 3>(x, V, R)", "out", "must be in the file"),
        ("float[T, N, 4] z", f"a = Add(x, z)  {LSTM.format('a')}", "s", "'x', 'z'"),
        ("", f"{PLAIN}  a = Relu(s)  b = Tanh(s)", "a, b", "branches"),
        ("", f"{PLAIN}  a = Relu(s)  b = Gather(a, last)", "a, b", "one output besides"),
        ("", f"{PLAIN}  a = Relu(s)  b = Tanh(a)", "a, b", "output 'a'"),
        ("", f"{PLAIN}  a = Gather(s, last)  b = Relu(a)  d = Shape(s)", "b, d", "output 'd'"),
    ],
)
def test_other_inputs_and_outputs_are_refused(tmp_path, inputs, body, outputs, cause):
    path = graph(tmp_path, body, f"float[T, N, 4] x, {inputs}".strip(", "), outputs)
    with pytest.raises(rnncell.ModelFileError, match=cause):
        load_cell(path)


@pytest.mark.parametrize(
    ("tail", "cause"),
    [
        ("out = Gather(s, last)", "last valid"),
        ("n = Cast<to = 1>(lengths) out = Div(s, n)", "size"),
    ],
)
def test_one_row_of_fixed_size_is_still_tried_with_padding(tmp_path, tail, cause):
    path = graph(tmp_path, f"{RAGGED}  {tail}", "float[6, 1, 4] x, int32[1] lengths")
    with pytest.raises(rnncell.ModelFileError, match=cause):
        load_cell(path)


@pytest.mark.parametrize(
    ("dims", "tail"),
    [
        ("6, 2", "out = Reshape(s, swapped)"),
        ("6, 2", "a = Reshape(s, swapped)  out = Transpose<perm = [1, 0, 2]>(a)"),
        ("6, 2", "a = Relu(s)  out = Reshape(a, swapped)"),
        ("1, 2", "out = Slice(s, im1, far, i1, im1)"),
        ("1, 2", "out = Slice(s, im1, far, i2, im1)"),
    ],
)
def test_an_output_that_is_shuffled_at_fixed_sizes_is_refused(tmp_path, dims, tail):
    with pytest.raises(rnncell.ModelFileError, match="shuffled"):
        load_cell(graph(tmp_path, f"{PLAIN}  {tail}", f"float[{dims}, 4] x"))


@pytest.mark.parametrize("steps", [2, 3, 4])
def test_final_states_of_few_ragged_steps_are_not_taken_for_the_last_step(tmp_path, steps):
    body = SERVED["final states"].replace("B_bi)", "B_bi, lengths)")
    report = rnncell.inspect(graph(tmp_path, body, f"float[{steps}, 2, 4] x, int32[2] lengths"))
    if steps == 2:
        assert "depends on the size" in report.why_no_cell
    else:
        assert report.descriptor.output_layers[0].type == "final_states"


def test_huge_fixed_sizes_are_refused_before_they_are_tried(tmp_path):
    with pytest.raises(rnncell.ModelFileError, match="open sizes"):
        load_cell(graph(tmp_path, SERVED["dense"], "float[1000000, 1000000, 4] x"))


def test_a_constant_for_each_step_is_refused(tmp_path):
    path = graph(tmp_path, f"{PLAIN}  out = Add(s, per_step)", "float[6, N, 4] x")
    with pytest.raises(rnncell.ModelFileError, match="differs between steps"):
        load_cell(path)


def test_a_part_or_a_descriptor_gets_past_what_is_not_understood(tmp_path):
    path = graph(tmp_path, f"{PLAIN}  a = MatMul(s, M)  out = Softplus(a)")
    x = random(6, 2, 4)
    y, logits = ReferenceEvaluator(str(path)).run(["s", "a"], {"x": x})
    assert_allclose(rnncell.load(path, prefix="y").forward(x).out, y, atol=1e-5)
    head = {"type": "dense", "weight": "M"}
    with pytest.raises(rnncell.DescriptorError, match="transposed"):
        rnncell.load(path, descriptor={"output_layers": [head]})
    cell = rnncell.load(path, descriptor={"output_layers": [head | {"transposed": True}]})
    assert_allclose(cell.forward(x).out, logits, atol=1e-5)
    with pytest.raises(rnncell.ModelFileError, match="Softplus"):
        rnncell.load(path, descriptor={"max_batch": 8})


def test_replacing_the_head_keeps_the_layers_before_the_cell(tmp_path):
    body = (
        f"a = Sub(x, v4)  {LSTM.format('a')}  b = MatMul(s, M)  d = Add(b, v5)  out = Softplus(d)"
    )
    path, x = graph(tmp_path, body), random(6, 2, 4)
    head = {"type": "dense", "weight": "M", "transposed": True}
    with pytest.raises(rnncell.ModelFileError, match=r"use 'v5'\. "):
        rnncell.load(path, descriptor={"output_layers": [head]})
    cell = rnncell.load(path, descriptor={"output_layers": [head | {"bias": "v5"}]})
    (expected,) = ReferenceEvaluator(str(path)).run(["d"], {"x": x})
    assert_allclose(cell.forward(x).out, expected, atol=1e-5)


@pytest.mark.parametrize(
    "descriptor", [{"output_layers": []}, {"input_layers": []}, {"kind": "lstm"}, {"ignore": ["*"]}]
)
def test_no_descriptor_drops_what_is_refused_elsewhere(tmp_path, descriptor):
    path = graph(tmp_path, f"a = Abs(x)  {LSTM.format('a')}  out = Softplus(s)")
    with pytest.raises(rnncell.ModelFileError, match="Abs") as refusal:
        rnncell.load(path, descriptor=descriptor)
    assert "output_layers" not in str(refusal.value)  # that advice would not work


def test_two_branches_may_use_one_name_for_different_things(tmp_path):
    body = f"""{PLAIN}  yes = Equal(i1, i1)
        m = If(yes) <then_branch = a () => (p) {{ p = Identity(M) }},
                     else_branch = b () => (p) {{ p = Neg(M) }}>
        n = If(yes) <then_branch = a () => (p) {{ p = Neg(v5) }},
                     else_branch = b () => (p) {{ p = Identity(v5) }}>
        d = MatMul(s, m)  out = Add(d, n)"""
    path, x = graph(tmp_path, body), random(6, 2, 4)
    (expected,) = ReferenceEvaluator(str(path)).run(None, {"x": x})
    assert_allclose(rnncell.load(path).forward(x).out, expected, atol=1e-5)


def test_a_descriptor_adds_to_the_graph_and_cannot_contradict_it(tmp_path):
    path = graph(tmp_path, SERVED["dense"])
    whole = rnncell.inspect(path).descriptor
    assert rnncell.load(path, descriptor={"max_batch": 8}).descriptor == whole.replace(max_batch=8)
    assert rnncell.load(path, descriptor=whole).version == rnncell.load(path).version
    with pytest.raises(rnncell.DescriptorError, match="activation is 'relu', but the file's is"):
        rnncell.load(path, descriptor={"activation": "relu"})


@pytest.mark.parametrize("where", ["beside", "parent", "absolute", "link", "missing", "cut short"])
def test_external_data_stays_in_the_folder(tmp_path, where):
    folder = tmp_path / "model"
    folder.mkdir()
    expected = rnncell.load(graph(folder, SERVED["dense"])).version
    options = {"save_as_external_data": True, "location": "data", "size_threshold": 64}
    path = graph(folder, SERVED["dense"], **options)
    if where == "beside":
        assert rnncell.load(path).version == expected
        return
    outside = shutil.move(folder / "data", tmp_path)
    if where == "link":
        (folder / "data").symlink_to(outside)
    elif where == "cut short":
        (folder / "data").write_bytes(bytes(100))
    model = onnx.load(path, load_external_data=False)
    for entry in (entry for tensor in model.graph.initializer for entry in tensor.external_data):
        if entry.key == "location":
            entry.value = {"parent": "../data", "absolute": str(outside)}.get(where, "data")
    path.write_bytes(model.SerializeToString())
    with pytest.raises(rnncell.ModelFileError, match="external data"):
        rnncell.load(path)
