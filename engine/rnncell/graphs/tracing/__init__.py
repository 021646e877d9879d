"""Traces an ONNX model, at known shapes, to what a slot program computes.

The graph is run once, on tensors that hold slots in place of values. Operators that only move
elements then cost nothing at run time, and whatever does not depend on an input is worked out now.
"""

from rnncell.graphs.tracing.limits import NotTraceable
from rnncell.graphs.tracing.model import COMPILED_OPERATORS, Traced, TracedTensor, trace
from rnncell.graphs.tracing.values.context import Check

__all__ = ["COMPILED_OPERATORS", "Check", "NotTraceable", "Traced", "TracedTensor", "trace"]
