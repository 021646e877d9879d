import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from rnncell import Descriptor, TensorError
from rnncell.model.layouts import layout
from rnncell.model.tensors import weight_shapes
from rnncell.model.weights.fingerprint import canonical_json
from rnncell.model.weights.native import Weights
from tests import factories, reference
from tests.engine import peers
from tests.engine.cases import IN_TORCH, TORCH_STACKS, dense, each, layer
from tests.engine.checks import assert_same

LSTM = factories.descriptor()


def torch_named(descriptor):
    """Random weights under PyTorch's names, with something in both biases."""
    rng = np.random.default_rng(3)
    names = Weights(descriptor, factories.weights(descriptor)).named("torch")
    return {name: rng.standard_normal(array.shape, np.float32) for name, array in names.items()}


def test_native_shapes():
    lstm = LSTM.replace(peephole=True, projection_size=3, num_layers=2, direction="bidirectional")
    scan = {"w": (5, 28), "r": (3, 28), "b": (28,), "p": (21,), "wp": (7, 3)}
    assert weight_shapes(lstm) == {
        name + layer + direction: (6, 28) if name + layer == "w_l1" else shape
        for name, shape in scan.items()
        for layer in ("", "_l1")
        for direction in ("", "_reverse")
    }
    gru = {"w": (5, 21), "r": (7, 21), "b": (21,)}
    assert weight_shapes(factories.descriptor("gru", linear_before_reset=False)) == gru
    assert weight_shapes(factories.descriptor("gru")) == gru | {"b_x": (7,)}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "int16", "int8"])
@pytest.mark.parametrize("weight_format", ["ck", "packed"])
def test_native_weights_read_back_as_given(weight_format, dtype):
    descriptor = factories.descriptor(
        "lstm",
        8,
        12,
        forget_bias=1.0,
        weight_format=weight_format,
        block_c=4,
        block_k=6,
        dtype=dtype,
    )
    plain = factories.weights(descriptor)
    arrays = {name: layout(descriptor, name).pack(array) for name, array in plain.items()}
    weights = Weights(descriptor, arrays)
    assert_same(weights.named(), arrays)
    assert_same(weights.plain, plain)
    assert_array_equal(layout(descriptor, "r_t").unpack(weights.transposed("r_t")), plain["r"].T)


@pytest.mark.parametrize("suffix", ["_l0", ""])
@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("kind", ["rnn", "lstm", "gru"])
def test_pytorch_weights_read_back_as_given(kind, bias, suffix):
    descriptor = factories.descriptor(kind, output_layers=[dense(7, 2)])
    arrays = {
        name.replace("_l0", suffix): array
        for name, array in torch_named(descriptor).items()
        if bias or not name.startswith("bias")
    }
    weights = Weights(descriptor, arrays)
    assert_same(weights.named("torch"), arrays)
    assert weights.plain["b"].any() == bias
    assert weights.renamed_gradients(weights.plain, "torch").keys() == arrays.keys()


@each("stack", TORCH_STACKS)
@each("variant", IN_TORCH)
def test_pytorch_loads_the_export_and_it_computes_the_same(variant, stack):
    forget = {"forget_bias": 0.75} if variant["kind"] == "lstm" else {}
    descriptor = factories.descriptor(**variant, **stack, **forget)
    plain, x = factories.weights(descriptor), factories.inputs(descriptor)["x"]
    exported = Weights(descriptor, plain).named("torch")
    module = peers.torch_module(descriptor)
    tensor = module.weight_ih_l0.new_tensor
    module.load_state_dict({name: tensor(array) for name, array in exported.items()})
    expected = reference.forward(descriptor, plain, x).y
    assert_allclose(module(tensor(x))[0].detach(), expected, rtol=0, atol=2e-7)


@pytest.mark.parametrize("dtype", [np.float64, np.float16, ml_dtypes.bfloat16])
def test_other_float_types_are_widened_or_rounded(dtype):
    arrays = {n: np.asfortranarray(a, dtype) for n, a in factories.weights(LSTM).items()}
    assert_same(Weights(LSTM, arrays).plain, {n: a.astype(np.float32) for n, a in arrays.items()})


def test_callers_cannot_alter_the_weights():
    arrays = factories.weights(LSTM)
    weights = Weights(LSTM, arrays)
    for handed in (arrays, weights.named("native"), weights.named("torch")):
        for array in handed.values():
            array[...] = 0
    assert_same(weights.plain, factories.weights(LSTM))
    with pytest.raises(ValueError, match="read-only"):
        weights.given["w"][...] = 0


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"b": None}, "missing 'b'"),
        ({"b_x": np.zeros(7)}, "unexpected 'b_x'"),
        ({"w": np.zeros((28, 5))}, r"w must have shape \(5, 28\), got \(28, 5\)"),
        ({"b": np.full(28, np.nan)}, "b holds NaN"),
        ({"r": np.full((7, 28), -np.inf)}, "r holds NaN, infinity"),
        ({"r": np.full((7, 28), 1e39)}, "r holds .* overflows float32"),
        ({"b": ["a"] * 28}, "b must hold real numbers"),
        ({"bias_ih_l0": np.zeros(28)}, "mix native names .*'w'.* and PyTorch's .*'bias_ih_l0'"),
    ],
)
def test_wrong_native_weights_are_refused_by_name(change, cause):
    arrays = {n: a for n, a in (factories.weights(LSTM) | change).items() if a is not None}
    with pytest.raises(TensorError, match=cause):
        Weights(LSTM, arrays)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"bias_hh_l0": None}, "missing 'bias_hh_l0'"),
        ({"weight_ih_l1": np.zeros((28, 7))}, "unexpected 'weight_ih_l1'"),
        ({"weight_ih": np.zeros((28, 5))}, "unexpected 'weight_ih'"),
        ({"weight_hh_l0": np.zeros((7, 28))}, r"weight_hh_l0 must have shape \(28, 7\)"),
        (dict.fromkeys(["bias_ih_l0", "bias_hh_l0"], np.full(28, 3e38)), "sum of two biases"),
    ],
)
def test_wrong_pytorch_weights_are_refused_by_name(change, cause):
    arrays = {n: a for n, a in (torch_named(LSTM) | change).items() if a is not None}
    with pytest.raises(TensorError, match=cause):
        Weights(LSTM, arrays)


def test_one_gru_form_refuses_the_weights_of_the_other():
    gru = factories.descriptor("gru")
    with pytest.raises(TensorError, match="missing 'b_x'"):
        Weights(gru, factories.weights(gru.replace(linear_before_reset=False)))


@pytest.mark.parametrize(
    ("kind", "field", "value"),
    [
        ("gru", "linear_before_reset", False),
        ("gru", "attention", True),
        ("rnn", "activation", "sigmoid"),
        ("lstm", "activation", "relu"),
        ("lstm", "gate_activation", "hard_sigmoid"),
        ("lstm", "peephole", True),
        ("lstm", "clip", 3.0),
        ("lstm", "forget_bias", 1.0),
        ("lstm", "direction", "reverse"),
        ("lstm", "direction", "bidirectional_sum"),
        ("lstm", "stacking", "independent"),
    ],
)
def test_pytorch_names_are_refused_where_pytorch_computes_otherwise(kind, field, value):
    like_torch = factories.descriptor(kind, num_layers=2, direction="bidirectional")
    descriptor = like_torch.replace(**{field: value})
    with pytest.raises(TensorError, match=f"its {field} is"):
        Weights(descriptor, torch_named(like_torch))
    if field != "forget_bias":
        with pytest.raises(TensorError, match=f"its {field} is"):
            Weights(descriptor, factories.weights(descriptor)).named("torch")


@pytest.mark.parametrize(
    ("fields", "name", "value", "fits"),
    [
        ({"dtype": "float16"}, "r", 65519, True),
        ({"dtype": "float16"}, "r", -65520, False),
        ({"dtype": "float16"}, "b", 1e5, True),
        ({"dtype": "float16"}, "fc.weight", 1e5, False),
        ({"dtype": "float16", "input_product_dtype": "float32"}, "w", 1e5, True),
        ({"input_product_dtype": "float16"}, "w", 1e5, False),
        ({"dtype": "bfloat16"}, "w", 3.4e38, False),
        ({"dtype": "int16"}, "w", 3.4e38, True),
        ({"dtype": "int8"}, "w", 3.4e38, True),
    ],
)
def test_a_matrix_must_fit_the_type_of_its_product(fields, name, value, fits):
    descriptor = factories.descriptor(output_layers=[dense(7, 2)], **fields)
    arrays = factories.weights(descriptor)
    arrays[name].flat[3] = value
    if fits:
        assert_same(Weights(descriptor, arrays).named(), arrays)
    else:
        with pytest.raises(TensorError, match=f"{name} reaches .* overflows b?float16"):
            Weights(descriptor, arrays)


def test_unknown_namings_and_transposes_are_refused():
    weights = Weights(LSTM, factories.weights(LSTM))
    with pytest.raises(TensorError, match="'native' or 'torch', got 'keras'"):
        weights.named("keras")
    with pytest.raises(TensorError, match="'w_t', 'r_t', got 'w'"):
        weights.transposed("w")
    with pytest.raises(TensorError, match="map names to arrays, got list"):
        Weights(LSTM, [np.zeros(3)])


def test_the_version_follows_the_descriptor_and_the_values_alone():
    arrays = factories.weights(LSTM)
    version = Weights(LSTM, arrays).version
    respelled = {name: arrays[name].tolist() for name in reversed(arrays)}
    assert Weights(LSTM.replace(forget_bias=0), respelled).version == version
    assert Weights(LSTM.replace(forget_bias=1), arrays).version != version
    arrays["r"][6, 27] = np.nextafter(arrays["r"][6, 27], np.float32(9))
    assert Weights(LSTM, arrays).version != version


def test_the_version_survives_a_new_field_with_a_default():
    class Later(Descriptor):
        zoneout: float = 0.0

    fields = {"kind": "rnn", "input_size": 1, "hidden_size": 2, "output_layers": [layer("argmax")]}
    stated = '{"hidden_size":2,"input_size":1,"kind":"rnn","output_layers":[{"type":"argmax"}]}'
    assert canonical_json(Later(**fields)) == canonical_json(Descriptor(**fields)) == stated
