"""What the rest of the service stands on: settings, keys, budgets, logs and metrics."""
