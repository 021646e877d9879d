"""Models by name: their versions, their compiling, and calls on whole sequences."""
