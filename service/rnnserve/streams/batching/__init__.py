"""From steps that wait to steps that are committed: choosing a batch, and running it."""
