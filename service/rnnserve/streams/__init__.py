"""Live streams: state that the server keeps from one request to the next."""
