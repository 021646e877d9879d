"""Measures the speed and accuracy of a cell, for `bench` and `convert --check`."""
