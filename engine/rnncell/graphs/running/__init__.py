"""The ways to run a graph: as a slot program, or on ONNX Runtime."""

import os

# ONNX Runtime reads this when it is first imported, and would otherwise report to its makers.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
