"""Sampling follows the softmax, and a row's ids depend on its seed alone."""

import threading

import numpy as np
import onnx.parser
import pytest
from numpy.testing import assert_array_equal

import rnncell
from rnncell.graphs.analysis.probabilities import holds_probabilities
from tests import factories
from tests.generation import models
from tests.generation.models import RUNNERS, constant, writer

LOGITS = np.array([1.0, -1.0, 2.0, 0.5, 0.5, -50.0])
IDS = np.random.default_rng(0).integers(models.VOCABULARY, size=(3, 20))


def sampled(model, x, steps=30, **options):
    return model.generate(x, steps=steps, feedback="sample", **options).out


def assert_follows(ids, weights):
    """Each count is within four standard deviations, so an impossible id never comes."""
    shares = weights.ravel() / weights.sum()
    counts = np.bincount(ids.ravel(), minlength=len(shares))
    deviation = np.sqrt(ids.size * shares * (1 - shares))
    assert (np.abs(counts - ids.size * shares) <= 4 * deviation).all(), counts


@pytest.mark.parametrize("after", [[], ["softmax"], ["log_softmax"]], ids=str)
@pytest.mark.parametrize(
    ("temperature", "top_k", "kept"),
    [(None, None, range(6)), (0.5, 99, range(6)), (3, 3, [0, 2, 3]), (1, 1, [2]), (1, 2, [0, 2])],
)
def test_ids_follow_the_softmax(after, temperature, top_k, kept):
    options = {"temperature": temperature, "top_k": top_k, "seed": 0}
    ids = sampled(constant(LOGITS, after), np.zeros((1, 200, 6)), 200, **options)
    assert_follows(ids, np.exp(LOGITS / (temperature or 1)) * np.isin(range(6), kept))


def test_neighbouring_steps_and_seeds_are_independent():
    ids = sampled(constant(np.zeros(4)), np.zeros((1, 200, 4)), 200, seed=0)
    assert_follows(4 * ids[::2] + ids[1::2], np.ones(16))
    assert_follows(4 * ids[:, ::2] + ids[:, 1::2], np.ones(16))
    assert_follows(4 * ids[1::2, :-1] + ids[::2, 1:], np.ones(16))


def test_top_k_keeps_the_largest_of_many():
    logits = np.random.default_rng(0).permutation(100) / 100
    ids = sampled(constant(logits), np.zeros((1, 20, 100)), 100, top_k=13, seed=0)
    assert_array_equal(np.unique(ids), np.sort(np.argsort(logits)[-13:]))


def test_a_seed_gives_the_same_ids_in_any_batch():
    cell = writer()
    ids = sampled(cell, IDS, seed=7)
    assert_array_equal(sampled(cell, IDS[:, [4, 1]], seed=[11, 8]), ids[:, [4, 1]])
    assert_array_equal(sampled(cell.stream(), IDS[:, 3], seed=10), ids[:, 3])
    assert not np.array_equal(sampled(cell, IDS), sampled(cell, IDS))


def test_a_temperature_of_zero_takes_the_best():
    best = writer().generate(IDS, steps=30, feedback="argmax").out
    assert_array_equal(sampled(writer(), IDS, temperature=0), best)


@pytest.mark.parametrize(
    "last",
    [
        "p = Softmax(l)",
        "p = LogSoftmax(l)",
        "a = Softmax(l) p = Log(a)",
        "a = Softmax(l) b = Softmax(l) p = Add(a, b)",
        "a = Softmax(l) b = Constant <value = float {1e-30}> () p = Clip(a, b)",
        "a = Exp(l) b = Constant <value = int64[1] {2}> () c = ReduceSum(a, b) p = Div(a, c)",
        "a = Softmax(l) b = Div(a, a) p = Mul(b, l)",  # logits, which a softmax only gates
    ],
)
def test_a_graphs_softmax_is_not_applied_twice(last):
    expected = sampled(models.graph_writer(), IDS.T, seed=0)
    assert_array_equal(sampled(models.graph_writer(last=last), IDS.T, seed=0), expected)


def _loop(step, result="p"):
    return f"""{result} = Loop(n, "", first) <body = g (i, go, before) => (again, after) {{
        again = Identity(go) {step} }}>"""


@pytest.mark.parametrize(
    ("nodes", "expected"),
    [
        ("p = If(c) <then_branch = a () => (u) { u = Softmax(l) }, else_branch = b () => (v) "
         "{ v = Exp(l) }>", True),
        ("p = If(c) <then_branch = a () => (u) { u = Softmax(l) }, else_branch = b () => (v) "
         "{ v = Identity(l) }>", False),
        ("p = Scan(l) <num_scan_inputs = 1, body = g (row) => (u) { u = Softmax(row) }>", True),
        ("p = Scan(l) <num_scan_inputs = 1, body = g (row) => (u) { u = Identity(row) }>", False),
        ("first = Softmax(l)" + _loop("u = Softmax(l) after = Add(before, u)"), True),
        ("first = Softmax(l)" + _loop("after = Add(before, l)"), False),
        ("first = Identity(l)" + _loop("u = Softmax(l) after = Add(before, u)"), False),
        ("first = SequenceEmpty()"
         + _loop("u = Softmax(l) after = SequenceInsert(before, u)", "rows")
         + "p = ConcatFromSequence <axis = 0> (rows)", True),
    ],
)  # fmt: skip
def test_a_softmax_is_found_inside_branches_and_loops(nodes, expected):
    graph = onnx.parser.parse_graph(f"g (l, c, n) => (p) {{ {nodes} }}")
    assert holds_probabilities(graph, "p") == expected


def test_a_cells_softmax_is_found_behind_a_scale():
    cell = constant(LOGITS, ["softmax"])
    layers = [*cell.descriptor.output_layers, {"type": "scale", "scale": 100.0}]
    descriptor = cell.descriptor.replace(output_layers=layers)
    scaled = factories.cell(descriptor, cell.weights())
    x = np.zeros((1, 20, 6))
    assert_array_equal(sampled(scaled, x, seed=0), sampled(cell, x, seed=0))


@pytest.mark.parametrize("kind", ["cell", *RUNNERS])
def test_a_long_generation_stops_when_it_is_cancelled(kind):
    model = writer() if kind == "cell" else models.graph_writer(kind)
    sampled(model, IDS[:1, :1])
    with rnncell.Cancellation() as cancellation:
        threading.Timer(0.05, cancellation.cancel).start()
        with pytest.raises(rnncell.CancelledError):
            sampled(model, IDS[:1, :1], 10**5 if kind == "ONNX Runtime" else 2 * 10**7)
