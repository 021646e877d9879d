"""A time loop that two threads take in stages gives the bits of one thread, wherever it is cut."""

import numpy as np
import pytest

from rnncell import TensorError
from rnncell.cpu.planning.planner import Planner
from rnncell.cpu.planning.scheduling import pipeline_cut
from tests import factories
from tests.engine.cases import VARIANTS, conv, dense, each, layer
from tests.engine.checks import assert_same, plain_outputs
from tests.engine.workers import until_workers_help

EMBEDDING = layer("embedding", vocabulary_size=11, output_size=18, weight="table")
CELLS = {
    "lstm": VARIANTS["lstm_everything"] | {"activation_format": "ntc"},
    "augru": VARIANTS["augru_reset_first"] | {"direction": "reverse"},
    "int8": {"kind": "gru", "dtype": "int8"},
    "banded": {"kind": "lstm", "hidden_size": 113, "dtype": "bfloat16"},
    "ids": {"kind": "rnn", "input_layers": [EMBEDDING], "output_layers": [layer("argmax")]},
    "layers": {
        "kind": "lstm",
        "frame_size": 18,
        "input_layers": [conv(3, 6, 3, stride=2, padding=1), layer("relu")],
        "output_layers": [dense(20, 7), layer("mean"), layer("softmax")],
    },
    "final_states": {"kind": "gru", "output_layers": [layer("final_states"), dense(20, 7)]},
    "reverse_pooled": {
        "kind": "gru",
        "direction": "reverse",
        "output_layers": [layer("tanh"), dense(20, 7), layer("last_step")],
    },
}
pytestmark = pytest.mark.usefixtures("eager_threads")


def describe(fields):
    return factories.descriptor(**{"input_size": 18, "hidden_size": 20, "num_layers": 2} | fields)


def never_alone(planner, *size):
    """On a busy machine, the usual program gives way to one without a pipeline."""
    return planner.forward(*size)


def cut_at(monkeypatch, descriptor, sections, tile_steps):
    monkeypatch.setattr(
        pipeline_cut, "quickest", lambda *_: pipeline_cut.PipelineCut(0, sections, tile_steps)
    )
    monkeypatch.setattr(Planner, "inference", never_alone)
    assert Planner(descriptor).inference(41, 3, 2, False).schedule.pipeline_cut == sections
    return factories.cell(descriptor, threads=2)


@pytest.mark.parametrize("tile_steps", [1, 5])
@each("fields", CELLS)
def test_every_cut_gives_the_same_bits(fields, tile_steps, monkeypatch):
    descriptor = describe(fields)
    calls = [factories.inputs(descriptor, 41, 3) for _ in range(4)]
    for inputs, lengths in zip(calls, ([41] * 3, [7, 41, 0], [1, 0, 1], [0] * 3), strict=True):
        inputs["lengths"] = np.array(lengths)
    alone = factories.cell(descriptor, threads=1)
    expected = [plain_outputs(alone, inputs, gates=True) for inputs in calls]
    for sections in range(1, len(Planner(descriptor).network.load.sections)):
        cell = cut_at(monkeypatch, descriptor, sections, tile_steps)
        for _ in until_workers_help():
            for inputs, outputs in zip(calls, expected, strict=True):
                assert_same(plain_outputs(cell, inputs, gates=True), outputs)


def test_a_bad_id_in_the_workers_stage_is_refused(monkeypatch):
    ids = np.zeros((41, 3), np.int64)
    ids[30, 1] = 11
    cell = cut_at(monkeypatch, describe(CELLS["ids"]), 2, 5)
    for _ in until_workers_help():
        with pytest.raises(TensorError, match=r"from 0 to 10, got \[11\]"):
            cell.forward(ids)


def test_two_equal_layers_get_a_thread_each():
    descriptor = factories.descriptor("lstm", 128, 128, num_layers=2)
    assert Planner(descriptor).inference(200, 1, 2, False).schedule.pipeline_cut == 2
    assert Planner(descriptor).inference(1, 1, 2, False).schedule.pipeline_cut is None
