"""Writes the files beside it. They are committed so that the tests need no TensorFlow.

Made with tensorflow-cpu 2.22, tf_keras 2.22, keras 3.16 and tf2onnx 1.17.
"""

from pathlib import Path

import keras as keras3
import numpy as np
import tensorflow as tf
import tf2onnx
import tf_keras as keras2

FOLDER = Path(__file__).parent
rng = np.random.default_rng(0)
cases = {"x": rng.standard_normal((3, 6, 4), np.float32)}


def build(name, keras, *layers):
    y = x = keras.Input((None, 4))
    for layer in layers:
        y = layer(y)
    model = keras.Model(x, y)
    model.set_weights([rng.uniform(-0.7, 0.7, weight.shape) for weight in model.weights])
    cases[name] = model(cases["x"]).numpy()
    return model


L = keras2.layers
lstm = L.LSTM(3, recurrent_activation="hard_sigmoid", return_sequences=True)
build("keras2_lstm", keras2, lstm, L.Dense(2, "sigmoid")).save(FOLDER / "keras2_lstm.h5")
model = build("keras2_gru", keras2, L.Bidirectional(L.GRU(3)), L.Dense(2))
model.save(FOLDER / "keras2_gru.keras")
signature = [tf.TensorSpec((None, None, 4))]
tf2onnx.convert.from_keras(model, signature, output_path=FOLDER / "keras2_gru.onnx")

L = keras3.layers
stack = L.LSTM(3, return_sequences=True), L.LSTM(2), L.Dense(2, "softmax")
build("keras3_lstm", keras3, *stack).export(FOLDER / "keras3_lstm.onnx", format="onnx")
build("keras3_loop", keras3, L.SimpleRNN(3)).export(FOLDER / "keras3_loop.onnx", format="onnx")
np.savez(FOLDER / "cases.npz", **cases)
