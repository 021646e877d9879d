"""What kernels run on: a GPU, or numba's simulator."""
