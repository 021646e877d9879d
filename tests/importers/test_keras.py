"""Models that Keras itself builds, saves and runs."""

import os
import warnings

import h5py
import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose

import rnncell
from rnncell.importers.keras import to_onnx
from tests import optional
from tests.importers import keras_models
from tests.importers.graphs import load_cell
from tests.importers.keras_models import randomized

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
    "stacked cells": lambda: [L.RNN([L.LSTMCell(5), L.LSTMCell(5)]), L.Dense(2)],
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
    cell = rnncell.load(save(model))
    assert isinstance(cell, rnncell.Cell)
    assert_allclose(cell.forward(X).out, run(model, X), atol=1e-5, strict=True)


# By the reason why each is no cell.
GRAPHS = {
    "shuffled": lambda: [each_step(L.LSTM, go_backwards=True)],
    "combines two computed tensors": lambda: [L.Bidirectional(L.LSTM(5), "mul")],
    "branches": lambda: [
        L.Bidirectional(L.GRU(5), backward_layer=L.GRU(5, "relu", go_backwards=True))
    ],
    "an activation that a cell lacks": lambda: [L.LSTM(5, "selu")],
    "Erf": lambda: [L.LSTM(5), L.Dense(2, "gelu")],
    r"Conv\): it acts across steps": lambda: [L.Conv1D(4, 2), L.LSTM(5)],
    r"Softmax\): it acts across steps": lambda: [each_step(L.LSTM), L.Softmax(axis=1)],
    "differ in hidden_size": lambda: [each_step(L.LSTM), L.LSTM(3)],
    "differ in direction": lambda: [each_step(L.LSTM), L.LSTM(5, go_backwards=True)],
    "masks steps": lambda: [L.Masking(), L.LSTM(5)],
    r"reshapes its output to \('batch', 2, 3": lambda: [L.LSTM(6), L.Reshape((2, 3))],
    r"reshapes its output to \('batch', 5, 'steps": lambda: [each_step(L.GRU), L.Permute((2, 1))],
    "no SimpleRNN, LSTM or GRU": lambda: [L.Dense(2)],
}


def assert_is_a_graph(path, model, reason):
    with pytest.raises(rnncell.ModelFileError, match=reason):
        load_cell(path)
    graph = rnncell.load(path)
    assert isinstance(graph, rnncell.Graph)
    assert_outputs(graph, model, [X])


def assert_outputs(graph, model, inputs):
    found = graph.run(dict(zip(graph.inputs, inputs, strict=True)))
    expected = keras.tree.flatten(run(model, inputs if len(inputs) > 1 else inputs[0]))
    for (name, ours), theirs in zip(found.items(), expected, strict=True):
        tolerance = 2e-5 * max(1, np.nanmax(np.abs(theirs)))
        assert_allclose(ours, theirs, rtol=0, atol=tolerance, strict=True, err_msg=name)


@pytest.mark.parametrize("reason", GRAPHS)
def test_a_sequential_that_is_no_cell_is_a_graph(tmp_path, reason):
    model = sequential(*GRAPHS[reason]())
    model.save(path := tmp_path / "model.keras")
    assert_is_a_graph(path, model, reason)


MODELS = keras_models.models(keras)


@pytest.mark.parametrize("name", MODELS)
def test_any_model_computes_what_keras_does(tmp_path, name):
    model = randomized(MODELS[name]())
    model.save(tmp_path / "model.keras")
    converted = to_onnx(tmp_path / "model.keras")
    onnx.checker.check_model(converted, full_check=True)
    assert_outputs(rnncell.Graph(tmp_path / "model.keras"), model, keras_models.drawn_inputs(model))
    model.save(tmp_path / "model.h5")
    assert to_onnx(tmp_path / "model.h5") == converted


def test_a_graph_has_the_models_names_and_open_axes(save):
    inputs = {"words": keras.Input((None,), dtype="int32"), "extra": keras.Input((2,))}
    _, h, c = L.LSTM(3, return_state=True, name="reader")(L.Embedding(9, 4)(inputs["words"]))
    score = L.Dense(1, name="score")(L.Concatenate()([h, inputs["extra"]]))
    converted = to_onnx(save(keras.Model(inputs, [score, h, c])))
    assert list(map(onnx.helper.printable_value_info, converted.graph.input)) == [
        "%extra[FLOAT, batchx2]",
        "%words[INT32, batchxwords_steps]",
    ]
    assert [each.name for each in converted.graph.output] == ["score", "reader", "reader_1"]
    assert "LSTM" in [node.op_type for node in converted.graph.node]


@pytest.mark.parametrize("recurrent", [lambda: L.LSTM(5), lambda: L.Bidirectional(L.GRU(5))])
def test_a_mask_becomes_lengths_only_when_the_user_says_so(save, recurrent):
    model = sequential(L.Embedding(9, 4, mask_zero=True), recurrent(), L.Dense(2), shape=(None,))
    path, ids = save(model), np.array([[3, 1, 0, 0], [8, 2, 2, 5], [4, 0, 0, 0]])
    with pytest.raises(rnncell.ModelFileError, match='"mask": "lengths"'):
        load_cell(path)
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
    ("wire", "reason"),
    [
        (lambda x: L.Add()([x, L.GRU(4, return_sequences=True)(x)]), "adds two computed tensors"),
        (lambda x: L.Dense(2)(L.LSTM(5, return_state=True)(x)[2]), "mixes in a state"),
        (lambda x: L.LSTM(5, return_state=True)(x)[2], "mixes in a state"),
        (lambda x: [y := L.Dense(2)(L.GRU(5)(x)), L.Dense(2)(y)], "second output"),
        (lambda x: [L.GRU(5)(x), L.GRU(5, return_state=True)(x)[1]], "several branches"),
        (seeded_by_an_encoder, "initial_h is neither zero nor"),
    ],
)
def test_a_functional_model_that_is_no_chain_is_a_graph(tmp_path, wire, reason):
    x = keras.Input((None, 4))
    model = randomized(keras.Model(x, wire(x)))
    model.save(path := tmp_path / "model.keras")
    assert_is_a_graph(path, model, reason)


def doubled(x):
    return 2 * x


@pytest.mark.parametrize(
    ("wire", "cause"),
    [
        (lambda x: L.Dropout(0.5)(x, training=True), r"\(Dropout\): .* training=True"),
        (lambda x: L.GRU(5)(x, initial_state=keras.ops.ones((1, 5))), r"\(GRU\): .* a constant"),
        (L.Lambda(doubled), r"\(Lambda\): it holds Python code"),
        (L.Dense(2, doubled), "'doubled' is a custom function"),
        (L.EinsumDense("abc,cd->abd", (None, 2)), r"\(EinsumDense\): .* not supported"),
        (keras.ops.arctan, "the operation 'Arctan' is not supported"),
    ],
)
def test_refused_with_the_cause(tmp_path, wire, cause):
    x = keras.Input((None, 4))
    keras.Model(x, wire(each_step(L.GRU)(x))).save(path := tmp_path / "model.keras")
    with pytest.raises(rnncell.ModelFileError, match=cause):
        rnncell.load(path)


def test_a_head_of_custom_code_can_be_replaced(save):
    model = sequential(L.Dense(3), L.Bidirectional(L.GRU(5), "sum"), L.Lambda(doubled))
    head = [{"type": "final_states"}, {"type": "scale", "scale": 2}]
    cell = rnncell.load(save(model), descriptor={"output_layers": head})
    assert_allclose(cell.forward(X).out, run(model, X), atol=1e-5)


def test_lengths_do_not_stand_in_for_a_mask_that_stops_on_its_way(save):
    model = sequential(L.Masking(), L.Conv1D(4, 1), L.GRU(5, name="top"))
    with pytest.raises(rnncell.ModelFileError, match="does not reach 'top'"):
        rnncell.load(save(model), descriptor={"mask": "lengths"})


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
    assert list(rnncell.inspect(path).parts) == ["inner/lower", "inner/upper"]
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


class Forecaster(keras.Model):
    def __init__(self, **options):
        super().__init__(**options)
        self.reader = L.GRU(5)

    def call(self, x):
        return self.reader(x)


def test_a_subclass_of_model_is_refused_by_name_unless_it_is_described(save):
    model = Forecaster()
    expected = run(model, X)
    path = save(model)
    with pytest.raises(rnncell.ModelFileError, match="'Forecaster' is a custom class"):
        rnncell.load(path)
    fields = {"activation": "tanh", "gate_activation": "sigmoid", "activation_format": "ntc"}
    assert_allclose(rnncell.load(path, descriptor=fields).forward(X).h_n[0], expected, atol=1e-5)


def test_bfloat16_weights_are_read_exactly(save):
    model = keras.Sequential([keras.Input((None, 4)), L.GRU(5), L.Dense(2, dtype="bfloat16")])
    kernel = model.layers[-1].kernel.value.detach().float().numpy()
    weights = rnncell.load(save(model)).weights()
    assert np.array_equal(weights["output_layers.1.weight"], kernel.T)


def test_a_trained_model_with_its_optimizer(save):
    model = sequential(L.GRU(5), L.Dense(1))
    model.compile("adam", "mse", metrics=["mae"])
    model.train_on_batch(X, X[:, 0, :1])
    assert_allclose(rnncell.load(save(model)).forward(X).out, run(model, X), atol=1e-5)


@pytest.mark.parametrize("name", ["lstm", "bidirectional"])
def test_the_onnx_export_is_unrolled_and_so_no_cell(tmp_path, name):
    model = sequential(*SERVED[name](), shape=(2, 4))
    model(X[:, :2])
    model.export(tmp_path / "model.onnx", format="onnx", verbose=False)
    with pytest.raises(rnncell.ModelFileError, match="unrolled"):
        load_cell(tmp_path / "model.onnx")


CONV_LSTMS = {
    "stack": lambda x: L.Conv3D(1, 1)(
        L.ConvLSTM2D(2, (2, 3), padding="same", return_sequences=True)(
            L.BatchNormalization()(L.ConvLSTM2D(3, 3, padding="same", return_sequences=True)(x))
        )
    ),
    "strided": lambda x: L.ConvLSTM2D(3, 2, strides=2, activation="relu", return_state=True)(x),
    "dilated": lambda x: L.ConvLSTM2D(3, 2, dilation_rate=2, padding="same", use_bias=False)(x),
    "backwards": lambda x: L.ConvLSTM2D(2, 3, go_backwards=True, return_sequences=True)(x),
    "channels first": lambda x: L.ConvLSTM2D(2, 2, data_format="channels_first")(x),
    "one axis": lambda x: L.ConvLSTM1D(3, 4, padding="same")(L.Reshape((-1, 30, 4))(x)),
    "softmax": lambda x: L.ConvLSTM2D(3, 2, activation="softmax")(x),
    "softmax gates": lambda x: L.ConvLSTM2D(3, 2, recurrent_activation="log_softmax")(x),
    "softmax, channels first": lambda x: L.ConvLSTM2D(
        3, 2, activation="softmax", data_format="channels_first"
    )(x),
    "given states": lambda x: L.ConvLSTM2D(2, 3, return_sequences=True)(
        x, initial_state=list(L.ConvLSTM2D(2, 3, return_state=True)(x)[1:])
    ),
}


@pytest.mark.parametrize("name", CONV_LSTMS)
def test_a_conv_lstm_gives_what_keras_gives(save, name):
    x = keras.Input((None, 6, 5, 4))
    model = randomized(keras.Model(x, CONV_LSTMS[name](x)))
    frames = np.random.default_rng(0).standard_normal((2, 3, 6, 5, 4), np.float32)
    outputs = rnncell.load(save(model)).forward(frames).outputs
    expected = keras.tree.flatten(run(model, frames))
    for ours, theirs in zip(outputs.values(), expected, strict=True):
        assert_allclose(ours, theirs, atol=1e-5 * max(1, np.abs(theirs).max()), strict=True)


def test_a_conv_lstm_may_leave_its_grid_open_as_in_keras_2(tmp_path):
    x = keras.Input((None, 6, 5, 4))
    model = randomized(keras.Model(x, CONV_LSTMS["stack"](x)))
    model.save(path := tmp_path / "model.h5")
    with h5py.File(path, "r+") as file:
        file.attrs["model_config"] = file.attrs["model_config"].replace("6, 5, 4", "null, null, 4")
    graph = rnncell.load(path)
    frames = np.random.default_rng(0).standard_normal((2, 3, 6, 5, 4), np.float32)
    assert_allclose(graph.forward(frames).out, run(model, frames), atol=1e-5)
    assert graph.forward(frames[:, :, :4, :2]).out.shape == (2, 3, 4, 2, 1)


def test_a_conv_lstm_streams(save):
    x = keras.Input((None, 6, 5, 4))
    model = randomized(keras.Model(x, CONV_LSTMS["stack"](x)))
    frames = np.random.default_rng(0).standard_normal((1, 3, 6, 5, 4), np.float32)
    out = rnncell.load(save(model)).stream().step(frames.reshape(3, -1))
    assert_allclose(out, run(model, frames).reshape(3, -1), atol=1e-5)
