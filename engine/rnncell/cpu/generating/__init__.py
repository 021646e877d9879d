"""The compiled loop that feeds a model's output back to its input."""
