"""How a call is divided among threads, and into pieces that fit the caches."""
