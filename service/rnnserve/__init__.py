"""An HTTP inference service for recurrent networks."""
