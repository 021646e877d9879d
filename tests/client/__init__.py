"""Real clients, commands and examples against real server processes."""
