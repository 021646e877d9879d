"""The instructions of slot programs, and the loops that run them. None depends on the model."""
