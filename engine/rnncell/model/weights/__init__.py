"""A cell's weights: their names, their hash and the saved file."""
