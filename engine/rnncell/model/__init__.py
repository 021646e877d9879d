"""What a model is, apart from where it runs. Nothing here imports numba."""
