"""Models that Keras itself builds, saves and runs."""

import os
import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose

import rnncell
from tests import optional

os.environ["KERAS_BACKEND"] = "torch"
keras = optional.module("keras")
L = keras.layers
pytestmark = pytest.mark.slow
X = np.random.default_rng(0).standard_normal((3, 6, 4), np.float32)


@pytest.fixture(autouse=True)
def quiet():
    with warnings.catch_warnings(action="ignore"):
        yield


@pytest.fixture(params=["keras", "h5"])
def save(request, tmp_path):
    def to_file(model):
        model.save(path := tmp_path / f"model.{request.param}")
        return path

    return to_file


def randomized(model):
    rng = np.random.default_rng(1)
    for weight in model.weights:
        if weight.dtype == "float32":
            values = rng.uniform(-0.7, 0.7, weight.shape)
            weight.assign(values + ("variance" in weight.name))
    return model


def sequential(*layers, shape=(None, 4)):
    return randomized(keras.Sequential([keras.Input(shape), *layers]))


def run(model, *inputs):
    return keras.tree.map_structure(lambda t: t.detach().numpy(), model(*inputs))


def each_step(kind, **options):
    return kind(5, return_sequences=True, **options)


SERVED = {
    "lstm": lambda: [each_step(L.LSTM), L.Dropout(0.5), each_step(L.LSTM), L.Dense(2, "sigmoid")],
    "reset_after": lambda: [each_step(L.GRU), L.GRU(5), L.Dense(3, "softmax")],
    "reset before": lambda: [each_step(L.GRU, reset_after=False)],
    "reset_after, no bias": lambda: [each_step(L.GRU), each_step(L.GRU, use_bias=False)],
    "reset before, no bias": lambda: [L.GRU(5, reset_after=False, use_bias=False)],
    "relu": lambda: [each_step(L.SimpleRNN, activation="relu"), L.TimeDistributed(L.Dense(2))],
    "hard sigmoid": lambda: [L.LSTM(5, "leaky_relu", recurrent_activation="hard_sigmoid")],
    "bidirectional": lambda: [L.Bidirectional(each_step(L.GRU)), L.Bidirectional(L.GRU(5))],
    "summed": lambda: [L.Bidirectional(each_step(L.LSTM), "sum") for _ in range(2)],
    "summed ends": lambda: [L.Bidirectional(L.SimpleRNN(5), "sum"), L.Dense(2, use_bias=False)],
    "go_backwards": lambda: [L.LSTM(5, go_backwards=True), L.Flatten(), L.Dense(2)],
    "narrowing": lambda: [L.Bidirectional(each_step(L.GRU)), L.Bidirectional(L.GRU(3)), L.Dense(2)],
    "widening": lambda: [L.LSTM(2, return_sequences=True), each_step(L.LSTM)],
    "dropout within": lambda: [L.GRU(5, dropout=0.5, recurrent_dropout=0.5), L.GaussianNoise(1)],
    "norms": lambda: [
        *(L.Normalization(), L.Rescaling(2.0, -1.0), L.BatchNormalization(), each_step(L.GRU)),
        *(L.LayerNormalization(), L.GlobalAveragePooling1D(), L.UnitNormalization()),
    ],
    "stated normalization": lambda: [
        *(L.Normalization(mean=np.arange(4.0), variance=[1, 2, 3, 4]), L.GRU(5)),
        *(L.LayerNormalization(scale=False), L.BatchNormalization(center=False)),
    ],
    "activations": lambda: [
        *(L.Dense(3, "leaky_relu"), L.ELU(0.5), L.GRU(5), L.LeakyReLU(0.1)),
        *(L.ReLU(negative_slope=0.5), L.Activation("tanh"), L.Softmax()),
    ],
}


@pytest.mark.parametrize("name", SERVED)
def test_served_as_keras_computes(save, name):
    model = sequential(*SERVED[name]())
    assert_allclose(rnncell.load(save(model)).forward(X).out, run(model, X), atol=1e-5, strict=True)


REFUSED = {
    "go_backwards": lambda: [each_step(L.LSTM, go_backwards=True)],
    "merge_mode is 'mul'": lambda: [L.Bidirectional(L.LSTM(5), "mul")],
    "backward_layer": lambda: [
        L.Bidirectional(L.GRU(5), backward_layer=L.GRU(5, "relu", go_backwards=True))
    ],
    "'selu'": lambda: [L.LSTM(5, "selu")],
    "'gelu'": lambda: [L.LSTM(5), L.Dense(2, "gelu")],
    "Conv1D": lambda: [L.Conv1D(4, 2), L.LSTM(5)],
    r"\(ReLU\)": lambda: [L.LSTM(5), L.ReLU(max_value=6)],
    "axis": lambda: [each_step(L.LSTM), L.Softmax(axis=1)],
    "differ in hidden_size": lambda: [each_step(L.LSTM), L.LSTM(3)],
    "differ in direction": lambda: [each_step(L.LSTM), L.LSTM(5, go_backwards=True)],
    "no SimpleRNN, LSTM or GRU": lambda: [L.RNN(L.LSTMCell(5))],
    "masks steps": lambda: [L.Masking(), L.LSTM(5)],
}


@pytest.mark.parametrize("cause", REFUSED)
def test_refused_with_the_cause(save, cause):
    with pytest.raises(rnncell.ModelFileError, match=cause):
        rnncell.load(save(sequential(*REFUSED[cause]())))


@pytest.mark.parametrize("recurrent", [lambda: L.LSTM(5), lambda: L.Bidirectional(L.GRU(5))])
def test_a_mask_becomes_lengths_only_when_the_user_says_so(save, recurrent):
    model = sequential(L.Embedding(9, 4, mask_zero=True), recurrent(), L.Dense(2), shape=(None,))
    path, ids = save(model), np.array([[3, 1, 0, 0], [8, 2, 2, 5], [4, 0, 0, 0]])
    with pytest.raises(rnncell.ModelFileError, match='"mask": "lengths"'):
        rnncell.load(path)
    out = rnncell.load(path, descriptor={"mask": "lengths"}).forward(ids, lengths=[2, 4, 1]).out
    assert_allclose(out, run(model, ids), atol=1e-5)


def test_a_stateful_layer_carries_on_from_the_state_it_is_given(save):
    model = randomized(keras.Sequential([keras.Input((3, 4), 3), L.GRU(5, stateful=True)]))
    model.layers[0].reset_state()
    cell = rnncell.load(save(model))
    model(X[:, :3])
    out = cell.forward(X[:, 3:], cell.forward(X[:, :3]).h_n).out
    assert_allclose(out, run(model, X[:, 3:]), atol=1e-5)


def test_functional_with_states_in_and_out(save):
    inputs = [keras.Input((None, 4)), keras.Input((5,)), keras.Input((5,))]
    y, h, c = each_step(L.LSTM, return_state=True)(L.Dense(3)(inputs[0]), initial_state=inputs[1:])
    model = randomized(keras.Model(inputs, [L.Dense(2)(y), h, c]))
    h0, c0 = np.random.default_rng(2).standard_normal((2, 1, 3, 5), np.float32)
    result = rnncell.load(save(model)).forward(X, h0, c0)
    found = (result.out, result.h_n[0], result.c_n[0])
    for ours, theirs in zip(found, run(model, [X, h0[0], c0[0]]), strict=True):
        assert_allclose(ours, theirs, atol=1e-5)


def seeded_by_an_encoder(x):
    y, h = each_step(L.GRU, return_state=True)(x)
    return each_step(L.GRU)(y, initial_state=h)


@pytest.mark.parametrize(
    ("wire", "cause"),
    [
        (lambda x: L.Add()([x, L.GRU(4, return_sequences=True)(x)]), r"\(Add\) takes"),
        (lambda x: L.Dense(2)(L.LSTM(5, return_state=True)(x)[2]), r"\(Dense\) takes"),
        (lambda x: [y := L.Dense(2)(L.GRU(5)(x)), L.Dense(2)(y)], "second output"),
        (lambda x: (dense := L.Dense(4))(L.GRU(4, return_sequences=True)(dense(x))), "takes"),
        (lambda x: L.Dropout(0.5)(L.GRU(5)(x), training=True), "training=True"),
        (lambda x: L.GRU(5)(x, initial_state=keras.ops.ones((1, 5))), "takes 'initial_state'"),
        (seeded_by_an_encoder, r"\(GRU\) takes"),
    ],
)
def test_functional_models_that_are_no_chain(save, wire, cause):
    x = keras.Input((None, 4))
    with pytest.raises(rnncell.ModelFileError, match=cause):
        rnncell.load(save(keras.Model(x, wire(x))))


def test_weights_alone_need_a_descriptor(tmp_path):
    model = sequential(L.Bidirectional(each_step(L.GRU, activation="relu")), L.Dense(10))
    model.save_weights(path := tmp_path / "model.weights.h5")
    with pytest.raises(rnncell.ModelFileError, match="do not tell the layer's activations"):
        rnncell.load(path, "bidirectional")
    head = {"type": "dense", "weight": "layers/dense/vars/0", "bias": "layers/dense/vars/1"}
    fields = {"activation": "relu", "gate_activation": "sigmoid", "activation_format": "ntc"}
    cell = rnncell.load(path, descriptor=fields | {"output_layers": [head]})
    assert_allclose(cell.forward(X).out, run(model, X), atol=1e-5)


def test_frozen_weights_keep_their_roles(save):
    model = sequential(L.BatchNormalization(), L.Bidirectional(L.GRU(5)), L.Dense(2))
    norm, both, dense = model.layers
    for frozen in (norm.gamma, both.forward_layer, both.backward_layer.cell.kernel, dense.kernel):
        frozen.trainable = False
    assert_allclose(rnncell.load(save(model)).forward(X).out, run(model, X), atol=1e-5)


def test_a_nested_models_layers_can_be_picked(save):
    layers = [L.GRU(4, return_sequences=True, name=name) for name in ("lower", "upper")]
    model = sequential(keras.Sequential([keras.Input((None, 4)), *layers], name="inner"))
    layers[0].trainable = False
    path = save(model)
    with pytest.raises(rnncell.ModelFileError, match=r"nested model.*'inner/lower', 'inner/upper'"):
        rnncell.load(path)
    fields = {"recurrent": ["inner/lower", "inner/upper"], "activation_format": "ntc"}
    assert_allclose(rnncell.load(path, descriptor=fields).forward(X).out, run(model, X), atol=1e-5)


class LSTM(L.LSTM):
    """A user's own class, under a built-in one's name."""


class Doubled(keras.Sequential):
    def call(self, x):
        return 2 * super().call(x)


@pytest.mark.parametrize(
    "make",
    [
        lambda: sequential(LSTM(5)),
        lambda: sequential(L.Bidirectional(LSTM(5))),
        lambda: Doubled([keras.Input((None, 4)), L.LSTM(5)]),
    ],
)
def test_custom_classes_are_refused(tmp_path, make):
    with keras.saving.custom_object_scope({"LSTM": LSTM}):
        make().save(tmp_path / "model.keras")
    with pytest.raises(rnncell.ModelFileError, match="custom class"):
        rnncell.load(tmp_path / "model.keras")


def test_a_trained_model_with_its_optimizer(save):
    model = sequential(L.GRU(5), L.Dense(1))
    model.compile("adam", "mse", metrics=["mae"])
    model.train_on_batch(X, X[:, 0, :1])
    assert_allclose(rnncell.load(save(model)).forward(X).out, run(model, X), atol=1e-5)


@pytest.mark.parametrize("name", ["lstm", "reset_after", "relu", "bidirectional"])
def test_the_onnx_export_is_unrolled_and_so_refused(tmp_path, name):
    model = sequential(*SERVED[name](), shape=(2, 4))
    model(X[:, :2])
    model.export(tmp_path / "model.onnx", format="onnx", verbose=False)
    with pytest.raises(rnncell.ModelFileError, match="unrolled"):
        rnncell.load(tmp_path / "model.onnx")
