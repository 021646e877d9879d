"""WebSockets: the connections themselves, and live streams on them."""
