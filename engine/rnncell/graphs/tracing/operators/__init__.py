"""The operators that a slot program can hold, each as a function over traced tensors."""

from rnncell.graphs.tracing.operators import computing, data
from rnncell.graphs.tracing.operators.registry import OPERATORS

__all__ = ["OPERATORS", "computing", "data"]
