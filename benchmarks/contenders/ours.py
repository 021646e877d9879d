"""rnncell, at its default settings."""

from functools import partial
from typing import Any

import numpy as np

import rnncell
from benchmarks.contenders.settings import labelled
from benchmarks.problem import Array, Problem
from benchmarks.timing import Contender

NAME = "rnncell"


def cell_for(problem: Problem, threads: int | None, **changes: Any) -> rnncell.Cell:
    cell = rnncell.Cell(problem.shape.descriptor.replace(**changes), threads=threads)
    cell.set_weights(problem.weights)
    return cell


def forward(problem: Problem, threads: int | None, dtype: str = "float32") -> Contender:
    cell = cell_for(problem, threads, dtype=dtype)
    h0, c0, *_ = *problem.states, None
    call = partial(cell.forward, problem.x, h0, c0, problem.lengths)
    return Contender(labelled(NAME, dtype), call, forward_outputs, dtype)


def forward_outputs(result: rnncell.Result) -> list[Array]:
    return [output for output in (result.y, result.h_n, result.c_n) if output is not None]


def training(problem: Problem, threads: int) -> Contender:
    """Forward and backward. The outputs are dx and the weights' gradients."""
    cell, dy = cell_for(problem, threads), problem.output_gradient()

    def call() -> rnncell.Gradients:
        gradients = cell.backward(cell.forward(problem.x, *problem.states, train=True), dy)
        gradients.weights()
        return gradients

    def read(gradients: Any) -> list[Array]:
        weights = gradients.weights(naming="torch")
        return [gradients.dx, *(weights[name] for name in problem.weights)]

    return Contender(NAME, call, read)


def bound(problem: Problem, threads: int) -> Contender:
    """Forward through a `Binding`."""
    steps, batch = problem.shape.steps, problem.shape.batch
    binding = cell_for(problem, threads).binding(batch=batch, max_steps=steps, train=False)
    inputs = dict(zip(("x", "h0", "c0"), (problem.x, *problem.states), strict=False))
    outputs = {
        name: np.empty(binding.layout(name).shape, np.float32)
        for name in ("y", "h_n", "c_n")[: len(inputs)]
    }
    for name, array in (inputs | outputs).items():
        binding.bind(name, array)
    call = partial(binding.execute, "forward")
    return Contender(f"{NAME} bound", call, lambda _: list(outputs.values()))
