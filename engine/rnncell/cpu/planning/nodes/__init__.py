"""The layers of a network, each of which adds its ops to a time loop."""
