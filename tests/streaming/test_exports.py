"""Causal models from PyTorch and Keras, streamed, against their frameworks' whole sequences."""

import io
import os
import warnings

import numpy as np
import pytest

import rnncell
from tests import optional
from tests.graphs.models import random
from tests.streaming.checks import assert_bits_do_not_depend_on_cuts, assert_close

torch = optional.module("torch")
nn = torch.nn
F = torch.nn.functional

WIDTH = 6
STEPS = 30


class Block(nn.Module):
    """(batch, steps, WIDTH) to the same. `function` gets the parts and x."""

    def __init__(self, function, *parts):
        super().__init__()
        self.function = function
        self.parts = nn.ModuleList(parts)
        self.start = nn.Parameter(torch.randn(1, 1, WIDTH))

    def forward(self, x):
        return self.function(self, *self.parts, x) if self.parts else self.function(self, x)


def over_time(layer, x, before=0, value=0.0):
    return layer(F.pad(x.transpose(1, 2), (before, 0), value=value)).transpose(1, 2)


def along_width(gru, x):
    """Time is merged with the batch, as in a dual-path network."""
    batch, steps, _ = x.shape
    return gru(x.reshape(batch * steps, WIDTH, 1))[0].sum(-1).reshape(batch, steps, WIDTH)


def for_each_column(gru, x):
    batch, steps, _ = x.shape
    y = gru(x.transpose(1, 2).reshape(batch * WIDTH, steps, 1))[0]
    return y.reshape(batch, WIDTH, steps).transpose(1, 2)


def rnn(kind, **options):
    return kind(WIDTH, WIDTH, batch_first=True, **options)


def conv(size, **options):
    return nn.Conv1d(WIDTH, WIDTH, size, **options)


CAUSAL = {
    "residual": lambda: Block(lambda _, m, x: x + m(x)[0], rnn(nn.LSTM, num_layers=2)),
    "learned start": lambda: Block(
        lambda own, m, x: m(x, own.start.expand(1, x.shape[0], WIDTH).contiguous())[0], rnn(nn.GRU)
    ),
    "padded": lambda: Block(lambda _, m, x: over_time(m, x, 8), conv(3, dilation=4, groups=2)),
    "padded with ones": lambda: Block(lambda _, m, x: over_time(m, x, 2, 1.0), conv(3)),
    "chomped": lambda: Block(lambda _, m, x: over_time(m, x)[:, :-3], conv(4, padding=3)),
    "overpadded": lambda: Block(lambda _, m, x: over_time(m, x, 3)[:, :-2], conv(2)),
    "transposed": lambda: Block(
        lambda _, m, x: over_time(m, x)[:, :-2], nn.ConvTranspose1d(WIDTH, WIDTH, 3)
    ),
    "two axes": lambda: Block(
        lambda _, m, x: m(F.pad(x[:, None], (1, 1, 1, 0))).sum(1), nn.Conv2d(1, 2, (2, 3))
    ),
    "moving average": lambda: Block(lambda _, m, x: x - over_time(m, x, 3), nn.AvgPool1d(4, 1)),
    "moving maximum": lambda: Block(
        lambda _, m, x: over_time(m, x)[:, :-1], nn.MaxPool1d(2, 1, padding=1)
    ),
    "difference": lambda: Block(lambda _, x: x - F.pad(x, (0, 0, 1, 0))[:, :-1]),
    "delay": lambda: Block(lambda _, x: F.pad(x, (0, 0, 2, 0))[:, :-2]),
    "joined delay": lambda: Block(
        lambda _, x: torch.cat([x.new_zeros(x.shape[0], 1, WIDTH), x], 1)[:, :-1]
    ),
    "normalised": lambda: Block(lambda _, m, x: F.gelu(m(x)), nn.LayerNorm(WIDTH)),
    "gated": lambda: Block(lambda _, m, x: F.glu(m(x)), nn.Linear(WIDTH, 2 * WIDTH)),
    "along the width": lambda: Block(
        lambda _, m, x: along_width(m, x), nn.GRU(1, 2, batch_first=True, bidirectional=True)
    ),
    "for each column": lambda: Block(
        lambda _, m, x: for_each_column(m, x), nn.GRU(1, 1, batch_first=True)
    ),
}

NOT_CAUSAL = {
    "Conv.* looks ahead: its first step needs step 1": lambda: Block(
        lambda _, m, x: over_time(m, x), conv(3, padding=1)
    ),
    "GRU.* looks ahead: its direction": lambda: Block(
        lambda _, m, x: m(x)[0][..., :WIDTH], rnn(nn.GRU, bidirectional=True)
    ),
    "Slice.* looks ahead: its first step is step 1": lambda: Block(
        lambda _, x: F.pad(x[:, 1:], (0, 0, 0, 1))
    ),
    "Slice.* looks ahead: it puts later steps": lambda: Block(lambda _, x: x.flip(1)),
    "ReduceMean.* looks ahead or pools": lambda: Block(lambda _, x: x - x.mean(1, keepdim=True)),
    "Sub.* looks ahead or pools": lambda: Block(lambda _, x: x - x[:, -1:]),
    "MatMul.* mixes steps": lambda: Block(lambda _, x: (x @ x.transpose(1, 2)) @ x),
    "CumSum.* mixes steps": lambda: Block(lambda _, x: x.cumsum(1)),
    "Conv.* changes the rate": lambda: Block(lambda _, m, x: over_time(m, x), conv(1, stride=2)),
    "Slice.* keeps a fixed number": lambda: Block(lambda _, x: x[:, -100:]),
    "Add.* each step's position": lambda: Block(lambda _, x: x + torch.arange(x.shape[1])[:, None]),
    "one step at a time changes": lambda: Block(lambda _, x: x * x.shape[1]),
}


class Network(nn.Module):
    def __init__(self, blocks, last_only=False):
        super().__init__()
        self.blocks = nn.Sequential(*blocks)
        self.head = nn.Linear(WIDTH, 2)
        self.last_only = last_only

    def forward(self, x):
        y = self.blocks(x)
        return self.head(y[:, -1] if self.last_only else y)


def graph_from(module, exporter="legacy", is_open=True):
    example = (torch.zeros(1, 12, WIDTH),)
    file = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        if exporter == "dynamo":
            program = torch.onnx.export(module.eval(), example, dynamo=True, verbose=False)
            file.write(program.model_proto.SerializeToString())
        else:
            axes = {"x": {0: "a", 1: "b"}} if is_open else None
            options = {"input_names": ["x"], "dynamic_axes": axes, "dynamo": False}
            torch.onnx.export(module.eval(), example, file, **options)
    return rnncell.Graph.from_bytes(file.getvalue(), threads=1)


def assert_streams_as_it_runs(module, graph):
    x = random(STEPS, WIDTH)
    assert graph.description.stream, graph.description.why_no_stream
    assert graph.description.stream.runs_on == "slot program"
    [out] = assert_bits_do_not_depend_on_cuts(graph, x).values()
    with torch.no_grad():
        module.last_only = False
        assert_close(out, module(torch.from_numpy(x)[None])[0].numpy())


def recurrent_block():
    return Block(lambda _, m, x: m(x)[0], rnn(nn.GRU))


@pytest.mark.parametrize("is_open", [False, True])
@pytest.mark.parametrize("name", CAUSAL)
def test_each_causal_block(name, is_open):
    torch.manual_seed(0)
    module = Network([recurrent_block(), CAUSAL[name]()])
    assert_streams_as_it_runs(module, graph_from(module, is_open=is_open))


@pytest.mark.parametrize(
    ("seed", "exporter"),
    [
        *((seed, "legacy") for seed in range(12)),
        *(pytest.param(seed, "dynamo", marks=pytest.mark.slow) for seed in range(12, 15)),
    ],
)
def test_random_causal_networks(seed, exporter):
    torch.manual_seed(seed)
    draw = np.random.default_rng(seed)
    blocks = [CAUSAL[name]() for name in draw.choice(list(CAUSAL), 4)]
    blocks.insert(draw.integers(5), recurrent_block())
    module = Network(blocks, last_only=seed % 3 == 0)
    assert_streams_as_it_runs(module, graph_from(module, exporter, is_open=seed % 2 == 0))


@pytest.mark.parametrize("name", ["padded", "delay"])
def test_an_open_axis_is_time_without_a_recurrent_node(name):
    torch.manual_seed(0)
    module = Network([CAUSAL[name]()])
    module.head = nn.Identity()
    assert_streams_as_it_runs(module, graph_from(module))


@pytest.mark.parametrize("cause", NOT_CAUSAL)
def test_what_cannot_stream_is_refused_and_its_node_is_named(cause):
    torch.manual_seed(0)
    graph = graph_from(Network([recurrent_block(), NOT_CAUSAL[cause]()]))
    with pytest.raises(rnncell.UnsupportedError, match=cause) as raised:
        graph.stream()
    assert "node '/blocks/blocks.1/" in str(raised.value) or "drawn" in str(raised.value)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_random_keras_models(seed, tmp_path):
    os.environ["KERAS_BACKEND"] = "torch"
    keras = optional.module("keras")
    layers = keras.layers
    keras.utils.set_random_seed(seed)
    sequences = {"return_sequences": True}
    choices = [
        lambda x: layers.Conv1D(WIDTH, 3, padding="causal", dilation_rate=2)(x),
        lambda x: layers.Add()([x, layers.LSTM(WIDTH, **sequences)(x)]),
        lambda x: layers.GRU(WIDTH, activation="selu", **sequences)(x),  # which becomes a Scan
        lambda x: layers.Dense(WIDTH)(
            layers.Concatenate()([x, layers.SimpleRNN(3, **sequences)(x)])
        ),
        lambda x: layers.LayerNormalization()(x),
        lambda x: layers.Cropping1D((0, 1))(layers.ZeroPadding1D((1, 0))(x)),
    ]
    y = start = keras.Input((None, WIDTH))
    for index in (seed, *np.random.default_rng(seed).integers(len(choices), size=2)):
        y = choices[index](y)
    model = keras.Model(start, layers.Dense(2)(layers.GRU(4, return_sequences=seed % 2 == 0)(y)))
    model.save(tmp_path / "model.keras")

    x = random(STEPS, WIDTH)
    graph = rnncell.Graph(tmp_path / "model.keras", threads=1)
    [out] = assert_bits_do_not_depend_on_cuts(graph, x).values()
    for steps in 1, 13, STEPS:
        expected = keras.ops.convert_to_numpy(model(x[None, :steps])).reshape(-1, 2)
        assert_close(out[steps - len(expected) : steps], expected)
