"""The commands that look after a running server: its status, versions and streams."""
