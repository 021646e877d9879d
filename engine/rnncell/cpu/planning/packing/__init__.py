"""Weights in the forms that the kernels read."""
