"""How a request reaches the server: `base` retries it, over a blocking or an async connection."""
