"""Changes that a model gets before ONNX Runtime sees it. They leave its results as they are."""
