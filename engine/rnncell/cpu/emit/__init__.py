"""Vector code written as Python, and its compiling. Only this package uses numba's insides."""
