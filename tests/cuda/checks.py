"""Cells on a GPU, held to the CPU's reference."""

import random

import pytest

import rnncell
from rnncell.model.layouts import layout
from tests import factories, reference
from tests.engine import checks

WAYS = ("block", "cluster", "stepwise")


def cell(descriptor, weights=None):
    plain = factories.weights(descriptor) if weights is None else weights
    made = rnncell.Cell(descriptor, device="cuda")
    made.set_weights({name: layout(descriptor, name).pack(array) for name, array in plain.items()})
    return made


def assert_matches(descriptor, steps=3, batch=3, *, ragged=True, states=True):
    weights = factories.weights(descriptor)
    inputs = factories.inputs(descriptor, steps, batch, ragged=ragged, states=states)
    expected = checks.outputs(reference.forward(descriptor, weights, **inputs), gates=False)
    found = checks.plain_outputs(cell(descriptor, weights), inputs)
    checks.assert_close(found, expected)


def force(monkeypatch, machine, way, **fields):
    """A descriptor, whose calls all run in one of `WAYS`, on a tiling drawn by its fields."""
    from rnncell.cuda import tiling
    from rnncell.cuda.planning import planner, strategies
    from rnncell.cuda.spec import CellSpec

    # Two warps to a block and two blocks to a cluster, which a cell of a warp or two outgrows.
    limits = machine.limits
    limits = limits._replace(threads=2 * limits.warp, cluster_blocks=min(limits.cluster_blocks, 2))
    descriptor = factories.descriptor(**{"hidden_size": limits.warp + 3} | fields)
    spec = CellSpec.of(descriptor)
    if way == "stepwise":
        strategy = strategies.Stepwise(machine, spec, exact=descriptor.dtype == "float32")
    else:
        if (way, limits.cluster_blocks) == ("cluster", 1):
            pytest.skip("clusters need sm_90")
        fitting = [each for each in tiling.tilings(spec, limits) if each.scope == way]
        strategy = strategies.Resident(machine, spec, random.Random(repr(fields)).choice(fitting))
    monkeypatch.setattr(planner.GpuPlanner, "fastest", lambda *_: strategy)
    return descriptor
