"""What travels between client and server. It needs neither the engine nor the web framework."""
