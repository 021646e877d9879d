"""Small models that can take their own output, and the loop that a user would write."""

import numpy as np

import rnncell
from tests import factories
from tests.graphs.models import graph_of, onnx_bytes, random

VOCABULARY = 6
RUNNERS = ["slot program", "ONNX Runtime"]


def dense(inputs, outputs):
    return {"type": "dense", "input_size": inputs, "output_size": outputs, "weight": "head"}


def forecaster(inputs=3, outputs=3, kind="lstm", after=(), threads=None, hidden=8, **fields):
    layers = [dense(hidden, outputs), *({"type": each} for each in after)]
    descriptor = factories.descriptor(kind, inputs, hidden, output_layers=layers, **fields)
    return factories.cell(descriptor, threads=threads)


def writer(after=(), scores=VOCABULARY, **fields):
    table = {"type": "embedding", "vocabulary_size": VOCABULARY, "output_size": 4, "weight": "e"}
    return forecaster(4, scores, after=after, input_layers=[table], **fields)


def constant(logits, after=()):
    """A cell whose output is always the same."""
    size = len(logits)
    layers = [dense(1, size) | {"bias": "logits"}, *({"type": each} for each in after)]
    descriptor = factories.descriptor("gru", size, 1, output_layers=layers)
    weights = factories.weights(descriptor)
    weights |= {"head": np.zeros((size, 1)), "logits": np.array(logits)}
    return factories.cell(descriptor, weights)


def _on(runs_on, data, descriptor):
    graph = graph_of(data, descriptor)
    assert graph.description.stream, graph.description.why_no_stream
    assert graph.description.stream.runs_on == runs_on, graph.description.stream.why
    return graph


def _tanh(runs_on, source, result):
    """Slots hold no float64, so a detour through it sends a graph to ONNX Runtime."""
    if runs_on == "slot program":
        return f"{result} = Tanh({source})"
    return f"wide = Cast<to=11>({source}) narrow = Cast<to=1>(wide) {result} = Tanh(narrow)"


def graph_forecaster(runs_on="slot program"):
    """It has a state and a further output, and no time axis."""
    data = onnx_bytes(
        f"""(float[n, 3] x, float[n, 5] h) => (float[n, 3] y, float[n, 5] h_n, float[n, 5] a) {{
            a = MatMul(x, W)
            b = Add(a, h)
            {_tanh(runs_on, "b", "h_n")}
            y = MatMul(h_n, V)
        }}""",
        W=random(3, 5),
        V=random(5, 3, scale=0.5),
    )
    return _on(runs_on, data, {"states": {"h": "h_n"}})


def graph_writer(runs_on="slot program", last="p = Identity(l)", scores=VOCABULARY):
    """Ids of (batch, time) go in."""
    data = onnx_bytes(
        f"""(int64[n, t] ids, float[1, n, 5] h0)
        => (float[n, t, {scores}] y, float[1, n, 5] h) {{
            e = Gather(E, ids)
            x = Transpose <perm = [1, 0, 2]> (e)
            s, h = GRU <hidden_size = 5> (x, W, R, "", "", h0)
            q = Squeeze(s, one)
            {_tanh(runs_on, "q", "r")}
            l = MatMul(r, V)
            {last}
            y = Transpose <perm = [1, 0, 2]> (p)
        }}""",
        E=random(VOCABULARY, 4),
        W=random(1, 15, 4),
        R=random(1, 15, 5),
        V=random(5, scores, scale=2),
        one=[1],
    )
    return _on(runs_on, data, {"states": {"h0": "h"}})


def by_hand(model: rnncell.Model, prompt, steps, choose=None, feed=None, states=None):
    """One row. `choose` makes a result of an output, and `feed` an input of that and its step."""
    stream = model.stream(states)
    results = []
    out = stream.step(prompt)[-1]
    for step in range(steps):
        results.append(choose(out) if choose else out)
        if step + 1 < steps:
            out = stream.step([feed(results[-1], step) if feed else results[-1]])[-1]
    return np.array(results)
