"""The tensors that tracing works on, known or computed at run time, and their arithmetic."""
