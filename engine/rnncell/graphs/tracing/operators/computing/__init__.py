"""Operators that compute."""

from rnncell.graphs.tracing.operators.computing import (
    activations,
    elementwise,
    fourier,
    normalization,
    products,
    recurrent,
    reductions,
    spatial,
)

__all__ = [
    "activations",
    "elementwise",
    "fourier",
    "normalization",
    "products",
    "recurrent",
    "reductions",
    "spatial",
]
