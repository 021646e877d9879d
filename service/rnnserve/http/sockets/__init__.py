"""WebSockets: their handshake, and the transport of live streams."""
