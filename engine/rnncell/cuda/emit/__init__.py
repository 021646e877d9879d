"""From Python to machine code. Only this package uses the insides of numba-cuda's compiler."""
