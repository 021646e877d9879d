"""Recurrent layers.

`cells` reads their weights and activations, `nodes` runs a cell over time, `masking` makes it skip
masked steps, and `layers` holds the converters. ConvLSTM has all its own in `convolutional`.
Sequences are time-major within this package.
"""
