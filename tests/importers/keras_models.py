"""Small models of many kinds, for Keras 2 or 3 to build. Each is a function of Keras's modules."""

import numpy as np

STEPS = 7
# Whole, padded at the end, padded at the front, with holes, and empty.
MASK = np.array([[1] * 7, [1] * 4 + [0] * 3, [0] * 2 + [1] * 5, [0, 1, 0, 0, 1, 1, 0], [0] * 7])


def randomized(model):
    rng = np.random.default_rng(1)
    for weight in model.weights:
        if "float32" in str(weight.dtype):
            values = rng.uniform(-0.7, 0.7, tuple(weight.shape)) + ("variance" in weight.name)
            weight.assign(np.float32(values))
    for layer in model.layers:
        if type(layer).__name__ == "Normalization":
            layer.finalize_state()  # which copies its weights
    return model


def drawn_inputs(model):
    """Where MASK is 0, sequences of numbers and of ids are 0, and masks are False."""
    rng = np.random.default_rng(2)
    arrays = []
    for each in model.inputs:
        shape = (len(MASK), *(size or STEPS for size in each.shape[1:]))
        dtype = getattr(each.dtype, "name", each.dtype)
        values = rng.standard_normal(shape) if "float" in dtype else rng.integers(1, 9, shape)
        if shape[1] == STEPS:
            values = (values.T * MASK.T).T
        arrays.append(values.astype(dtype))
    return arrays


def models(keras):
    """Functions that build them, by name."""
    L = keras.layers
    is_keras_3 = hasattr(keras, "ops")

    def chain(*layers, shape=(None, 4), dtype="float32"):
        return keras.Sequential([keras.Input(shape, dtype=dtype), *layers])

    def wired(function, *shapes):
        """A shape may end in a dtype."""
        inputs = [
            keras.Input(shape[:-1], dtype=shape[-1])
            if isinstance(shape[-1], str)
            else keras.Input(shape)
            for shape in shapes or [(None, 4)]
        ]
        return keras.Model(inputs, function(*inputs))

    def each_step(kind=L.LSTM, units=3, **options):
        return kind(units, return_sequences=True, **options)

    def masked(function):
        return wired(lambda x: function(L.Masking()(x)))

    def recurrent_variety(x, **call):
        """Every way in which a layer gives its outputs."""
        layers = [
            each_step(return_state=True),
            each_step(L.GRU, go_backwards=True, return_state=True),
            each_step(L.SimpleRNN, zero_output_for_mask=True),
            L.GRU(3, reset_after=False, use_bias=False),
            L.LSTM(3, go_backwards=True, zero_output_for_mask=True),
            L.Bidirectional(each_step(L.GRU)),
            L.Bidirectional(L.LSTM(3), "mul"),
            each_step(activation="selu", go_backwards=True),
            L.RNN([L.LSTMCell(5), L.GRUCell(2), L.LSTMCell(3)], return_sequences=True),
        ]
        return flat(layer(x, **call) for layer in layers)

    def flat(results):
        return [y for each in results for y in (each if isinstance(each, list | tuple) else [each])]

    def with_states(x, h, c, **call):
        return flat(
            [
                each_step(return_state=True)(x, initial_state=[h, c], **call),
                L.GRU(3, return_state=True)(x, initial_state=h, **call),
                L.SimpleRNN(3, "gelu", return_state=True)(x, initial_state=c, **call),
                L.Bidirectional(each_step(L.GRU))(x, initial_state=[c, h], **call),
            ]
        )

    def encoder_and_decoder(source, target):
        embedding = L.Embedding(9, 4, mask_zero=True)
        encoded, *state = each_step(return_state=True)(embedding(source))
        decoded = each_step()(embedding(target), initial_state=state)
        context = L.Attention()([decoded, encoded])
        return L.TimeDistributed(L.Dense(9, "softmax"))(L.Concatenate()([decoded, context]))

    def nested(a, b):
        shared = L.Dense(4, "tanh")
        tower = wired(lambda x: [L.GRU(3)(shared(x)), L.GlobalMaxPooling1D()(x)])
        stack = chain(shared, L.Bidirectional(each_step(L.GRU, 2)))
        first, second = tower(L.Masking()(a)), tower(stack(stack(b)))
        return [L.Subtract()([first[0], second[0]]), first[1], second[1]]

    def merges(x):
        a, b = L.Dense(4)(L.Masking()(x)), L.Dense(4)(L.Masking()(L.ReLU(threshold=1.0)(x)))
        kinds = (L.Add, L.Average, L.Multiply, L.Maximum, L.Minimum, L.Concatenate)
        merged = [kind()([a, b]) for kind in kinds] + [L.Subtract()([a, b])]
        merged += [kind()([x, a, b]) for kind in kinds if is_keras_3 or kind != L.Concatenate]
        merged.append(L.Concatenate(1)([a, x if is_keras_3 else b]))
        return merged + [L.SimpleRNN(2)(each) for each in merged]

    def products(x):
        h = L.GRU(4)(x)
        pairs = [([x, x], 2), ([x, x], (1, 1)), ([h, x], (1, 2)), ([x, h], (2, 1)), ([h, h], 1)]
        dots = [L.Dot(axes, normalize=axes == 2)(inputs) for inputs, axes in pairs]
        return [*dots, L.Add()([x, h]), L.Multiply()([h, x])]

    def attention(x):
        other = L.Dense(4)(x)
        return flat(
            [
                L.Attention(use_scale=True)([x, other], use_causal_mask=True),
                L.Attention(True, "concat")([x, other, x], return_attention_scores=True),
                L.AdditiveAttention()([other, x]),
            ]
        )

    def transformer(x):
        for options in ({}, {"dropout": 0.1, "use_bias": False, "value_dim": 5}):
            attended = L.MultiHeadAttention(2, 3, **options)(x, x, use_causal_mask=bool(options))
            x = L.LayerNormalization()(L.Add()([x, attended]))
        return [x, L.GRU(3)(x)]

    def cross_attention(x, memory, allowed):
        layer = L.MultiHeadAttention(2, 3, output_shape=(2, 3))
        key = L.Dense(5)(memory)
        return layer(x, memory, key, attention_mask=allowed, return_attention_scores=True)

    def side_by_side(*layers, shape=(None, 4)):
        return wired(lambda x: [layer(x) for layer in layers], shape)

    def windows(shape):
        return side_by_side(
            L.Conv1D(3, 3, padding="causal", dilation_rate=2, activation="relu"),
            L.Conv1D(4, 4, padding="same", groups=2, use_bias=False),
            L.Conv1D(3, 4, strides=2, padding="same"),
            L.Conv1D(3, 1, strides=4, padding="same"),
            L.Conv1D(3, 2, strides=3),
            L.SeparableConv1D(3, 2, depth_multiplier=2, padding="same"),
            L.DepthwiseConv1D(3, depth_multiplier=2),
            L.Conv1DTranspose(3, 5, strides=2, padding="same"),
            L.Conv1DTranspose(3, 2, strides=3),
            L.MaxPooling1D(2),
            L.MaxPooling1D(3, 2, "same"),
            L.AveragePooling1D(2, padding="same"),
            L.AveragePooling1D(3, 1, "same"),
            L.GlobalMaxPooling1D(keepdims=True),
            L.ZeroPadding1D((2, 1)),
            L.Cropping1D((1, 0)),
            L.UpSampling1D(2),
            shape=shape,
        )

    def operations(x):
        y = each_step(L.GRU, 4)(x)
        if is_keras_3:
            ops = keras.ops
            mean, join, clip = ops.mean, ops.concatenate, ops.clip
        else:
            import tensorflow as ops

            mean, join, clip = ops.reduce_mean, ops.concat, ops.clip_by_value
        return [
            y[:, -1],
            y[:, 1:-1:2, None, -3:],
            y[..., 0] * 2 - 1,
            (1 - y) / (x * x + 1.5) + np.float32([1, 2, 3, 4]),
            -mean(y**2, axis=1, keepdims=True),
            join([ops.tanh(x), clip(y, -0.1, 0.2)], axis=-1),
            ops.squeeze(ops.expand_dims(ops.stack([x, y], axis=1), 2), 2),
            ops.reshape(ops.matmul(y, ops.transpose(x, (0, 2, 1))), (-1, STEPS)),
            ops.split(y, 2, axis=2)[1],
            ops.maximum(ops.exp(y), ops.cast(x > 0, "float32")),
        ]

    functions = ["relu", "elu", "selu", "gelu", "swish", "mish", "softplus", "softsign", "softmax"]
    functions += ["hard_sigmoid", "exponential", "sigmoid", "tanh", "linear"]
    if is_keras_3:
        functions += ["relu6", "leaky_relu", "celu", "glu", "log_sigmoid", "sparse_sigmoid"]
        functions += ["hard_tanh", "hard_silu", "squareplus", "sparse_plus", "soft_shrink"]
        functions += ["hard_shrink", "tanh_shrink", "log_softmax"]

    return {
        "recurrent": lambda: wired(recurrent_variety),
        "masked": lambda: masked(recurrent_variety),
        "mask_input": lambda: wired(
            lambda x, mask: recurrent_variety(x, mask=mask), (None, 4), (None, "bool")
        ),
        "masked_stack": lambda: chain(
            *(L.Embedding(9, 4, mask_zero=True), L.BatchNormalization(), each_step(L.GRU)),
            *(L.TimeDistributed(L.Dense(3)), L.Bidirectional(each_step()), L.LSTM(2)),
            shape=(None,),
            dtype="int32",
        ),
        "mask_kept_or_dropped": lambda: masked(
            lambda x: (
                [
                    L.SimpleRNN(2)(layer(x))
                    for layer in (
                        *(
                            L.Conv1D(2, 1),
                            L.Dropout(0.5),
                            L.Activation("sigmoid"),
                            L.PReLU(shared_axes=1),
                        ),
                        *(L.Rescaling(2.0, 1.0), L.Normalization(mean=1, variance=2), L.Identity()),
                        *(L.UnitNormalization(), L.LayerNormalization(), L.Reshape((-1, 4))),
                        *(L.TimeDistributed(L.ELU()), lambda x: x + 1),
                    )
                ]
                + [L.GlobalAveragePooling1D()(L.Dense(2)(x))]
            )
        ),
        "states_and_masking": lambda: wired(
            lambda x, h, c: with_states(L.Masking()(x), h, c), (None, 4), (3,), (3,)
        ),
        "states_and_mask_input": lambda: wired(
            lambda x, h, c, mask: with_states(x, h, c, mask=mask),
            *((None, 4), (3,), (3,), (None, "bool")),
        ),
        "bidirectional": lambda: wired(
            lambda x: flat(
                layer(x)
                for layer in (
                    *(L.Bidirectional(each_step(), mode) for mode in ("sum", "ave", "mul", None)),
                    L.Bidirectional(L.LSTM(2, return_state=True)),
                    L.Bidirectional(
                        each_step(), backward_layer=each_step(L.GRU, 3, go_backwards=True)
                    ),
                    L.Bidirectional(L.RNN([L.GRUCell(2), L.GRUCell(3)], return_sequences=True)),
                )
            )
        ),
        "activations_in_cells": lambda: side_by_side(
            *(
                each_step(kind, activation=name)
                for kind in (L.LSTM, L.GRU, L.SimpleRNN)
                for name in ("linear", "elu", "softsign", "softplus")
            ),
            each_step(activation="elu", recurrent_activation="hard_sigmoid"),
            L.Bidirectional(L.GRU(3, "linear", recurrent_activation="hard_sigmoid")),
            L.Bidirectional(L.SimpleRNN(3, "hard_sigmoid")),
            L.RNN(L.GRUCell(3, "swish", reset_after=False)),
        ),
        "activations": lambda: wired(
            lambda x: [
                layer(L.Rescaling(3.0)(x))
                for layer in (
                    *map(L.Activation, functions),
                    *(L.ReLU(2.0, 0.1, 0.5), L.LeakyReLU(0.2), L.ELU(0.5), L.Softmax(1)),
                    *(L.PReLU(), L.Dense(2, L.LeakyReLU(0.1))),
                )
            ],
            (STEPS, 4),
        ),
        "normalizations": lambda: side_by_side(
            *(L.BatchNormalization(axis=1), L.BatchNormalization(scale=False)),
            *(L.LayerNormalization(axis=[1, 2]), L.LayerNormalization(axis=1, center=False)),
            *(L.GroupNormalization(2), L.UnitNormalization(axis=1), L.Normalization(axis=None)),
            L.Normalization(mean=[1, 2, 3, 4], variance=[4, 3, 2, 1], invert=True),
            *([L.RMSNormalization()] if hasattr(L, "RMSNormalization") else []),
            shape=(STEPS, 4),
        ),
        "encoder_and_decoder": lambda: wired(encoder_and_decoder, (None, "int32"), (None, "int64")),
        "nested": lambda: wired(nested, (None, 4), (None, 4)),
        "merges": lambda: wired(merges),
        "products": lambda: wired(products, (STEPS, 4)),
        "attention": lambda: wired(attention),
        "masked_attention": lambda: masked(attention),
        "transformer": lambda: wired(transformer),
        "masked_transformer": lambda: masked(transformer),
        "cross_attention": lambda: wired(cross_attention, (None, 4), (6, 2), (None, 6, "bool")),
        "windows": lambda: windows((STEPS, 4)),
        "open_windows": lambda: windows((None, 4)),
        "images": lambda: chain(
            *(L.ZeroPadding2D(1), L.Conv2D(3, (3, 2), (2, 1), "same"), L.MaxPooling2D((1, 2))),
            *(L.UpSampling2D((2, 1)), L.Cropping2D(1), L.TimeDistributed(L.Flatten())),
            *(L.Permute((2, 1)), L.GRU(3), L.RepeatVector(4), each_step(), L.Flatten()),
            shape=(6, 5, 2),
        ),
        "hierarchy": lambda: chain(
            L.TimeDistributed(chain(L.Conv1D(3, 2), L.Bidirectional(L.GRU(2)), shape=(5, 2))),
            L.LSTM(3),
            shape=(None, 5, 2),
        ),
        "operations": lambda: wired(operations),
    }
