"""Operators that make, move or pick elements. Most cost nothing when the program runs."""

from rnncell.graphs.tracing.operators.data import (
    constants,
    control,
    indexing,
    quantized,
    sequences,
    shapes,
)

__all__ = ["constants", "control", "indexing", "quantized", "sequences", "shapes"]
