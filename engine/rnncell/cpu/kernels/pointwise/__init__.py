"""Kernels that compute a row a vector at a time: the gates of cells, and simple layers."""
