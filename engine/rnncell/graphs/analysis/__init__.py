"""What can be told about an ONNX model without running it."""
