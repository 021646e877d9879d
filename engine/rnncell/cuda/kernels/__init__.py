"""The code that the GPU's threads run."""
