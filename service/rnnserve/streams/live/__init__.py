"""Streams that last as long as a connection. Their states stay in this worker's memory."""
