"""What each format and each variant of a cell costs, against the default."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

import rnncell
from benchmarks import shapes
from benchmarks.contenders import ours
from benchmarks.options import Options, on_threads
from benchmarks.problem import Array, Problem
from benchmarks.shapes import Shape
from benchmarks.table import Row, Table
from benchmarks.timing import Contender, check_agreement, race

Changes = dict[str, Any]

FORMATS: dict[str, Changes] = {
    "ntc activations": {"activation_format": "ntc"},
    "packed activations": {"activation_format": "packed"},
    "packed weights": {"weight_format": "packed"},
}
VARIANTS: dict[str, Changes] = {
    "reverse": {"direction": "reverse"},
    "bidirectional_sum": {"direction": "bidirectional_sum"},
    "independent stacks": {
        "direction": "bidirectional",
        "stacking": "independent",
        "num_layers": 2,
    },
    "peephole": {"peephole": True},
    "projection": {"projection_size": 64},
    "clip": {"clip": 3.0},
    "hard sigmoid gates": {"gate_activation": "hard_sigmoid"},
    "leaky ReLU": {"activation": "leaky_relu"},
    "GRU": {"kind": "gru"},
    "GRU, reset first": {"kind": "gru", "linear_before_reset": False},
    "GRU with attention": {"kind": "gru", "attention": True},
}
PASSES = {"forward": False, "training": True}


def formats(options: Options) -> Iterator[Table]:
    """Formats must give the default's results. Variants are compared per multiply-add."""
    for threads in options.threads:
        rows: dict[str, Row] = {name: {"format or variant": name} for name in FORMATS | VARIANTS}
        cases = options.select(shapes.FORMATS)
        for shape in cases:
            for name, train in PASSES.items():
                for case, cost in _costs(shape, threads, train, options).items():
                    rows[case][f"{shape}, {name}"] = cost
        title = on_threads("Time per multiply-add, where the default LSTM takes 1", threads)
        yield Table(title, list(rows.values()) if cases else [])


def _costs(shape: Shape, threads: int, train: bool, options: Options) -> dict[str, float]:
    problem = Problem.random(shape)
    cells = {"default": ours.cell_for(problem, threads)}
    cells |= {name: ours.cell_for(problem, threads, **fields) for name, fields in FORMATS.items()}
    check_agreement([_contender(cell, problem, train) for cell in cells.values()])
    cells |= {name: _variant(shape, threads, fields) for name, fields in VARIANTS.items()}
    contenders = [replace(_contender(c, problem, train), name=name) for name, c in cells.items()]
    seconds = race(shape, contenders, options.seconds / 2)
    costs = {name: seconds[name] / c.work(shape.steps, shape.batch) for name, c in cells.items()}
    default = costs.pop("default")
    return {name: cost / default for name, cost in costs.items()}


def _variant(shape: Shape, threads: int, changes: Changes) -> rnncell.Cell:
    cell = rnncell.Cell(shape.descriptor.replace(**changes), threads=threads)
    rng, bound = np.random.default_rng(0), shape.hidden_size**-0.5
    layouts = cell.layouts(steps=shape.steps, batch=shape.batch)
    names = (
        tensor + scan.suffix
        for scan in cell.descriptor.scans
        for tensor in ("w", "r", "b", "b_x", "p", "wp")
    )
    cell.set_weights(
        {name: rng.uniform(-bound, bound, layouts[name].shape) for name in names if name in layouts}
    )
    return cell


def _contender(cell: rnncell.Cell, problem: Problem, train: bool) -> Contender:
    steps, batch, descriptor = problem.shape.steps, problem.shape.batch, cell.descriptor
    layout = partial(cell.layout, steps=steps, batch=batch)
    x = layout("x").pack(problem.x)
    dy = layout("dy").pack(np.resize(problem.output_gradient(), (steps, batch, descriptor.y_size)))
    attention = np.full((steps, batch), 0.5, np.float32) if descriptor.attention else None
    forward = partial(cell.forward, x, attention=attention, train=train)
    if not train:
        return Contender(ours.NAME, forward, lambda result: [layout("y").unpack(result.y)])

    def call() -> Array | None:
        gradients = cell.backward(forward(), dy)
        gradients.weights()
        return gradients.dx

    return Contender(ours.NAME, call, lambda dx: [layout("dx").unpack(dx)])
