"""Streams: state that the server keeps from one step to the next. All but `live` are stored."""
