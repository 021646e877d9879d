"""Operators that slide over the spatial axes of a tensor of shape (batch, channels, *positions)."""

from rnncell.graphs.tracing.operators.computing.spatial import convolution, pooling, resizing

__all__ = ["convolution", "pooling", "resizing"]
