"""Builds the draft of a cell from weights and layers, whatever format they came in."""
