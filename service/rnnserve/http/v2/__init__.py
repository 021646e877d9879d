"""The Open Inference Protocol, which Triton's and KServe's clients speak."""
