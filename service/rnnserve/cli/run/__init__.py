"""rnnserve run: a recording through an audio model, with no server."""
