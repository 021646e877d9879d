"""Which kernels a cell gets, and how the host launches them."""
