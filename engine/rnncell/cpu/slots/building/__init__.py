"""Recording a computation: its tensors, its nodes, and the builder that makes them."""
